#include "lowering/plan/Passes.h"
#include "passes/analysis/Strides.h"

namespace shiplap {
#define GEN_PASS_DEF_VERIFYHAZARDS
#include "lowering/plan/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::plan;

namespace {
class HazardChecker {
public:
  LogicalResult run(func::FuncOp function);

private:
  bool mayOverlap(Value lhs, Value rhs) const;
  LogicalResult check(Operation *command) const;

  DenseMap<Value, Span> spans;
  /// The sizes that the module's requirements keep from being negative.
  SmallVector<Size> facts;
  SmallVector<StartOp> inFlight;
};
} // namespace

bool HazardChecker::mayOverlap(Value lhs, Value rhs) const {
  auto a = lhs ? lhs.getDefiningOp<ViewOp>() : nullptr;
  auto b = rhs.getDefiningOp<ViewOp>();
  return a && b && a.getBuffer() == b.getBuffer() &&
         !spans.at(a).isApartFrom(spans.at(b), facts);
}

LogicalResult HazardChecker::check(Operation *command) const {
  ValueRange written = getWrittenViews(command);
  for (Value value : written) {
    auto view = value.getDefiningOp<ViewOp>();
    auto buffer = view ? view.getBuffer().getDefiningOp<BufferOp>() : nullptr;
    if (buffer && buffer.getKind() == BufferKind::Input && !buffer.getWritten())
      return command->emitOpError("writes to an input");
  }
  for (StartOp start : inFlight)
    for (Value view : command->getOperands())
      if (mayOverlap(start.getOutput(), view) ||
          (llvm::is_contained(written, view) &&
           mayOverlap(start.getInput(), view)))
        return (command->emitOpError("races with the collective '")
                << start.getLabel() << "'")
                   .attachNote(start.getLoc())
               << "started here, and not yet waited for";
  return success();
}

LogicalResult HazardChecker::run(func::FuncOp function) {
  for (RequireOp require : function.getOps<RequireOp>())
    facts.push_back(require.getValue().getValue());
  for (Operation &op : function.getOps()) {
    if (isCommand(&op) && failed(check(&op)))
      return failure();
    if (auto view = dyn_cast<ViewOp>(op))
      spans.try_emplace(view, view.getOffset().getValue(),
                        view.getSizes().getValues(),
                        view.getStrides().getValues());
    else if (auto start = dyn_cast<StartOp>(op))
      inFlight.push_back(start);
    else if (auto wait = dyn_cast<plan::WaitOp>(op))
      llvm::erase(inFlight, wait.getToken().getDefiningOp<StartOp>());
  }
  return success();
}

namespace {
struct VerifyHazards : shiplap::impl::VerifyHazardsBase<VerifyHazards> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    if (failed(verifySymbols(getOperation())) ||
        failed(HazardChecker().run(getOperation())))
      signalPassFailure();
  }
};
} // namespace
