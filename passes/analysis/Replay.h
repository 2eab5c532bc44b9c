// Plays scheduled functions on the cost model. Every modelled time that a user
// sees of a whole graph or step comes from here.
#ifndef SHIPLAP_PASSES_ANALYSIS_REPLAY_H
#define SHIPLAP_PASSES_ANALYSIS_REPLAY_H

#include "passes/analysis/Settings.h"
#include "passes/analysis/Timeline.h"

namespace shiplap {

class Replay {
public:
  /// Gets each op that computes and its seconds, just before it runs.
  using Observer = llvm::function_ref<void(mlir::Operation *, double)>;

  explicit Replay(Timeline timeline = Timeline()) : timeline(timeline) {}

  /// Runs the function's ops in their order, after those of earlier calls.
  ///
  /// The waits for gradients that end a function do not stop the device. The
  /// caller performs those when its last function has run.
  void play(mlir::func::FuncOp function, const ScheduleSettings &settings,
            Observer observer = {});

  const Timeline &getTimeline() const { return timeline; }
  /// The most that any one function has had alive: its arguments, and each
  /// tensor from its producer to its last reader. It leaves out kernels'
  /// scratch memory and the gaps between buffers.
  int64_t getPeakBytes() const { return peakBytes; }

private:
  Timeline timeline;
  int64_t peakBytes = 0;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_REPLAY_H
