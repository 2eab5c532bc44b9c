#include "lowering/kernels/attention/cpu/library/FewQueries.h"

namespace shiplap::cpu {

/// Enough independent sums to hide the latency of a product.
static constexpr int kSums = 8;

/// Of a vector in a panel, from the start of its row.
static int64_t getPanelOffset(uint64_t column) {
  return static_cast<int64_t>(column / kTile * kBlock + column % kTile);
}

/// The dot products of a query with a vector's worth of keys, from `first` on.
SHIPLAP_INLINE static Floats dotKeys(const float *query, const FloatRows &keys,
                                     int64_t first) {
  Floats sums[kLanes] = {};
#pragma unroll
  for (int part = 0; part < kLanes; part += kSums) {
    const float *rows[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      rows[i] = keys.data + min(first + part + i, keys.count - 1) * keys.pitch;
    for (int64_t column = 0; column < keys.width; column += kLanes) {
      Floats own = load(query + getPanelOffset(column));
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        sums[part + i] = fma(own, load(rows[i] + column), sums[part + i]);
    }
  }
  return sumRows(sums);
}

void dotRows(const Tile &tile, float *scores, const float *queries,
             const FloatRows &keys, float scale, Prefetcher &prefetcher) {
  for (Piece piece : tile.byQueries)
    for (int64_t k = piece.keys.begin; k < piece.keys.end; k += kLanes) {
      prefetcher.advance(kLanes * keys.width * int64_t{sizeof(float)});
      for (int64_t q = piece.queries.begin; q < piece.queries.end; ++q)
        store(scores + q * kPitch + k,
              dotKeys(queries + q * kPitch, keys, k) * scale);
    }
}

/// Covers the columns of one row of sums from `column` on. A narrow strip takes
/// several keys at a time.
template <int Vectors = kSums>
static void sumStrips(float *row, float factor, const float *weights,
                      const FloatRows &values, Range keys, int64_t column = 0) {
  constexpr int kKeys = kSums / Vectors;
  for (; column + (Vectors - 1) * kLanes < values.width;
       column += Vectors * kLanes) {
    Floats sums[kKeys][Vectors] = {};
    auto add = [&](int64_t k, Floats(&to)[Vectors]) {
      const float *value = values.data + k * values.pitch + column;
#pragma unroll
      for (int v = 0; v < Vectors; ++v)
        to[v] = fma(Floats(weights[k]), load(value + v * kLanes), to[v]);
    };
    int64_t k = keys.begin;
    for (; k + kKeys <= keys.end; k += kKeys) {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        [[clang::always_inline]] add(k + i, sums[i]);
      }
    }
    for (; k < keys.end; ++k) {
      [[clang::always_inline]] add(k, sums[0]);
    }
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
#pragma unroll
      for (int i = 1; i < kKeys; ++i)
        sums[0][v] += sums[i][v];
      float *old = row + getPanelOffset(column + v * kLanes);
      store(old, fma(load(old), Floats(factor), sums[0][v]));
    }
  }
  if constexpr (Vectors > 1)
    sumStrips<Vectors / 2>(row, factor, weights, values, keys, column);
}

void sumOverRows(const Tile &tile, float *sums, const float *factors,
                 const float *pairs, const FloatRows &values,
                 Prefetcher &prefetcher) {
  prefetcher.advance(kTile * values.width * int64_t{sizeof(float)});
  for (Piece piece : tile.byQueries)
    for (int64_t q = piece.queries.begin; q < piece.queries.end; ++q)
      sumStrips(sums + q * kPitch, factors[q], pairs + q * kPitch, values,
                piece.keys);
}

} // namespace shiplap::cpu
