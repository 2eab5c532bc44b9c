#include "lowering/kernels/loops/CpuSchedule.h"

#include "lowering/codegen/ScalarEmitter.h"

using namespace mlir;

namespace shiplap::loops {

/// A task's instructions, for each lane: several times what it costs to hand
/// one to another thread.
static constexpr int64_t kTaskCost = 1 << 16;
/// With this many tasks, a reduction need not be split to keep cores busy.
static constexpr int64_t kEnoughTasks = 64;
/// The running sums of this many columns stay in the L1 cache.
static constexpr int64_t kMaxColumns = 1024;
/// A column's partial sum takes at least this many rows, so that partial sums
/// are little traffic; and not many more, so that they lose little precision.
static constexpr int64_t kRowsInChunk = 64;
/// The same, where the rows are also reduced, and so are more work.
static constexpr int64_t kLeastRowsInPart = 16;
/// Every tile of the lanes' loop is a multiple of the widest vector.
static constexpr int64_t kWidestVector = 64;
static constexpr int64_t kTransposedTile = 64;
/// A block of rows this long stays in the L1 cache from one pass to the next.
static constexpr int64_t kShortRow = 512;
/// A nest of fewer steps fits the L2 cache, and so do two rows of half as many.
static constexpr int64_t kCachedSteps = 1 << 17;

static bool hasShortRows(const LoopNest &nest) {
  unsigned kept = llvm::popcount(nest.getKept());
  return kept && !nest.isScatter() && !nest.chunks &&
         nest.countSteps(nest.getReduced()) <= kShortRow &&
         nest.countSteps(only(kept - 1)) >= 4;
}

/// Rough instructions for the whole nest, if `loop` has the lanes.
static double estimate(const LoopNest &nest, unsigned loop, int64_t lanes) {
  int64_t size = nest.getTypical(nest.loops[loop].size);
  auto vectors = static_cast<double>(llvm::divideCeil(size, lanes));
  bool inBlocks = nest.loops[loop].reduced && hasShortRows(nest);
  auto count = [&](LoopSet set) {
    auto others = static_cast<double>(nest.countSteps(set & ~only(loop)));
    if (set & only(loop))
      return others * vectors;
    return inBlocks && !(set & nest.getReduced())
               ? others / static_cast<double>(lanes)
               : others;
  };
  auto getAccessCost = [&](const Linear &position) {
    int64_t step = position.strides[loop].getConstant().value_or(INT64_MAX);
    if (step >= -1 && step <= 1)
      return 1.0;
    // A gather takes a cycle or more for each lane.
    return 2.0 *
           static_cast<double>(step > 1 && step <= kMostStep ? step : lanes);
  };
  LoopSet all = nest.getKept() | nest.getReduced();
  // Each start of the innermost loop costs something too.
  double total =
      count(all) + 4 * static_cast<double>(nest.countSteps(all & ~only(loop)));
  for (const Store &store : nest.stores)
    total += 2 * getAccessCost(store.position) *
             count(store.everyStep ? all : nest.getKept());
  for (auto [id, node] : llvm::enumerate(nest.nodes)) {
    if (node.kind == Node::Kind::Load)
      total += getAccessCost(node.position) * count(node.loops);
    else if (node.kind != Node::Kind::Reduce)
      total += nest.getCost(id) * count(node.loops);
    else if (nest.loops[loop].reduced)
      total += count(all) + (inBlocks ? 64 : 16) * count(node.loops);
    else
      total += 3 * count(all);
  }
  return total;
}

/// Nothing if the nest is best left scalar.
static std::optional<unsigned> chooseLaneLoop(const LoopNest &nest,
                                              int64_t lanes) {
  std::optional<unsigned> best;
  double lowest = 0;
  for (unsigned loop = nest.loops.size(); loop--;) {
    if (nest.columnTotals && !nest.loops[loop].reduced)
      continue;
    if (nest.isScatter()) {
      const Store &store = nest.stores.front();
      if (store.position.strides[loop] != 1 ||
          llvm::any_of(store.subscripts, [&](const Subscript &subscript) {
            return nest.nodes[subscript.index].loops & only(loop);
          }))
        continue;
    }
    if (double cost = estimate(nest, loop, lanes); !best || cost < lowest)
      std::tie(best, lowest) = std::pair(loop, cost);
  }
  return best;
}

/// Whether a vector that takes several steps of the last two loops is stored
/// whole, and needs no gather to load.
static bool canFoldLastLoop(const LoopNest &nest, int64_t lanes) {
  unsigned last = nest.loops.size() - 1;
  int64_t size = nest.loops[last].size.getConstant().value_or(0);
  if (nest.getReduced() || nest.isScatter() || !last || size < 2 ||
      size >= lanes || lanes % size ||
      nest.countSteps(only(last - 1)) * size < lanes)
    return false;
  auto isDense = [&](const Store &store) {
    return store.position.strides[last] == 1 &&
           store.position.strides[last - 1] == size;
  };
  auto isNear = [&](const Node &node) {
    if (node.kind != Node::Kind::Load)
      return !node.isExtract();
    auto isWithin = [&](unsigned loop, int64_t most) {
      int64_t stride = node.position.strides[loop].getConstant().value_or(-1);
      return stride >= 0 && stride <= most;
    };
    return isWithin(last, kMostStep) && isWithin(last - 1, 2 * size);
  };
  return llvm::all_of(nest.stores, isDense) && llvm::all_of(nest.nodes, isNear);
}

/// Makes a loop the last of its kind, and gives its new number.
static unsigned moveInward(LoopNest &nest, unsigned loop) {
  auto order = llvm::to_vector(llvm::seq<unsigned>(nest.loops.size()));
  for (; loop + 1 < order.size() &&
         nest.loops[loop + 1].reduced == nest.loops[loop].reduced;
       ++loop)
    std::swap(order[loop], order[loop + 1]);
  nest.reorder(order);
  return loop;
}

/// The steps of the whole nest that make a task.
static int64_t getStepsInTask(const LoopNest &nest) {
  int64_t cost = 2 * nest.stores.size();
  for (auto [id, node] : llvm::enumerate(nest.nodes))
    if (node.loops)
      cost += node.kind == Node::Kind::Load ? 2 : nest.getCost(id);
  return std::max<int64_t>(kTaskCost / cost, 1024);
}

/// A multiple of `unit`, not much over `most`, that cuts `size` evenly.
static int64_t cutEvenly(int64_t size, int64_t most, int64_t unit) {
  return llvm::alignTo(llvm::divideCeil(size, llvm::divideCeil(size, most)),
                       unit);
}

/// Splits a reduction that would have few tasks, or long chains of additions.
static void splitReduction(LoopNest &nest, CpuSchedule &schedule,
                           Kernel &kernel) {
  unsigned longest = nest.loops.size() - 1;
  bool isUnbounded = false;
  for (auto [index, loop] : llvm::enumerate(nest.loops)) {
    if (!loop.reduced)
      continue;
    if (nest.countSteps(only(index)) > nest.countSteps(only(longest)))
      longest = index;
    // A typical value says little about a sum of partial sums.
    isUnbounded |= !loop.size.isConstant() && kernel.launches.empty();
  }
  int64_t kept = nest.countSteps(nest.getKept());
  int64_t steps = getStepsInTask(nest), reach = steps;
  if (nest.loops[schedule.laneLoop].reduced) {
    if (kept >= kEnoughTasks)
      reach *= kEnoughTasks;
    isUnbounded &= !nest.getKept();
  } else {
    int64_t columns = nest.countSteps(only(schedule.laneLoop));
    reach = std::max(kRowsInChunk,
                     steps / std::clamp(columns, kWidestVector, kMaxColumns));
    if (kept >= kEnoughTasks * kMaxColumns)
      reach *= 8;
  }
  if (!isUnbounded && nest.countSteps(nest.getReduced()) <= 4 * reach)
    return;
  int64_t chunk = llvm::divideCeil(
      reach, nest.countSteps(nest.getReduced() & ~only(longest)));
  if (longest == schedule.laneLoop)
    chunk = llvm::alignTo(chunk, kWidestVector);
  schedule.rest = nest.split(longest, chunk, kernel);
  ++schedule.laneLoop;
}

/// Finds a loop along which loads that would be gathers are consecutive.
static void findTransposition(LoopNest &nest, CpuSchedule &schedule) {
  unsigned last = schedule.laneLoop;
  for (unsigned loop = last; loop--;) {
    if (nest.countSteps(only(loop)) < schedule.lanes / 2 ||
        llvm::none_of(nest.nodes, [&](const Node &node) {
          return node.isTransposedLoad(last, loop);
        }))
      continue;
    auto order = llvm::to_vector(llvm::seq<unsigned>(nest.loops.size()));
    std::rotate(order.begin() + loop, order.begin() + loop + 1,
                order.begin() + last);
    nest.reorder(order);
    schedule.transposedLoop = last - 1;
    return;
  }
}

static void chooseTiles(const LoopNest &nest, CpuSchedule &schedule) {
  int64_t wanted = getStepsInTask(nest);
  int64_t steps = nest.countSteps(nest.getReduced());
  if (nest.columnTotals)
    wanted =
        std::max(wanted, steps * std::clamp(nest.countSteps(nest.getKept()) /
                                                kEnoughTasks,
                                            kLeastRowsInPart, kRowsInChunk));
  schedule.tiles.resize(llvm::popcount(nest.getKept()));
  for (unsigned loop = schedule.tiles.size(); loop--;) {
    int64_t size = nest.countSteps(only(loop));
    int64_t tile = llvm::divideCeil(wanted, steps);
    bool hasLanes = loop == schedule.laneLoop;
    if (hasLanes && nest.getReduced())
      tile = nest.canSplit() || nest.chunks
                 ? kMaxColumns
                 : std::clamp(tile, 2 * kWidestVector, kMaxColumns);
    // A size that is only typical may turn out far larger.
    if (nest.loops[loop].size.isConstant() || size > tile)
      tile = cutEvenly(size, tile, 1);
    if (hasLanes)
      tile = llvm::alignTo(tile, kWidestVector);
    if (loop + 1 == schedule.tiles.size())
      tile = llvm::alignTo(tile, schedule.rowsInBlock);
    if (schedule.transposedLoop && loop >= *schedule.transposedLoop)
      tile = kTransposedTile;
    schedule.tiles[loop] = tile;
    steps *= std::min(tile, size);
  }
}

static std::optional<unsigned>
choosePrefetchingPass(const LoopNest &nest, const CpuSchedule &schedule) {
  SmallVector<Pass> passes = nest.getPasses();
  if (passes.size() < 2 || !nest.getKept() ||
      !nest.loops[schedule.laneLoop].reduced ||
      nest.countSteps(nest.getKept() | nest.getReduced()) < kCachedSteps ||
      nest.countSteps(nest.getReduced()) > kCachedSteps / 2)
    return std::nullopt;
  return 1;
}

/// Whether it scatters rows that are worth a look at each one's index, but are
/// too short to give the tasks by themselves.
static bool scattersRows(const LoopNest &nest, const CpuSchedule &schedule) {
  std::optional<int64_t> width = nest.loops.front().size.getConstant();
  return nest.isScatter() && nest.getKept() == only(0) && nest.getReduced() &&
         schedule.laneLoop == 0 && schedule.lanes > 1 && width &&
         *width >= 32 && *width < kRowOwners * kWidestVector;
}

CpuSchedule scheduleForCpu(LoopNest &nest, const Target &target,
                           Kernel &kernel) {
  CpuSchedule schedule;
  schedule.laneLoop = nest.loops.size() - 1;
  if (canFoldLastLoop(nest, target.lanes)) {
    schedule.foldsLastLoop = true;
    schedule.lanes = target.lanes;
    --schedule.laneLoop;
  } else if (std::optional<unsigned> loop =
                 chooseLaneLoop(nest, target.lanes)) {
    schedule.laneLoop = moveInward(nest, *loop);
    int64_t size =
        nest.loops[schedule.laneLoop].size.getConstant().value_or(target.lanes);
    schedule.lanes =
        llvm::PowerOf2Ceil(std::clamp<int64_t>(size, 1, target.lanes));
  }
  if (nest.canSplit())
    splitReduction(nest, schedule, kernel);
  if (!nest.getReduced() && !schedule.foldsLastLoop && schedule.lanes >= 8)
    findTransposition(nest, schedule);
  if (scattersRows(nest, schedule)) {
    Size width = nest.loops.front().size;
    schedule.tasksOwnRows = true;
    schedule.tiles = {*width.getConstant()};
    schedule.tasks = (nest.getRowLength() * width)
                         .ceilDiv(getStepsInTask(nest))
                         .min(kRowOwners);
    return schedule;
  }
  if (nest.loops[schedule.laneLoop].reduced && schedule.lanes > 1 &&
      hasShortRows(nest))
    schedule.rowsInBlock = target.lanes;
  schedule.prefetchingPass = choosePrefetchingPass(nest, schedule);
  chooseTiles(nest, schedule);
  for (auto [loop, tile] : llvm::zip(nest.loops, schedule.tiles))
    schedule.tasks *= loop.size.ceilDiv(tile);
  if (nest.columnTotals)
    schedule.rest = nest.finishColumnSums(schedule.tasks, kernel);
  return schedule;
}

} // namespace shiplap::loops
