#include "passes/analysis/Groups.h"
#include "passes/distributed/Passes.h"
#include "passes/distributed/Stages.h"
#include "passes/graph/Passes.h"

#include "llvm/ADT/SetVector.h"

namespace shiplap {
#define GEN_PASS_DEF_SPLITGATHERS
#include "passes/distributed/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

/// The gather that a result is a view of, if it is one.
static Operation *findGather(Value result) {
  while (auto view = result.getDefiningOp<lap::ViewOpInterface>())
    result = view.getSource();
  auto wait = result.getDefiningOp<lap::WaitOp>();
  Operation *start = wait ? wait.getFuture().getDefiningOp() : nullptr;
  bool gathers =
      isa_and_present<lap::AllGatherStartOp, lap::BroadcastStartOp>(start);
  return gathers && start->hasAttr(lap::kParametersAttr) ? start : nullptr;
}

static void splitGathers(func::FuncOp function, bool keepsGathers) {
  Operation *terminator = function.front().getTerminator();
  BitVector isGathered(function.getNumResults());
  DenseSet<Operation *> gathers;
  for (OpOperand &result : terminator->getOpOperands()) {
    Operation *start = findGather(result.get());
    Value old =
        start ? findOverwritten(function, result.getOperandNumber()) : nullptr;
    if (!old)
      continue;
    isGathered.set(result.getOperandNumber());
    gathers.insert(start);
    if (!keepsGathers)
      result.set(old);
  }
  int64_t messages = 0;
  auto starts = llvm::filter_to_vector(
      function.getOps<lap::StartOpInterface>(),
      [&](Operation *op) { return gathers.contains(op); });
  for (Operation *start : starts) {
    OpOperand &message = start->getOpOperand(0);
    if (isa<BlockArgument>(message.get()))
      continue;
    ++messages;
    if (keepsGathers)
      message.set(appendArgument(function, message.get().getType()));
    else
      appendResult(function, message.get(), {});
  }
  Builder builder(function);
  noteStage(function, "messages", builder.getI64IntegerAttr(messages));
  noteStage(function, "gathers", builder.getI64IntegerAttr(std::ssize(starts)));
  if (keepsGathers) {
    keepOnly(function, isGathered);
  } else {
    eraseDeadOps(function.front());
    for (Operation *start : starts) {
      getWait(start).erase();
      start->erase();
    }
  }
  recordMessages(function);
}

namespace {
struct SplitGathers : shiplap::impl::SplitGathersBase<SplitGathers> {
  void runOnOperation() override {
    if (auto which = cast_if_present<StringAttr>(
            getOperation()->removeAttr(lap::kGathersAttr)))
      splitGathers(getOperation(), which == "alone");
  }
};
} // namespace
