#include "passes/analysis/Replay.h"

#include "passes/analysis/GradientSync.h"

using namespace mlir;
using namespace shiplap;

/// Whether the op's results lie in the memory of its operands.
static bool sharesMemory(Operation *op) {
  if (auto wait = dyn_cast<lap::WaitOp>(op))
    op = wait.getFuture().getDefiningOp();
  return isFree(op) || isa<lap::AllReduceStartOp, lap::BroadcastStartOp>(op);
}

static int64_t findPeakBytes(func::FuncOp function, const CostModel &costs) {
  // Walking backwards, a tensor comes alive at its last reader.
  DenseSet<Value> live, inArguments;
  int64_t bytes = 0, peak = 0;
  for (OpOperand &result : function.front().getTerminator()->getOpOperands())
    if (function.getResultAttr(result.getOperandNumber(), lap::kStorageAttr))
      inArguments.insert(result.get());
  for (Operation &op : llvm::reverse(function.front()))
    if (sharesMemory(&op) && llvm::any_of(op.getResults(), [&](Value result) {
          return inArguments.contains(result);
        }))
      inArguments.insert_range(op.getOperands());

  auto getOwnBytes = [&](Value value) -> int64_t {
    Operation *producer = value.getDefiningOp();
    if (!producer || sharesMemory(producer) || inArguments.contains(value))
      return 0;
    // A collective's results are written from its start on.
    if (isa<lap::StartOpInterface>(producer))
      return costs.getBytes(getWait(producer)->getResults());
    return isa<lap::WaitOp>(producer) ? 0 : costs.getBytes(value);
  };
  auto read = [&](ValueRange values) {
    for (SmallVector<Value> left(values); !left.empty();) {
      Value value = left.pop_back_val();
      if (!live.insert(value).second)
        continue;
      bytes += getOwnBytes(value);
      Operation *producer = value.getDefiningOp();
      if (producer && (sharesMemory(producer) || isa<lap::WaitOp>(producer)))
        llvm::append_range(left, producer->getOperands());
    }
  };
  for (Operation &op : llvm::reverse(function.front())) {
    read(op.getResults());
    op.walk([&](Operation *reader) {
      for (Value operand : reader->getOperands())
        if (operand.getParentBlock() == op.getBlock())
          read(operand);
    });
    // A collective reads its operands until its wait.
    if (auto wait = dyn_cast<lap::WaitOp>(op))
      read(wait.getFuture().getDefiningOp()->getOperands());
    peak = std::max(peak, bytes);
    for (Value result : op.getResults())
      bytes -= getOwnBytes(result);
  }
  return peak + costs.getBytes(function.getArguments());
}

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
  peakBytes = std::max(peakBytes, findPeakBytes(function, settings.costs));
}
