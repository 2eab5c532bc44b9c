// The passes on attention's regions. Passes.td describes them.
#ifndef SHIPLAP_PASSES_ATTENTION_PASSES_H
#define SHIPLAP_PASSES_ATTENTION_PASSES_H

#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace shiplap {

#define GEN_PASS_DECL
#include "passes/attention/Passes.h.inc"

/// Makes attention ready for the kernel emitters. `passes` runs on func.func.
void buildAttentionPipeline(mlir::OpPassManager &passes);
void registerAttentionPasses();

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_PASSES_H
