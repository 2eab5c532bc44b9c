// The order of the passes, and the reason for it.
#include "dialects/lap/Splittable.h"
#include "lowering/codegen/LowerToLLVM.h"
#include "lowering/pipeline/Passes.h"
#include "passes/attention/Passes.h"
#include "passes/distributed/Passes.h"
#include "passes/layout/Passes.h"
#include "passes/memory/Passes.h"
#include "passes/schedule/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace shiplap;

/// Decides what is computed, and gives each gradient its all-reduce.
static void buildGraphPasses(OpPassManager &function) {
  // It verifies its input first, while errors still point at the user's ops.
  function.addPass(createSimplify());
  // Whatever follows then works on one microbatch.
  function.addPass(createSplitBatch());
  // And on one rank's tokens. A collective would have stopped the pass above.
  function.addPass(createSplitSequence());
  function.addPass(createDistributeAttention());
  // Before rows are split, so that all chunks share one padded weight.
  function.addPass(createPadMatmuls());
  function.addPass(createSplitRows());
  // After a tied embedding's terms have become one scatter, and after the
  // passes that need plain matmuls.
  function.addPass(createFoldScaledSums());
  // It adds masks and ops, which the next pass simplifies like any others.
  function.addPass(createFindAttentionMasks());
  // Before layouts: captures that no region reads go, and their producers too.
  function.addPass(createSimplifyAttention());
  // After that there is less to differentiate: masking has left the score.
  function.addPass(createDifferentiateAttention());
  // Before layouts and fusion, so that a gradient's producer writes into its
  // bucket, and no kernel grows past the point where a gradient is ready.
  function.addPass(createInsertGradientSync());
  // The passes below take a start's position for the time when it is ready.
  function.addPass(createOrderUpdates());
}

void shiplap::buildBucketPlanning(OpPassManager &function) {
  // Pieces are cut while the ops that make a gradient can still be sliced.
  function.addPass(createSplitGradients());
  // Before fusion, which depends on sizes and so differs between ranks.
  function.addPass(createOrderMessages());
  // After gradients are cut into pieces, which looks for plain shapes.
  function.addPass(createAbsorbReshapes());
  function.addPass(createSinkConcats());
  // Those passes make views, and a kernel loads equal operands only once.
  function.addPass(createCSEPass());
  // Before fusion, so that the copies which it adds can fuse.
  function.addPass(createFoldLayouts());
  function.addPass(createFuse());
  // Now each op is one launch, which the cost model can price. The order
  // decides when gradients are ready, and that decides the buckets.
  function.addPass(createOrderBackward());
  // Buckets get the time on the link that the keys leave.
  function.addPass(createFetchEarly());
  function.addPass(createPlanBuckets());
}

void shiplap::buildPlanningPipeline(OpPassManager &module) {
  OpPassManager &function = module.nest<func::FuncOp>();
  buildGraphPasses(function);
  buildBucketPlanning(function);
  // It keeps the order of collectives, but the modelled time depends on it.
  function.addPass(createOverlap());
}

static void buildSchedulingPipeline(OpPassManager &module) {
  OpPassManager &function = module.nest<func::FuncOp>();
  buildGraphPasses(function);
  // Sharded buckets are packed before fusion, so that no copy stands alone.
  function.addPass(createFormBuckets());
  function.addPass(createShard());
  function.addPass(createSplitGathers());
  buildBucketPlanning(function);
  function.addPass(createOverlap());
  // Once kernels and their order are fixed, so that it sees the real lives of
  // buffers, and no rank's limit can change the order of collectives.
  module.addPass(createFitMemory());
  module.addNestedPass<func::FuncOp>(createMarkOverlap());
}

static void buildLayoutPipeline(OpPassManager &module) {
  module.addNestedPass<func::FuncOp>(createAssignLayouts());
}

static void buildPlanPipeline(OpPassManager &module) {
  module.addPass(createLapToPlan());
}

static void buildKernelPipeline(OpPassManager &module, Trials *trials) {
  module.addPass(createSelectKernels(trials));
  // Last, so that they see every command that the module will have.
  module.addNestedPass<func::FuncOp>(createVerifyMessages());
  module.addNestedPass<func::FuncOp>(createVerifyHazards());
  // A choice of kernels must not change what is recomputed, or the trials would
  // get other numbers. Whoever chooses reads the memory from the report.
  if (!trials || (trials->choices.empty() && !trials->preferred))
    module.addNestedPass<func::FuncOp>(createVerifyMemory());
}

void shiplap::buildUncheckedLowering(OpPassManager &module) {
  module.addNestedPass<func::FuncOp>(createMarkOverlap());
  buildLayoutPipeline(module);
  buildPlanPipeline(module);
  module.addPass(createSelectKernels());
}

std::vector<Stage> shiplap::getStages(Trials *trials) {
  return {{"scheduled", buildSchedulingPipeline},
          {"layouts", buildLayoutPipeline},
          {"plan", buildPlanPipeline},
          {"kernels", [=](OpPassManager &module) {
             buildKernelPipeline(module, trials);
           }}};
}

namespace {
/// Those of -lap-configure.
struct Options : PassPipelineOptions<Options> {
  Option<std::string> latency{
      *this, "latency", llvm::cl::desc("The seconds of an empty all-reduce")};
  Option<std::string> bandwidth{
      *this, "bandwidth",
      llvm::cl::desc("The bytes a second of a large all-reduce")};
  Option<int64_t> bucketCap{*this, "bucket-cap",
                            llvm::cl::desc("The most bytes in a bucket")};
  Option<std::string> target{
      *this, "target", llvm::cl::desc("The machine to generate code for")};
  Option<std::string> memoryLimit{
      *this, "memory-limit",
      llvm::cl::desc("The most bytes that a run may take")};
};
} // namespace

/// Adds the first `count` stages.
static void buildConfigured(OpPassManager &module, const Options &options,
                            size_t count) {
  module.addNestedPass<func::FuncOp>(
      createConfigure({options.latency, options.bandwidth, options.bucketCap,
                       options.target, options.memoryLimit}));
  std::vector<Stage> stages = getStages();
  for (const Stage &stage : ArrayRef(stages).take_front(count))
    stage.build(module);
}

void shiplap::registerAllPasses() {
  registerCSEPass();
  registerGraphPasses();
  registerAttentionPasses();
  registerDistributedPasses();
  registerLayoutPasses();
  registerSchedulePasses();
  registerMemoryPasses();
  registerPlanPasses();
  registerPipelinePasses();
  registerCanonicalizerPass();
  PassPipelineRegistration<Options>(
      "lap-schedule", "All passes from a program to scheduled lap IR",
      [](OpPassManager &module, const Options &options) {
        buildConfigured(module, options, 1);
      });
  PassPipelineRegistration<Options>(
      "lap-compile", "All passes from a program to a checked plan",
      [](OpPassManager &module, const Options &options) {
        buildConfigured(module, options, getStages().size());
      });
}

void shiplap::registerAllDialects(DialectRegistry &registry) {
  registry.insert<lap::LapDialect, plan::PlanDialect, arith::ArithDialect,
                  func::FuncDialect, linalg::LinalgDialect, math::MathDialect,
                  tensor::TensorDialect>();
  lap::registerSplittableModels(registry);
  registerKernelDialects(registry);
}
