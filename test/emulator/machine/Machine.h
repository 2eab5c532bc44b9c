// The state of a running kernel: its grid, blocks and warps.
#ifndef SHIPLAP_TEST_EMULATOR_MACHINE_MACHINE_H
#define SHIPLAP_TEST_EMULATOR_MACHINE_MACHINE_H

#include "test/emulator/machine/Counters.h"
#include "test/emulator/machine/Fault.h"
#include "test/emulator/machine/GlobalMemory.h"
#include "test/emulator/machine/Numbers.h"
#include "test/emulator/machine/SharedMemory.h"
#include "test/emulator/ptx/Program.h"

#include <deque>
#include <random>

namespace shiplap::emulator {

inline constexpr unsigned kLanes = 32;
inline constexpr uint32_t kAllLanes = ~0u;

template <typename Visit>
void forEachLane(uint32_t lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1)
    visit(unsigned(std::countr_zero(lanes)));
}

/// A generic address has its space in the top byte, which is zero for the host
/// addresses that serve as global ones.
inline constexpr unsigned kSpaceShift = 56;

struct Grid {
  const Kernel &kernel;
  Dim3 blocks, threads;
  uint32_t dynamicSharedBytes;
  std::vector<uint8_t> parameters;
  /// This many blocks are resident at once.
  uint32_t processors;
  Counters &counters;
  GlobalMemory &global;
  /// Work done since anything changed that another thread could see.
  uint64_t idleWork = 0;

  uint32_t blockSize() const { return threads[0] * threads[1] * threads[2]; }
  /// Runs the kernel to its end, or throws a Fault that says where it stopped.
  void run(std::mt19937_64 &random);
};

struct NamedBarrier {
  /// A mask of warps each.
  uint32_t arrived = 0, waiting = 0;
  /// Zero stands for all threads that have not exited.
  uint32_t threads = 0;
  uint32_t votes = 0, voters = 0;
  Clock clock;
};

struct Mbarrier {
  uint8_t actor;
  bool valid = false;
  uint32_t expected = 0, pending = 0;
  /// Phases completed since it was initialised, and before that.
  uint32_t phase = 0, earlierPhases = 0;
  int64_t expectedBytes = 0, bytesInFlight = 0;
  /// What has been released to it, and what its last phase made visible.
  Clock released, completed;

  /// The time at which the current phase will complete.
  uint32_t dueTime() const { return earlierPhases + phase + 1; }
};

/// The commit groups of one kind of asynchronous operation. Each thread has its
/// own, but they are numbered for the warp.
struct CommitGroups {
  uint32_t committed = 0;
  std::array<std::vector<uint32_t>, kLanes> open;

  uint32_t dueTime() const { return committed + 1; }
  void commit(uint32_t lanes);
  /// Leaves each lane's newest `keep` groups; returns the last one retired.
  uint32_t retire(uint32_t lanes, uint32_t keep);
};

struct Block;

struct Warp {
  Warp(Block &block, Grid &grid, unsigned index)
      : block(block), grid(grid), index(index) {}

  uint64_t *operator[](Slot slot) { return &slots[size_t(slot) * kLanes]; }
  /// The value in the first active lane.
  uint64_t first(Slot slot) { return (*this)[slot][std::countr_zero(active)]; }
  /// The value that all active lanes must agree on.
  uint64_t uniform(Slot slot, uint64_t mask = ~0u);
  /// The active lanes in which a predicate holds.
  uint32_t lanesWhere(Slot predicate, bool negated);

  Stamp stamp(unsigned lane) const {
    return stampAs(kWarpActor + index, clock.seen[index], lane);
  }
  Stamp stampAs(unsigned actor, uint32_t time,
                unsigned lane = Stamp::kWholeWarp) const {
    return {time, instruction->line, uint8_t(actor), uint8_t(lane)};
  }
  /// Orders the lanes' earlier accesses before their later ones.
  void tick() { ++clock.seen[index]; }
  void release(Clock &into) {
    into.merge(clock);
    tick();
    grid.idleWork = 0;
  }

  /// The current instruction is to be tried again later.
  void stall(const char *reason) { stalledOn = reason; }
  /// The current instruction looked for another thread's write.
  void poll() { polled = true; }

  void start();
  /// Runs at most `budget` instructions; false if it could run none.
  bool run(unsigned budget);
  std::string describeWait() const;

  Block &block;
  Grid &grid;
  const unsigned index;
  const Instruction *instruction = nullptr;
  /// The lanes that have not exited, and those that run the instruction.
  uint32_t alive = 0, active = 0;
  /// The carry flag of each lane.
  uint32_t carries = 0;
  std::vector<uint8_t> local;
  Clock clock;

  enum { Running, AtBarrier, Released } barrierState = Running;
  uint32_t barrierVotes = 0, barrierVoters = 0;
  uint32_t registerLimit = 0;

  CommitGroups copies, bulkCopies, bulkReads;
  /// Bulk stores reach global memory only when a thread waits for that.
  struct BulkStore {
    uint32_t time;
    std::function<void()> finish;
  };
  std::deque<BulkStore> bulkStores;

  struct RegisterUse {
    /// The wgmma group that writes it, and the one that reads it.
    uint32_t writtenBy = 0, readBy = 0;
    /// How many wgmma.fences must have run before a wgmma may use it.
    uint32_t fencesNeeded = 1;
  };
  std::vector<RegisterUse> registerUses;
  uint32_t wgmmaFences = 0, wgmmaCommitted = 0, wgmmaRetired = 0;

private:
  /// Lanes that are at the same instruction.
  struct Path {
    uint32_t pc, lanes;
    const char *stalledOn = nullptr;
  };
  bool step(Path &path);
  bool isConverged(const Path &path);
  void branch(Path &path);
  void mergePaths();
  void trackRegisters();

  std::vector<uint64_t> slots;
  std::vector<Path> paths;
  const char *stalledOn = nullptr;
  bool polled = false;
};

struct Block {
  explicit Block(Grid &grid);
  Block(const Block &) = delete;

  void start(uint64_t number);
  /// Opens the barrier if everyone that it waits for is there.
  void tryToOpen(NamedBarrier &barrier);
  void onWarpExit();
  std::string name() const;

  Grid &grid;
  Dim3 id{};
  std::deque<Warp> warps;
  unsigned runningWarps = 0;
  SharedMemory shared;
  std::map<uint32_t, NamedBarrier> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  /// What setmaxnreg has given back, in registers for each lane of one warp.
  uint32_t spareRegisters = 0;
};

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_MACHINE_MACHINE_H
