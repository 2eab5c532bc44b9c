// Verifiers and folders of the ops in TensorOps.td.
#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

static LogicalResult verifyResultShape(Operation *op, ArrayRef<Size> expected) {
  Sizes actual = getSizes(op->getResult(0));
  if (ArrayRef<Size>(actual) == expected)
    return success();
  return op->emitOpError("result should have shape ")
         << describe(expected) << ", but has " << describe(actual);
}

static LogicalResult verifyDim(Operation *op, int64_t dim, int64_t rank) {
  if (dim >= 0 && dim < rank)
    return success();
  return op->emitOpError("dimension ")
         << dim << " is out of range for rank " << rank;
}

LogicalResult PermuteOp::verify() {
  Sizes sizes = getSizes(getSource());
  if (getOrder().size() != sizes.size() || !isPermutationVector(getOrder()))
    return emitOpError("order must name each of the ")
           << sizes.size() << " dimensions once";
  return verifyResultShape(*this, applyPermutation(sizes, getOrder()));
}

OpFoldResult PermuteOp::fold(FoldAdaptor) {
  if (isIdentityPermutation(getOrder()))
    return getSource();
  auto inner = getSource().getDefiningOp<PermuteOp>();
  if (!inner)
    return {};
  SmallVector<int64_t> order = applyPermutation(inner.getOrder(), getOrder());
  if (isIdentityPermutation(order))
    return inner.getSource();
  setOrder(order);
  getSourceMutable().assign(inner.getSource());
  return getResult();
}

LogicalResult ReshapeOp::verify() {
  Size from = product(getSizes(getSource())), to = product(getSizes(getType()));
  // With a division in it, equal counts can have unequal forms.
  auto isPolynomial = [](const Size &size) {
    return llvm::all_of(size.getTerms(), [](const Size::Term &term) {
      return llvm::all_of(term.factors, [](const auto &atom) {
        return atom->kind == Size::Kind::Symbol;
      });
    });
  };
  if (from != to && isPolynomial(from - to))
    return emitOpError("changes the number of elements from ")
           << from.str() << " to " << to.str();
  return success();
}

OpFoldResult ReshapeOp::fold(FoldAdaptor) {
  if (getSource().getType() == getType())
    return getSource();
  auto inner = getSource().getDefiningOp<ReshapeOp>();
  if (!inner)
    return {};
  if (inner.getSource().getType() == getType())
    return inner.getSource();
  getSourceMutable().assign(inner.getSource());
  return getResult();
}

LogicalResult BroadcastOp::verify() {
  Sizes from = getSizes(getSource()), to = getSizes(getType());
  bool fits = from.size() == to.size();
  for (size_t i = 0; fits && i < from.size(); ++i)
    fits = from[i] == 1 || from[i] == to[i];
  if (!fits)
    return emitOpError("cannot broadcast ")
           << describe(from) << " to " << describe(to);
  return success();
}

OpFoldResult BroadcastOp::fold(FoldAdaptor) {
  return getSource().getType() == getType() ? getSource() : OpFoldResult();
}

LogicalResult SliceOp::verify() {
  Sizes sizes = getSizes(getSource()), result = getSizes(getType());
  auto dim = static_cast<int64_t>(getDim());
  auto step = static_cast<int64_t>(getStep());
  if (failed(verifyDim(*this, dim, std::min(sizes.size(), result.size()))))
    return failure();
  if (step <= 0)
    return emitOpError("step must be positive, but is ") << step;
  Size start = getStart().getValue();
  Size last = start + (result[dim] - 1) * step;
  if (result[dim] != 0 &&
      ((last - sizes[dim]).isNonNegative() || (-1 - start).isNonNegative()))
    return emitOpError("takes positions ")
           << start.str() << " to " << last.str() << " of a dimension of size "
           << sizes[dim].str();
  sizes[dim] = result[dim];
  return verifyResultShape(*this, sizes);
}

OpFoldResult SliceOp::fold(FoldAdaptor) {
  bool whole = getSource().getType() == getType() && getStep() == 1 &&
               getStart().getValue() == 0;
  return whole ? getSource() : OpFoldResult();
}

LogicalResult ConcatOp::verify() {
  Sizes expected = getSizes(getType());
  auto dim = static_cast<int64_t>(getDim());
  if (failed(verifyDim(*this, dim, expected.size())))
    return failure();
  Size total;
  for (Value part : getParts()) {
    Sizes sizes = getSizes(part);
    if (sizes.size() == expected.size())
      expected[dim] = sizes[dim];
    if (sizes != expected)
      return emitOpError("cannot join a part of shape ")
             << describe(sizes) << " into " << describe(getSizes(getType()));
    total += sizes[dim];
  }
  expected[dim] = total;
  return verifyResultShape(*this, expected);
}

LogicalResult MatmulOp::verify() {
  if (!isa<FloatType>(getType().getElementType()))
    return emitOpError("needs floating-point elements, but has ")
           << getType().getElementType();
  Type factor = getElementTypeOrSelf(getLhs());
  bool mayWiden = (factor.isF16() || factor.isBF16()) && !hasRowBias();
  if (Type element = getType().getElementType();
      (element != factor && !(mayWiden && element.isF32())) ||
      (getBias() && getElementTypeOrSelf(getBias()) != element))
    return emitOpError("requires the same element type for all operands and "
                       "results, or an f32 product of 16-bit operands");
  Sizes lhs = getSizes(getLhs()), rhs = getSizes(getRhs());
  size_t rank = lhs.size();
  if (rank != rhs.size() || rank < 2 || rank > 3)
    return emitOpError("operands must both have rank 2 or both rank 3");
  if (lhs.back() != rhs[rank - 2] || (rank == 3 && lhs[0] != rhs[0]))
    return emitOpError("cannot multiply ")
           << describe(lhs) << " by " << describe(rhs);
  if (hasRowBias() && getSizes(getBias()) != Sizes{rhs.back()})
    return emitOpError("bias should have shape ")
           << describe(rhs.back()) << ", but has "
           << describe(getSizes(getBias()));
  if (getAccumulate() && (!getBias() || getBias().getType() != getType()))
    return emitOpError("accumulates onto a bias of the result's shape");
  if (hasRowBias() && getDivisor())
    return emitOpError("cannot have both a vector as its bias and a divisor");
  lhs.back() = rhs.back();
  return verifyResultShape(*this, lhs);
}

LogicalResult GroupedMatmulOp::verify() {
  if (!isa<FloatType>(getType().getElementType()))
    return emitOpError("needs floating-point elements, but has ")
           << getType().getElementType();
  Sizes lhs = getSizes(getLhs()), rhs = getSizes(getRhs());
  Sizes groups = getSizes(getEnds());
  if (groups.size() != 1 || !getElementTypeOrSelf(getEnds()).isInteger(32))
    return emitOpError("needs a vector of i32 as its ends");
  if (lhs.size() != 2 || rhs.size() < 2 || rhs.size() > 3)
    return emitOpError("needs an lhs of rank 2, and an rhs of rank 2 or 3");
  if (lhs[1] != rhs[rhs.size() - 2])
    return emitOpError("cannot multiply ")
           << describe(lhs) << " by " << describe(rhs);
  if (groupsDepth())
    return verifyResultShape(*this, {groups[0], lhs[0], rhs[1]});
  if (rhs[0] != groups[0])
    return emitOpError("has ")
           << groups[0].str() << " ends for " << rhs[0].str() << " matrices";
  return verifyResultShape(*this, {lhs[0], rhs[2]});
}

LogicalResult ScaledSumOp::verify() {
  for (Value operand : getOperands()) {
    if (!isa<FloatType>(getElementTypeOrSelf(operand)) ||
        !isa<FloatType>(getType().getElementType()))
      return emitOpError("needs floating-point elements");
    if (failed(verifyResultShape(*this, getSizes(operand))))
      return failure();
  }
  return success();
}

LogicalResult CallOp::verify() {
  if (!getRows())
    return success();
  SmallVector<Value> tensors(getInputs());
  llvm::append_range(tensors, getOutputs());
  if (getRows()->size() != tensors.size())
    return emitOpError("rows needs an entry for each operand and each result");
  Sizes counts;
  for (auto [tensor, dim] : llvm::zip(tensors, *getRows())) {
    if (dim == -1)
      continue;
    if (failed(verifyDim(*this, dim, getSizes(tensor).size())))
      return failure();
    counts.push_back(getSizes(tensor)[dim]);
  }
  if (!llvm::all_equal(counts))
    return emitOpError("rows names dimensions of the sizes ")
           << describe(counts);
  return success();
}

LogicalResult ScatterOp::verify() {
  Sizes base = getSizes(getBase()), updates = getSizes(getUpdates());
  if (getDims().size() != base.size())
    return emitOpError("dims needs an entry for each of the base's ")
           << base.size() << " dimensions";
  size_t indexed = llvm::count(getDims(), -1);
  if (indexed != getIndices().size())
    return emitOpError("dims asks for ")
           << indexed << " index tensors, but there are "
           << getIndices().size();
  for (auto [dim, size] : llvm::zip(getDims(), base)) {
    if (dim == -1)
      continue;
    if (failed(verifyDim(*this, dim, updates.size())))
      return failure();
    if ((updates[dim] - size - 1).isNonNegative())
      return emitOpError("updates of shape ")
             << describe(updates) << " do not fit in " << describe(base);
  }
  for (Value index : getIndices())
    if (!isa<IntegerType>(getElementTypeOrSelf(index)) ||
        getSizes(index) != updates)
      return emitOpError("indices must be integers of shape ")
             << describe(updates);
  return success();
}

LogicalResult SortOp::verify() {
  Sizes sizes = getSizes(getSource()), kept = getSizes(getValues());
  auto dim = static_cast<int64_t>(getDim());
  if (failed(verifyDim(*this, dim, std::min(sizes.size(), kept.size()))))
    return failure();
  if ((kept[dim] - sizes[dim] - 1).isNonNegative())
    return emitOpError("keeps ")
           << kept[dim].str() << " of " << sizes[dim].str() << " elements";
  if (getSizes(getIndices()) != kept ||
      !getElementTypeOrSelf(getIndices()).isInteger(64))
    return emitOpError("indices must be i64 of shape ") << describe(kept);
  sizes[dim] = kept[dim];
  return verifyResultShape(*this, sizes);
}

LogicalResult ScanOp::verify() {
  Sizes sizes = getSizes(getSource());
  if (failed(verifyDim(*this, static_cast<int64_t>(getDim()), sizes.size())))
    return failure();
  Type from = getElementTypeOrSelf(getSource());
  Type to = getType().getElementType();
  bool widens = from.isIntOrFloat() && to.isIntOrFloat() &&
                from.isInteger() == to.isInteger() &&
                from.getIntOrFloatBitWidth() < to.getIntOrFloatBitWidth();
  if ((from != to && !widens) || to.isInteger(1))
    return emitOpError("cannot total elements of ") << from << " as " << to;
  if (getKind() == ScanKind::LogSumExp && !isa<FloatType>(to))
    return emitOpError("needs floating-point elements for logsumexp");
  return verifyResultShape(*this, sizes);
}

void CallOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  // A callback may communicate, so it keeps its place among collectives too.
  if (!getPure())
    effects.emplace_back(MemoryEffects::Write::get(), Communicator::get());
}

LogicalResult FaultedOp::verify() { return verifyResultShape(*this, Sizes{1}); }

LogicalResult FusionOp::verifyRegions() {
  Block *body = getBody();
  if (!llvm::equal(body->getArgumentTypes(), getOperandTypes()))
    return emitOpError("body must take the types of the operands");
  auto yield = dyn_cast<YieldOp>(body->getTerminator());
  if (!yield || !llvm::equal(yield.getOperandTypes(), getResultTypes()))
    return emitOpError("body must yield the types of the results");
  for (int64_t dim : getReduced())
    if (failed(verifyDim(*this, dim, getDomain().getValues().size())))
      return failure();
  return success();
}
