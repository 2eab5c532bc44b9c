// Hands out blocks, and interleaves their warps in a random order.
#include "test/emulator/machine/Machine.h"

#include <cfenv>

namespace shiplap::emulator {

/// Instructions without any visible effect, after which a kernel has hung.
constexpr uint64_t kIdleLimit = 50'000'000;

Block::Block(Grid &grid) : grid(grid) {
  for (unsigned i = 0; i * kLanes < grid.blockSize(); ++i)
    warps.emplace_back(*this, grid, i);
}

void Block::start(uint64_t number) {
  for (unsigned axis = 0; axis < 3; ++axis) {
    id[axis] = number % grid.blocks[axis];
    number /= grid.blocks[axis];
  }
  shared.reset(grid.kernel.staticSharedBytes + grid.dynamicSharedBytes);
  barriers.clear();
  mbarriers.clear();
  spareRegisters = 0;
  runningWarps = warps.size();
  for (Warp &warp : warps)
    warp.start();
}

std::string Block::name() const {
  return join("block (", id[0], ",", id[1], ",", id[2], ")");
}

void Block::tryToOpen(NamedBarrier &barrier) {
  unsigned needed = barrier.threads ? barrier.threads / kLanes : runningWarps;
  if (!barrier.arrived || unsigned(std::popcount(barrier.arrived)) < needed)
    return;
  forEachLane(barrier.waiting, [&](unsigned index) {
    Warp &warp = warps[index];
    warp.clock.merge(barrier.clock);
    warp.barrierState = Warp::Released;
    warp.barrierVotes = barrier.votes;
    warp.barrierVoters = barrier.voters;
  });
  barrier = {};
}

void Block::onWarpExit() {
  grid.idleWork = 0;
  --runningWarps;
  for (auto &[number, barrier] : barriers)
    tryToOpen(barrier);
  if (runningWarps)
    return;
  for (const auto &[address, barrier] : mbarriers)
    if (barrier.bytesInFlight)
      fail("the block exits while a TMA load into its shared memory may still "
           "be in flight");
  for (Warp &warp : warps) {
    for (Warp::BulkStore &store : warp.bulkStores) {
      if (store.time > warp.clock.seen[kBulkActor + warp.index])
        fail("the block exits while a TMA store of warp ", warp.index,
             " may still be reading its shared memory");
      store.finish();
    }
    warp.bulkStores.clear();
  }
}

[[noreturn]] static void reportDeadlock(const Grid &grid,
                                        const std::deque<Block> &resident) {
  std::string text;
  for (const Block &block : resident) {
    if (!block.runningWarps || text.size() > 2000)
      continue;
    for (const Warp &warp : block.warps)
      text += warp.describeWait();
    for (const auto &[number, barrier] : block.barriers)
      if (barrier.arrived)
        text +=
            join("\n  barrier ", number, " has warps ", hex(barrier.arrived));
    for (const auto &[address, barrier] : block.mbarriers)
      text += join("\n  mbarrier at byte ", address - kSharedBase, ": phase ",
                   barrier.phase, " lacks ", barrier.pending, " of ",
                   barrier.expected, " arrivals and ",
                   barrier.expectedBytes - barrier.bytesInFlight, " bytes");
  }
  fail("deadlock in kernel ", grid.kernel.name, ":", text);
}

static bool runWarp(Warp &warp, unsigned budget) {
  try {
    return warp.run(budget);
  } catch (const Fault &fault) {
    throw Fault(fault.kind,
                join(fault.what(), "\n  in kernel ", warp.grid.kernel.name,
                     ", ", warp.block.name(), ", warp ", warp.index,
                     ", at PTX line ", warp.instruction->line, " (",
                     warp.instruction->text, ")"));
  }
}

namespace {
/// The caller may be flushing subnormals.
struct DefaultFloatEnvironment {
  DefaultFloatEnvironment() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved); }
  std::fenv_t saved;
};
} // namespace

void Grid::run(std::mt19937_64 &random) {
  DefaultFloatEnvironment environment;
  uint64_t total = uint64_t(blocks[0]) * blocks[1] * blocks[2], started = 0;
  std::deque<Block> resident;
  while (resident.size() < std::min<uint64_t>(total, processors))
    resident.emplace_back(*this);

  std::vector<Warp *> order;
  while (true) {
    order.clear();
    // Blocks start in the order of their numbers, as they do on hardware.
    for (Block &block : resident) {
      if (!block.runningWarps && started < total)
        block.start(started++);
      for (Warp &warp : block.warps)
        if (warp.alive)
          order.push_back(&warp);
    }
    if (order.empty())
      return;
    std::shuffle(order.begin(), order.end(), random);
    bool moved = false;
    for (Warp *warp : order)
      moved |= runWarp(*warp, 1 + random() % (4u << random() % 10));
    // An arrival at a barrier is progress that completes no instruction.
    if ((!moved && idleWork) || idleWork > kIdleLimit)
      reportDeadlock(*this, resident);
    ++idleWork;
  }
}

} // namespace shiplap::emulator
