// What the compiler fills in for each op. The constants fold, and the functions
// are inlined.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_SKELETON_SPECIALIZATION_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_SKELETON_SPECIALIZATION_H

#include "lowering/kernels/attention/cpu/library/Library.h"

namespace shiplap::cpu {
extern "C" {

// Most of these are the fields of a Variant.
extern const Element shiplap_element;
extern const int64_t shiplap_width, shiplap_value_width;
extern const float shiplap_scale, shiplap_kept_scale;
extern const uint32_t shiplap_block_queries, shiplap_block_keys;
extern const uint32_t shiplap_dropout_threshold;
/// Dropout's threshold follows the seed in memory instead.
extern const bool shiplap_reads_rate;
/// A dropout::Part follows that.
extern const bool shiplap_reads_part;
extern const bool shiplap_has_score, shiplap_has_mask, shiplap_has_derivative;
extern const bool shiplap_mask_reads_head, shiplap_mask_reads_query;
extern const bool shiplap_derivative_reads_score;
extern const int64_t shiplap_learned, shiplap_row_sums;

// The next three take one query, and the keys from `k` on in their lanes. Bit i
// of `active` says whether lane i counts: no other faults or accumulates.

/// A bit for each lane that the mask keeps.
uint32_t shiplap_mask(const int64_t *environment, int32_t *fault, int64_t b,
                      int64_t h, int64_t q, int64_t k, uint32_t active);
Floats shiplap_score(const int64_t *environment, int32_t *fault, int64_t b,
                     int64_t h, int64_t q, int64_t k, uint32_t active,
                     Floats score);
/// Adds to `gradients`, one for each learned capture. Where all keys of a row
/// add to one element, it adds to one of the `shiplap_row_sums` vectors at
/// `sums` instead, and notes the element's address, or null, in `addresses`.
Floats shiplap_derivative(const int64_t *environment, int32_t *fault, int64_t b,
                          int64_t h, int64_t q, int64_t k, uint32_t active,
                          Floats score, Floats grad, float *const *gradients,
                          Floats *sums, float **addresses);

/// Bit 0: the mask may keep some pair. Bit 1: it surely keeps all.
uint32_t shiplap_tiles(const int64_t *environment, int32_t *fault, int64_t b,
                       int64_t h, int64_t firstQuery, int64_t lastQuery,
                       int64_t firstKey, int64_t lastKey);
}
} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_SKELETON_SPECIALIZATION_H
