#include "passes/analysis/GradientSync.h"
#include "passes/analysis/Settings.h"
#include "passes/distributed/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_INSERTGRADIENTSYNC
#include "passes/distributed/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

static LogicalResult insertGradientSync(func::FuncOp function) {
  if (failed(ScheduleSettings::read(function)))
    return failure();
  DenseSet<Attribute> synchronised, seen;
  for (Operation *start : getGradientStarts(function))
    synchronised.insert_range(
        start->getAttrOfType<ArrayAttr>(lap::kParametersAttr));

  Operation *terminator = function.front().getTerminator();
  OpBuilder atEnd(terminator), builder(function.getContext());
  for (OpOperand &result : terminator->getOpOperands()) {
    auto mark = function.getResultAttrOfType<lap::GradientAttr>(
        result.getOperandNumber(), lap::kGradientAttr);
    if (!mark)
      continue;
    StringAttr name = mark.getParameter();
    Value gradient = result.get();
    if (!seen.insert(name).second)
      return function.emitError("two results are the gradient of ") << name;
    if (!lap::isSizedTensor(gradient.getType()) ||
        !isa<FloatType>(getElementTypeOrSelf(gradient)))
      return function.emitError("the gradient of ")
             << name << " must be a floating-point tensor, but is "
             << gradient.getType();
    if (synchronised.contains(name))
      continue;
    // Those that are ready together keep the order of the results.
    builder.setInsertionPointAfterValue(gradient);
    while (isGradientStart(&*builder.getInsertionPoint()))
      builder.setInsertionPointAfter(&*builder.getInsertionPoint());
    Location loc = gradient.getLoc();
    Value future = buildGradientStart(builder, loc, gradient, {name},
                                      mark.getReduction(), name.getValue());
    result.set(lap::WaitOp::create(atEnd, loc, future).getResult(0));
  }
  return success();
}

namespace {
struct InsertGradientSync
    : shiplap::impl::InsertGradientSyncBase<InsertGradientSync> {
  void runOnOperation() override {
    if (!getOperation().isExternal() &&
        failed(insertGradientSync(getOperation())))
      signalPassFailure();
  }
};
} // namespace
