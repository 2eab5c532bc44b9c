// The kernel of a lap.scan, on a CPU and on a GPU.
//
// A line is the elements that one running total passes through. Where lines are
// too few to keep the machine busy, they are cut into chunks. One launch then
// totals each chunk, a second scans those totals, and the last starts each
// chunk from the total before it.
#include "lowering/kernels/loops/GpuSchedule.h"
#include "lowering/kernels/loops/GpuThreads.h"
#include "lowering/kernels/loops/Targets.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

/// A CPU's task has at least this many elements.
static constexpr int64_t kTaskElements = 1 << 15;
static constexpr int64_t kEnoughLineTasks = 256, kEnoughLines = 1 << 16;
/// The running totals of this many columns stay in a CPU's L1 cache, and each
/// stays in a register for a band of rows.
static constexpr int64_t kMostTotals = 1024, kBand = 8;
/// Up to this length, a CPU scans a line of f32 without vectors. The limit is
/// in proportion to an element's size.
static constexpr int64_t kShortLine = 4;
/// A GPU's thread has this many loads in flight, and at least `kLeastSteps` of
/// a chunk to do.
static constexpr int64_t kUnrolled = 4, kLeastSteps = 32;

namespace {

/// One launch. Loop 0 of the nest counts the chunks, and its last is the line.
struct Sweep {
  /// It has one load, and one store.
  LoopNest nest;
  Combiner combiner;
  /// Of the running total, and of what is stored.
  Type held, stored;
  /// The loop of a vector's lanes, or of neighbouring threads.
  unsigned fast;
  Size chunkLength;
  /// The store happens once, after the chunk.
  bool storesTotal = false;
  /// Where the total of each chunk and all before it lies, in scratch.
  std::optional<Linear> carries;

  unsigned getLine() const { return nest.loops.size() - 1; }
  bool isAlongLine() const { return fast == getLine(); }
};

class Scanner {
public:
  Scanner(const Sweep &sweep, KernelDraft &draft)
      : sweep(sweep), nest(sweep.nest), line(sweep.getLine()), entry(draft),
        builder(entry.builder) {}
  void runOnCpu();
  void runOnGpu();

private:
  Expr combine(Expr a, Expr b) const {
    return loops::combine(sweep.combiner, a, b);
  }
  Expr getIdentity() {
    return loops::getIdentity(builder, sweep.combiner, sweep.held);
  }
  /// These need a scope that has entered the loop of chunks.
  std::pair<Expr, Expr> getChunk(const Scope &scope);
  Expr loadCarry(const Scope &scope);
  Expr load(const Scope &scope);
  void store(const Scope &scope, Expr total);

  Expr scanLanes(Expr vector);
  Expr scanInOrder(Scope scope, Expr begin, Expr end, Expr carry);
  void scanLine(const Scope &scope);
  void scanColumns(const Scope &scope, Expr first, Expr last);

  const Sweep &sweep;
  const LoopNest &nest;
  unsigned line;
  Entry entry;
  OpBuilder &builder;
};

} // namespace

static constexpr Buffer kTotals = {0, /*isScratch=*/true};

std::pair<Expr, Expr> Scanner::getChunk(const Scope &scope) {
  Expr length = entry.getSize(sweep.chunkLength);
  if (sweep.chunkLength == nest.loops[line].size)
    return {int64(builder, 0), length};
  Expr begin = scope.getPosition(0) * length;
  return {begin, min(begin + length, scope.getExtent(line))};
}

Expr Scanner::loadCarry(const Scope &scope) {
  auto spread = [&](LaneValue value) {
    return Exprs{{builder, scope.getEmitter().spread(value)}};
  };
  Exprs identity = spread({getIdentity()});
  if (!sweep.carries)
    return identity[0];
  Linear before = *sweep.carries;
  before.offset = 0 - before.strides[0];
  return emitIf(
      scope.getPosition(0) > 0,
      [&] { return spread(scope.load(kTotals, before, sweep.held)); },
      [&] { return identity; })[0];
}

Expr Scanner::load(const Scope &scope) {
  const Node &source = nest.nodes.front();
  LaneValue value = scope.load(source.buffer, source.position, source.type);
  return Expr(builder, scope.getEmitter().spread(value)).to(sweep.held);
}

void Scanner::store(const Scope &scope, Expr total) {
  const Store &result = nest.stores.front();
  ScalarEmitter emitter = scope.getEmitter();
  emitter.store(
      entry.getMemory(result.buffer, sweep.stored),
      scope.evaluate(result.position),
      emitter.round(total.to(getRegisterType(sweep.stored)), sweep.stored),
      scope.getMask());
}

/// Each round combines a lane with the one twice as far back as before.
Expr Scanner::scanLanes(Expr vector) {
  int64_t lanes = vector.getLanes();
  // LLVM shifts in positive zeros with vexpand, which on AMD processors waits
  // for the old value of its target, and so for the vector before.
  Expr filler = sweep.combiner == Combiner::Add && vector.isFloat()
                    ? vector.like(-0.0)
                    : getIdentity().repeat(lanes);
  for (int64_t distance = 1; distance < lanes; distance *= 2) {
    auto order = llvm::seq(lanes - distance, 2 * lanes - distance);
    vector = combine(pickLanes(filler, vector, llvm::to_vector(order)), vector);
  }
  return vector;
}

/// Scans the rows from `begin` to `end`, one after another, and gives the
/// total.
Expr Scanner::scanInOrder(Scope scope, Expr begin, Expr end, Expr carry) {
  auto step = [&](Expr row, const Exprs &carried) {
    scope.enter(line, row);
    Expr next = combine(carried[0], load(scope));
    if (!sweep.storesTotal)
      store(scope, next);
    return Exprs{next};
  };
  std::optional<int64_t> count = (end - begin).getConstant();
  if (!count || *count > kBand)
    return emitFor(begin, end, 1, {carry}, step)[0];
  for (int64_t row = 0; row < *count; ++row)
    carry = step(begin + row, {carry})[0];
  return carry;
}

void Scanner::scanLine(const Scope &scope) {
  auto [begin, end] = getChunk(scope);
  // An integer's step takes one cycle, and short lines overlap each other.
  int64_t shortLine = kShortLine * lap::getElementBytes(sweep.stored) / 4;
  if (!sweep.storesTotal &&
      (sweep.held.isInteger() ||
       nest.loops[line].size.getConstant().value_or(INT64_MAX) <= shortLine)) {
    scanInOrder(scope, begin, end, loadCarry(scope));
    return;
  }
  int64_t lanes = 4 * entry.target.lanes /
                  std::max<int64_t>(lap::getElementBytes(sweep.held), 4);
  lanes = llvm::PowerOf2Ceil(std::clamp<int64_t>(
      nest.loops[line].size.getConstant().value_or(lanes), 2, lanes));
  auto step = [&](Expr first, LaneValue mask, Expr carry) {
    Scope inner = scope;
    inner.enterLanes(line, first, lanes, mask);
    Expr terms = load(inner);
    if (sweep.storesTotal)
      return combine(carry,
                     mask ? select({builder, mask.value}, terms, getIdentity())
                          : terms);
    terms = scanLanes(terms);
    store(inner, combine(carry, terms));
    return combine(carry, getLane(terms, lanes - 1));
  };
  Expr tail = end - ((end - begin) & (lanes - 1));
  Exprs carry = emitFor(begin, tail, lanes, {loadCarry(scope).repeat(lanes)},
                        [&](Expr first, const Exprs &carried) {
                          return Exprs{step(first, {}, carried[0])};
                        });
  carry = emitIf(
      tail < end,
      [&] {
        return Exprs{step(tail, getFirstLanes(end - tail, lanes), carry[0])};
      },
      [&] { return carry; });
  if (sweep.storesTotal)
    store(scope, combineLanes(sweep.combiner, carry[0]));
}

/// Scans the lines from `first` to `last` of the fast loop side by side.
void Scanner::scanColumns(const Scope &scope, Expr first, Expr last) {
  const Size &columns = nest.loops[sweep.fast].size;
  int64_t lanes = llvm::PowerOf2Ceil(std::clamp<int64_t>(
      columns.getConstant().value_or(INT64_MAX), 2, entry.target.lanes));
  TensorMemory totals = entry.allocateLocal(sweep.held, kMostTotals);
  ScalarEmitter emitter = entry.getEmitter(lanes);
  auto forEachVector = [&](function_ref<void(Scope &, LaneValue)> body) {
    emitFor(first, last, lanes, [&](Expr column) {
      Scope inner = scope;
      inner.enterLanes(sweep.fast, column, lanes,
                       columns.isMultipleOf(lanes)
                           ? LaneValue()
                           : getFirstLanes(last - column, lanes));
      body(inner, LaneValue::consecutive(column - first));
    });
  };
  auto loadTotal = [&](LaneValue slot) {
    return Expr(builder, emitter.load(totals, slot).value);
  };

  forEachVector([&](Scope &inner, LaneValue slot) {
    emitter.store(totals, slot, {loadCarry(inner)});
  });
  auto [begin, end] = getChunk(scope);
  emitFor(begin, end, kBand, [&](Expr band) {
    forEachVector([&](Scope &inner, LaneValue slot) {
      Expr total =
          scanInOrder(inner, band, min(band + kBand, end), loadTotal(slot));
      emitter.store(totals, slot, {total});
    });
  });
  if (sweep.storesTotal)
    forEachVector(
        [&](Scope &inner, LaneValue slot) { store(inner, loadTotal(slot)); });
}

/// A unit is one chunk of a line, or of a tile of lines side by side.
void Scanner::runOnCpu() {
  LoopSet outer = nest.getKept() & ~only(sweep.fast);
  Size columns = sweep.isAlongLine() ? 1 : nest.loops[sweep.fast].size;
  Size tiles = columns.ceilDiv(kMostTotals);
  Size units = gpu::countSteps(nest, outer) * tiles;
  Size unitsInTask =
      Size(kTaskElements)
          .floorDiv((columns.min(kMostTotals) * sweep.chunkLength).max(1))
          .max(1);
  Expr each = entry.getSize(unitsInTask);
  Expr end = min(entry.getEndTask() * each, entry.getSize(units));
  emitFor(entry.getFirstTask() * each, end, 1, [&](Expr unit) {
    Scope scope(entry, nest);
    Expr first = gpu::takeDigit(unit, entry.getSize(tiles)) * kMostTotals;
    gpu::enterAll(scope, nest, outer, unit);
    if (sweep.isAlongLine())
      scanLine(scope);
    else
      scanColumns(scope, first,
                  min(first + kMostTotals, entry.getSize(columns)));
  });
  entry.finish(nest, units.ceilDiv(unitsInTask));
}

/// The threads of a warp, or of part of one, that share a chunk.
static int64_t chooseGroup(const Sweep &sweep) {
  std::optional<int64_t> length = sweep.nest.loops.back().size.getConstant();
  if (!sweep.isAlongLine())
    return 1;
  return llvm::PowerOf2Ceil(
      std::clamp<int64_t>(length.value_or(kWarpThreads), 1, kWarpThreads));
}

void Scanner::runOnGpu() {
  int64_t group = chooseGroup(sweep);
  Size units = gpu::countSteps(nest, nest.getKept());
  Type i64 = builder.getI64Type();
  Expr thread = gpu::getBlock(builder).to(i64) * kBlockThreads +
                gpu::getThread(builder).to(i64);
  Expr member = thread & (group - 1), unit = thread >> llvm::Log2_64(group);
  // Each of a warp's threads must reach its shuffles, so those past the end
  // repeat the last one's work, and store nothing.
  Expr isInside = unit < entry.getSize(units);
  unit = min(unit, entry.getSize(units - 1));
  Scope scope(entry, nest);
  if (!sweep.isAlongLine())
    scope.enter(sweep.fast, gpu::takeDigit(unit, scope.getExtent(sweep.fast)));
  gpu::enterAll(scope, nest, nest.getKept() & ~only(sweep.fast), unit);

  auto [begin, end] = getChunk(scope);
  auto scanGroup = [&](Expr own) {
    Expr total = own;
    for (int64_t distance = 1; distance < group; distance *= 2) {
      Expr other = gpu::shuffle(total, distance);
      own = select((member & distance) != 0, combine(other, own), own);
      total = combine(other, total);
    }
    return std::pair(own, total);
  };
  int64_t unrolled = std::clamp<int64_t>(
      sweep.chunkLength.ceilDiv(group).getConstant().value_or(kUnrolled), 1,
      kUnrolled);
  auto step = [&](Expr first, const Exprs &carried) {
    SmallVector<Scope> places(unrolled, scope);
    Exprs terms, isInChunk;
    for (auto [index, place] : llvm::enumerate(places)) {
      Expr position = first + member + index * group;
      isInChunk.push_back(position < end);
      place.enter(line, min(position, end - 1));
      terms.push_back(select(isInChunk.back(), load(place), getIdentity()));
    }
    Expr carry = carried[0];
    for (auto [place, term, isIn] : llvm::zip_equal(places, terms, isInChunk)) {
      auto [own, total] =
          sweep.storesTotal ? std::pair(term, term) : scanGroup(term);
      if (!sweep.storesTotal)
        emitIf(isInside & isIn, [&] { store(place, combine(carry, own)); });
      carry = combine(carry, total);
    }
    return Exprs{carry};
  };
  Expr carry =
      emitFor(begin, end, unrolled * group, {loadCarry(scope)}, step)[0];
  if (sweep.storesTotal) {
    Expr total = scanGroup(carry).second;
    emitIf(isInside & (member == 0), [&] { store(scope, total); });
  }
  // Each round of a group's scan combines twice.
  double each =
      sweep.storesTotal || group == 1 ? 1 : 2 + 2 * llvm::Log2_64(group);
  entry.addWork(each *
                static_cast<double>(
                    (units * sweep.chunkLength).evaluate(nest.typicalSymbols)));
  entry.finish(nest, (units * group).ceilDiv(kBlockThreads), kBlockThreads);
}

static void launch(const Sweep &sweep, KernelDraft &draft) {
  if (sweep.nest.loops[0].size == 0)
    return;
  Scanner scanner(sweep, draft);
  draft.request.target.isGpu() ? scanner.runOnGpu() : scanner.runOnCpu();
}

static Combiner getCombiner(lap::ScanKind kind) {
  switch (kind) {
  case lap::ScanKind::Sum:
    return Combiner::Add;
  case lap::ScanKind::Product:
    return Combiner::Mul;
  case lap::ScanKind::Min:
    return Combiner::Min;
  case lap::ScanKind::Max:
    return Combiner::Max;
  case lap::ScanKind::LogSumExp:
    return Combiner::LogAddExp;
  }
}

/// Puts a loop of one chunk in front.
static void addChunkLoop(LoopNest &nest) {
  nest.loops.insert(nest.loops.begin(), {1});
  for (Linear *access : {&nest.nodes[0].position, &nest.stores[0].position})
    access->strides.insert(access->strides.begin(), 0);
  nest.nodes[0].loops = nest.getKept() | nest.getReduced();
}

/// The launch that does the whole scan in one chunk.
static Sweep planWhole(LoopNest nest, lap::ScanOp scan, const Target &target) {
  std::array accesses = {&nest.nodes[0].position, &nest.stores[0].position};
  if (!nest.getReduced()) { // Simplifying has dropped a line of one element.
    nest.loops.push_back({1, /*reduced=*/true});
    for (Linear *access : accesses)
      access->strides.push_back(0);
  }
  nest.stores[0].everyStep = true;
  unsigned fast = chooseFastLoop(nest, nest.getKept() | nest.getReduced());
  Size length = nest.loops.back().size;
  for (Linear *access : accesses)
    if (Size &stride = access->strides.back(); scan.getReverse()) {
      access->offset += (length - 1) * stride;
      stride *= -1;
    }
  addChunkLoop(nest);

  Type stored = scan.getType().getElementType(), held = getRegisterType(stored);
  Combiner combiner = getCombiner(scan.getKind());
  // As PyTorch does, so that a long line loses no digits.
  if (stored.isF32() && !target.isGpu() && combiner != Combiner::Min &&
      combiner != Combiner::Max)
    held = Float64Type::get(scan.getContext());
  return {std::move(nest), combiner, held, stored, fast + 1, length};
}

/// It follows the sizes of each run, and is 1 where the lines are enough.
static Size countChunks(const Sweep &whole, const Target &target) {
  const LoopNest &nest = whole.nest;
  Size lines = gpu::countSteps(nest, nest.getKept()).max(1), wanted, least;
  if (target.isGpu()) {
    int64_t group = chooseGroup(whole);
    wanted = Size(kEnoughLines / group).floorDiv(lines);
    least = kLeastSteps * group;
  } else {
    Size width = whole.isAlongLine()
                     ? 1
                     : nest.loops[whole.fast].size.min(kMostTotals).max(1);
    // Chunks read the source twice, which only very few lines make up for.
    wanted = Size(kEnoughLineTasks / 16).floorDiv(lines.ceilDiv(width)).min(1) *
             Size(kEnoughLineTasks).ceilDiv(lines.ceilDiv(width));
    least = Size(kTaskElements).floorDiv(width);
  }
  Size most = whole.chunkLength.floorDiv(least);
  return (1 - most).isNonNegative() ? 1 : most.min(wanted).max(1);
}

/// Where each chunk's total lies in scratch, in the order that suits `whole`.
static Linear placeTotals(const Sweep &whole, const Size &count, bool isGpu) {
  Linear totals{0, Sizes(whole.nest.loops.size(), 0)};
  SmallVector<unsigned> order =
      gpu::listLoops(whole.nest, whole.nest.getKept());
  unsigned first = isGpu || whole.isAlongLine() ? 0 : whole.fast;
  llvm::erase(order, first);
  order.insert(order.begin(), first);
  Size stride = 1;
  for (unsigned loop : order) {
    totals.strides[loop] = stride;
    stride *= loop ? whole.nest.loops[loop].size : count;
  }
  return totals;
}

void emitScan(LoopNest nest, KernelDraft &draft) {
  const Target &target = draft.request.target;
  Sweep last =
      planWhole(std::move(nest), cast<lap::ScanOp>(draft.request.op), target);
  draft.kernel.variant = "scan";
  if (Size chunks = countChunks(last, target); chunks != 1) {
    Size lines = gpu::countSteps(last.nest, last.nest.getKept());
    draft.kernel.scratch.push_back(
        {lines * (chunks - 1) * lap::getElementBytes(last.held)});
    Linear totals = placeTotals(last, chunks - 1, target.isGpu());
    last.chunkLength = last.chunkLength.ceilDiv(chunks);

    Sweep first = last;
    first.nest.loops[0].size = chunks - 1;
    first.nest.stores[0] = {kTotals, totals, 0};
    first.stored = first.held;
    first.storesTotal = true;
    launch(first, draft);

    // It runs in place, and only where there are totals to combine.
    Sweep second = first;
    Linear along = totals;
    std::swap(along.strides.front(), along.strides.back());
    second.nest.loops.front().size = (chunks - 2).max(0).min(1);
    second.nest.loops.back().size = second.chunkLength = chunks - 1;
    second.nest.nodes[0].buffer = kTotals;
    second.nest.nodes[0].position = along;
    second.nest.nodes[0].type = second.held;
    second.nest.stores[0] = {kTotals, along, 0, /*everyStep=*/true};
    second.storesTotal = false;
    if (along.strides.back() == 1)
      second.fast = second.getLine();
    launch(second, draft);

    last.nest.loops[0].size = chunks;
    last.carries = totals;
  }
  launch(last, draft);
}

} // namespace shiplap::loops
