// Emits a nest as a function over a range of tasks.
#include "lowering/kernels/loops/CpuRowCache.h"
#include "lowering/kernels/loops/CpuSchedule.h"
#include "lowering/kernels/loops/Scope.h"
#include "lowering/kernels/loops/Targets.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

/// A body that costs more hides the latency of a reduction by itself, and
/// hardly notices a mask.
static constexpr unsigned kCheapBodyCost = 16;
/// Enough independent sums to hide the latency of an addition.
static constexpr unsigned kAccumulators = 4;
/// Interleaving copies a body, which takes time to compile. So the nest must
/// have that many steps, and the copies together no greater cost.
static constexpr int64_t kLeastToInterleave = 1 << 14;
static constexpr unsigned kMostInterleavedCost = 256;
/// A tile's rows lie too far apart for the processor to fetch them by itself.
static constexpr int64_t kRowsAhead = 4;

namespace {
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
  using Body = function_ref<Exprs(Scope &, const Exprs &)>;
  /// How to walk the loop that has the lanes.
  struct Walk {
    ArrayRef<NodeId> inputs;
    unsigned lanes;
    Body body;
  };

  struct RowCache {
    SmallVector<CachedValue> values;
    /// For each that has no home: its rows, which lie `pitch` elements apart.
    SmallVector<TensorMemory> rows;
    int64_t pitch = 0;
  };

  Size countTiles(unsigned loop) const {
    return nest.loops[loop].size.ceilDiv(schedule.tiles[loop]);
  }
  unsigned getStepCost(ArrayRef<NodeId> inputs) const;
  bool gathers(ArrayRef<NodeId> inputs) const;
  unsigned chooseLanes(const Pass &pass) const;
  void findTile(Expr task);
  Exprs walkLanes(const Scope &outer, const Walk &walk, const Exprs &initial);
  Exprs walkReduced(Scope scope, unsigned loop, const Walk &walk,
                    const Exprs &initial);
  void walkKept(Scope scope, unsigned loop);
  void walkOwnedRows();

  LaneValue getOffsetInTile(const Scope &scope) const;
  void clearColumnSums();
  void emitStores(Scope &scope, const Pass &pass);
  RowCache allocateRowCache();
  void prefetch(const Scope &step, unsigned loop, int64_t steps);
  void keepColumnResults(Scope &scope, const Pass &pass);
  Exprs walkRow(Scope &scope, unsigned index, const RowCache &cache,
                Expr place);
  void reduceRow(Scope scope);
  void reduceRowBlock(const Scope &outer, Expr first);
  void walkColumns(Scope &scope, const Pass &pass);
  void reduceColumns(Scope scope);
  void transposeLoads(Scope &scope);
  void transposeBlock(const Scope &outer, const Node &load,
                      const TensorMemory &tile, Expr row, Expr column);

  const LoopNest &nest;
  const CpuSchedule &schedule;
  Entry entry;
  OpBuilder &builder;
  SmallVector<Pass> passes;
  Pass epilogue;
  unsigned laneLoop;
  /// The task's range of each loop.
  Exprs begins, ends;
  Expr currentTask;
  /// The range of kRowOwners whose rows this thread writes.
  Expr firstOwner, endOwner;
};
} // namespace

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

/// What a pass reads that follows from reductions, and is the same all along a
/// row.
static SmallVector<NodeId> findRowResults(const LoopNest &nest,
                                          const Pass &pass) {
  auto isRowResult = [&](NodeId id) {
    return nest.nodes[id].passes && !(nest.nodes[id].loops & nest.getReduced());
  };
  return llvm::filter_to_vector(nest.getCone(pass.inputs, isRowResult),
                                isRowResult);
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
    SmallVector<NodeId> known = findRowResults(nest, pass);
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

/// Computes once for each column what a pass would compute again in each row.
void CpuEmitter::keepColumnResults(Scope &scope, const Pass &pass) {
  for (NodeId id : findRowResults(nest, pass)) {
    if (nest.nodes[id].kind == Node::Kind::Reduce)
      continue;
    TensorMemory kept = entry.allocateLocal(
        getRegisterType(nest.nodes[id].type), schedule.tiles[laneLoop]);
    auto body = [&](Scope &step, const Exprs &) {
      step.getEmitter().store(kept, getOffsetInTile(step), step.get(id));
      return Exprs();
    };
    walkLanes(scope, {id, schedule.lanes, body}, {});
    scope.redirect(id, [this, kept](const Scope &step) {
      return step.getEmitter().load(kept, getOffsetInTile(step));
    });
  }
}

/// Sums run in the thread's memory, so that each row is read from end to end.
/// Those of a few columns run in registers, or each row would wait for the last
/// one's stores.
void CpuEmitter::walkColumns(Scope &scope, const Pass &pass) {
  int64_t width = nest.loops[laneLoop].size.getConstant().value_or(INT64_MAX);
  bool inRegisters = !pass.reductions.empty() && width > 1 &&
                     width <= int64_t(kAccumulators) * schedule.lanes &&
                     !gathers(pass.inputs);
  unsigned lanes = inRegisters ? llvm::PowerOf2Ceil(width) : chooseLanes(pass);
  ScalarEmitter emitter = entry.getEmitter(lanes);
  SmallVector<TensorMemory> sums;
  Exprs totals;
  for (NodeId id : pass.reductions) {
    Type type = getRegisterType(nest.nodes[id].type);
    Expr identity = getIdentity(builder, nest.nodes[id].combiner, type);
    sums.push_back(entry.allocateLocal(type, schedule.tiles[laneLoop]));
    if (inRegisters)
      totals.push_back(identity.repeat(lanes));
    else
      emitFor(int64(builder, 0), ends[laneLoop] - begins[laneLoop], lanes,
              [&](Expr first) {
                emitter.store(sums.back(), LaneValue::consecutive(first),
                              {identity});
              });
  }
  auto body = [&](Scope &step, Exprs carried) {
    LaneValue offset = getOffsetInTile(step);
    for (auto [index, id] : llvm::enumerate(pass.reductions)) {
      const Node &node = nest.nodes[id];
      auto add = [&](Value sum) {
        return combine(node.combiner, {builder, sum},
                       step.getLanes(node.operands[0]));
      };
      if (inRegisters)
        carried[index] = add(carried[index]);
      else
        emitter.store(sums[index], offset,
                      {add(emitter.load(sums[index], offset).value)});
    }
    emitStores(step, pass);
    if (&pass == &passes.front() && !nest.isScatter())
      prefetch(step, nest.loops.size() - 1, kRowsAhead);
    return carried;
  };
  totals = walkReduced(scope, laneLoop + 1, {pass.inputs, lanes, body}, totals);
  for (auto [total, sum] : llvm::zip_first(totals, sums))
    emitter.store(sum, LaneValue::consecutive(int64(builder, 0)), {total});
  for (auto [id, sum] : llvm::zip_equal(pass.reductions, sums))
    scope.redirect(id, [this, id, sum](const Scope &step) {
      return step.finishReduction(
          id,
          {builder, step.getEmitter().load(sum, getOffsetInTile(step)).value});
    });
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

/// Each round interleaves the first half of the rows with the second.
static Exprs transpose(Exprs rows) {
  int64_t count = rows.size();
  for (int64_t round = 1; round < count; round *= 2) {
    Exprs next;
    for (int64_t row = 0; row < count; ++row) {
      SmallVector<int64_t> order;
      for (int64_t lane = 0; lane < count; ++lane)
        order.push_back(row % 2 * count / 2 + lane / 2 + lane % 2 * count);
      next.push_back(pickLanes(rows[row / 2], rows[(row + count) / 2], order));
    }
    rows = std::move(next);
  }
  return rows;
}

/// Moves a square of one vector's width into the tile, which has a row for each
/// step of the transposed loop.
void CpuEmitter::transposeBlock(const Scope &outer, const Node &load,
                                const TensorMemory &tile, Expr row,
                                Expr column) {
  unsigned across = *schedule.transposedLoop, lanes = schedule.lanes;
  LaneValue mask;
  if (!nest.loops[across].size.isMultipleOf(lanes))
    mask = getFirstLanes(ends[across] - row, lanes);
  Exprs vectors;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    Scope scope = outer;
    Expr position = column + lane;
    if (!nest.loops[laneLoop].size.isMultipleOf(lanes))
      position = min(position, ends[laneLoop] - 1);
    scope.enter(laneLoop, position);
    scope.enterLanes(across, row, lanes, mask);
    vectors.emplace_back(
        builder, scope.load(load.buffer, load.position, load.type).value);
  }
  int64_t width = schedule.tiles[laneLoop];
  Expr corner = (row - begins[across]) * width + (column - begins[laneLoop]);
  for (auto [index, vector] : llvm::enumerate(transpose(vectors)))
    entry.getEmitter(lanes).store(
        tile, LaneValue::consecutive(corner + index * width), {vector});
}

void CpuEmitter::transposeLoads(Scope &scope) {
  unsigned across = *schedule.transposedLoop;
  int64_t width = schedule.tiles[laneLoop];
  for (auto [id, node] : llvm::enumerate(nest.nodes)) {
    if (!node.isTransposedLoad(laneLoop, across))
      continue;
    TensorMemory tile = entry.allocateLocal(getRegisterType(node.type),
                                            width * schedule.tiles[across]);
    emitFor(begins[laneLoop], ends[laneLoop], schedule.lanes, [&](Expr column) {
      emitFor(begins[across], ends[across], schedule.lanes, [&](Expr row) {
        transposeBlock(scope, node, tile, row, column);
      });
    });
    scope.redirect(id, [this, tile, across, width](const Scope &step) {
      LaneValue offset = getOffsetInTile(step);
      offset.value = (step.getPosition(across) - begins[across]) * width +
                     Expr(builder, offset.value);
      return step.getEmitter().load(tile, offset);
    });
  }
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
