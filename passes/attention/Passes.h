// The passes on attention's regions. Passes.td describes them.
#ifndef SHIPLAP_PASSES_ATTENTION_PASSES_H
#define SHIPLAP_PASSES_ATTENTION_PASSES_H

#include "mlir/Pass/Pass.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/attention/Passes.h.inc"

/// What -lap-find-attention-masks does.
void findAttentionMasks(mlir::Operation *function);

/// What -lap-simplify-attention does.
void simplifyAttention(mlir::Operation *function);

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_PASSES_H
