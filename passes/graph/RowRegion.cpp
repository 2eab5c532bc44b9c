#include "passes/graph/RowRegion.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

std::optional<Cut> RowRegion::getCut(Value tensor) const {
  auto split = splits.find(tensor.getDefiningOp());
  return split == splits.end() ? std::nullopt : split->second.results[0].cut;
}

/// Whether chunks can add to one sum, with no more rounding than the whole has.
static bool canAddUp(Operation *op, const Split &split) {
  auto matmul = dyn_cast<MatmulOp>(op);
  return split.results[0].kind == Form::Term &&
         (matmul ? !matmul.getBias() && !matmul.getDivisor()
                 : isa<linalg::GenericOp>(op) &&
                       isa<FloatType>(getElementTypeOrSelf(op->getResult(0))) &&
                       getElementBytes(op->getResult(0).getType()) >= 4);
}

/// Nothing if `op` needs some tensor of the region whole.
static std::optional<Split> follow(const RowRegion &region, Operation *op) {
  if (isa<SavedOp>(op) || op->getNumResults() != 1)
    return std::nullopt;
  std::optional<Split> split;
  for (auto [index, tensor] : llvm::enumerate(getReads(op))) {
    std::optional<Cut> cut = region.getCut(tensor);
    if (cut && !split)
      split = splitRead(op, index, *cut);
    if (cut && (!split || split->reads[index] != *cut))
      return std::nullopt;
  }
  return split && (split->results[0].cut || canAddUp(op, *split))
             ? split
             : std::nullopt;
}

/// Whether `op`, or scalar code within it, reads a value that passes the test.
static bool reads(Operation *op, function_ref<bool(Value)> test) {
  return op
      ->walk([&](Operation *inner) {
        return llvm::any_of(inner->getOperands(), test)
                   ? WalkResult::interrupt()
                   : WalkResult::advance();
      })
      .wasInterrupted();
}

/// Adds the narrow ops between members, such as a row's maximum, and finds the
/// followers. Fails if one of those cannot move.
static LogicalResult complete(RowRegion &region) {
  Operation *first = region.members.front(), *last = region.members.back();
  for (size_t next = 1; next < region.members.size(); ++next)
    for (Value operand : getReads(region.members[next]))
      if (region.getCut(operand))
        region.members.insert(operand.getDefiningOp());
  SmallVector<Operation *> members = region.members.takeVector();
  llvm::sort(members, std::mem_fn(&Operation::isBeforeInBlock));
  region.members.insert_range(members);

  DenseSet<Operation *> dependent(members.begin(), members.end());
  for (Operation *op = first; op != last; op = op->getNextNode()) {
    if (dependent.contains(op) || !reads(op, [&](Value value) {
          return dependent.contains(value.getDefiningOp());
        }))
      continue;
    if (!isMemoryEffectFree(op))
      return failure();
    dependent.insert(op);
    region.followers.push_back(op);
  }
  return success();
}

std::optional<RowRegion> RowRegion::find(MatmulOp matmul, const Axis &rows) {
  ArrayRef<int64_t> typical = getTypicalSymbols(matmul);
  int64_t width = getSizes(matmul).back().evaluate(typical);
  RowRegion region;
  region.members.insert(matmul);
  region.splits[matmul] = *splitResult(matmul->getResult(0), Cut(rows, 0));
  // `late` values are known only when all the rows are done.
  DenseSet<Value> wide = {matmul}, late;
  for (Operation *op = matmul->getNextNode(); op; op = op->getNextNode()) {
    bool isLate = reads(op, [&](Value value) { return late.contains(value); });
    if (!isLate && !reads(op, [&](Value value) {
          return region.getCut(value).has_value();
        }))
      continue;
    std::optional<Split> split = isLate ? std::nullopt : follow(region, op);
    bool isMember =
        reads(op, [&](Value value) { return wide.contains(value); });
    if (isMember && !split)
      return std::nullopt;
    if (isMember)
      region.members.insert(op);
    if (split)
      region.splits[op] = *split;
    if (!split || !split->results[0].cut) {
      late.insert_range(op->getResults());
      continue;
    }
    Value result = op->getResult(0);
    const Cut &cut = *split->results[0].cut;
    Sizes row = getSizes(result);
    row[cut.dim] = cut.outer * cut.inner;
    if (isMember && 2 * product(row).evaluate(typical) >= width)
      wide.insert(result);
  }
  if (failed(complete(region)))
    return std::nullopt;
  return region;
}
