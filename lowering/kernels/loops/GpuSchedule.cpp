#include "lowering/kernels/loops/GpuSchedule.h"

#include "dialects/lap/Lap.h"
#include "lowering/kernels/loops/Scope.h"

using namespace mlir;

namespace shiplap::loops {

static constexpr int64_t kMaxLanes = 8;
/// A loop of fewer vectors than this would be mostly edges.
static constexpr int64_t kLeastVectors = 4;
/// A reduction with fewer threads than this leaves a large GPU idle.
static constexpr int64_t kEnoughThreads = 1 << 16;
/// A thread's steps in a reduction that is shared, and in a chunk of one.
static constexpr int64_t kStepsInGroup = 4, kStepsInChunk = 16;
/// What a block may use to combine its columns.
static constexpr int64_t kSharedBytes = 32 << 10;

/// A row of more vectors does not stay in the L1 cache, which many rows share.
static constexpr int64_t kLongRowVectors = 1024, kLongRowThreads = 512;
/// The running column sums of one thread.
static constexpr int64_t kMostHeldSums = 72;

unsigned chooseFastLoop(const LoopNest &nest, LoopSet candidates) {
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
  return std::min(kVectorBytes / narrowest, kMaxLanes);
}

/// Edges take a second copy of the code, which only these nests have a place
/// for. The others narrow their vectors until those divide the loop.
static void fitLanes(const LoopNest &nest, GpuSchedule &schedule) {
  unsigned fast = schedule.fastLoop;
  bool mayHaveEdges =
      !nest.columnTotals && !(nest.getReduced() & ~only(fast)) &&
      nest.countSteps(only(fast)) >= kLeastVectors * schedule.lanes;
  while (!mayHaveEdges && !nest.loops[fast].size.isMultipleOf(schedule.lanes))
    schedule.lanes /= 2;
  schedule.hasEdges = !nest.loops[fast].size.isMultipleOf(schedule.lanes);
}

/// The access with which the most memory is aligned, if that beats none.
static void chooseAnchor(const LoopNest &nest, GpuSchedule &schedule) {
  SmallVector<const Linear *> dense = nest.getAccesses();
  llvm::erase_if(dense, [&](const Linear *access) {
    return access->strides[schedule.fastLoop] != 1;
  });
  auto measure = [&](const Linear *anchor) {
    double aligned = 0;
    for (const Linear *access : dense)
      aligned += static_cast<double>(nest.countSteps(access->getLoops())) *
                 static_cast<double>(countAligned(*access, schedule.fastLoop,
                                                  schedule.lanes, anchor));
    return aligned;
  };
  for (const Linear *access : dense)
    if (measure(access) > measure(schedule.getAnchor()))
      schedule.anchor = *access;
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

/// The request's value for a setting. The `others` become candidates.
static int offer(const KernelRequest &request, Kernel &kernel, StringRef name,
                 int usual, ArrayRef<int> others) {
  for (int other : others)
    kernel.candidates.push_back(kernel.candidates[0].with(name, other));
  return request.getSetting(name, usual);
}

static void planColumnSums(const LoopNest &nest, const KernelRequest &request,
                           GpuSchedule &schedule, Kernel &kernel) {
  int64_t sums = llvm::count_if(nest.stores, std::mem_fn(&Store::sumsRows));
  int64_t vectors = nest.countSteps(nest.getReduced()) / schedule.lanes;
  while (schedule.group < kBlockThreads &&
         llvm::divideCeilSigned(vectors, schedule.group) * schedule.lanes *
                 sums >
             kMostHeldSums)
    schedule.group *= 2;
  Size rows = 1;
  for (const Loop &loop : nest.loops)
    if (!loop.reduced)
      rows *= loop.size;
  int parts = offer(request, kernel, "parts", 256, {512, 128, 1024});
  schedule.parts =
      rows.ceilDiv(kBlockThreads / schedule.group).min(std::max(parts, 1));
  schedule.rest = nest.finishColumnSums(schedule.parts, kernel);
}

static void planRowCache(const LoopNest &nest, const KernelRequest &request,
                         GpuSchedule &schedule, Kernel &kernel) {
  unsigned fast = schedule.fastLoop;
  int64_t vectors = nest.countSteps(only(fast)) / schedule.lanes;
  if (nest.getReduced() != only(fast) || vectors <= kLongRowVectors)
    return;
  DenseMap<NodeId, unsigned> reads;
  for (const Pass &pass : nest.getPasses())
    for (NodeId id : nest.getCone(pass.inputs)) {
      const Node &node = nest.nodes[id];
      // What all rows share stays in the L2 cache.
      if (node.kind == Node::Kind::Load && node.position.strides[fast] == 1 &&
          node.loops == (nest.getKept() | only(fast)) && ++reads[id] == 2 &&
          request.tensors[node.buffer.index].alignment >= kVectorBytes &&
          schedule.lanes * lap::getElementBytes(node.type) == kVectorBytes &&
          countAligned(node.position, fast, schedule.lanes,
                       schedule.getAnchor()) == schedule.lanes)
        schedule.cachedLoads.push_back(id);
    }
  if (schedule.cachedLoads.empty())
    return;
  // Two blocks fit an SM, with what each needs beside the row.
  int most = request.target.gpu->sharedKiB / 2 - 2;
  int64_t room = std::min(
      most, offer(request, kernel, "row_cache_kib", most, {0, most / 2}));
  if (room == 0)
    return schedule.cachedLoads.clear();
  schedule.cachedVectors = std::min(
      vectors, (room << 10) / kVectorBytes / std::ssize(schedule.cachedLoads));
  schedule.group = schedule.threads = kLongRowThreads;
}

GpuSchedule scheduleForGpu(LoopNest &nest, bool ordered,
                           const KernelRequest &request, Kernel &kernel) {
  GpuSchedule schedule;
  LoopSet all = nest.getKept() | nest.getReduced();
  if (nest.isScatter()) {
    schedule.spread = ordered ? nest.getKept() : all;
    schedule.fastLoop =
        chooseFastLoop(nest, schedule.spread ? schedule.spread : all);
    return schedule;
  }
  schedule.spread = nest.getKept();
  schedule.fastLoop =
      chooseFastLoop(nest, nest.columnTotals ? nest.getReduced() : all);
  schedule.lanes = chooseLanes(nest, schedule.fastLoop);
  fitLanes(nest, schedule);
  schedule.group = chooseGroup(nest, schedule);
  if (nest.canSplit())
    splitReduction(nest, schedule, kernel);
  if (schedule.hasEdges)
    chooseAnchor(nest, schedule);
  if (nest.columnTotals)
    planColumnSums(nest, request, schedule, kernel);
  else
    planRowCache(nest, request, schedule, kernel);
  return schedule;
}

} // namespace shiplap::loops
