#include "lowering/kernels/attention/cpu/library/Multiply.h"

#include "lowering/kernels/attention/cpu/library/Pairs.h"

namespace shiplap::cpu {
namespace {

/// The widest block of a result is six rows of this many vectors. With the
/// vectors of one row of `rhs` and a broadcast, that is 15 of AVX2's 16
/// registers, and 29 of AVX-512's 32.
constexpr int kBlockVectors = kLanes == 8 ? 2 : 4;
/// Enough for each block to ask for, if the next rows are to arrive in time.
constexpr int64_t kPrefetchBytes = kLanes == 8 ? 128 : 384;

/// What becomes of the result's old values.
enum class Old { Dropped, Added, Scaled };

/// result = lhs x rhs + old values. All rows lie kPitch apart. Rows are rounded
/// up to 4 and columns to whole vectors, into the panels' padding.
struct Product {
  float *result;
  const float *lhs, *rhs;
  int64_t rows, columns, depth;
  Old old;
  const float *factors = nullptr;
  /// For operands in pairs, what the sums are multiplied by.
  float scale = 1;
};

} // namespace

template <bool Transposed, bool Paired, int BlockRows, int Vectors>
SHIPLAP_INLINE static void multiplyBlock(const Product &p, int64_t row,
                                         int64_t column) {
  constexpr int64_t kRowStep = Transposed ? 1 : kPitch;
  constexpr int64_t kDepthStep = Transposed ? kPitch : 1;
  auto forEachSum = [](auto visit) {
#pragma unroll
    for (int r = 0; r < BlockRows; ++r) {
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
        [[clang::always_inline]] visit(r, v);
      }
    }
  };

  Floats sums[BlockRows][Vectors] = {};
  const float *lhs = p.lhs + row * kRowStep, *rhs = p.rhs + column;
  __builtin_assume(p.depth > 0);
#pragma unroll 4
  for (int64_t i = 0; i < p.depth; ++i, lhs += kDepthStep, rhs += kPitch) {
    [[clang::always_inline]] forEachSum([&](int r, int v) {
      Floats a = lhs[r * kRowStep], b = load(rhs + v * kLanes);
      sums[r][v] = Paired ? addPairs(a, b, sums[r][v]) : fma(a, b, sums[r][v]);
    });
  }
  if constexpr (Paired) {
    [[clang::always_inline]] forEachSum(
        [&](int r, int v) { sums[r][v] *= p.scale; });
  }

  // Adding a tile's sum to the total, rather than each term, loses less.
  float *result = p.result + row * kPitch + column;
  auto at = [&](int r, int v) { return result + r * kPitch + v * kLanes; };
  if (p.old == Old::Added) {
    [[clang::always_inline]] forEachSum(
        [&](int r, int v) { sums[r][v] += load(at(r, v)); });
  } else if (p.old == Old::Scaled) {
    [[clang::always_inline]] forEachSum([&](int r, int v) {
      sums[r][v] = fma(load(at(r, v)), Floats(p.factors[row + r]), sums[r][v]);
    });
  }
  [[clang::always_inline]] forEachSum(
      [&](int r, int v) { store(at(r, v), sums[r][v]); });
}

template <bool Transposed, bool Paired, int Vectors>
[[gnu::noinline]] static void multiplyStrip(const Product &__restrict p,
                                            int64_t column,
                                            Prefetcher &prefetcher) {
  // Narrower blocks are taller, so that enough sums are in flight.
  constexpr int kRows = Vectors == kBlockVectors ? 6 : 8;
  int64_t row = 0, rows = roundUp(p.rows, 4);
  // What is left for the blocks of four must be a multiple of four.
  for (; rows - row >= kRows && rows - row != kRows + 2; row += kRows) {
    prefetcher.advance(kPrefetchBytes);
    multiplyBlock<Transposed, Paired, kRows, Vectors>(p, row, column);
  }
  for (; row < rows; row += 4)
    multiplyBlock<Transposed, Paired, 4, Vectors>(p, row, column);
}

/// Covers the columns from `column` on with the widest strips that fit.
template <bool Transposed, bool Paired, int Vectors = kBlockVectors>
SHIPLAP_INLINE static void
multiplyStrips(const Product &p, Prefetcher &prefetcher, int64_t column = 0) {
  for (; column + (Vectors - 1) * kLanes < p.columns;
       column += Vectors * kLanes)
    multiplyStrip<Transposed, Paired, Vectors>(p, column, prefetcher);
  if constexpr (Vectors > 1)
    multiplyStrips<Transposed, Paired, Vectors - 1>(p, prefetcher, column);
}

template <bool Transposed>
static void multiply(Product p, Arithmetic arithmetic, Prefetcher &prefetcher) {
  if (!kHasPairs || !arithmetic.inBf16)
    return multiplyStrips<Transposed, false>(p, prefetcher);
  p.depth = (p.depth + 1) / 2;
  p.scale = arithmetic.scale;
  multiplyStrips<Transposed, kHasPairs>(p, prefetcher);
}

void pairAsLhs(float *to, const float *from, int64_t rows, int64_t columns) {
  for (int64_t first = 0; kHasPairs && first < columns;
       first += kTile, to += kBlock, from += kBlock)
    pairColumns(to, from, rows, min(kTile, columns - first));
}

void pairAsRhs(float *to, const float *from, int64_t rows, int64_t columns) {
  // A panel has several blocks in one direction at most.
  for (int64_t first = 0; kHasPairs && first < max(rows, columns);
       first += kTile, to += kBlock, from += kBlock)
    pairRows(to, from, rows > kTile ? min(kTile, rows - first) : rows,
             columns > kTile ? min(kTile, columns - first) : columns);
}

bool prefersBf16(Element element) {
  return kHasPairs && element == Element::BF16 && pairsAreFaster();
}

void multiplyPairs(const Tile &tile, float *pairs, const float *rows,
                   const float *columns, int64_t width, Arithmetic arithmetic,
                   Prefetcher &prefetcher) {
  for (int64_t first = 0; first < width;
       first += kTile, rows += kBlock, columns += kBlock)
    for (const Piece &piece : tile.byQueries)
      multiply<false>(
          {pairs + piece.getOffset(), rows + piece.queries.begin * kPitch,
           columns + piece.keys.begin, piece.queries.size(), piece.keys.size(),
           min(kTile, width - first), first ? Old::Added : Old::Dropped},
          arithmetic, prefetcher);
}

void sumOverKeys(const Tile &tile, float *sums, const float *factors,
                 const float *pairs, const float *keyRows, int64_t width,
                 Arithmetic arithmetic, Prefetcher &prefetcher) {
  alignas(64) float narrowed[kBlock];
  for (const Piece &piece : tile.byQueries) {
    const float *lhs = pairs + piece.getOffset();
    const float *rhs =
        keyRows + (piece.keys.begin >> arithmetic.inBf16) * kPitch;
    if (arithmetic.inBf16) {
      pairAsLhs(narrowed, lhs, piece.queries.size(), piece.keys.size());
      lhs = narrowed;
    }
    for (int64_t first = 0, block = 0; first < width;
         first += kTile, block += kBlock)
      multiply<false>({sums + block + piece.queries.begin * kPitch, lhs,
                       rhs + block, piece.queries.size(),
                       min(kTile, width - first), piece.keys.size(),
                       factors ? Old::Scaled : Old::Added,
                       factors ? factors + piece.queries.begin : nullptr},
                      arithmetic, prefetcher);
  }
}

void sumOverNonzeroKeys(const Tile &tile, float *sums, const float *factors,
                        const float *pairs, const float *keyRows,
                        int64_t width) {
  for (const Piece &piece : tile.byQueries)
    for (int64_t q = piece.queries.begin; q < piece.queries.end; ++q)
      for (int64_t column = 0; column < width; column += kLanes) {
        int64_t offset = column / kTile * kBlock + column % kTile;
        Floats sum = 0;
        for (int64_t k = piece.keys.begin; k < piece.keys.end; ++k)
          if (float weight = pairs[q * kPitch + k]; weight != 0)
            sum = fma(Floats(weight), load(keyRows + k * kPitch + offset), sum);
        float *old = sums + q * kPitch + offset;
        store(old, factors[q] == 0 ? sum : load(old) * factors[q] + sum);
      }
}

void sumOverQueries(const Tile &tile, float *sums, const float *pairs,
                    const float *queryRows, int64_t width,
                    Arithmetic arithmetic, Prefetcher &prefetcher) {
  alignas(64) float narrowed[kBlock / 2];
  for (const Piece &piece : tile.byKeys) {
    const float *lhs = pairs + piece.getOffset();
    const float *rhs =
        queryRows + (piece.queries.begin >> arithmetic.inBf16) * kPitch;
    if (arithmetic.inBf16) {
      pairAsRhs(narrowed, lhs, piece.queries.size(), piece.keys.size());
      lhs = narrowed;
    }
    for (int64_t first = 0, block = 0; first < width;
         first += kTile, block += kBlock)
      multiply<true>({sums + block + piece.keys.begin * kPitch, lhs,
                      rhs + block, piece.keys.size(), min(kTile, width - first),
                      piece.queries.size(), Old::Added},
                     arithmetic, prefetcher);
  }
}

} // namespace shiplap::cpu
