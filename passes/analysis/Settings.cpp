#include "passes/analysis/Settings.h"

#include "passes/analysis/Groups.h"

using namespace mlir;
using namespace shiplap;

static void replace(double &value, FloatAttr given) {
  if (given)
    value = given.getValueAsDouble();
}

static Link readLink(Operation *function, StringRef name) {
  Link link;
  lap::GroupAttr group = findGroup(function, name);
  for (auto given : {function->getAttrOfType<lap::LinkAttr>(lap::kLinkAttr),
                     group ? group.getLink() : nullptr})
    if (given) {
      replace(link.latency, given.getLatency());
      replace(link.bandwidth, given.getBandwidth());
    }
  return link;
}

MessagePlan::MessagePlan(lap::MessagesAttr messages) {
  unsigned others = 0;
  for (Attribute message : messages.getList()) {
    auto names = dyn_cast<ArrayAttr>(message);
    if (!names) {
      ++others;
      continue;
    }
    for (auto [position, name] :
         llvm::enumerate(names.getAsRange<StringAttr>())) {
      placements[name].buckets.push_back(buckets.size());
      placements[name].position = position;
    }
    buckets.push_back(names);
    othersBefore.push_back(others);
  }
}

std::optional<unsigned> MessagePlan::findBucket(Operation *start,
                                                unsigned operand) const {
  ArrayRef<unsigned> own = placements.at(getParameter(start, operand)).buckets;
  auto piece = start->getAttrOfType<IntegerAttr>(lap::kPieceAttr);
  uint64_t number = piece ? piece.getValue().getLimitedValue() : 0;
  if (number >= own.size() || (!piece && own.size() > 1))
    return std::nullopt;
  return own[number];
}

double ScheduleSettings::getSeconds(lap::StartOpInterface start) const {
  int64_t bytes = std::max(costs.getBytes(start->getOperands()),
                           costs.getBytes(getWait(start)->getResults()));
  // A link is measured with all-reduces, which send each byte twice.
  if (!isa<lap::AllReduceStartOp>(start))
    bytes /= 2;
  // Other messages count this rank's own share, which does not travel.
  if (lap::GroupAttr group = findGroup(start->getParentOp(), start.getGroup());
      group && isKeyExchange(start))
    bytes +=
        bytes /
        std::max<int64_t>(
            group.getSize().getValue().getConstant().value_or(INT64_MAX) - 1,
            1);
  if (auto unsent = start->getAttrOfType<FloatAttr>(lap::kSkippedAttr))
    bytes = static_cast<int64_t>(
        static_cast<double>(bytes) *
        (1 - std::clamp(unsent.getValueAsDouble(), 0.0, 1.0)));
  return readLink(start->getParentOp(), start.getGroup()).getSeconds(bytes);
}

static LogicalResult checkGradientStart(lap::AllReduceStartOp start,
                                        lap::Reduction firstReduction,
                                        const ScheduleSettings &settings) {
  auto names = start->getAttrOfType<ArrayAttr>(lap::kParametersAttr);
  if (names.size() != start.getInputs().size())
    return start.emitOpError("needs a name in lap.parameters for each operand");
  if (start.getGroup() != kGradientGroup ||
      !llvm::is_contained({lap::Reduction::Mean, lap::Reduction::Sum},
                          start.getReduction()))
    return start.emitOpError("carries gradients, so it must be a mean on \"")
           << kGradientGroup << "\", or a sum there";
  if (start.getReduction() != firstReduction)
    return start.emitError("a function's gradients are all means or all sums");
  for (auto name : names.getAsRange<StringAttr>())
    if (settings.plan && !settings.plan->placements.contains(name))
      return start.emitError("lap.messages has no place for ") << name;
  return success();
}

FailureOr<ScheduleSettings> ScheduleSettings::read(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitError("a program must have exactly one block");
  ScheduleSettings settings{
      CostModel(Machine::of(function), lap::getTypicalSymbols(function))};
  settings.link = readLink(function, kGradientGroup);
  if (auto link = function->getAttrOfType<lap::LinkAttr>(lap::kLinkAttr))
    replace(settings.backlog, link.getBacklog());
  if (auto cap = function->getAttrOfType<IntegerAttr>(lap::kBucketCapAttr))
    settings.cap = cap.getValue().getSExtValue();
  if (auto messages =
          function->getAttrOfType<lap::MessagesAttr>(lap::kMessagesAttr))
    settings.plan.emplace(messages);
  SmallVector<lap::AllReduceStartOp> starts = getGradientStarts(function);
  for (lap::AllReduceStartOp start : starts)
    if (failed(checkGradientStart(start, starts[0].getReduction(), settings)))
      return failure();
  return settings;
}
