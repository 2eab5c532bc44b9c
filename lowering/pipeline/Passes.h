// The selection of kernels, and the whole pipeline.
#ifndef SHIPLAP_LOWERING_PIPELINE_PASSES_H
#define SHIPLAP_LOWERING_PIPELINE_PASSES_H

#include "lowering/codegen/Target.h"
#include "lowering/plan/Passes.h"

#include "mlir/Pass/PassManager.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/pipeline/Passes.h.inc"

/// What the program's `lap.target` says, or else this machine's CPU.
mlir::FailureOr<Target> getTarget(mlir::func::FuncOp program);

/// From a program as it is written to scheduled lap IR.
void buildSchedulingPipeline(mlir::OpPassManager &module);

/// A part of the compiler's pipeline, named after what it leaves.
struct Stage {
  llvm::StringRef name;
  void (*build)(mlir::OpPassManager &module);
};

/// From a program as it is written to a plan that is ready to serialise.
llvm::ArrayRef<Stage> getStages();

/// Makes every pass and both pipelines known by name.
void registerAllPasses();

/// Adds the dialects that a program or a plan may hold.
void registerAllDialects(mlir::DialectRegistry &registry);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_PIPELINE_PASSES_H
