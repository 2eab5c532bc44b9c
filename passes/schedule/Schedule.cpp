#include "passes/schedule/Schedule.h"

#include "passes/analysis/CostModel.h"
#include "passes/analysis/GradientSync.h"
#include "passes/layout/InPlaceUpdates.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace shiplap;

bool shiplap::hasOrderedEffect(Operation *op) {
  return !isa<lap::WaitOp>(op) && !isMemoryEffectFree(op);
}

bool shiplap::keepsOrderBesideGradients(Operation *op) {
  return hasOrderedEffect(op) && !isGradientStart(op);
}

Schedule::Schedule(Block &block, function_ref<bool(Operation *)> keepsOrder)
    : block(block) {
  std::optional<int> lastOrdered;
  Overwrites overwrites =
      findOverwrites(cast<func::FuncOp>(block.getParentOp()));
  for (Operation &op : block.without_terminator()) {
    int position = size();
    llvm::SmallSetVector<int, 4> needs;
    op.walk([&](Operation *reader) {
      for (Value operand : reader->getOperands())
        if (auto found = positions.find(operand.getDefiningOp());
            found != positions.end())
          needs.insert(found->second);
    });
    for (Operation *reader : overwrites.lookup(&op))
      needs.insert(getPosition(reader));
    if (isa<lap::FaultedOp>(op))
      needs.insert_range(findOpsToWatch());
    if (keepsOrder(&op)) {
      if (lastOrdered)
        needs.insert(*lastOrdered);
      lastOrdered = position;
    }
    for (int need : needs)
      nodes[need].users.push_back(position);
    nodes.push_back({&op, needs.takeVector()});
    positions[&op] = position;
  }
  for (Value result : block.getTerminator()->getOperands())
    if (Operation *producer = result.getDefiningOp())
      nodes[getPosition(producer)].returned = true;
}

/// What a lap.faulted after the nodes so far must follow. An op that a start
/// needs is left to that start, so that its users stay those of its results.
SmallVector<int> Schedule::findOpsToWatch() const {
  std::vector<bool> isUpdate(size()), isNeeded(size());
  for (auto [position, node] : llvm::enumerate(nodes))
    isUpdate[position] =
        (isa<lap::WaitOp>(node.op) &&
         isOnGradientGroup(node.op->getOperand(0).getDefiningOp())) ||
        llvm::any_of(node.needs,
                     [&](int need) -> bool { return isUpdate[need]; });
  SmallVector<int> watched;
  for (int position = size(); position-- > 0;) {
    const Node &node = nodes[position];
    if (!isNeeded[position] &&
        (isUpdate[position] || isFree(node.op) || isa<lap::WaitOp>(node.op)))
      continue;
    if (!isNeeded[position])
      watched.push_back(position);
    for (int need : node.needs)
      isNeeded[need] = true;
  }
  return watched;
}

SmallVector<int> Schedule::getMissing(int position) const {
  llvm::SetVector<int, SmallVector<int>> missing;
  if (!nodes[position].placed)
    missing.insert(position);
  for (size_t next = 0; next < missing.size(); ++next)
    for (int need : nodes[missing[next]].needs)
      if (!nodes[need].placed)
        missing.insert(need);
  SmallVector<int> sorted = missing.takeVector();
  llvm::sort(sorted);
  return sorted;
}

void Schedule::place(int position) {
  for (int missing : getMissing(position)) {
    nodes[missing].placed = true;
    order.push_back(nodes[missing].op);
  }
}

void Schedule::apply() {
  for (int position = 0; position < size(); ++position)
    place(position);
  for (Operation *op : order)
    op->moveBefore(block.getTerminator());
}
