// Emits a nest as a GPU kernel.
#include "dialects/lap/Lap.h"
#include "lowering/kernels/loops/GpuSchedule.h"
#include "lowering/kernels/loops/GpuThreads.h"
#include "lowering/kernels/loops/Targets.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {
namespace {
/// How vectors cover the fast loop: they follow the first `head` steps.
struct Cover {
  Expr head, vectors, edges;
};

class GpuEmitter {
public:
  GpuEmitter(const LoopNest &nest, const GpuSchedule &schedule,
             KernelDraft &draft)
      : nest(nest), schedule(schedule), entry(draft), builder(entry.builder),
        fast(schedule.fastLoop), groups(schedule.threads / schedule.group),
        shared(nest.getReduced() & ~schedule.spread) {}
  void run();

private:
  /// A set's steps, where one of the fast loop is a vector or an edge.
  Size countItems(LoopSet set) const;
  Expr countItems(const Scope &scope, LoopSet set, Type type) const;
  void enter(Scope &scope, LoopSet set, Expr index);
  Cover getCover(const Scope &scope, Type type) const;
  void enterVector(Scope &scope, const Cover &cover, Expr number) const;
  void enterEdge(Scope &scope, const Cover &cover, Expr number) const;

  void emitStores(Scope &scope, const Pass &pass, Expr condition);
  Exprs emitStep(Scope &step, const Pass &pass, Exprs totals);
  Exprs walkRow(const Scope &scope, const Pass &pass, Exprs totals);
  Exprs walkSummedRow(const Scope &scope, const Pass &pass, Exprs totals);
  void combineGroup(const Pass &pass, Exprs &totals);
  void fillRowCache(const Scope &scope);
  void readRowCache(Scope &step, Expr number);
  void emitRow(Expr index);

  void emitWithEdges(Expr index);
  void emitManyRows(Expr first, const Size &rows);
  /// Calls `body(index)` for one of the thread's steps of a row, if there is
  /// such a step. Gives what it does, or otherwise `carried`.
  Exprs visitStep(int64_t step, const Exprs &carried,
                  function_ref<Exprs(Expr)> body);
  void storeColumnSums(const Store &store);

  const LoopNest &nest;
  const GpuSchedule &schedule;
  Entry entry;
  OpBuilder &builder;
  unsigned fast;
  /// In a block.
  int64_t groups;
  /// The loops whose steps a group's threads share.
  LoopSet shared;
  /// The thread's group within the block, and its place within that.
  Expr group, member;
  /// A group past the end repeats the last one's work but stores nothing, since
  /// all of a block's threads must reach its barriers.
  Expr isInside;
  SmallVector<TensorMemory> rowCache;
  /// For each column sum, a vector for each of the thread's steps of a row.
  llvm::MapVector<const Store *, Exprs> columnSums;
};
} // namespace

Size GpuEmitter::countItems(LoopSet set) const {
  Size count = gpu::countSteps(nest, set & ~only(fast));
  if (!(set & only(fast)))
    return count;
  // If a head costs a vector, the edges take the place of that too.
  int64_t lanes = schedule.lanes;
  int64_t edges = schedule.anchor ? 2 * lanes - 3 : lanes - 1;
  return count * (nest.loops[fast].size.floorDiv(lanes) +
                  (schedule.hasEdges ? edges : 0));
}

/// The same, where the last chunk of a split loop is short.
Expr GpuEmitter::countItems(const Scope &scope, LoopSet set, Type type) const {
  Expr count = constant(builder, type, 1);
  for (unsigned loop : gpu::listLoops(nest, set))
    count = count * (scope.getExtent(loop).to(type) >>
                     llvm::Log2_64(loop == fast ? schedule.lanes : 1));
  return count;
}

/// Enters a set of loops at the step that has this number among all theirs.
void GpuEmitter::enter(Scope &scope, LoopSet set, Expr index) {
  // Of a scatter's writes to one element, the last must stay the last.
  if (!(set & only(fast)) || (nest.isScatter() && set != schedule.spread))
    return gpu::enterAll(scope, nest, set, index);
  Expr number = set == only(fast)
                    ? index
                    : gpu::takeDigit(index, countItems(scope, only(fast),
                                                       index.getType()));
  gpu::enterAll(scope, nest, set & ~only(fast), index);
  scope.enterLanes(fast, number * schedule.lanes, schedule.lanes);
}

/// All the other loops must have been entered.
Cover GpuEmitter::getCover(const Scope &scope, Type type) const {
  Expr steps = scope.getExtent(fast).to(type);
  Expr head = constant(builder, type, 0);
  if (schedule.anchor) {
    Linear start = *schedule.anchor;
    start.strides[fast] = 0;
    Expr offset = Expr(builder, scope.evaluate(start).value).to(type);
    head = min(-offset & (schedule.lanes - 1), steps);
  }
  Expr vectors = (steps - head) >> llvm::Log2_64(schedule.lanes);
  return {head, vectors, steps - vectors * schedule.lanes};
}

void GpuEmitter::enterVector(Scope &scope, const Cover &cover,
                             Expr number) const {
  scope.enterLanes(fast, number * schedule.lanes + cover.head, schedule.lanes);
  scope.alignTo(schedule.getAnchor());
}

void GpuEmitter::enterEdge(Scope &scope, const Cover &cover,
                           Expr number) const {
  scope.enter(fast, select(number < cover.head, number,
                           cover.vectors * schedule.lanes + number));
}

void GpuEmitter::emitStores(Scope &scope, const Pass &pass, Expr condition) {
  scope.compute(pass.inputs);
  if (llvm::all_of(pass.stores, std::mem_fn(&Store::sumsRows)))
    return;
  bool atomic = schedule.spread & nest.getReduced();
  emitIf(condition, [&] {
    for (const Store *store : pass.stores)
      if (!store->sumsRows)
        scope.store(*store, atomic);
  });
}

Exprs GpuEmitter::emitStep(Scope &step, const Pass &pass, Exprs totals) {
  emitStores(step, pass, isInside);
  for (auto [id, total] : llvm::zip(pass.reductions, totals))
    total = combine(nest.nodes[id].combiner, total,
                    step.getLanes(nest.nodes[id].operands[0]));
  return totals;
}

/// A thread copies the vectors that it will read, so it needs no barrier.
void GpuEmitter::fillRowCache(const Scope &scope) {
  Type type = gpu::getCounterType(builder, nest.loops[fast].size);
  Cover cover = getCover(scope, type);
  for (NodeId id : schedule.cachedLoads)
    rowCache.push_back(entry.allocateLocal(
        nest.nodes[id].type, schedule.cachedVectors * schedule.lanes));
  ScalarEmitter emitter = entry.getEmitter(1);
  emitFor(member.to(type), min(cover.vectors, schedule.cachedVectors),
          schedule.group, [&](Expr number) {
            Scope step = scope;
            enterVector(step, cover, number);
            for (auto [id, cache] : llvm::zip(schedule.cachedLoads, rowCache)) {
              const Node &load = nest.nodes[id];
              gpu::startCopy(
                  builder, emitter.getAddress(cache, number * schedule.lanes),
                  emitter.getAddress(entry.getMemory(load.buffer, load.type),
                                     step.evaluate(load.position).value));
            }
          });
  gpu::waitForCopies(builder);
}

void GpuEmitter::readRowCache(Scope &step, Expr number) {
  const Size &length = nest.loops[fast].size;
  bool holdsAll = length.floorDiv(schedule.lanes) == schedule.cachedVectors;
  for (auto [id, cache] : llvm::zip(schedule.cachedLoads, rowCache))
    step.redirect(id, [=, this](const Scope &scope) {
      const Node &load = nest.nodes[id];
      auto wrap = [&](LaneValue value) {
        return Exprs{{builder, value.value}};
      };
      return LaneValue(emitIf(
          holdsAll ? constant(builder, builder.getI1Type(), 1)
                   : number < schedule.cachedVectors,
          [&] {
            return wrap(scope.getEmitter().load(
                cache, LaneValue::consecutive(number * schedule.lanes), {},
                kVectorBytes));
          },
          [&] {
            return wrap(scope.load(load.buffer, load.position, load.type));
          })[0]);
    });
}

/// Gives the thread's own totals.
Exprs GpuEmitter::walkRow(const Scope &scope, const Pass &pass, Exprs totals) {
  Type type = gpu::getCounterType(builder, gpu::countSteps(nest, shared));
  auto walk = [&](Expr count, function_ref<void(Scope &, Expr)> enterStep) {
    totals = emitFor(member.to(type), count, schedule.group, totals,
                     [&](Expr number, const Exprs &sums) {
                       Scope step = scope;
                       enterStep(step, number);
                       return emitStep(step, pass, sums);
                     });
  };
  if (shared != only(fast)) {
    walk(countItems(scope, shared, type),
         [&](Scope &step, Expr number) { enter(step, shared, number); });
    return totals;
  }
  Cover cover = getCover(scope, type);
  walk(cover.vectors, [&](Scope &step, Expr number) {
    enterVector(step, cover, number);
    readRowCache(step, number);
  });
  if (!schedule.hasEdges)
    return totals;
  for (auto [id, total] : llvm::zip_equal(pass.reductions, totals))
    total = combineLanes(nest.nodes[id].combiner, total);
  walk(cover.edges,
       [&](Scope &step, Expr number) { enterEdge(step, cover, number); });
  return totals;
}

Exprs GpuEmitter::visitStep(int64_t step, const Exprs &carried,
                            function_ref<Exprs(Expr)> body) {
  int64_t count = *countItems(shared).getConstant();
  Expr index = member + step * schedule.group;
  if ((step + 1) * schedule.group <= count)
    return body(index);
  return emitIf(
      index < count, [&] { return body(index); }, [&] { return carried; });
}

/// The same, unrolled, so that the column sums stay in registers.
Exprs GpuEmitter::walkSummedRow(const Scope &scope, const Pass &pass,
                                Exprs totals) {
  SmallVector<const Store *> sums =
      llvm::filter_to_vector(pass.stores, std::mem_fn(&Store::sumsRows));
  for (int64_t step = 0; step < std::ssize(columnSums.front().second); ++step) {
    Exprs carried = totals;
    for (const Store *store : sums)
      carried.push_back(columnSums[store][step]);
    totals = visitStep(step, carried, [&](Expr index) {
      Scope inner = scope;
      enter(inner, shared, index);
      Exprs next = emitStep(inner, pass, carried);
      for (auto [store, sum] :
           llvm::zip(sums, llvm::drop_begin(next, pass.reductions.size())))
        sum = sum + inner.getLanes(store->value);
      return next;
    });
    for (const Store *store : llvm::reverse(sums))
      columnSums[store][step] =
          select(isInside, totals.pop_back_val(), columnSums[store][step]);
  }
  return totals;
}

/// Afterwards each of a group's threads has the totals, summed in one order.
void GpuEmitter::combineGroup(const Pass &pass, Exprs &totals) {
  bool alongRows = schedule.isAlongRows();
  int64_t inWarp = alongRows ? std::min(schedule.group, kWarpThreads) : 1;
  for (auto [id, total] : llvm::zip_equal(pass.reductions, totals)) {
    Combiner combiner = nest.nodes[id].combiner;
    if (alongRows && total.getLanes())
      total = combineLanes(combiner, total);
    for (int64_t distance = 1; distance < inWarp; distance *= 2)
      total = combine(combiner, total, gpu::shuffle(total, distance));
  }
  int64_t parts = schedule.group / inWarp;
  if (parts == 1 || totals.empty())
    return;

  unsigned lanes = alongRows ? 1 : schedule.lanes;
  ScalarEmitter emitter = entry.getEmitter(lanes);
  auto locate = [&](Expr part) {
    Expr first = (part * groups + group) * lanes;
    return lanes > 1 ? LaneValue::consecutive(first) : LaneValue(first);
  };
  SmallVector<TensorMemory> memory;
  for (Expr total : totals)
    memory.push_back(
        entry.allocateLocal(total.getElementType(), parts * groups * lanes));
  auto getAlignment = [&](const TensorMemory &slots) {
    return lanes * lap::getElementBytes(slots.element);
  };
  emitIf((member & (inWarp - 1)) == 0, [&] {
    for (auto [slots, total] : llvm::zip_equal(memory, totals))
      emitter.store(slots, locate(member >> llvm::Log2_64(inWarp)), {total}, {},
                    getAlignment(slots));
  });
  gpu::syncBlock(builder);
  for (auto [id, slots, total] :
       llvm::zip_equal(pass.reductions, memory, totals))
    for (int64_t part = 0; part < parts; ++part) {
      Expr next(builder, emitter
                             .load(slots, locate(member.like(part)), {},
                                   getAlignment(slots))
                             .value);
      total = part ? combine(nest.nodes[id].combiner, total, next) : next;
    }
}

/// One step of the spread loops.
void GpuEmitter::emitRow(Expr index) {
  Scope scope(entry, nest);
  enter(scope, schedule.spread, index);
  if (!schedule.cachedLoads.empty())
    fillRowCache(scope);
  for (const Pass &pass : nest.getPasses()) {
    Exprs totals;
    for (NodeId id : pass.reductions)
      totals.push_back(getIdentity(builder, nest.nodes[id].combiner,
                                   getRegisterType(nest.nodes[id].type))
                           .repeat(schedule.lanes == 1 ? 0 : schedule.lanes));
    scope.compute(pass.inputs);
    totals = columnSums.empty() ? walkRow(scope, pass, totals)
                                : walkSummedRow(scope, pass, totals);
    combineGroup(pass, totals);
    for (auto [id, total] : llvm::zip_equal(pass.reductions, totals))
      scope.define(id, scope.finishReduction(id, total));
  }
  emitStores(scope, nest.getEpilogue(), isInside & (member == 0));
}

/// A pointwise nest. A row's last few threads each take one step of an edge.
void GpuEmitter::emitWithEdges(Expr index) {
  Scope scope(entry, nest);
  Expr number =
      schedule.spread == only(fast)
          ? index
          : gpu::takeDigit(index, entry.getSize(countItems(only(fast))));
  gpu::enterAll(scope, nest, schedule.spread & ~only(fast), index);
  Cover cover = getCover(scope, index.getType());
  Pass pass = nest.getEpilogue();
  Expr always = constant(builder, builder.getI1Type(), 1);
  emitIf(number < cover.vectors, [&] {
    Scope step = scope;
    enterVector(step, cover, number);
    emitStores(step, pass, always);
  });
  emitIf(isBelow(number - cover.vectors, cover.edges), [&] {
    Scope step = scope;
    enterEdge(step, cover, number - cover.vectors);
    emitStores(step, pass, always);
  });
}

/// The block's first group adds the others' sums to its own, in order.
void GpuEmitter::storeColumnSums(const Store &store) {
  Type type = nest.nodes[store.value].type;
  int64_t lanes = schedule.lanes, length = *nest.getRowLength().getConstant();
  int64_t alignment = lanes * lap::getElementBytes(type);
  ScalarEmitter emitter = entry.getEmitter(lanes);
  TensorMemory slots = entry.allocateLocal(type, (groups - 1) * length);
  auto locate = [&](Expr other, Expr index) {
    return LaneValue::consecutive((other - 1) * length + index * lanes);
  };
  auto forEachSum = [&](function_ref<void(Expr, Expr)> body) {
    for (auto [step, sum] : llvm::enumerate(columnSums[&store]))
      visitStep(static_cast<int64_t>(step), {}, [&](Expr index) {
        body(index, sum);
        return Exprs();
      });
  };
  if (groups > 1) {
    emitIf(group != 0, [&] {
      forEachSum([&](Expr index, Expr sum) {
        emitter.store(slots, locate(group, index), {sum}, {}, alignment);
      });
    });
    gpu::syncBlock(builder);
  }
  emitIf(group == 0, [&] {
    forEachSum([&](Expr index, Expr sum) {
      sum = emitFor(
          group.like(1), groups, 1, {sum}, [&](Expr other, const Exprs &total) {
            LaneValue term =
                emitter.load(slots, locate(other, index), {}, alignment);
            return Exprs{total[0] + Expr(builder, term.value)};
          })[0];
      Scope scope(entry, nest);
      enter(scope, shared, index);
      emitter.store(entry.getMemory(store.buffer, type),
                    scope.locateInPart(
                        store, gpu::getBlock(builder).to(builder.getI64Type())),
                    {sum}, {},
                    lap::getElementBytes(type) *
                        countAligned(store.position, fast, lanes, nullptr));
    });
  });
}

/// The blocks take turns at the rows, from the block's `first` on.
void GpuEmitter::emitManyRows(Expr first, const Size &rows) {
  int64_t steps =
      llvm::divideCeilSigned(*countItems(shared).getConstant(), schedule.group);
  for (const Store &store : nest.stores)
    if (store.sumsRows)
      columnSums[&store].assign(
          steps, constant(builder, nest.nodes[store.value].type, 0)
                     .repeat(schedule.lanes == 1 ? 0 : schedule.lanes));
  auto gather = [&] {
    Exprs all;
    for (auto &[store, sums] : columnSums)
      all.append(sums);
    return all;
  };
  auto scatter = [&](ArrayRef<Expr> all) {
    for (auto &[store, sums] : columnSums) {
      sums.assign(all.begin(), all.begin() + steps);
      all = all.drop_front(steps);
    }
  };
  Type type = first.getType();
  Expr end = entry.getSize(rows).to(type);
  scatter(emitFor(first, end, entry.getSize(schedule.parts * groups).to(type),
                  gather(), [&](Expr row, const Exprs &carried) {
                    scatter(carried);
                    isInside = row + group.to(type) < end;
                    emitRow(min(row + group.to(type), end - 1));
                    // The next row's totals go where this one's lie.
                    if (schedule.group > kWarpThreads)
                      gpu::syncBlock(builder);
                    return gather();
                  }));
  for (auto &[store, sums] : columnSums)
    storeColumnSums(*store);
}

void GpuEmitter::run() {
  Expr thread = gpu::getThread(builder);
  if (schedule.isAlongRows()) {
    group = thread >> llvm::Log2_64(schedule.group);
    member = thread & (schedule.group - 1);
  } else {
    group = thread & (groups - 1);
    member =
        schedule.group == 1 ? thread.like(0) : thread >> llvm::Log2_64(groups);
  }
  Size count = countItems(schedule.spread);
  Type type = gpu::getCounterType(builder, count * schedule.lanes);
  Expr first = gpu::getBlock(builder).to(type) * groups;
  if (nest.columnTotals) {
    emitManyRows(first, count);
    return entry.finish(nest, schedule.parts, schedule.threads);
  }
  Expr index = first + group.to(type);
  isInside = index < entry.getSize(count).to(type);
  if (schedule.hasEdges && !schedule.isAlongRows())
    emitIf(isInside, [&] { emitWithEdges(index); });
  else if (schedule.group == 1)
    emitIf(isInside, [&] { emitRow(index); });
  else
    emitRow(min(index, entry.getSize(count - 1).to(type)));
  entry.finish(nest, count.ceilDiv(groups), schedule.threads);
}

/// An atomic on fewer than 32 bits takes the whole word, which may reach
/// outside the tensor.
static bool mustKeepOrder(Operation *op) {
  auto scatter = dyn_cast<lap::ScatterOp>(op);
  return scatter && (scatter.getDeterministic() ||
                     (scatter.getAccumulate() &&
                      lap::getElementBytes(scatter.getType()) < 4));
}

void emitForGpu(LoopNest nest, KernelDraft &draft) {
  bool ordered = mustKeepOrder(draft.request.op);
  if (ordered ? tryGpuOrderedScatter(nest, draft)
              : tryGpuTranspose(nest, draft))
    return;
  GpuSchedule schedule =
      scheduleForGpu(nest, ordered, draft.request, draft.kernel);
  if (draft.kernel.launches.empty())
    draft.kernel.variant = nest.isScatter()     ? "scatter"
                           : !nest.getReduced() ? "pointwise"
                           : nest.columnTotals ? "row reduction and column sums"
                           : draft.kernel.candidates.size() > 1
                               ? "long row reduction"
                           : schedule.isAlongRows() ? "row reduction"
                                                    : "column reduction";
  GpuEmitter(nest, schedule, draft).run();
  if (schedule.rest)
    emitForGpu(std::move(*schedule.rest), draft);
}

} // namespace shiplap::loops
