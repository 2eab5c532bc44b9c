// What the compiler fills in for each launch. The skeleton is optimised only
// afterwards, so the constants may bound loops over arrays of registers.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SPECIALIZATION_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SPECIALIZATION_H

#include "lowering/kernels/tiles/Interface.h"

/// For each loop whose counter indexes registers.
#define UNROLLED_FOR(...) _Pragma("clang loop unroll(full)") for (__VA_ARGS__)

namespace shiplap::gpu {
class CaptureSums;

extern "C" {

// The op.
extern const Precision shiplap_precision;
extern const int shiplap_width, shiplap_value_width;
extern const float shiplap_scale;
/// What `shiplap_score` gives must still be multiplied by this. It is positive.
extern const float shiplap_score_unit;
/// The size of the block map's blocks; 0 if there is none.
extern const int shiplap_block_queries, shiplap_block_keys;
extern const bool shiplap_has_score, shiplap_has_dropout;
/// It has a mask, a block map or a score function.
extern const bool shiplap_drops_pairs;
extern const bool shiplap_has_lse_grad, shiplap_mask_reads_memory;
extern const bool shiplap_derivative_reads_score;
/// The score function only adds to the score.
extern const bool shiplap_derivative_is_identity;
extern const uint32_t shiplap_dropout_threshold;
/// 1 without dropout.
extern const float shiplap_kept_scale;
/// The threshold follows the seed in memory, and those two mean nothing.
extern const bool shiplap_reads_rate;
/// A dropout::Part follows that.
extern const bool shiplap_reads_part;
extern const int shiplap_learned;
/// Each row of the inputs, or results, starts at a multiple of this many bytes.
extern const int shiplap_input_alignment, shiplap_result_alignment;

// The launch.
extern const bool shiplap_is_backward, shiplap_rows_are_keys;
extern const CaptureMode shiplap_capture_mode;
/// How many terms of the derivative are summed along rows.
extern const int shiplap_row_sums;
extern const int shiplap_threads;
/// A block's tile of scores.
extern const int shiplap_rows, shiplap_columns;
/// A warp's share of it at one time: strips of 16 rows, and columns.
extern const int shiplap_strips, shiplap_step;
/// How many tiles of columns shared memory holds.
extern const int shiplap_stages;
/// Results too wide for one warp's registers are cut into slices, each of these
/// widths. The warps that share rows each compute those rows' scores.
extern const int shiplap_slices, shiplap_slice, shiplap_value_slice;
extern const QuerySums shiplap_query_sums;
/// sm_80: the columns of those sums that a warp computes at one time.
extern const int shiplap_query_slice;
/// sm_80: shared memory holds both TF32 parts of each streamed f32 element.
extern const bool shiplap_splits_tiles;
/// sm_90a: blocks take their tasks from a counter.
extern const bool shiplap_draws_tickets;

// The grouped matmul.
extern const bool shiplap_groups_depth;
/// Whether elements that follow each other along the depth lie side by side.
extern const bool shiplap_lhs_runs_deep, shiplap_rhs_runs_deep;

// A pair that is not `active` never faults or accumulates.
int shiplap_mask(const int64_t *environment, int32_t *fault, int b, int h,
                 int q, int k, int active);
/// The pair lies at q + dq and k + dk, where the offsets should be constants.
float shiplap_score(const int64_t *environment, int32_t *fault, int b, int h,
                    int q, int k, int active, float product, int dq, int dk);
/// Calls `accumulate` for each term of a capture's gradient.
float shiplap_derivative(const int64_t *environment, int32_t *fault, int b,
                         int h, int q, int k, int active, float product, int dq,
                         int dk, float grad, CaptureSums *sums, int row);
/// Bit 0: the mask may keep some pair. Bit 1: it surely keeps all.
int shiplap_tiles(const int64_t *environment, int32_t *fault, int b, int h,
                  int firstQuery, int lastQuery, int firstKey, int lastKey);
}

inline bool isHalf() { return shiplap_precision <= Precision::BF16; }
inline int getElementBytes() { return isHalf() ? 2 : 4; }

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SPECIALIZATION_H
