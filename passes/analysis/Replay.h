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
  /// Two kinds of wait do not stop the device, because the caller puts them
  /// off. Those for gradients that end a function last until `finishStep`.
  /// Those in a function that -lap-split-gathers has left with only gathers
  /// last until a later function reads the parameter.
  void play(mlir::func::FuncOp function, const ScheduleSettings &settings,
            Observer observer = {});
  void finishStep() { timeline.waitUntil(gradientsArrival); }

  const Timeline &getTimeline() const { return timeline; }

private:
  void noteArrivingResults(mlir::func::FuncOp function,
                           const llvm::DenseMap<mlir::Value, double> &readyAt);

  Timeline timeline;
  double gradientsArrival = 0;
  /// By `lap.name`, when each argument that is being gathered is whole.
  llvm::StringMap<double> argumentArrivals;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_REPLAY_H
