// The selection of kernels, and the whole pipeline.
#ifndef SHIPLAP_LOWERING_PIPELINE_PASSES_H
#define SHIPLAP_LOWERING_PIPELINE_PASSES_H

#include "lowering/codegen/Target.h"
#include "lowering/pipeline/Trials.h"
#include "lowering/plan/Passes.h"

#include "mlir/Pass/PassManager.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/pipeline/Passes.h.inc"

/// What the program's `lap.target` says, or else this machine's CPU.
mlir::FailureOr<Target> getTarget(mlir::func::FuncOp program);

/// The pass follows the choices in `trials`, and describes the trials there.
std::unique_ptr<mlir::Pass> createSelectKernels(Trials *trials);

/// From a program as it is written to one whose gradients travel in buckets.
/// Nothing is sharded, so it serves only to plan `lap.messages`.
void buildPlanningPipeline(mlir::OpPassManager &module);
/// The second half of that, for a function whose gradients have all-reduces.
void buildBucketPlanning(mlir::OpPassManager &function);

/// From scheduled IR to a plan with the default kernels, which nothing checks.
void buildUncheckedLowering(mlir::OpPassManager &module);

/// A part of the compiler's pipeline, named after what it leaves.
struct Stage {
  llvm::StringRef name;
  std::function<void(mlir::OpPassManager &module)> build;
};

/// From a program as it is written to a plan that is ready to serialise.
std::vector<Stage> getStages(Trials *trials = nullptr);

/// Makes every pass and both pipelines known by name.
void registerAllPasses();

/// Adds the dialects that a program or a plan may hold.
void registerAllDialects(mlir::DialectRegistry &registry);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_PIPELINE_PASSES_H
