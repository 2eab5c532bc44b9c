// Edits of attention's scalar regions that several passes share.
#ifndef SHIPLAP_PASSES_ATTENTION_REGIONS_H
#define SHIPLAP_PASSES_ATTENTION_REGIONS_H

#include "dialects/lap/Lap.h"

namespace shiplap {

/// Gives the empty `region` of `op` a block that takes `scores` f32 values,
/// `indices` index values and the captures.
mlir::Block *addFunctionBlock(lap::AttentionOpInterface op,
                              mlir::Region &region, int scores, int indices);

/// The first value that `region` yields.
inline mlir::Value getYielded(mlir::Region &region) {
  return region.front().getTerminator()->getOperand(0);
}

inline void clear(mlir::Region &region) {
  region.dropAllReferences();
  region.getBlocks().clear();
}

mlir::MutableOperandRange getCapturesMutable(lap::AttentionOpInterface op);

/// Each region gains an argument for it.
void appendCapture(lap::AttentionOpInterface op, mlir::Value tensor);

/// Canonicalises the regions of `op`, and drops repeated and dead code.
void cleanUpRegions(mlir::Operation *op);

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_REGIONS_H
