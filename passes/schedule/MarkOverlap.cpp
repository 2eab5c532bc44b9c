#include "passes/analysis/Replay.h"
#include "passes/schedule/Passes.h"
#include "passes/schedule/Schedule.h"

#include <cmath>

namespace shiplap {
#define GEN_PASS_DEF_MARKOVERLAP
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

/// A marked kernel leaves about this share of a GPU's SMs to NCCL for its whole
/// run. That pays only if the link is busy for a larger share of the run.
static constexpr double kYieldedShare = 0.125;

static void noteReplay(func::FuncOp function, const Replay &replay) {
  Builder builder(function);
  auto entry = [&](StringRef name, int64_t value) {
    return builder.getNamedAttr(name, builder.getI64IntegerAttr(value));
  };
  auto nanoseconds = [](double seconds) {
    return std::llround(std::min(seconds, 1e9) * 1e9);
  };
  const Timeline &timeline = replay.getTimeline();
  function->setAttr(lap::kModelledAttr,
                    builder.getDictionaryAttr(
                        {entry("compute", nanoseconds(timeline.getCompute())),
                         entry("finish", nanoseconds(timeline.getFinish()))}));
}

static void markOverlap(func::FuncOp function,
                        const ScheduleSettings &settings) {
  // The marks follow this rank's sizes, and a marked op may round differently.
  // Every rank's update must give the same bits.
  Schedule schedule(function.front(), hasOrderedEffect);
  std::vector<bool> updates = findUpdates(schedule);
  for (Operation &op : function.front())
    op.removeAttr(lap::kBesideCollectiveAttr);
  Replay replay{Timeline(settings.backlog)};
  replay.play(function, settings, [&](Operation *op, double seconds) {
    bool isUpdate = !updates.empty() && updates[schedule.getPosition(op)];
    if (!isUpdate &&
        replay.getTimeline().getBacklog() > kYieldedShare * seconds)
      op->setAttr(lap::kBesideCollectiveAttr, UnitAttr::get(op->getContext()));
  });
  noteReplay(function, replay);
}

namespace {
struct MarkOverlap : shiplap::impl::MarkOverlapBase<MarkOverlap> {
  void runOnOperation() override {
    if (getOperation().isExternal())
      return;
    FailureOr<ScheduleSettings> settings =
        ScheduleSettings::read(getOperation());
    if (failed(settings))
      return signalPassFailure();
    markOverlap(getOperation(), *settings);
  }
};
} // namespace
