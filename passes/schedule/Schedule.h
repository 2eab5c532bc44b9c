// Builds a new order for the ops of a block, in which every op still follows
// what it needs.
#ifndef SHIPLAP_PASSES_SCHEDULE_SCHEDULE_H
#define SHIPLAP_PASSES_SCHEDULE_SCHEDULE_H

#include "mlir/IR/Block.h"
#include "mlir/IR/Operation.h"

#include <vector>

namespace shiplap {

/// Ops go by their position in the old order.
class Schedule {
public:
  struct Node {
    mlir::Operation *op;
    /// The producers of what it and its regions read, the readers of what it
    /// overwrites, and for an op that keeps its order, the one before it. A
    /// lap.faulted needs the ops whose faults it must see.
    llvm::SmallVector<int, 4> needs;
    llvm::SmallVector<int, 2> users;
    bool returned = false;
    bool placed = false;
  };

  Schedule(mlir::Block &block,
           llvm::function_ref<bool(mlir::Operation *)> keepsOrder);

  int size() const { return nodes.size(); }
  const Node &operator[](int position) const { return nodes[position]; }
  int getPosition(mlir::Operation *op) const { return positions.at(op); }

  /// What must still be placed for the op at `position`, itself included, in
  /// the old order.
  llvm::SmallVector<int> getMissing(int position) const;
  /// Appends an op, after whatever it still needs.
  void place(int position);
  /// Places the remaining ops, and reorders the block.
  void apply();

private:
  llvm::SmallVector<int> findOpsToWatch() const;

  mlir::Block &block;
  std::vector<Node> nodes;
  llvm::DenseMap<mlir::Operation *, int> positions;
  std::vector<mlir::Operation *> order;
};

/// Whether `op` starts a collective or has any other effect. A wait has none
/// that another op could observe, except through its results.
bool hasOrderedEffect(mlir::Operation *op);

/// The same, but for the gradients' all-reduces, which passes may reorder.
bool keepsOrderBesideGradients(mlir::Operation *op);

/// Marks a training step's updates: the waits on the gradients' group, the ops
/// that follow from those, and the ops that only serve these. No start is one.
/// The answer is empty if the function only returns what it has waited for.
std::vector<bool> findUpdates(const Schedule &schedule);

} // namespace shiplap

#endif // SHIPLAP_PASSES_SCHEDULE_SCHEDULE_H
