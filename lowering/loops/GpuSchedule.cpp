#include "lowering/loops/GpuSchedule.h"

#include "dialects/lap/Lap.h"

using namespace mlir;

namespace shiplap::loops {

/// The widest access of one thread.
static constexpr int64_t kVectorBytes = 16, kMaxLanes = 8;
/// A reduction with fewer threads than this leaves a large GPU idle.
static constexpr int64_t kEnoughThreads = 1 << 16;
/// A thread's steps in a reduction that is shared, and in a chunk of one.
static constexpr int64_t kStepsInGroup = 4, kStepsInChunk = 16;
/// What a block may use to combine its columns.
static constexpr int64_t kSharedBytes = 32 << 10;

/// The loop along which neighbouring threads touch the least memory.
static unsigned chooseFastLoop(const LoopNest &nest, LoopSet candidates) {
  std::optional<unsigned> best;
  double lowest = 0;
  for (unsigned loop = nest.loops.size(); loop--;) {
    if (!(candidates & only(loop)))
      continue;
    auto run = static_cast<double>(
        std::min<int64_t>(nest.countSteps(only(loop)), kMaxLanes));
    double cost = 0;
    for (const Linear *access : nest.getAccesses()) {
      const Size &stride = access->strides[loop];
      cost += static_cast<double>(nest.countSteps(access->getLoops())) /
              (stride == 0 || stride == 1 ? run : 1);
    }
    if (!best || cost < lowest)
      std::tie(best, lowest) = std::pair(loop, cost);
  }
  return *best;
}

static unsigned chooseLanes(const LoopNest &nest, unsigned loop) {
  int64_t narrowest = kVectorBytes;
  auto meet = [&](const Linear &position, Type type) {
    if (position.strides[loop] == 1)
      narrowest = std::min<int64_t>(narrowest, lap::getElementBytes(type));
  };
  for (const Node &node : nest.nodes)
    if (node.kind == Node::Kind::Load)
      meet(node.position, node.type);
  for (const Store &store : nest.stores)
    meet(store.position, nest.nodes[store.value].type);
  int64_t lanes = std::min(kVectorBytes / narrowest, kMaxLanes);
  while (!nest.loops[loop].size.isMultipleOf(lanes))
    lanes /= 2;
  return lanes;
}

static int64_t chooseGroup(const LoopNest &nest, const GpuSchedule &schedule) {
  int64_t steps = nest.countSteps(nest.getReduced());
  if (schedule.isAlongRows()) {
    // A whole warp reads a short row at once, if the row has enough for it.
    int64_t vectors = llvm::divideCeilSigned(steps, schedule.lanes);
    int64_t wanted =
        std::max(std::min(vectors, kWarpThreads), vectors / kStepsInGroup);
    return std::min<int64_t>(llvm::PowerOf2Ceil(wanted), kBlockThreads);
  }
  int64_t bytes = 0;
  for (const Node &node : nest.nodes)
    if (node.kind == Node::Kind::Reduce)
      bytes += kBlockThreads * schedule.lanes *
               std::max<int64_t>(lap::getElementBytes(node.type), 4);
  if (!bytes || bytes > kSharedBytes ||
      nest.countSteps(nest.getKept()) >= kEnoughThreads * schedule.lanes)
    return 1;
  return std::min<int64_t>(
      llvm::PowerOf2Ceil(llvm::divideCeilSigned(steps, kStepsInGroup)),
      kBlockThreads / kWarpThreads);
}

/// Splits a reduction that would leave few threads with much to do.
static void splitReduction(LoopNest &nest, GpuSchedule &schedule,
                           Kernel &kernel) {
  unsigned longest = nest.loops.size() - 1;
  for (auto [index, loop] : llvm::enumerate(nest.loops))
    if (loop.reduced &&
        nest.countSteps(only(index)) > nest.countSteps(only(longest)))
      longest = index;
  bool alongRows = schedule.isAlongRows();
  int64_t threads = nest.countSteps(nest.getKept()) * schedule.group /
                    (alongRows ? 1 : schedule.lanes);
  int64_t group = alongRows ? kBlockThreads : kBlockThreads / kWarpThreads;
  int64_t reach = kStepsInChunk * group * (alongRows ? schedule.lanes : 1);
  // A size that is only typical may turn out far larger.
  bool isUnbounded = !nest.loops[longest].size.isConstant() &&
                     kernel.launches.empty() && (!alongRows || !nest.getKept());
  if (threads >= kEnoughThreads ||
      (!isUnbounded && nest.countSteps(nest.getReduced()) <= 2 * reach))
    return;
  int64_t chunk = llvm::divideCeilSigned(
      reach, nest.countSteps(nest.getReduced() & ~only(longest)));
  schedule.rest = nest.split(
      longest, llvm::alignTo(std::max<int64_t>(chunk, 2), schedule.lanes),
      kernel);
  ++schedule.fastLoop;
  schedule.spread = nest.getKept();
  schedule.group = chooseGroup(nest, schedule);
}

GpuSchedule scheduleForGpu(LoopNest &nest, bool deterministic, Kernel &kernel) {
  GpuSchedule schedule;
  LoopSet all = nest.getKept() | nest.getReduced();
  if (nest.isScatter()) {
    // An atomic on fewer than 32 bits takes the whole word, which may reach
    // outside the tensor.
    const Store &store = nest.stores.front();
    bool isNarrow = store.accumulates &&
                    nest.nodes[store.value].type.getIntOrFloatBitWidth() < 32;
    schedule.spread = deterministic || isNarrow ? nest.getKept() : all;
    schedule.fastLoop =
        chooseFastLoop(nest, schedule.spread ? schedule.spread : all);
    return schedule;
  }
  schedule.spread = nest.getKept();
  schedule.fastLoop = chooseFastLoop(nest, all);
  schedule.lanes = chooseLanes(nest, schedule.fastLoop);
  schedule.group = chooseGroup(nest, schedule);
  if (nest.canSplit())
    splitReduction(nest, schedule, kernel);
  return schedule;
}

} // namespace shiplap::loops
