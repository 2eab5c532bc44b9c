// Verifiers of the collectives.
#include "dialects/lap/Lap.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

static ArrayRef<Type> getPromised(Operation *op) {
  return cast<FutureType>(op->getResult(0).getType()).getTypes();
}

static LogicalResult verifyStart(Operation *op, size_t promised) {
  Value future = op->getResult(0);
  if (!future.hasOneUse() || !isa<WaitOp>(*future.user_begin()))
    return op->emitOpError("future must have exactly one use, a lap.wait");
  if (getPromised(op).size() != promised ||
      !llvm::all_of(getPromised(op), isSizedTensor))
    return op->emitOpError("future must hold ") << promised << " tensors";
  if (auto peer = op->getAttrOfType<IntegerAttr>("peer");
      peer && peer.getInt() < 0)
    return op->emitOpError("rank must not be negative");
  return success();
}

static LogicalResult verifyKeepsTypes(Operation *op) {
  if (failed(verifyStart(op, op->getNumOperands())))
    return failure();
  if (!llvm::equal(op->getOperandTypes(), getPromised(op)))
    return op->emitOpError("future must hold the types of the operands");
  return success();
}

/// For the collectives that change nothing but the size of dimension 0.
static LogicalResult verifyKeepsRows(Operation *op) {
  if (failed(verifyStart(op, 1)))
    return failure();
  Type input = op->getOperand(0).getType(), output = getPromised(op)[0];
  Sizes from = getSizes(input), to = getSizes(output);
  if (from.empty() || to.empty() ||
      ArrayRef(from).drop_front() != ArrayRef(to).drop_front() ||
      getElementTypeOrSelf(input) != getElementTypeOrSelf(output))
    return op->emitOpError("may change dimension 0 alone, but turns ")
           << input << " into " << output;
  return success();
}

static LogicalResult verifyWholeShares(Operation *op, Type whole, Type share) {
  Size all = getSizes(whole)[0], one = getSizes(share)[0];
  if (all.mod(one).getConstant().value_or(0) != 0)
    return op->emitOpError()
           << all.str() << " rows are not a whole number of shares of "
           << one.str();
  return success();
}

static LogicalResult verifyReduction(Operation *op, Reduction reduction) {
  Type element = getElementTypeOrSelf(op->getOperand(0));
  if (reduction == Reduction::Mean && !isa<FloatType>(element))
    return op->emitOpError("a mean needs floating-point elements");
  return success();
}

LogicalResult AllReduceStartOp::verify() {
  if (getInputs().empty())
    return emitOpError("needs at least one operand");
  for (Value input : getInputs())
    if (getElementTypeOrSelf(input) != getElementTypeOrSelf(getInputs()[0]))
      return emitOpError("operands of a bucket must have one element type");
  return failure(failed(verifyKeepsTypes(*this)) ||
                 failed(verifyReduction(*this, getReduction())));
}

LogicalResult AllGatherStartOp::verify() {
  return failure(failed(verifyKeepsRows(*this)) ||
                 failed(verifyWholeShares(*this, getPromised(*this)[0],
                                          getInput().getType())));
}

LogicalResult ReduceScatterStartOp::verify() {
  return failure(failed(verifyKeepsRows(*this)) ||
                 failed(verifyWholeShares(*this, getInput().getType(),
                                          getPromised(*this)[0])) ||
                 failed(verifyReduction(*this, getReduction())));
}

LogicalResult AllToAllStartOp::verify() {
  if (failed(verifyKeepsRows(*this)))
    return failure();
  if (Value counts = getCounts()) {
    if (getInputSplits() || getOutputSplits())
      return emitOpError("takes counts or splits, not both");
    if (getSizes(counts).size() != 2 || getSizes(counts)[0] != 2 ||
        !getElementTypeOrSelf(counts).isInteger(64))
      return emitOpError("counts must be [2, ranks] of i64");
    return success();
  }
  if (!getInputSplits() && !getOutputSplits())
    return verifyKeepsTypes(*this);
  if (!getInputSplits() || !getOutputSplits() ||
      getInputSplits()->getValues().size() !=
          getOutputSplits()->getValues().size())
    return emitOpError("needs an input and an output split for each rank");
  for (auto [splits, type] :
       {std::pair<SizesAttr, Type>(*getInputSplits(), getInput().getType()),
        {*getOutputSplits(), getPromised(*this)[0]}}) {
    Size total;
    for (const Size &split : splits.getValues())
      total += split;
    if (total != getSizes(type)[0])
      return emitOpError("splits add up to ")
             << total.str() << ", but there are " << getSizes(type)[0].str()
             << " rows";
  }
  return success();
}

LogicalResult BroadcastStartOp::verify() { return verifyKeepsTypes(*this); }

LogicalResult SendStartOp::verify() { return verifyStart(*this, 0); }

LogicalResult RecvStartOp::verify() { return verifyStart(*this, 1); }

LogicalResult WaitOp::verify() {
  if (!getFuture().getDefiningOp<StartOpInterface>())
    return emitOpError("needs the future of a collective in this function");
  if (!llvm::equal(getResultTypes(), getFuture().getType().getTypes()))
    return emitOpError("results must have the types that the future holds");
  return success();
}
