// A pointwise nest whose tensors lie in two orders. A block takes a square
// tile, and turns the odd ones round in shared memory.
#include "lowering/kernels/loops/GpuSchedule.h"
#include "lowering/kernels/loops/GpuThreads.h"
#include "lowering/kernels/loops/Targets.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

static constexpr int64_t kSide = kWarpThreads;
/// An odd pitch spreads a column over all the banks.
static constexpr int64_t kPitch = kSide + 1;
static constexpr size_t kMostTiles = 8;

namespace {
class Transposer {
public:
  Transposer(const LoopNest &nest, unsigned fast, unsigned across,
             KernelDraft &draft)
      : nest(nest), fast(fast), across(across), entry(draft),
        builder(entry.builder), outer(entry, nest) {}
  void run();

private:
  /// Calls `body(scope, offset in a tile)` for each of the thread's elements.
  /// Neighbouring threads take neighbouring steps of the loop `along`.
  void walk(unsigned along, function_ref<void(Scope &, Expr)> body);
  TensorMemory allocateTile(NodeId id) {
    return entry.allocateLocal(getRegisterType(nest.nodes[id].type),
                               kSide * kPitch);
  }

  const LoopNest &nest;
  unsigned fast, across;
  Entry entry;
  OpBuilder &builder;
  Scope outer;
  /// The tile's first steps.
  Expr firstFast, firstAcross;
};
} // namespace

void Transposer::walk(unsigned along, function_ref<void(Scope &, Expr)> body) {
  Expr thread = gpu::getThread(builder);
  Expr lane = thread & (kSide - 1), warp = thread >> llvm::Log2_64(kSide);
  for (int64_t line = 0; line < kSide; line += kBlockThreads / kSide) {
    Expr column = along == fast ? lane : warp + line;
    Expr row = along == fast ? warp + line : lane;
    Scope scope = outer;
    scope.enter(fast, firstFast + column.to(firstFast.getType()));
    scope.enter(across, firstAcross + row.to(firstAcross.getType()));
    auto isInside = [&](unsigned loop) {
      return nest.loops[loop].size.isMultipleOf(kSide)
                 ? constant(builder, builder.getI1Type(), 1)
                 : scope.getPosition(loop) < scope.getExtent(loop);
    };
    emitIf(isInside(fast) & isInside(across),
           [&] { body(scope, row * kPitch + column); });
  }
}

void Transposer::run() {
  LoopSet others = nest.getKept() & ~only(fast) & ~only(across);
  Size columns = nest.loops[fast].size.ceilDiv(kSide);
  Size rows = nest.loops[across].size.ceilDiv(kSide);
  Expr block = gpu::getBlock(builder);
  Type type =
      gpu::getCounterType(builder, gpu::countSteps(nest, nest.getKept()));
  firstFast = gpu::takeDigit(block, entry.getSize(columns)).to(type) * kSide;
  firstAcross = gpu::takeDigit(block, entry.getSize(rows)).to(type) * kSide;
  gpu::enterAll(outer, nest, others, block);

  ScalarEmitter emitter = entry.getEmitter(1);
  SmallVector<std::pair<NodeId, TensorMemory>> loaded;
  for (auto [id, node] : llvm::enumerate(nest.nodes))
    if (node.isTransposedLoad(fast, across))
      loaded.emplace_back(id, allocateTile(id));
  DenseMap<const Store *, TensorMemory> stored;
  for (const Store &store : nest.stores)
    if (store.position.isTransposed(fast, across))
      stored[&store] = allocateTile(store.value);

  if (!loaded.empty()) {
    walk(across, [&](Scope &scope, Expr offset) {
      for (auto &[id, tile] : loaded) {
        scope.compute(id);
        emitter.store(tile, {offset}, scope.get(id));
      }
    });
    gpu::syncBlock(builder);
  }
  walk(fast, [&](Scope &scope, Expr offset) {
    for (auto &[id, tile] : loaded)
      scope.define(id, emitter.load(tile, {offset}));
    scope.compute(nest.getEpilogue().inputs);
    for (const Store &store : nest.stores)
      if (stored.contains(&store))
        emitter.store(stored[&store], {offset}, scope.get(store.value));
      else
        scope.store(store);
  });
  if (!stored.empty()) {
    gpu::syncBlock(builder);
    walk(across, [&](Scope &scope, Expr offset) {
      for (const Store &store : nest.stores)
        if (stored.contains(&store)) {
          scope.define(store.value, emitter.load(stored[&store], {offset}));
          scope.store(store);
        }
    });
  }
  entry.finish(nest, columns * rows * gpu::countSteps(nest, others),
               kBlockThreads);
}

bool tryGpuTranspose(const LoopNest &nest, KernelDraft &draft) {
  if (nest.getReduced() || nest.isScatter())
    return false;
  unsigned fast = chooseFastLoop(nest, nest.getKept());
  for (unsigned across : gpu::listLoops(nest, nest.getKept() & ~only(fast))) {
    size_t tiles =
        llvm::count_if(nest.getAccesses(), [&](const Linear *access) {
          return access->isTransposed(fast, across);
        });
    if (!tiles || tiles > kMostTiles ||
        std::min(nest.countSteps(only(fast)), nest.countSteps(only(across))) <
            kSide / 2)
      continue;
    if (draft.kernel.launches.empty())
      draft.kernel.variant = "transposing pointwise";
    Transposer(nest, fast, across, draft).run();
    return true;
  }
  return false;
}

} // namespace shiplap::loops
