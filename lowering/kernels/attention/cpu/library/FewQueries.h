// Products for a few queries, as in decoding. Packing a tile of keys would take
// longer than using it, so these read rows where they lie.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_FEWQUERIES_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_FEWQUERIES_H

#include "lowering/kernels/attention/cpu/library/Prefetcher.h"
#include "lowering/kernels/attention/cpu/library/Tile.h"

namespace shiplap::cpu {

inline bool hasFewQueries(const Arguments &arguments) {
  return arguments.queries <= 4;
}

/// scores[q][k] = dot(queries[q], keys[k]) * scale. `queries` is a panel.
void dotRows(const Tile &tile, float *scores, const float *queries,
             const FloatRows &keys, float scale, Prefetcher &prefetcher);

/// As `sumOverKeys`.
void sumOverRows(const Tile &tile, float *sums, const float *factors,
                 const float *pairs, const FloatRows &values,
                 Prefetcher &prefetcher);

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_FEWQUERIES_H
