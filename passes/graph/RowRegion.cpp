#include "passes/graph/RowRegion.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

/// What an op makes of rows: a dimension of its result, or one of these.
static constexpr int kSum = -1, kMixes = -2;

std::optional<unsigned> RowRegion::getRowLoop(GenericOp op) const {
  std::optional<unsigned> loop;
  for (OpOperand *input : op.getDpsInputOperands()) {
    auto dim = rowDims.find(input->get());
    if (dim == rowDims.end())
      continue;
    AffineMap map = op.getMatchingIndexingMap(input);
    auto own = dyn_cast<AffineDimExpr>(map.getResult(dim->second));
    if (!own || llvm::count(map.getResults(), own) != 1 ||
        loop.value_or(own.getPosition()) != own.getPosition())
      return std::nullopt;
    loop = own.getPosition();
  }
  return loop;
}

static int followGeneric(const RowRegion &region, GenericOp op) {
  std::optional<unsigned> loop = region.getRowLoop(op);
  if (!loop)
    return kMixes;
  if (std::optional<unsigned> dim =
          op.getIndexingMapsArray().back().getResultPosition(
              getAffineDimExpr(*loop, op.getContext())))
    return static_cast<int>(*dim);
  Value initial = op.getOutputs()[0].getDefiningOp()->getOperand(0);
  return isa<arith::AddFOp>(*op.getRegionOutputArgs()[0].user_begin()) &&
                 matchPattern(initial, m_AnyZeroFloat()) &&
                 getElementBytes(initial.getType()) >= 4
             ? kSum
             : kMixes;
}

static int followMatmul(const RowRegion &region, MatmulOp op) {
  constexpr unsigned kNone = 2;
  unsigned left = region.rowDims.lookup_or(op.getLhs(), kNone);
  unsigned right = region.rowDims.lookup_or(op.getRhs(), kNone);
  if (op.getType().getRank() != 2 || op.getAccumulate() || op.getDivisor() ||
      (op.getBias() && (left != 0 || region.rowDims.contains(op.getBias()))))
    return kMixes;
  if (left == 0 || right == 1)
    return right == kNone ? 0 : left == kNone ? 1 : kMixes;
  return kSum;
}

static int followView(Operation *op, unsigned dim) {
  Sizes from = getSizes(op->getOperand(0)), to = getSizes(op->getResult(0));
  if (auto permute = dyn_cast<PermuteOp>(op))
    return static_cast<int>(llvm::find(permute.getOrder(), dim) -
                            permute.getOrder().begin());
  if (auto slice = dyn_cast<SliceOp>(op); slice && slice.getDim() == dim)
    return kMixes;
  if (!isa<ReshapeOp>(op))
    return static_cast<int>(dim);
  for (auto [index, size] : llvm::enumerate(to))
    if (size == from[dim] && product(ArrayRef(to).take_front(index)) ==
                                 product(ArrayRef(from).take_front(dim)))
      return static_cast<int>(index);
  return kMixes;
}

static int follow(const RowRegion &region, Operation *op) {
  if (auto generic = dyn_cast<GenericOp>(op))
    return followGeneric(region, generic);
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return followMatmul(region, matmul);
  SmallVector<unsigned> dims;
  for (Value operand : op->getOperands())
    if (auto dim = region.rowDims.find(operand); dim != region.rowDims.end())
      dims.push_back(dim->second);
  if (isa<ViewOpInterface>(op) && !isa<SavedOp>(op))
    return followView(op, dims[0]);
  auto concat = dyn_cast<ConcatOp>(op);
  return concat && llvm::all_equal(dims) && dims[0] != concat.getDim()
             ? static_cast<int>(dims[0])
             : kMixes;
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

static bool gathersRows(const RowRegion &region, Operation *op) {
  auto generic = dyn_cast<GenericOp>(op);
  return generic && llvm::any_of(*generic.getBody(), [&](Operation &scalar) {
           return reads(&scalar, [&](Value value) {
             return region.rowDims.contains(value);
           });
         });
}

/// Adds the narrow ops between members, such as a row's maximum, and finds the
/// followers. Fails if one of those cannot move.
static LogicalResult complete(RowRegion &region) {
  Operation *first = region.members.front(), *last = region.members.back();
  for (size_t next = 1; next < region.members.size(); ++next)
    for (Value operand : region.members[next]->getOperands())
      if (region.rowDims.contains(operand))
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

std::optional<RowRegion> RowRegion::find(MatmulOp matmul) {
  ArrayRef<int64_t> typical = getTypicalSymbols(matmul);
  int64_t width = getSizes(matmul).back().evaluate(typical);
  RowRegion region;
  region.members.insert(matmul);
  region.rowDims[matmul] = 0;
  // `late` values are known only when all the rows are done.
  DenseSet<Value> wide = {matmul}, late;
  for (Operation *op = matmul->getNextNode(); op; op = op->getNextNode()) {
    bool isLate = reads(op, [&](Value value) { return late.contains(value); });
    if (!isLate &&
        !reads(op, [&](Value value) { return region.rowDims.contains(value); }))
      continue;
    int dim = isLate || gathersRows(region, op) ? kMixes : follow(region, op);
    bool isMember =
        reads(op, [&](Value value) { return wide.contains(value); });
    if (isMember && dim == kMixes)
      return std::nullopt;
    if (isMember)
      region.members.insert(op);
    if (dim < 0) {
      late.insert_range(op->getResults());
      continue;
    }
    Value result = op->getResult(0);
    region.rowDims[result] = dim;
    Sizes row = getSizes(result);
    row[dim] = 1;
    if (isMember && 2 * product(row).evaluate(typical) >= width)
      wide.insert(result);
  }
  if (failed(complete(region)))
    return std::nullopt;
  return region;
}
