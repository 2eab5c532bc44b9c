// Decides how a nest is spread over a GPU's threads.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_GPUSCHEDULE_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_GPUSCHEDULE_H

#include "lowering/kernels/loops/LoopNest.h"

namespace shiplap::loops {

inline constexpr int64_t kWarpThreads = 32, kBlockThreads = 256;
/// The widest access of one thread.
inline constexpr int64_t kVectorBytes = 16;

/// A group of threads takes one step of the spread loops, and shares the steps
/// of the others. Neighbouring threads take neighbouring steps of `fastLoop`.
struct GpuSchedule {
  unsigned fastLoop = 0;
  /// Steps of that loop in one thread's vector.
  unsigned lanes = 1;
  /// The vectors may not cover that loop. Its first and last few steps, its
  /// *edges*, then run one by one.
  bool hasEdges = false;
  /// An access whose rows start anywhere. Vectors lie where it is aligned.
  std::optional<Linear> anchor;
  /// The kept loops; in a scatter whose order does not matter, all loops.
  LoopSet spread = 0;
  /// Powers of two: the threads of a group, and of a block.
  int64_t group = 1, threads = kBlockThreads;

  /// The loads that wait in shared memory between passes over a long row, and
  /// how many of a row's vectors have room there.
  llvm::SmallVector<NodeId> cachedLoads;
  int64_t cachedVectors = 0;
  /// With column sums, a group takes many rows, and each block is a part.
  Size parts;
  /// What finishes column sums, or a reduction that was split.
  std::optional<LoopNest> rest;

  /// Whether a group's threads are neighbours.
  bool isAlongRows() const { return !(spread & only(fastLoop)); }
  const Linear *getAnchor() const { return anchor ? &*anchor : nullptr; }
};

/// The loop along which neighbouring threads touch the least memory.
unsigned chooseFastLoop(const LoopNest &nest, LoopSet candidates);

/// May split the nest's loops. No sum is atomic, except in a scatter that need
/// not be `ordered`.
GpuSchedule scheduleForGpu(LoopNest &nest, bool ordered,
                           const KernelRequest &request, Kernel &kernel);

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_GPUSCHEDULE_H
