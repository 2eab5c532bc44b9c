#include "lowering/pipeline/Passes.h"
#include "passes/analysis/Groups.h"
#include "passes/distributed/Passes.h"
#include "passes/schedule/Passes.h"

namespace shiplap {
#define GEN_PASS_DEF_FORMBUCKETS
#include "lowering/pipeline/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

namespace {
struct FormBuckets : shiplap::impl::FormBucketsBase<FormBuckets> {
  void getDependentDialects(DialectRegistry &registry) const override {
    OpPassManager passes(func::FuncOp::getOperationName());
    buildBucketPlanning(passes);
    passes.getDependentDialects(registry);
  }

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!needsSharding(function) || getGradientStarts(function).empty())
      return;
    if (!function->hasAttr(lap::kMessagesAttr)) {
      OwningOpRef<func::FuncOp> copy = function.clone();
      auto planning = PassManager::on<func::FuncOp>(&getContext());
      buildBucketPlanning(planning);
      if (failed(planning.run(*copy)))
        return signalPassFailure();
      recordMessages(*copy);
      function->setAttr(lap::kMessagesAttr,
                        (*copy)->getAttr(lap::kMessagesAttr));
    }
    OpPassManager following(func::FuncOp::getOperationName());
    following.addPass(createOrderMessages());
    following.addPass(createPlanBuckets());
    if (failed(runPipeline(following, function)))
      signalPassFailure();
  }
};
} // namespace
