// Chooses which buffers to free early and fill again. It knows nothing of MLIR.
#ifndef SHIPLAP_PASSES_MEMORY_RECOMPUTEPLANNER_H
#define SHIPLAP_PASSES_MEMORY_RECOMPUTEPLANNER_H

#include <cstdint>
#include <vector>

namespace shiplap {

/// A schedule of ops, which go by their positions, and its temporary buffers.
struct RecomputeProblem {
  struct Buffer {
    int64_t bytes = 0;
    /// The first and the last op that write it.
    int begun = 0, filled = 0;
    /// The ops that read it, in order.
    std::vector<int> readers;
    bool canRefill = false;
    /// Whether its writer can leave it out, if nothing reads it before it is
    /// filled again.
    bool canSkip = false;
    /// What filling it takes. An input that can be refilled has a lower number.
    double seconds = 0;
    std::vector<int> inputs;
  };

  std::vector<Buffer> buffers;
  /// For each op: for how long the device waits there, and could work for free.
  std::vector<double> idle;
  /// Nothing is refilled for an op from this one on.
  int end = 0;
  double mostSeconds = 0;
};

struct RecomputePlan {
  struct Refill {
    int buffer;
    /// It runs just before this op. Later readers get the new contents.
    int position;
  };

  std::vector<Refill> refills;
  /// The most bytes that are alive at once.
  int64_t peak = 0;
};

/// A plan whose peak is within `limit`, or else the lowest that it finds.
RecomputePlan planRecomputation(const RecomputeProblem &problem, int64_t limit);

} // namespace shiplap

#endif // SHIPLAP_PASSES_MEMORY_RECOMPUTEPLANNER_H
