#include "passes/analysis/Settings.h"

#include "passes/analysis/GradientSync.h"

using namespace mlir;
using namespace shiplap;

static void replace(double &value, FloatAttr given) {
  if (given)
    value = given.getValueAsDouble();
}

static Machine readMachine(func::FuncOp function) {
  Machine machine = Machine::of(function);
  if (auto given =
          lap::getSetting<lap::MachineAttr>(function, lap::kMachineAttr)) {
    replace(machine.flops, given.getFlops());
    replace(machine.halfFlops, given.getFlops());
    replace(machine.halfFlops, given.getHalfFlops());
    replace(machine.bandwidth, given.getBandwidth());
    replace(machine.launch, given.getLaunch());
  }
  return machine;
}

static llvm::StringMap<Placement> readPlan(lap::BucketsAttr attr) {
  llvm::StringMap<Placement> plan;
  for (auto [bucket, names] : llvm::enumerate(attr.getBuckets()))
    for (auto [position, name] :
         llvm::enumerate(cast<ArrayAttr>(names).getAsRange<StringAttr>())) {
      plan[name].buckets.push_back(bucket);
      plan[name].position = position;
    }
  return plan;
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
    if (settings.plan && !settings.plan->contains(name))
      return start.emitError("lap.buckets has no place for ") << name;
  return success();
}

FailureOr<ScheduleSettings> ScheduleSettings::read(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitError("a program must have exactly one block");
  ScheduleSettings settings{
      CostModel(readMachine(function), lap::getTypicalSymbols(function))};
  if (auto link = lap::getSetting<lap::LinkAttr>(function, lap::kLinkAttr)) {
    replace(settings.link.latency, link.getLatency());
    replace(settings.link.bandwidth, link.getBandwidth());
    replace(settings.backlog, link.getBacklog());
  }
  if (auto cap = function->getAttrOfType<IntegerAttr>(lap::kBucketCapAttr))
    settings.cap = cap.getValue().getSExtValue();
  if (auto buckets =
          lap::getSetting<lap::BucketsAttr>(function, lap::kBucketsAttr))
    settings.plan = readPlan(buckets);
  SmallVector<lap::AllReduceStartOp> starts = getGradientStarts(function);
  for (lap::AllReduceStartOp start : starts)
    if (failed(checkGradientStart(start, starts[0].getReduction(), settings)))
      return failure();
  return settings;
}
