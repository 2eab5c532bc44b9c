// Decides how a nest is cut into tasks and vectors on a CPU.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_CPUSCHEDULE_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_CPUSCHEDULE_H

#include "lowering/kernels/loops/LoopNest.h"

namespace shiplap::loops {

/// The owner of a scatter's row follows from its index modulo this, since the
/// frequent indices are often neighbours.
inline constexpr int64_t kRowOwners = 256;

/// A task takes a tile of each kept loop, and the whole of each reduced one. It
/// runs the kept loops outermost, and the passes inside them. Only the loop
/// that has the lanes is always innermost, even if it is kept.
struct CpuSchedule {
  unsigned laneLoop = 0;
  /// In one register.
  unsigned lanes = 1;
  /// The last loop is tiny, and lies whole within the lanes of the one before.
  bool foldsLastLoop = false;
  /// Steps of each kept loop.
  llvm::SmallVector<int64_t> tiles;
  /// Each has its own part of the column sums.
  Size tasks = 1;
  /// A kept loop, just outside that of the lanes, along which some loads are
  /// consecutive. A task transposes their tiles before it starts.
  std::optional<unsigned> transposedLoop;
  /// How many short rows, along the last kept loop, are reduced together.
  unsigned rowsInBlock = 1;
  /// A pass that finds its row in the cache, and so leaves the memory free to
  /// fetch the next.
  std::optional<unsigned> prefetchingPass;
  /// The nest is a scatter of rows, and its tasks are not tiles. Each owns some
  /// rows of the result, and passes over all the updates to find theirs. So
  /// every sum keeps its order.
  bool tasksOwnRows = false;
  /// What finishes a reduction that was split.
  std::optional<LoopNest> rest;
};

/// May reorder and split the nest's loops. The schedule depends on no count of
/// threads, so results are the same on any number of them.
CpuSchedule scheduleForCpu(LoopNest &nest, const Target &target,
                           Kernel &kernel);

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_CPUSCHEDULE_H
