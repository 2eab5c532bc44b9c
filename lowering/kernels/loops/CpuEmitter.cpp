#include "lowering/kernels/loops/CpuEmitter.h"

#include "lowering/kernels/loops/Targets.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

/// A body that costs more hides the latency of a reduction by itself, and
/// hardly notices a mask.
static constexpr unsigned kCheapBodyCost = 16;
/// Interleaving copies a body, which takes time to compile. So the nest must
/// have that many steps, and the copies together no greater cost.
static constexpr int64_t kLeastToInterleave = 1 << 14;
static constexpr unsigned kMostInterleavedCost = 256;

unsigned CpuEmitter::getStepCost(ArrayRef<NodeId> inputs) const {
  unsigned cost = 0;
  for (NodeId id : nest.getCone(inputs))
    if (nest.nodes[id].loops & only(laneLoop))
      cost += nest.getCost(id);
  return cost;
}

bool CpuEmitter::gathers(ArrayRef<NodeId> inputs) const {
  return llvm::any_of(nest.getCone(inputs), [&](NodeId id) {
    const Node &node = nest.nodes[id];
    return node.isExtract() && node.loops & only(laneLoop);
  });
}

/// Several registers at once hide the latency of a cheap body's sums, and of a
/// costly one's chains of instructions.
unsigned CpuEmitter::chooseLanes(const Pass &pass) const {
  unsigned lanes = schedule.lanes, cost = getStepCost(pass.inputs);
  int64_t length = nest.countSteps(only(laneLoop));
  if (cost <= kCheapBodyCost) {
    size_t sums = pass.reductions.size();
    while (nest.loops[laneLoop].reduced && sums &&
           lanes * sums < kAccumulators * schedule.lanes && 4 * lanes <= length)
      lanes *= 2;
    return lanes;
  }
  // A gather branches, and the shuffle that may replace it takes one register.
  if (lanes < entry.target.lanes || gathers(pass.inputs) ||
      nest.countSteps(nest.getKept() | nest.getReduced()) < kLeastToInterleave)
    return lanes;
  // AVX2 has half as many registers.
  unsigned most = lanes * lanes / 4;
  uint64_t padded = llvm::alignTo(length, lanes);
  for (; lanes < most && 2 * cost <= kMostInterleavedCost &&
         8 * llvm::alignTo(length, 2 * lanes) <= 9 * padded;
       cost *= 2)
    lanes *= 2;
  return lanes;
}

void CpuEmitter::findTile(Expr task) {
  for (unsigned loop = schedule.tiles.size(); loop--;) {
    const Size &size = nest.loops[loop].size;
    int64_t tile = schedule.tiles[loop];
    if (size.getConstant().value_or(INT64_MAX) <= tile) {
      begins[loop] = int64(builder, 0);
      ends[loop] = entry.getSize(size);
      continue;
    }
    Expr index = task;
    if (loop) {
      Expr count = entry.getSize(countTiles(loop));
      task = task.apply<arith::DivUIOp>(count);
      index = index - task * count;
    }
    begins[loop] = index * tile;
    ends[loop] = begins[loop] + tile;
    if (!size.isMultipleOf(tile))
      ends[loop] = min(ends[loop], entry.getSize(size));
  }
}

Exprs CpuEmitter::walkLanes(const Scope &outer, const Walk &walk,
                            const Exprs &initial) {
  Expr begin = begins[laneLoop], end = ends[laneLoop];
  int64_t steps = walk.lanes;
  if (schedule.foldsLastLoop)
    steps /= *nest.loops.back().size.getConstant();
  auto step = [&](Expr first, bool masked, const Exprs &carried) {
    Scope scope = outer;
    if (schedule.foldsLastLoop)
      scope.enterFoldedLanes(laneLoop, first, walk.lanes,
                             masked ? end - first : int64(builder, steps));
    else
      scope.enterLanes(laneLoop, first, walk.lanes,
                       masked ? getFirstLanes(end - first, walk.lanes)
                              : LaneValue());
    scope.compute(walk.inputs);
    return walk.body(scope, carried);
  };
  auto run = [&](Expr last, bool masked) {
    return emitFor(begin, last, steps, initial,
                   [&](Expr first, const Exprs &carried) {
                     return step(first, masked, carried);
                   });
  };
  bool isChunked = nest.chunks && nest.chunks->inner == laneLoop;
  if ((isChunked ? nest.chunks->total : nest.loops[laneLoop].size)
          .isMultipleOf(steps))
    return run(end, false);
  // AVX-512's masks are nearly free, and one copy of the body compiles faster.
  if (entry.target.lanes == 16 && getStepCost(walk.inputs) > 2 * kCheapBodyCost)
    return run(end, true);
  Expr tail = end & -steps;
  Exprs carried = run(tail, false);
  return emitIf(
      tail < end, [&] { return step(tail, true, carried); },
      [&] { return carried; });
}

/// Runs the reduced loops from `loop` on, and then that of the lanes.
Exprs CpuEmitter::walkReduced(Scope scope, unsigned loop, const Walk &walk,
                              const Exprs &initial) {
  scope.compute(walk.inputs);
  if (loop == nest.loops.size() && schedule.tasksOwnRows) {
    NodeId index = nest.stores.front().subscripts.front().index;
    Expr owner =
        scope.getLanes(index).to(builder.getI64Type()) & (kRowOwners - 1);
    emitIf(isBelow(owner - firstOwner, endOwner - firstOwner),
           [&] { walkLanes(scope, walk, {}); });
    return {};
  }
  if (loop == nest.loops.size())
    return walkLanes(scope, walk, initial);
  begins[loop] = int64(builder, 0);
  ends[loop] = scope.getExtent(loop);
  if (loop == laneLoop)
    return walkLanes(scope, walk, initial);
  return emitFor(begins[loop], ends[loop], 1, initial,
                 [&](Expr position, const Exprs &carried) {
                   scope.enter(loop, position);
                   return walkReduced(scope, loop + 1, walk, carried);
                 });
}

LaneValue CpuEmitter::getOffsetInTile(const Scope &scope) const {
  return LaneValue::consecutive(scope.getPosition(laneLoop) - begins[laneLoop]);
}

void CpuEmitter::clearColumnSums() {
  for (const Store &store : nest.stores) {
    if (!store.sumsRows)
      continue;
    Type type = nest.nodes[store.value].type;
    int64_t length = *nest.getRowLength().getConstant();
    unsigned lanes = entry.target.lanes;
    emitFor(int64(builder, 0), length, lanes, [&](Expr first) {
      entry.getEmitter(lanes).store(
          entry.getMemory(store.buffer, type),
          LaneValue::consecutive(currentTask * length + first),
          {constant(builder, type, 0)},
          length % lanes ? getFirstLanes(length - first, lanes) : LaneValue());
    });
  }
}

void CpuEmitter::emitStores(Scope &scope, const Pass &pass) {
  scope.compute(pass.inputs);
  for (const Store *store : pass.stores) {
    if (!store->sumsRows) {
      scope.store(*store);
      continue;
    }
    ScalarEmitter emitter = scope.getEmitter();
    TensorMemory sums =
        entry.getMemory(store->buffer, nest.nodes[store->value].type);
    LaneValue offset = scope.locateInPart(*store, currentTask);
    Expr sum(builder, emitter.load(sums, offset, scope.getMask()).value);
    emitter.store(sums, offset, {sum + scope.getLanes(store->value)},
                  scope.getMask());
  }
}

/// Fetches what the nest reads and writes that many steps of a loop later.
void CpuEmitter::prefetch(const Scope &step, unsigned loop, int64_t steps) {
  auto fetch = [&](Buffer buffer, Linear position, Type type) {
    if (position.strides[laneLoop] != 1 || position.strides[loop] == 0)
      return;
    position.offset += position.strides[loop] * steps;
    step.getEmitter().prefetch(entry.getMemory(buffer, type),
                               step.evaluate(position).value);
  };
  for (const Node &node : nest.nodes)
    if (node.kind == Node::Kind::Load)
      fetch(node.buffer, node.position, node.type);
  for (const Store &store : nest.stores)
    fetch(store.buffer, store.position, nest.nodes[store.value].type);
}

/// A nest that reduces nothing has only the epilogue.
void CpuEmitter::reduceColumns(Scope scope) {
  for (const Pass &pass : passes) {
    keepColumnResults(scope, pass);
    walkColumns(scope, pass);
  }
  if (epilogue.stores.empty())
    return;
  scope.compute(epilogue.inputs);
  walkLanes(scope,
            {epilogue.inputs,
             passes.empty() ? chooseLanes(epilogue) : schedule.lanes,
             [&](Scope &step, const Exprs &) {
               emitStores(step, epilogue);
               return Exprs();
             }},
            {});
}

void CpuEmitter::walkKept(Scope scope, unsigned loop) {
  if (loop == laneLoop && !nest.loops[loop].reduced)
    return reduceColumns(std::move(scope));
  if (loop == schedule.tiles.size())
    return reduceRow(std::move(scope));
  if (loop == schedule.transposedLoop)
    transposeLoads(scope);
  if (loop + 1 == schedule.tiles.size() && schedule.rowsInBlock > 1)
    return emitFor(begins[loop], ends[loop], schedule.rowsInBlock,
                   [&](Expr first) { reduceRowBlock(scope, first); });
  auto step = [&](Expr position) {
    scope.enter(loop, position);
    walkKept(scope, loop + 1);
  };
  if (schedule.tiles[loop] == 1)
    return step(begins[loop]);
  emitFor(begins[loop], ends[loop], 1, step);
}

/// Each pass over the indices costs the same, so tasks are joined into one part
/// for each thread. The range of tasks in which a part ends runs it.
void CpuEmitter::walkOwnedRows() {
  Expr tasks = max(entry.getSize(schedule.tasks), 1);
  Expr parts = min(entry.getThreads(), tasks);
  auto getOwner = [&](Expr task) {
    return task * parts / tasks * kRowOwners / parts;
  };
  firstOwner = getOwner(entry.getFirstTask());
  endOwner = getOwner(entry.getEndTask());
  emitIf(firstOwner < endOwner, [&] {
    findTile(int64(builder, 0));
    walkKept(Scope(entry, nest), 0);
  });
}

void CpuEmitter::run() {
  if (schedule.tasksOwnRows) {
    walkOwnedRows();
    return entry.finish(nest, schedule.tasks);
  }
  emitFor(entry.getFirstTask(), entry.getEndTask(), 1, [&](Expr task) {
    currentTask = task;
    findTile(task);
    clearColumnSums();
    walkKept(Scope(entry, nest), 0);
  });
  entry.finish(nest, schedule.tasks);
}

void emitForCpu(LoopNest nest, KernelDraft &draft) {
  CpuSchedule schedule =
      scheduleForCpu(nest, draft.request.target, draft.kernel);
  if (draft.kernel.launches.empty())
    draft.kernel.variant = nest.isScatter()          ? "scatter"
                           : schedule.transposedLoop ? "transposing pointwise"
                           : !nest.getReduced()      ? "pointwise"
                           : nest.columnTotals ? "row reduction and column sums"
                           : nest.loops[schedule.laneLoop].reduced
                               ? "row reduction"
                               : "column reduction";
  CpuEmitter(nest, schedule, draft).run();
  if (schedule.rest)
    emitForCpu(std::move(*schedule.rest), draft);
}

} // namespace shiplap::loops
