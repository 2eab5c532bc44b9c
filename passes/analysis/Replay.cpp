#include "passes/analysis/Replay.h"

#include "passes/analysis/GradientSync.h"

using namespace mlir;
using namespace shiplap;

/// The first op from which on the function only waits for its gradients.
static Operation *findClosingWaits(func::FuncOp function) {
  Operation *first = function.front().getTerminator();
  while (Operation *op = first->getPrevNode()) {
    auto wait = dyn_cast<lap::WaitOp>(op);
    if (wait ? !isGradientStart(wait.getFuture().getDefiningOp()) : !isFree(op))
      break;
    first = op;
  }
  return first;
}

static bool onlyGathers(func::FuncOp function) {
  auto stage = function->getAttrOfType<DictionaryAttr>(lap::kStageAttr);
  return stage && stage.contains("gathers") &&
         llvm::none_of(
             function.front(),
             llvm::IsaPred<lap::AllReduceStartOp, lap::ReduceScatterStartOp>);
}

static StringRef getArgumentName(func::FuncOp function, unsigned argument) {
  auto name = function.getArgAttrOfType<StringAttr>(argument, lap::kNameAttr);
  return name ? name.getValue() : "";
}

void Replay::noteArrivingResults(func::FuncOp function,
                                 const DenseMap<Value, double> &readyAt) {
  DenseMap<Attribute, double> byStorage;
  for (OpOperand &result : function.front().getTerminator()->getOpOperands())
    byStorage[function.getResultAttr(result.getOperandNumber(),
                                     lap::kStorageAttr)] =
        readyAt.lookup(result.get());
  for (unsigned i = 0; i < function.getNumArguments(); ++i)
    if (Attribute storage = function.getArgAttr(i, lap::kStorageAttr))
      argumentArrivals[getArgumentName(function, i)] =
          byStorage.lookup(storage);
  argumentArrivals.erase("");
}

void Replay::play(func::FuncOp function, const ScheduleSettings &settings,
                  Observer observer) {
  // When the messages that a value depends on have arrived.
  DenseMap<Value, double> readyAt;
  for (BlockArgument argument : function.getArguments())
    readyAt[argument] = argumentArrivals.lookup(
        getArgumentName(function, argument.getArgNumber()));
  bool putsOffWaits = onlyGathers(function);
  Operation *closing = findClosingWaits(function);
  for (Operation &op : function.front().without_terminator()) {
    double ready = 0;
    op.walk([&](Operation *reader) {
      for (Value operand : reader->getOperands())
        ready = std::max(ready, readyAt.lookup(operand));
    });
    if (isa<lap::WaitOp>(op) && !op.isBeforeInBlock(closing))
      gradientsArrival = std::max(gradientsArrival, ready);
    else if (!putsOffWaits && !isFree(&op))
      timeline.waitUntil(ready);

    if (auto start = dyn_cast<lap::StartOpInterface>(op)) {
      ready = timeline.send(settings.getSeconds(start));
    } else if (!isFree(&op) && !isa<lap::WaitOp>(op)) {
      double seconds = settings.costs.getSeconds(&op);
      if (observer)
        observer(&op, seconds);
      timeline.run(seconds);
    }
    for (Value result : op.getResults())
      readyAt[result] = ready;
  }
  if (putsOffWaits)
    noteArrivingResults(function, readyAt);
}
