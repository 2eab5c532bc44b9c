// Builds the refills that RecomputePlanner.h chooses.
#include "dialects/lap/MemoryLimit.h"
#include "passes/memory/FusionParts.h"
#include "passes/memory/Passes.h"
#include "passes/memory/Temporaries.h"

namespace shiplap {
#define GEN_PASS_DEF_RECOMPUTE
#include "passes/memory/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

namespace {
/// Walks the schedule, and gives each op the latest copy of what it reads.
class Refiller {
public:
  explicit Refiller(MLIRContext *context) : builder(context) {}

  /// Computes these results again before `op`, which then runs as it did.
  void visit(Operation *op, SmallVector<Value> refilled);
  /// Until then the old ops stay as they are, since they are being copied.
  void finish() {
    for (auto [use, value] : changes)
      use->set(value);
  }

private:
  Value getLatest(Value tensor);
  SmallVector<Value> getReads(ValueRange tensors);
  Operation *copy(Operation *op, ValueRange operands);
  void repeat(Operation *op, ArrayRef<Value> results);

  OpBuilder builder;
  DenseMap<Value, Value> latest;
  SmallVector<std::pair<OpOperand *, Value>> changes;
};
} // namespace

Operation *Refiller::copy(Operation *op, ValueRange operands) {
  Operation *again = builder.clone(*op);
  again->setOperands(operands);
  return again;
}

/// Views and concatenations hold no data, and so follow their operands.
Value Refiller::getLatest(Value tensor) {
  Operation *op = tensor.getDefiningOp();
  Value known = latest.lookup_or(tensor, tensor);
  if (!isa_and_present<ViewOpInterface, ConcatOp>(op))
    return known;
  SmallVector<Value> operands = llvm::map_to_vector(
      op->getOperands(), [&](Value operand) { return getLatest(operand); });
  if (llvm::equal(operands, known.getDefiningOp()->getOperands()))
    return known;
  return latest[tensor] = copy(op, operands)->getResult(0);
}

/// They differ from the first op's, so that no pass merges the two.
SmallVector<Value> Refiller::getReads(ValueRange tensors) {
  SmallVector<Value> reads = llvm::map_to_vector(
      tensors, [&](Value tensor) { return getLatest(tensor); });
  if (!reads.empty() && llvm::equal(reads, tensors))
    reads[0] = SavedOp::create(builder, reads[0].getLoc(), reads[0].getType(),
                               reads[0]);
  return reads;
}

void Refiller::repeat(Operation *op, ArrayRef<Value> results) {
  SmallVector<Value> again;
  if (auto fusion = dyn_cast<FusionOp>(op);
      fusion && results.size() < op->getNumResults()) {
    FusionPart part(fusion, results, /*readsResults=*/true);
    again = part.build(builder, getReads(part.getReads()));
  } else {
    Operation *whole = copy(op, getReads(op->getOperands()));
    for (Value result : results)
      again.push_back(
          whole->getResult(cast<OpResult>(result).getResultNumber()));
  }
  for (auto [old, fresh] : llvm::zip(results, again))
    latest[old] = fresh;
}

void Refiller::visit(Operation *op, SmallVector<Value> refilled) {
  builder.setInsertionPoint(op);
  llvm::sort(refilled, [](Value a, Value b) {
    if (a.getDefiningOp() != b.getDefiningOp())
      return a.getDefiningOp()->isBeforeInBlock(b.getDefiningOp());
    return cast<OpResult>(a).getResultNumber() <
           cast<OpResult>(b).getResultNumber();
  });
  for (ArrayRef<Value> left = refilled; !left.empty();) {
    Operation *writer = left[0].getDefiningOp();
    ArrayRef<Value> results = left.take_while(
        [&](Value result) { return result.getDefiningOp() == writer; });
    repeat(writer, results);
    left = left.drop_front(results.size());
  }
  for (OpOperand &use : op->getOpOperands())
    if (Value value = getLatest(use.get()); value != use.get())
      changes.emplace_back(&use, value);
}

/// A result that only its copy's readers had need not be made at first.
static void eraseUnreadResults(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block))) {
    if (isOpTriviallyDead(&op)) {
      op.erase();
      continue;
    }
    auto fusion = dyn_cast<FusionOp>(op);
    auto read = llvm::to_vector_of<Value>(llvm::make_filter_range(
        op.getResults(), [](Value result) { return !result.use_empty(); }));
    if (!fusion || read.size() == op.getNumResults())
      continue;
    OpBuilder builder(&op);
    FusionPart part(fusion, read, /*readsResults=*/false);
    for (auto [old, fresh] :
         llvm::zip(read, part.build(builder, part.getReads())))
      old.replaceAllUsesWith(fresh);
    op.erase();
  }
}

FailureOr<int64_t> shiplap::recompute(func::FuncOp function, int64_t limit) {
  // Layouts tell which tensors share a buffer. Choosing them may add copies.
  OwningOpRef<func::FuncOp> laidOut = function.clone();
  (*laidOut)->setAttr(kSymbolsAttr, Builder(function).getDenseI64ArrayAttr(
                                        getTypicalSymbols(function)));
  FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
  if (failed(settings) || failed(assignLayouts(*laidOut)))
    return failure();
  FailureOr<Layouts> layouts = readLayouts(*laidOut);
  if (failed(layouts))
    return failure();
  Temporaries all(*laidOut, *layouts, *settings);
  RecomputePlan plan = planRecomputation(all.problem, limit - all.otherBytes);
  if (plan.refills.empty())
    return all.otherBytes + plan.peak;

  std::vector<SmallVector<Value>> refilled(all.ops.size());
  for (auto [buffer, position] : plan.refills)
    llvm::append_range(refilled[position], all.contents[buffer]);
  Refiller refiller(function.getContext());
  for (auto [op, results] : llvm::zip(all.ops, refilled))
    refiller.visit(op, results);
  refiller.finish();
  eraseUnreadResults(laidOut->front());
  function.getBody().takeBody(laidOut->getBody());
  if (failed(normaliseInput(function)))
    return failure();
  return all.otherBytes + plan.peak;
}

namespace {
struct Recompute : shiplap::impl::RecomputeBase<Recompute> {
  void runOnOperation() override {
    std::optional<int64_t> limit = getMemoryLimit(getOperation());
    if (limit && failed(recompute(getOperation(), *limit)))
      signalPassFailure();
  }
};
} // namespace
