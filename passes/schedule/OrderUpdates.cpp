#include "passes/analysis/CostModel.h"
#include "passes/analysis/GradientSync.h"
#include "passes/schedule/Passes.h"
#include "passes/schedule/Schedule.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace shiplap {
#define GEN_PASS_DEF_ORDERUPDATES
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

std::vector<bool> shiplap::findUpdates(const Schedule &schedule) {
  std::vector<bool> updates(schedule.size());
  auto isUpdate = [&](int position) -> bool { return updates[position]; };
  bool computes = false;
  for (int position = 0; position < schedule.size(); ++position) {
    Operation *op = schedule[position].op;
    if (auto wait = dyn_cast<lap::WaitOp>(op)) {
      updates[position] = isOnGradientGroup(wait.getFuture().getDefiningOp());
    } else if (!isa<lap::StartOpInterface>(op)) {
      updates[position] = llvm::any_of(schedule[position].needs, isUpdate);
      computes |= updates[position] && !isFree(op);
    }
  }
  if (!computes)
    return {};
  for (int position = schedule.size(); position-- > 0;)
    if (const Schedule::Node &node = schedule[position];
        isMemoryEffectFree(node.op) && !node.users.empty() &&
        llvm::all_of(node.users, isUpdate))
      updates[position] = true;
  return updates;
}

static void orderUpdates(func::FuncOp function) {
  Schedule schedule(function.front(), keepsOrderBesideGradients);
  std::vector<bool> updates = findUpdates(schedule);
  if (updates.empty())
    return;
  // The model's own ops keep their order. For each op, this has one more than
  // the position of the last of those that it needs.
  std::vector<int> anchors(schedule.size());
  std::vector<SmallVector<int, 2>> placed(schedule.size() + 1);
  for (int position = 0; position < schedule.size(); ++position) {
    const Schedule::Node &node = schedule[position];
    for (int need : node.needs)
      anchors[position] = std::max(anchors[position], anchors[need]);
    auto generic = dyn_cast<linalg::GenericOp>(node.op);
    bool isPadding =
        generic && generic.getInputs().empty() && anchors[position] == 0;
    if (updates[position] || isFree(node.op) || isPadding)
      continue;
    if (!isOnGradientGroup(node.op))
      anchors[position] = position + 1;
    placed[anchors[position]].push_back(position);
  }
  for (ArrayRef<int> positions : placed)
    for (int position : positions)
      schedule.place(position);
  schedule.apply();
}

namespace {
struct OrderUpdates : shiplap::impl::OrderUpdatesBase<OrderUpdates> {
  void runOnOperation() override {
    if (getOperation().getBody().hasOneBlock())
      orderUpdates(getOperation());
  }
};
} // namespace
