// Scores a tile of keys. Both passes do so here, and so agree bit for bit.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_KEYCOLUMNS_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_KEYCOLUMNS_H

#include "lowering/kernels/attention/cpu/library/FewQueries.h"
#include "lowering/kernels/attention/cpu/library/Multiply.h"

namespace shiplap::cpu {

/// Whether panels hold pairs of bf16 numbers.
inline bool prefersBf16(const Head &head) {
  return !hasFewQueries(head.arguments) && prefersBf16(head.variant.element);
}

class KeyColumns {
public:
  /// The `panel` must last for as long as the keys are scored.
  void pack(const Head &head, const Rows &keys, float *panel) {
    isInPlace = hasFewQueries(head.arguments);
    arithmetic = {prefersBf16(head), head.variant.scale};
    rows = {panel, kPitch, keys.count, keys.width};
    if (isInPlace)
      rows = viewAsFloats(keys, panel);
    else
      packColumns(panel, keys, arithmetic.inBf16 ? 1 : arithmetic.scale);
    if (arithmetic.inBf16)
      pairAsRhs(panel, panel, keys.width, keys.count);
  }

  void score(const Tile &tile, float *scores, const float *queries,
             Prefetcher &prefetcher) const {
    if (isInPlace)
      dotRows(tile, scores, queries, rows, arithmetic.scale, prefetcher);
    else
      multiplyPairs(tile, scores, queries, rows.data, rows.width, arithmetic,
                    prefetcher);
  }

private:
  bool isInPlace;
  Arithmetic arithmetic;
  FloatRows rows;
};

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_KEYCOLUMNS_H
