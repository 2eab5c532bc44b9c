// Matrix products of panels, over the part of a tile that holds kept pairs.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_MULTIPLY_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_MULTIPLY_H

#include "lowering/kernels/attention/cpu/library/Prefetcher.h"
#include "lowering/kernels/attention/cpu/library/Tile.h"

namespace shiplap::cpu {

/// How panels are multiplied. A tile's scores and all sums are always f32.
struct Arithmetic {
  /// 1 if the other panels hold pairs of bf16 numbers, which are multiplied two
  /// at a time. It is not a bool, whose padding clang 22 lets spill into the
  /// next field when the struct is passed in registers.
  int32_t inBf16;
  /// What a product of pairs is multiplied by. A panel of f32 is packed with
  /// that factor instead, whereas bf16 would round it.
  float scale = 1;
};

// These turn a panel of f32 into one of pairs, perhaps in place: for the `rows`
// of `multiplyPairs`, and for any other operand.
void pairAsLhs(float *to, const float *from, int64_t rows, int64_t columns);
void pairAsRhs(float *to, const float *from, int64_t rows, int64_t columns);

/// Whether pairs are right for the element, and faster on this processor.
bool prefersBf16(Element element);

/// pairs[q][k] = dot(rows[q], columns[.][k]). The order of each sum is fixed,
/// so the backward pass recomputes the forward's scores bit for bit.
void multiplyPairs(const Tile &tile, float *pairs, const float *rows,
                   const float *columns, int64_t width, Arithmetic arithmetic,
                   Prefetcher &prefetcher);

/// sums[q] += pairs[q][k] * keyRows[k], for all k. If there are `factors`,
/// sums[q] is first multiplied by factors[q].
void sumOverKeys(const Tile &tile, float *sums, const float *factors,
                 const float *pairs, const float *keyRows, int64_t width,
                 Arithmetic arithmetic, Prefetcher &prefetcher);

/// The same in f32, but a zero in `pairs` or `factors` gives zero whatever it
/// meets. It is several times slower.
void sumOverNonzeroKeys(const Tile &tile, float *sums, const float *factors,
                        const float *pairs, const float *keyRows,
                        int64_t width);

/// sums[k] += pairs[q][k] * queryRows[q], for all q
void sumOverQueries(const Tile &tile, float *sums, const float *pairs,
                    const float *queryRows, int64_t width,
                    Arithmetic arithmetic, Prefetcher &prefetcher);

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_MULTIPLY_H
