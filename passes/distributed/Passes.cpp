#include "passes/distributed/Passes.h"

namespace shiplap {

#define GEN_PASS_REGISTRATION
#include "passes/distributed/Passes.h.inc"

void buildGradientSyncPipeline(mlir::OpPassManager &passes) {
  passes.addPass(createInsertGradientSync());
  // The passes below take a start's position for the time when it is ready.
  passes.addPass(createOrderUpdates());
  // Pieces are cut while the ops that make a gradient can still be sliced.
  passes.addPass(createSplitGradients());
}

void buildSchedulePipeline(mlir::OpPassManager &passes) {
  // The order decides when gradients are ready, and that decides the buckets.
  passes.addPass(createOrderBackward());
  passes.addPass(createPlanBuckets());
  passes.addPass(createOverlap());
  passes.addPass(createMarkOverlap());
}

void registerDistributedPasses() { registerLapDistributedPasses(); }

} // namespace shiplap
