#include "passes/analysis/Groups.h"
#include "passes/analysis/Settings.h"
#include "passes/schedule/Passes.h"
#include "passes/schedule/Schedule.h"

#include <map>

namespace shiplap {
#define GEN_PASS_DEF_ORDERMESSAGES
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

static bool isOtherStart(Operation *op) {
  return isa<lap::StartOpInterface>(op) && !isGradientStart(op);
}

/// The buckets of the plan that the start's gradients travel in.
static SmallVector<unsigned> getPlannedBuckets(Operation *start,
                                               const MessagePlan &plan) {
  SmallVector<unsigned> buckets;
  for (unsigned i = 0; i < start->getNumOperands(); ++i)
    if (std::optional<unsigned> bucket = plan.findBucket(start, i))
      buckets.push_back(*bucket);
  return buckets;
}

void shiplap::startBucketsInTime(func::FuncOp function,
                                 const MessagePlan &plan) {
  Schedule schedule(function.front(), keepsOrderBesideGradients);
  std::map<unsigned, SmallVector<int>> dueBefore;
  for (Operation *start : getGradientStarts(function))
    for (unsigned bucket : getPlannedBuckets(start, plan))
      dueBefore[plan.othersBefore[bucket]].push_back(
          schedule.getPosition(start));
  unsigned others = 0;
  for (int position = 0; position < schedule.size(); ++position) {
    if (isOtherStart(schedule[position].op))
      for (int start : dueBefore[others++])
        schedule.place(start);
    schedule.place(position);
  }
  schedule.apply();
}

/// Fits the plan to this function, by what each op needs and nothing else.
static SmallVector<Attribute> resolveMessages(func::FuncOp function,
                                              const MessagePlan &plan) {
  Schedule schedule(function.front(), keepsOrderBesideGradients);
  SmallVector<Attribute> others;
  // For each op and each bucket: how many other collectives it needs.
  std::vector<size_t> needed(schedule.size()), least(plan.buckets.size());
  DenseSet<Attribute> present;
  for (int position = 0; position < schedule.size(); ++position) {
    Operation *op = schedule[position].op;
    for (int need : schedule[position].needs)
      needed[position] = std::max(needed[position], needed[need]);
    if (isOtherStart(op)) {
      others.push_back(getMessage(cast<lap::StartOpInterface>(op)));
      needed[position] = others.size();
    } else if (isGradientStart(op)) {
      present.insert_range(op->getAttrOfType<ArrayAttr>(lap::kParametersAttr));
      for (unsigned bucket : getPlannedBuckets(op, plan))
        least[bucket] = std::max(least[bucket], needed[position]);
    }
  }
  // A collective that reads a reduced gradient comes after all the buckets.
  std::vector<bool> isLate(schedule.size());
  size_t most = 0;
  for (int position = 0; position < schedule.size(); ++position) {
    isLate[position] =
        isGradientStart(schedule[position].op) ||
        llvm::any_of(schedule[position].needs,
                     [&](int need) -> bool { return isLate[need]; });
    most += isOtherStart(schedule[position].op) && !isLate[position];
  }

  SmallVector<Attribute> messages;
  size_t listed = 0;
  auto listOthers = [&](size_t end) {
    while (listed < end)
      messages.push_back(others[listed++]);
  };
  for (auto [bucket, names] : llvm::enumerate(plan.buckets)) {
    auto members = llvm::filter_to_vector(
        names, [&](Attribute name) { return present.contains(name); });
    if (members.empty())
      continue;
    listOthers(std::max(least[bucket],
                        std::min<size_t>(plan.othersBefore[bucket], most)));
    messages.push_back(ArrayAttr::get(function.getContext(), members));
  }
  listOthers(others.size());
  return messages;
}

namespace {
struct OrderMessages : shiplap::impl::OrderMessagesBase<OrderMessages> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function->hasAttr(lap::kMessagesAttr))
      return;
    FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
    if (failed(settings))
      return signalPassFailure();
    Builder builder(function);
    auto messages = builder.getAttr<lap::MessagesAttr>(
        builder.getArrayAttr(resolveMessages(function, *settings->plan)));
    function->setAttr(lap::kMessagesAttr, messages);
    startBucketsInTime(function, MessagePlan(messages));
  }
};
} // namespace
