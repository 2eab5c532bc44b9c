// Makes a score function cheaper for each of the many pairs that one thread
// holds, whose positions differ by constants.
//
// - The scale, and constants that multiply the score, become one factor.
// - A distance such as k - q becomes a float once for the tile. A pair adds a
//   constant to that, which is exact, and pairs on one diagonal share the sum.
// - In 16-bit attention, a soft cap's tanh is only as exact as the cap needs.
//
// What depends on the head, the row or the column alone LLVM already shares.
// Forward and backward get the same roundings, on which huge scores rely.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_SCOREARITHMETIC_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_SCOREARITHMETIC_H

#include "lowering/kernels/attention/RegionFunctions.h"

namespace shiplap::gpu {

/// The product of a query and a key, and where they lie. The positions are i32.
struct PairValues {
  emit::Expr product;
  emit::Expr firstQuery, queryOffset, firstKey, keyOffset;
};

/// What `emitScoreRegion` leaves for its caller to multiply the score by.
double getScoreUnit(lap::AttentionOpInterface op);

/// Emits the score or the derivative, which is not empty. Its arguments have
/// been bound, and the one at `score` to the scaled product.
mlir::FailureOr<mlir::Value>
emitScoreRegion(RegionFunction &function, mlir::Region &region, unsigned score,
                const PairValues &pair, ScalarEmitter::Hook hook);

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_SCOREARITHMETIC_H
