// Computes a dense mask where it is read, so that it is never stored.
#ifndef SHIPLAP_PASSES_ATTENTION_INLINEMASKS_H
#define SHIPLAP_PASSES_ATTENTION_INLINEMASKS_H

#include "dialects/lap/Lap.h"

namespace shiplap {

/// It acts on each capture of queries x keys that is a pointwise function of
/// positions and of smaller tensors of integers. Attention captures those
/// instead, and the ops that make its block map read them too.
void inlineMasks(mlir::Operation *function);

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_INLINEMASKS_H
