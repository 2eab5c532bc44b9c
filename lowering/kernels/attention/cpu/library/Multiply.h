// Matrix products of panels, over the part of a tile that holds kept pairs.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_MULTIPLY_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_MULTIPLY_H

#include "lowering/kernels/attention/cpu/library/Prefetcher.h"
#include "lowering/kernels/attention/cpu/library/Tile.h"

namespace shiplap::cpu {

/// How panels are multiplied. They always hold f32.
struct Arithmetic {
  /// Round the operands to bf16, and multiply two of them at a time. It is
  /// not a bool, whose padding clang 22 lets spill into the next field when the
  /// struct is passed in registers.
  int32_t inBf16;
  /// What each operand was multiplied by as it was packed. Dividing by that
  /// first makes the rounding exact.
  float lhsScale = 1, rhsScale = 1;
};

/// Whether that is right for the element, and faster on this processor.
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

/// The same, but a zero in `pairs` or `factors` gives zero whatever it meets.
/// It is several times slower.
void sumOverNonzeroKeys(const Tile &tile, float *sums, const float *factors,
                        const float *pairs, const float *keyRows,
                        int64_t width);

/// sums[k] += pairs[q][k] * queryRows[q], for all q
void sumOverQueries(const Tile &tile, float *sums, const float *pairs,
                    const float *queryRows, int64_t width,
                    Arithmetic arithmetic, Prefetcher &prefetcher);

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_MULTIPLY_H
