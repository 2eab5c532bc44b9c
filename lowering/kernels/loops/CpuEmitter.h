// Emits a nest as a function over a range of tasks.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_CPUEMITTER_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_CPUEMITTER_H

#include "lowering/kernels/loops/CpuRowCache.h"
#include "lowering/kernels/loops/CpuSchedule.h"
#include "lowering/kernels/loops/Scope.h"

namespace shiplap::loops {

/// Enough independent sums to hide the latency of an addition.
inline constexpr unsigned kAccumulators = 4;

class CpuEmitter {
public:
  CpuEmitter(const LoopNest &nest, const CpuSchedule &schedule,
             KernelDraft &draft)
      : nest(nest), schedule(schedule), entry(draft), builder(entry.builder),
        passes(nest.getPasses()), epilogue(nest.getEpilogue()),
        laneLoop(schedule.laneLoop), begins(nest.loops.size()),
        ends(nest.loops.size()) {}
  void run();

private:
  /// The innermost code, which takes and gives the values carried.
  using Body = llvm::function_ref<emit::Exprs(Scope &, const emit::Exprs &)>;
  /// How to walk the loop that has the lanes.
  struct Walk {
    llvm::ArrayRef<NodeId> inputs;
    unsigned lanes;
    Body body;
  };

  struct RowCache {
    llvm::SmallVector<CachedValue> values;
    /// For each that has no home: its rows, which lie `pitch` elements apart.
    llvm::SmallVector<TensorMemory> rows;
    int64_t pitch = 0;
  };

  Size countTiles(unsigned loop) const {
    return nest.loops[loop].size.ceilDiv(schedule.tiles[loop]);
  }
  unsigned getStepCost(llvm::ArrayRef<NodeId> inputs) const;
  bool gathers(llvm::ArrayRef<NodeId> inputs) const;
  unsigned chooseLanes(const Pass &pass) const;
  void findTile(emit::Expr task);
  emit::Exprs walkLanes(const Scope &outer, const Walk &walk,
                        const emit::Exprs &initial);
  emit::Exprs walkReduced(Scope scope, unsigned loop, const Walk &walk,
                          const emit::Exprs &initial);
  void walkKept(Scope scope, unsigned loop);
  void walkOwnedRows();

  LaneValue getOffsetInTile(const Scope &scope) const;
  void clearColumnSums();
  void emitStores(Scope &scope, const Pass &pass);
  void prefetch(const Scope &step, unsigned loop, int64_t steps);
  void reduceColumns(Scope scope);

  // CpuRows.cpp
  RowCache allocateRowCache();
  emit::Exprs walkRow(Scope &scope, unsigned index, const RowCache &cache,
                      emit::Expr place);
  void reduceRow(Scope scope);
  void reduceRowBlock(const Scope &outer, emit::Expr first);

  // CpuColumns.cpp
  void keepColumnResults(Scope &scope, const Pass &pass);
  void walkColumns(Scope &scope, const Pass &pass);

  // CpuTranspose.cpp
  void transposeLoads(Scope &scope);
  void transposeBlock(const Scope &outer, const Node &load,
                      const TensorMemory &tile, emit::Expr row,
                      emit::Expr column);

  const LoopNest &nest;
  const CpuSchedule &schedule;
  Entry entry;
  mlir::OpBuilder &builder;
  llvm::SmallVector<Pass> passes;
  Pass epilogue;
  unsigned laneLoop;
  /// The task's range of each loop.
  emit::Exprs begins, ends;
  emit::Expr currentTask;
  /// The range of kRowOwners whose rows this thread writes.
  emit::Expr firstOwner, endOwner;
};

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_CPUEMITTER_H
