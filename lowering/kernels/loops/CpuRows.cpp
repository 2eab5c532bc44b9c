// A CPU's reductions whose lanes lie along a row.
#include "lowering/kernels/loops/CpuEmitter.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

CpuEmitter::RowCache CpuEmitter::allocateRowCache() {
  RowCache cache{planRowCache(nest, passes)};
  for (const CachedValue &value : cache.values) {
    cache.rows.emplace_back();
    if (value.home)
      continue;
    cache.pitch = llvm::alignTo(*nest.loops[laneLoop].size.getConstant(),
                                kAccumulators * schedule.lanes);
    cache.rows.back() = entry.allocateLocal(nest.nodes[value.node].type,
                                            cache.pitch * schedule.rowsInBlock);
  }
  return cache;
}

/// Runs one pass over a row, which is at `place` in its block. Gives the lanes
/// of each reduction.
Exprs CpuEmitter::walkRow(Scope &scope, unsigned index, const RowCache &cache,
                          Expr place) {
  const Pass &pass = passes[index];
  auto locate = [this, start = place * cache.pitch](const Scope &step) {
    return LaneValue::consecutive(step.getPosition(laneLoop) + start);
  };
  for (auto [value, row] : llvm::zip_equal(cache.values, cache.rows))
    if (value.pass < index)
      scope.redirect(value.node, [this, value, row, locate](const Scope &step) {
        if (!value.home)
          return step.getEmitter().load(row, locate(step), step.getMask());
        return step.load(value.home->buffer, value.home->position,
                         nest.nodes[value.node].type);
      });

  unsigned lanes = chooseLanes(pass);
  Exprs totals;
  for (NodeId id : pass.reductions)
    totals.push_back(getIdentity(builder, nest.nodes[id].combiner,
                                 getRegisterType(nest.nodes[id].type))
                         .repeat(lanes == 1 ? 0 : lanes));
  auto body = [&](Scope &step, Exprs sums) {
    for (auto [id, sum] : llvm::zip_equal(pass.reductions, sums)) {
      const Node &node = nest.nodes[id];
      Expr next = combine(node.combiner, sum, step.getLanes(node.operands[0]));
      LaneValue mask = step.getMask();
      sum = mask ? select({builder, mask.value}, next, sum) : next;
    }
    emitStores(step, pass);
    if (schedule.prefetchingPass == index)
      prefetch(step, schedule.tiles.size() - 1, schedule.rowsInBlock);
    for (auto [value, row] : llvm::zip_equal(cache.values, cache.rows)) {
      if (value.pass != index)
        continue;
      if (!value.home)
        step.getEmitter().store(row, locate(step), step.get(value.node));
      else if (!llvm::is_contained(pass.stores, value.home))
        step.store({value.home->buffer, value.home->position, value.node});
    }
    return sums;
  };
  scope.compute(pass.inputs);
  return walkReduced(scope, schedule.tiles.size(), {pass.inputs, lanes, body},
                     totals);
}

/// Sums run in registers, and their lanes are combined after each pass.
void CpuEmitter::reduceRow(Scope scope) {
  RowCache cache = allocateRowCache();
  for (auto [index, pass] : llvm::enumerate(passes)) {
    Exprs totals = walkRow(scope, index, cache, int64(builder, 0));
    for (auto [id, total] : llvm::zip_equal(pass.reductions, totals))
      scope.define(id, scope.finishReduction(
                           id, combineLanes(nest.nodes[id].combiner, total)));
  }
  emitStores(scope, epilogue);
}

/// Each pass runs over all of a block's rows before the next one starts. In
/// between, vectors have a lane for each row. A short row alone would mostly
/// wait for its last sum, and for what is computed from that.
void CpuEmitter::reduceRowBlock(const Scope &outer, Expr first) {
  unsigned loop = schedule.tiles.size() - 1, rows = schedule.rowsInBlock;
  Expr count = min(ends[loop] - first, rows);
  Scope across = outer;
  across.enterLanes(loop, first, rows,
                    nest.loops[loop].size.isMultipleOf(rows)
                        ? LaneValue()
                        : getFirstLanes(count, rows));
  auto allocate = [&](NodeId id, int64_t each) {
    return entry.allocateLocal(getRegisterType(nest.nodes[id].type),
                               rows * each);
  };
  auto from = [&](Expr at) { return LaneValue::consecutive(at); };
  RowCache cache = allocateRowCache();
  for (auto [index, pass] : llvm::enumerate(passes)) {
    SmallVector<NodeId> known = nest.getRowResults(pass);
    across.compute(known);
    SmallVector<TensorMemory> results, sums;
    for (NodeId id : known)
      across.getEmitter().store(results.emplace_back(allocate(id, 1)),
                                from(int64(builder, 0)), across.get(id));
    for (NodeId id : pass.reductions)
      sums.push_back(allocate(id, schedule.lanes));

    emitFor(int64(builder, 0), count, 1, [&](Expr place) {
      Scope scope = outer;
      scope.enter(loop, first + place);
      for (auto [id, memory] : llvm::zip_equal(known, results))
        scope.define(id, entry.getEmitter(1).load(memory, {place}));
      Exprs totals = walkRow(scope, index, cache, place);
      for (auto [id, total, memory] :
           llvm::zip_equal(pass.reductions, totals, sums))
        entry.getEmitter(schedule.lanes)
            .store(memory, from(place * schedule.lanes),
                   {foldLanes(nest.nodes[id].combiner, total, schedule.lanes)});
    });
    for (auto [id, memory] : llvm::zip_equal(pass.reductions, sums)) {
      Exprs parts;
      for (int64_t part = 0; part < schedule.lanes; ++part)
        parts.emplace_back(builder,
                           across.getEmitter()
                               .load(memory, from(int64(builder, part * rows)))
                               .value);
      across.define(id, across.finishReduction(
                            id, combineRuns(nest.nodes[id].combiner, parts)));
    }
  }
  emitStores(across, epilogue);
}

} // namespace shiplap::loops
