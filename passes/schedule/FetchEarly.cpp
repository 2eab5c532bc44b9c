#include "dialects/lap/MemoryLimit.h"
#include "passes/analysis/Groups.h"
#include "passes/analysis/Settings.h"
#include "passes/schedule/Passes.h"
#include "passes/schedule/Schedule.h"

namespace shiplap {
#define GEN_PASS_DEF_FETCHEARLY
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

/// Keys are given this many times their modelled time. That counts only what
/// this rank receives, but one that needs few keys sends many, and an
/// all-to-all of few ranks is no quicker than an all-reduce. Starting too early
/// only holds memory.
static constexpr double kFetchSlack = 6;

/// The position to which the start at `last` moves, with the earlier starts
/// that travel beside it. `lacking` is their time that nothing hides yet.
static int findEarlierPlace(const Schedule &schedule, const CostModel &costs,
                            int last, double lacking) {
  DenseSet<int> moved = {last};
  int place = last;
  for (int position = last; position >= 0 && lacking > 0; --position) {
    Operation *op = schedule[position].op;
    if (isa<lap::WaitOp>(op))
      break;
    if (moved.contains(position)) {
      // Only what packs the keys goes along, and not what computes them.
      if (!isKeyExchange(op) && !isFree(op) &&
          !isa<lap::FusionOp, lap::SortOp, linalg::GenericOp>(op))
        break;
      moved.insert_range(schedule[position].needs);
    } else if (!isGradientStart(op)) {
      lacking -= costs.getSeconds(op);
      place = position;
    }
  }
  return place;
}

namespace {
struct FetchEarly : shiplap::impl::FetchEarlyBase<FetchEarly> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (function.isExternal() || lap::getMemoryLimit(function) ||
        llvm::none_of(llvm::make_pointer_range(function.front()),
                      isKeyExchange))
      return;
    FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
    if (failed(settings))
      return signalPassFailure();

    Schedule schedule(function.front(), keepsOrderBesideGradients);
    DenseMap<int, int> startsBefore;
    std::optional<int> last;
    double lacking = 0;
    for (int position = 0; position < schedule.size(); ++position) {
      Operation *op = schedule[position].op;
      if (isKeyExchange(op)) {
        last = position;
        lacking +=
            kFetchSlack * settings->getSeconds(cast<lap::StartOpInterface>(op));
      } else if (last && isa<lap::WaitOp>(op) &&
                 isKeyExchange(op->getOperand(0).getDefiningOp())) {
        int place = findEarlierPlace(schedule, settings->costs, *last,
                                     std::exchange(lacking, 0));
        startsBefore[place] = *std::exchange(last, std::nullopt);
      } else if (last && !isGradientStart(op)) {
        lacking -= settings->costs.getSeconds(op);
      }
    }
    for (int position = 0; position < schedule.size(); ++position) {
      if (auto start = startsBefore.find(position); start != startsBefore.end())
        schedule.place(start->second);
      schedule.place(position);
    }
    schedule.apply();
    if (settings->plan)
      startBucketsInTime(function, *settings->plan);
  }
};
} // namespace
