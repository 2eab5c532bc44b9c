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

namespace {
/// Starts that travel together. Ops go by their positions.
struct Exchange {
  int lastStart = 0, firstWait = 0;
  double transfer = 0;
  /// The seconds of the ops between the starts and their first wait, but for a
  /// piece of attention's backward pass.
  double beside = 0;
  std::optional<int> piece;
};

/// Where an exchange can start, and the seconds of the ops that it passes.
struct Head {
  int position;
  double seconds = 0;
};
} // namespace

static SmallVector<Exchange> findExchanges(const Schedule &schedule,
                                           const ScheduleSettings &settings) {
  SmallVector<Exchange> exchanges;
  bool isOpen = false;
  for (int position = 0; position < schedule.size(); ++position) {
    Operation *op = schedule[position].op;
    if (isKeyExchange(op)) {
      if (!std::exchange(isOpen, true))
        exchanges.emplace_back();
      exchanges.back().lastStart = position;
      exchanges.back().transfer +=
          settings.getSeconds(cast<lap::StartOpInterface>(op));
    } else if (isa<lap::WaitOp>(op)) {
      if (isKeyExchange(op->getOperand(0).getDefiningOp()) &&
          std::exchange(isOpen, false))
        exchanges.back().firstWait = position;
    } else if (isOpen && isa<lap::AttentionBackwardOp>(op) &&
               !exchanges.back().piece) {
      exchanges.back().piece = position;
    } else if (isOpen) {
      exchanges.back().beside += settings.costs.getSeconds(op);
    }
  }
  return exchanges;
}

/// It gains the `wanted` seconds if it can.
static Head findHeadStart(const Schedule &schedule, const CostModel &costs,
                          int start, double wanted) {
  DenseSet<int> moved = {start};
  Head head{start};
  for (int position = start; position >= 0 && head.seconds < wanted;
       --position) {
    Operation *op = schedule[position].op;
    if (isa<lap::WaitOp>(op))
      break;
    if (moved.contains(position)) {
      // Only what packs the keys goes along, and not what computes them.
      if (!isKeyExchange(op) && !isFree(op) &&
          !isa<lap::FusionOp, lap::SortOp, linalg::GenericOp>(op))
        break;
      moved.insert_range(schedule[position].needs);
    } else {
      head = {position, head.seconds + costs.getSeconds(op)};
    }
  }
  return head;
}

/// Whether `next` takes home the gradients of the keys that `fetch` brings.
static bool isReturnOf(const Schedule &schedule, const Exchange &next,
                       const Exchange &fetch) {
  SmallVector<int> needs = schedule.getMissing(next.lastStart);
  return llvm::is_contained(needs, fetch.firstWait) &&
         !llvm::is_contained(needs, fetch.piece);
}

static void fetchEarly(func::FuncOp function,
                       const ScheduleSettings &settings) {
  Schedule schedule(function.front(), keepsOrderBesideGradients);
  SmallVector<Exchange> exchanges = findExchanges(schedule, settings);
  DenseMap<int, int> startBefore;
  for (auto [number, exchange] : llvm::enumerate(exchanges)) {
    double wanted = kKeySlack * exchange.transfer - exchange.beside;
    Head head =
        findHeadStart(schedule, settings.costs, exchange.lastStart, wanted);
    // The gradients' return cannot move, and documents may leave either piece
    // empty. So it gets both, if the fetch can do without.
    if (exchange.piece && number + 1 < exchanges.size() &&
        head.seconds + exchange.beside >= exchange.transfer &&
        isReturnOf(schedule, exchanges[number + 1], exchange))
      startBefore[*exchange.piece] = exchanges[number + 1].lastStart;
    else if (exchange.piece)
      head = findHeadStart(
          schedule, settings.costs, exchange.lastStart,
          wanted - settings.costs.getSeconds(schedule[*exchange.piece].op));
    startBefore[head.position] = exchange.lastStart;
  }
  for (int position = 0; position < schedule.size(); ++position) {
    if (auto start = startBefore.find(position); start != startBefore.end())
      schedule.place(start->second);
    schedule.place(position);
  }
  schedule.apply();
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
    fetchEarly(function, *settings);
    if (settings->plan)
      startBucketsInTime(function, *settings->plan);
  }
};
} // namespace
