// The pass that trades time for memory. Passes.td describes it.
#ifndef SHIPLAP_PASSES_MEMORY_PASSES_H
#define SHIPLAP_PASSES_MEMORY_PASSES_H

#include "passes/graph/Passes.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/memory/Passes.h.inc"

/// What -lap-recompute does, for that limit. It gives the peak that it has
/// reached, without kernels' scratch memory and the gaps between buffers. All
/// limits that are out of reach give the same function.
mlir::FailureOr<int64_t> recompute(mlir::func::FuncOp function, int64_t limit);

} // namespace shiplap

#endif // SHIPLAP_PASSES_MEMORY_PASSES_H
