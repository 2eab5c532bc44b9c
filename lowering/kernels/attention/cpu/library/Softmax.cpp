#include "lowering/kernels/attention/cpu/library/Softmax.h"

#include "lowering/kernels/Dropout.h"
#include "lowering/kernels/attention/cpu/library/Exponential.h"

namespace shiplap::cpu {

template <uint32_t (&Hash)(uint64_t, uint64_t), auto Place>
static void hashPositions(const Head &head, uint32_t *hashes, Range positions) {
  if (!head.variant.dropoutThreshold)
    return;
  uint64_t key = dropout::headKey(*head.arguments.seed, head.b, head.h);
  dropout::Part part = head.variant.part;
#pragma clang loop vectorize(enable)
  for (int64_t i = 0; i < positions.size(); ++i)
    hashes[i] = Hash(key, (part.*Place)(positions.begin + i));
}

void hashQueries(const Head &head, uint32_t *hashes, Range queries) {
  hashPositions<dropout::queryKey, &dropout::Part::placeQuery>(head, hashes,
                                                               queries);
}

void hashKeys(const Head &head, uint32_t *hashes, Range keys) {
  hashPositions<dropout::keyKey, &dropout::Part::placeKey>(head, hashes, keys);
}

/// The lanes that dropout keeps.
SHIPLAP_INLINE static auto survives(Draws draws, uint32_t query,
                                    int64_t column) {
  return dropout::draw(Words(query), load<Words>(draws.keys + column)) >=
         draws.threshold;
}

/// Calls `visit(column)` for each vector of a piece's row.
template <bool Full, typename Visit>
SHIPLAP_INLINE static void forEachColumn(Range keys, Visit visit) {
  if constexpr (Full) {
#pragma unroll
    for (int64_t column = 0; column < kTile; column += kLanes) {
      [[clang::always_inline]] visit(column);
    }
  } else {
    for (int64_t column = keys.begin; column < keys.end; column += kLanes) {
      [[clang::always_inline]] visit(column);
    }
  }
}

void RunningSoftmax::start(int64_t rows) const {
  for (int64_t row = 0; row < rows; row += kLanes)
    store(maxima + row, Floats(kLowest));
  for (int64_t row = 0; row < roundUp(rows, kLanes); ++row)
    store(sums + row * kLanes, Floats(0));
}

/// Also makes the masked scores -inf.
template <bool Full>
static void raiseMaxima(const Tile &tile, float *scores, float *maxima,
                        float *factors) {
  for (Piece piece : tile.byQueries) {
    for (int64_t first = piece.queries.begin; first < piece.queries.end;
         first += kLanes) {
      Floats largest[kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        float *row = scores + (first + i) * kPitch;
        uint64_t kept = tile.kept[first + i];
        largest[i] = kLowest;
        forEachColumn<Full>(piece.keys, [&](int64_t column) {
          Floats score = load(row + column);
          if constexpr (!Full) {
            score = choose(kept >> column, score, -kInfinity);
            store(row + column, score);
          }
          largest[i] = Full && !column ? score : max(score, largest[i]);
        });
      }
      Floats old = load(maxima + first);
      Floats maximum = max(reduceRows(largest, max<Floats>), old);
      store(maxima + first, maximum);
      store(factors + first, powerOfTwo((old - maximum) * kLog2E));
    }
  }
}

template <bool Full, bool Drops>
static bool weighRows(const Tile &tile, float *scores, RunningSoftmax softmax,
                      float *factors, Draws draws) {
  raiseMaxima<Full>(tile, scores, softmax.maxima, factors);
  Floats total = 0;
  for (Piece piece : tile.byQueries) {
    for (int64_t row = piece.queries.begin; row < piece.queries.end; ++row) {
      float *weights = scores + row * kPitch;
      float maximum = softmax.maxima[row];
      uint32_t query = Drops ? draws.queries[row] : 0;
      Floats sum = -0.0F;
      forEachColumn<Full>(piece.keys, [&](int64_t column) {
        Floats weight = powerOfTwo((load(weights + column) - maximum) * kLog2E);
        sum += weight;
        if constexpr (Drops)
          weight = survives(draws, query, column) ? weight : Floats(0);
        store(weights + column, weight);
      });
      float *sums = softmax.sums + row * kLanes;
      store(sums, fma(load(sums), Floats(factors[row]), sum));
      total += sum;
    }
  }
  return any(total != 0);
}

bool RunningSoftmax::weigh(const Tile &tile, float *scores, float *factors,
                           Draws draws) const {
  auto *run = draws.threshold
                  ? tile.isFull ? weighRows<true, true> : weighRows<false, true>
              : tile.isFull ? weighRows<true, false>
                            : weighRows<false, false>;
  return run(tile, scores, *this, factors, draws);
}

void RunningSoftmax::finish(int64_t rows, float *rowMax, float *logSum,
                            float *factors, float scale) const {
  for (int64_t first = 0; first < rows; first += kLanes) {
    Floats parts[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      parts[i] = load(sums + (first + i) * kLanes);
    Floats sum = sumRows(parts);
    auto isEmpty = sum == 0;
    store(factors + first, isEmpty ? Floats(0) : scale / sum);
    LaneMask present = toMask((1 << min<int64_t>(rows - first, kLanes)) - 1);
    __builtin_masked_store(present,
                           isEmpty ? Floats(-kInfinity) : load(maxima + first),
                           rowMax + first);
    __builtin_masked_store(present, isEmpty ? Floats(0) : logarithm(sum),
                           logSum + first);
  }
}

template <bool Full>
static bool recomputeRows(const Tile &tile, float *scores, const float *rowMax,
                          const float *logSum) {
  Words seen = 0;
  for (Piece piece : tile.byQueries) {
    for (int64_t row = piece.queries.begin; row < piece.queries.end; ++row) {
      float *weights = scores + row * kPitch;
      Floats maximum = max(Floats(kLowest), Floats(rowMax[row]));
      Floats offset = Floats(logSum[row]) * -kLog2E;
      uint64_t kept = tile.kept[row];
      forEachColumn<Full>(piece.keys, [&](int64_t column) {
        Floats weight = powerOfTwo(
            fma(load(weights + column) - maximum, Floats(kLog2E), offset));
        if constexpr (!Full)
          weight = choose(kept >> column, weight, 0);
        seen |= __builtin_bit_cast(Words, weight);
        store(weights + column, weight);
      });
    }
  }
  return any(seen != 0);
}

bool recomputeWeights(const Tile &tile, float *scores, const float *rowMax,
                      const float *logSum) {
  auto *run = tile.isFull ? recomputeRows<true> : recomputeRows<false>;
  return run(tile, scores, rowMax, logSum);
}

template <bool Full, bool Drops>
static void differentiateRows(const Tile &tile, float *weights, float *grads,
                              const float *deltas, Draws draws) {
  for (Piece piece : tile.byQueries) {
    for (int64_t row = piece.queries.begin; row < piece.queries.end; ++row) {
      float delta = deltas[row];
      uint32_t query = Drops ? draws.queries[row] : 0;
      uint64_t kept = tile.kept[row];
      forEachColumn<Full>(piece.keys, [&](int64_t column) {
        int64_t offset = row * kPitch + column;
        Floats weight = load(weights + offset), grad = load(grads + offset);
        if constexpr (Drops) {
          auto lanes = survives(draws, query, column);
          grad = lanes ? grad : Floats(0);
          store(weights + offset, lanes ? weight : Floats(0));
        }
        grad = weight * (grad - delta);
        store(grads + offset, Full ? grad : choose(kept >> column, grad, 0));
      });
    }
  }
}

void differentiateSoftmax(const Tile &tile, float *weights, float *grads,
                          const float *deltas, Draws draws) {
  auto *run = draws.threshold ? tile.isFull ? differentiateRows<true, true>
                                            : differentiateRows<false, true>
              : tile.isFull   ? differentiateRows<true, false>
                              : differentiateRows<false, false>;
  run(tile, weights, grads, deltas, draws);
}

} // namespace shiplap::cpu
