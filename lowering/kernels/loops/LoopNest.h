// A kernel as loops around a graph of scalar values. Views are gone: they have
// become the strides of its loads and stores.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_LOOPNEST_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_LOOPNEST_H

#include "lowering/kernels/Kernel.h"
#include "lowering/kernels/loops/Combiner.h"

namespace shiplap::loops {

using NodeId = unsigned;
/// A bit for each loop.
using LoopSet = uint32_t;
inline LoopSet only(unsigned loop) { return LoopSet(1) << loop; }

struct Loop {
  Size size;
  /// Its steps add to one result, or in a scatter may write one element.
  bool reduced = false;
};

/// `offset`, plus each loop's position times its stride.
struct Linear {
  Size offset;
  Sizes strides;

  LoopSet getLoops() const;
  /// Whether it is scattered along the loop `fast`, but dense along `across`.
  bool isTransposed(unsigned fast, unsigned across) const {
    return strides[across] == 1 && strides[fast] != 0 && strides[fast] != 1;
  }
  bool operator==(const Linear &) const = default;
};

Linear operator+(Linear sum, const Linear &other);
Linear operator*(Linear product, const Size &factor);

/// One of the request's tensors, or of the kernel's scratch buffers.
struct Buffer {
  unsigned index = 0;
  bool isScratch = false;
  bool operator==(const Buffer &) const = default;
};

struct Node {
  enum class Kind {
    /// The element of `buffer` at `position`.
    Load,
    /// The value of `position`.
    Index,
    /// What the op that defines `source` gives for `operands`.
    Scalar,
    /// `initial`, if any, combined with the operand over the reduced loops.
    Reduce
  };
  Kind kind;
  mlir::Type type;
  /// They come earlier in the nest.
  llvm::SmallVector<NodeId, 3> operands;
  Buffer buffer;
  Linear position;
  mlir::Value source;
  Combiner combiner = Combiner::Add;
  mlir::TypedAttr initial;

  /// The loops on whose position the value depends.
  LoopSet loops = 0;
  /// How many passes over the reduced loops must end before it is known.
  unsigned passes = 0;

  /// Whether it reads `buffer` at the indices that its operands give.
  bool isExtract() const;
  bool isTransposedLoad(unsigned fast, unsigned across) const {
    return kind == Kind::Load && position.isTransposed(fast, across);
  }
};

/// A position along one dimension that is computed, and so must be checked.
struct Subscript {
  NodeId index;
  Size size, stride;
};

struct Store {
  Buffer buffer;
  Linear position;
  NodeId value;
  /// It happens at each step of the reduced loops, rather than after them.
  bool everyStep = false;
  /// A scatter adds these to `position`, and may add to what is there.
  llvm::SmallVector<Subscript, 1> subscripts;
  bool accumulates = false;
  /// It is a term of a column sum. The buffer has one row of sums for each part
  /// of the kept loops' steps, and `position` is within such a row.
  bool sumsRows = false;

  llvm::SmallVector<NodeId> getInputs() const;
};

/// One walk over the reduced loops.
struct Pass {
  llvm::SmallVector<NodeId> reductions;
  llvm::SmallVector<const Store *> stores;
  /// The values that those need at each step.
  llvm::SmallVector<NodeId> inputs;
};

struct LoopNest {
  /// Outermost first. After `simplify`, the reduced ones come last.
  llvm::SmallVector<Loop> loops;
  std::vector<Node> nodes;
  llvm::SmallVector<Store> stores;
  llvm::ArrayRef<int64_t> typicalSymbols;

  /// Loop `inner` walks a range of `total` steps a chunk at a time, and loop
  /// `outer` counts the chunks. The last chunk may be short.
  struct Chunks {
    unsigned outer, inner;
    Size total;
  };
  std::optional<Chunks> chunks;
  /// What adds up the parts of the column sums. See `finishColumnSums`.
  std::shared_ptr<const LoopNest> columnTotals;

  /// A value to tune for, which is at least 1.
  int64_t getTypical(const Size &size) const;
  /// The typical number of steps that some loops take together.
  int64_t countSteps(LoopSet set) const;
  LoopSet getReduced() const;
  LoopSet getKept() const { return (only(loops.size()) - 1) & ~getReduced(); }
  bool isScatter() const;
  /// The steps of all the reduced loops.
  Size getRowLength() const;

  /// The positions of the stores, and then of the loads.
  llvm::SmallVector<const Linear *> getAccesses() const;
  llvm::SmallVector<Pass> getPasses() const;
  /// The stores that follow the passes.
  Pass getEpilogue() const;
  /// What `roots` need, in order. The search ends at reductions and at nodes
  /// for which `isLeaf` holds, and takes those too.
  llvm::SmallVector<NodeId>
  getCone(llvm::ArrayRef<NodeId> roots,
          llvm::function_ref<bool(NodeId)> isLeaf = nullptr) const;
  /// What a pass reads that follows from reductions, and is the same at each of
  /// its steps.
  llvm::SmallVector<NodeId> getRowResults(const Pass &pass) const;
  /// Rough instructions for each vector of a node, without its operands.
  unsigned getCost(NodeId id) const;

  /// Orders the loops as memory is ordered, and merges those that it can. It
  /// leaves at least one loop.
  void simplify();
  /// Makes loop `order[i]` the i-th, and drops the loops not named.
  void reorder(llvm::ArrayRef<unsigned> order);
  /// Whether every reduction is independent of the others, and only read once
  /// the reduced loops have ended.
  bool canSplit() const;
  /// Makes this nest reduce each `chunk` steps of `loop` by themselves, into
  /// new scratch of the kernel. A new loop 0 counts the chunks. Gives the nest
  /// that finishes the work.
  LoopNest split(unsigned loop, int64_t chunk, Kernel &kernel);
  /// Gives the kernel scratch for that many parts of each column sum, and gives
  /// the nest that adds them up.
  LoopNest finishColumnSums(const Size &parts, Kernel &kernel) const;

private:
  void forEachLinear(llvm::function_ref<void(Linear &)> visit);
  /// Drops the nodes that no store needs, and sets `loops` and `passes`.
  void analyse();
};

/// The simplified nest of a lap.fusion or a lap.scatter. That of a lap.scan
/// copies the source to the result, and its reduced loop is the one to scan.
mlir::FailureOr<LoopNest> buildNest(const KernelRequest &request);

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_LOOPNEST_H
