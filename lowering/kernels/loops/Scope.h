// Emits a nest's nodes and stores at one point of a kernel's code.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_SCOPE_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_SCOPE_H

#include "lowering/kernels/loops/Entry.h"

#include <map>

namespace shiplap::loops {

/// The loops that have been entered, and the values that have been computed.
/// The body of a loop or a branch works on a copy.
class Scope {
public:
  Scope(Entry &entry, const LoopNest &nest)
      : entry(&entry), nest(&nest), positions(nest.loops.size()),
        values(nest.nodes.size()) {}

  void enter(unsigned loop, emit::Expr position);
  /// From here on each value has a lane for each of `lanes` steps of the loop.
  /// Only those in `mask` count, and lane 0 is always among them.
  void enterLanes(unsigned loop, emit::Expr first, unsigned lanes,
                  LaneValue mask = {});
  /// The same, where the lanes take `steps` steps of the loop, or as many as
  /// fit, and all of the next loop for each. That one's size divides `lanes`.
  void enterFoldedLanes(unsigned loop, emit::Expr first, unsigned lanes,
                        emit::Expr steps);
  /// On a GPU: lane 0 lies where `anchor` is a multiple of the lanes, rather
  /// than where its own position is.
  void alignTo(const Linear *anchor) { this->anchor = anchor; }
  emit::Expr getPosition(unsigned loop) const { return positions[loop]; }
  /// How many steps a loop takes here.
  emit::Expr getExtent(unsigned loop) const;
  LaneValue getMask() const { return mask; }
  ScalarEmitter getEmitter() const;

  void define(NodeId id, LaneValue value) { values[id] = value; }
  /// Has a node fetched, rather than computed, wherever it is needed.
  void redirect(NodeId id, std::function<LaneValue(const Scope &)> fetch) {
    redirections[id] = std::move(fetch);
  }
  /// Computes as much of what `roots` need as the loops entered allow.
  void compute(llvm::ArrayRef<NodeId> roots);
  /// A node's value, once computed.
  LaneValue get(NodeId id) const { return values[id]; }
  /// The same, with a lane for each step even if all are equal.
  emit::Expr getLanes(NodeId id) const;
  /// A reduction's result, from the combination of all its steps.
  LaneValue finishReduction(NodeId id, emit::Expr total) const;

  LaneValue evaluate(const Linear &linear) const;
  LaneValue load(Buffer buffer, const Linear &position, mlir::Type type) const;
  /// The store's inputs must have been computed. With `atomic`, other threads
  /// may add to the same elements.
  void store(const Store &store, bool atomic = false) const;
  /// Where a column sum's running total lies, for one part of the rows.
  LaneValue locateInPart(const Store &sum, emit::Expr part) const;

private:
  LaneValue computeNode(NodeId id) const;
  LaneValue computeScalar(const Node &node) const;
  emit::Expr evaluateFirst(const Linear &linear) const;
  LaneValue loadFolded(const TensorMemory &memory,
                       const Linear &position) const;
  LaneValue getIndex(const Linear &linear) const;
  unsigned getAlignment(Buffer buffer, const Linear &position,
                        mlir::Type type) const;
  void scatter(const Store &store, bool atomic) const;

  Entry *entry;
  const LoopNest *nest;
  LoopSet entered = 0;
  emit::Exprs positions;
  unsigned laneLoop = 0, lanes = 1;
  LaneValue mask;
  /// The lanes of one step of `laneLoop`, and if over 1, the steps that count.
  int64_t fold = 1;
  emit::Expr foldedSteps;
  const Linear *anchor = nullptr;
  std::vector<LaneValue> values;
  std::map<NodeId, std::function<LaneValue(const Scope &)>> redirections;
};

/// A mask of the first `count` lanes, or of all if there are fewer.
LaneValue getFirstLanes(emit::Expr count, unsigned lanes);

/// The most elements, up to `lanes`, of which a position is a multiple wherever
/// that along `laneLoop` is. `anchor` is as in Scope::alignTo.
int64_t countAligned(const Linear &position, unsigned laneLoop, int64_t lanes,
                     const Linear *anchor);

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_SCOPE_H
