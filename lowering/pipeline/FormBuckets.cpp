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

/// A reduce-scatter takes whole gradients, so one that the plan cuts into
/// pieces travels in the bucket of its last.
static lap::MessagesAttr withoutPieces(lap::MessagesAttr plan) {
  Builder builder(plan.getContext());
  DenseSet<Attribute> seen;
  SmallVector<Attribute> messages;
  for (Attribute message : llvm::reverse(plan.getList())) {
    auto bucket = dyn_cast<ArrayAttr>(message);
    if (!bucket) {
      messages.push_back(message);
      continue;
    }
    auto names = llvm::filter_to_vector(
        bucket, [&](Attribute name) { return !seen.contains(name); });
    seen.insert_range(names);
    if (!names.empty())
      messages.push_back(builder.getArrayAttr(names));
  }
  std::reverse(messages.begin(), messages.end());
  return builder.getAttr<lap::MessagesAttr>(builder.getArrayAttr(messages));
}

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
    function->setAttr(lap::kMessagesAttr,
                      withoutPieces(function->getAttrOfType<lap::MessagesAttr>(
                          lap::kMessagesAttr)));
    OpPassManager following(func::FuncOp::getOperationName());
    following.addPass(createOrderMessages());
    following.addPass(createPlanBuckets());
    if (failed(runPipeline(following, function)))
      signalPassFailure();
  }
};
} // namespace
