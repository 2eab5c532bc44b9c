#include "passes/analysis/Settings.h"
#include "passes/schedule/Passes.h"
#include "passes/schedule/Schedule.h"

namespace shiplap {
#define GEN_PASS_DEF_MARKOVERLAP
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

/// A kernel gives up about this share of a GPU's SMs for all of its time. If
/// the link is busy for a smaller share of it, waiting for them costs less.
static constexpr double kYieldedShare = 0.125;

static void markOverlap(func::FuncOp function,
                        const ScheduleSettings &settings) {
  const CostModel &costs = settings.costs;
  DenseMap<Value, double> arrivals;
  double device = 0, link = settings.backlog;
  // The marks follow this rank's sizes, and a marked op may round differently.
  // Every rank's update must give the same bits.
  Schedule schedule(function.front(), hasOrderedEffect);
  std::vector<bool> updates = findUpdates(schedule);
  for (Operation &op : function.front().without_terminator()) {
    op.removeAttr(lap::kBesideCollectiveAttr);
    if (auto start = dyn_cast<lap::StartOpInterface>(op)) {
      link = std::max(link, device) + settings.getSeconds(start);
      arrivals[op.getResult(0)] = link;
    } else if (auto wait = dyn_cast<lap::WaitOp>(op)) {
      device = std::max(device, arrivals.at(wait.getFuture()));
    } else if (!isFree(&op)) {
      double seconds = costs.getSeconds(&op);
      bool isUpdate = !updates.empty() && updates[schedule.getPosition(&op)];
      if (!isUpdate && link - device > kYieldedShare * seconds)
        op.setAttr(lap::kBesideCollectiveAttr, UnitAttr::get(op.getContext()));
      device += seconds;
    }
  }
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
