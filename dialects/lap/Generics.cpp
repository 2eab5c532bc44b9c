#include "dialects/lap/Generics.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;

Sizes lap::getLoopSizes(linalg::LinalgOp op) {
  Sizes loops(op.getNumLoops(), 1);
  SmallVector<bool> isKnown(loops.size());
  // The last operand that a loop indexes gives its size. Mostly that is the
  // result for all of them, so the inputs need no look.
  for (OpOperand &operand : llvm::reverse(op->getOpOperands())) {
    if (!llvm::is_contained(isKnown, false))
      break;
    if (!isa<RankedTensorType>(operand.get().getType()))
      continue;
    Sizes sizes = getSizes(operand.get());
    AffineMap map = op.getMatchingIndexingMap(&operand);
    for (size_t at = sizes.size(); at-- > 0;)
      if (auto dim = dyn_cast<AffineDimExpr>(map.getResult(at));
          dim && !std::exchange(isKnown[dim.getPosition()], true))
        loops[dim.getPosition()] = std::move(sizes[at]);
  }
  return loops;
}

Value lap::buildSize(OpBuilder &builder, Location loc, const Size &size) {
  return SizeOp::create(builder, loc, builder.getIndexType(),
                        builder.getAttr<SizeAttr>(size));
}

Value lap::buildEmpty(OpBuilder &builder, Location loc, Type type) {
  SmallVector<Value> dynamic;
  for (const Size &size : getSizes(type))
    if (!size.isConstant())
      dynamic.push_back(buildSize(builder, loc, size));
  return tensor::EmptyOp::create(builder, loc, type, dynamic);
}

Value lap::buildPointwise(OpBuilder &builder, Location loc, Type type,
                          ValueRange inputs,
                          function_ref<Value(OpBuilder &, ValueRange)> body) {
  int64_t rank = cast<RankedTensorType>(type).getRank();
  SmallVector<AffineMap> maps(inputs.size() + 1,
                              builder.getMultiDimIdentityMap(rank));
  SmallVector<utils::IteratorType> loops(rank, utils::IteratorType::parallel);
  return linalg::GenericOp::create(
             builder, loc, type, inputs, buildEmpty(builder, loc, type), maps,
             loops,
             [&](OpBuilder &inner, Location, ValueRange elements) {
               linalg::YieldOp::create(inner, loc,
                                       body(inner, elements.drop_back()));
             })
      .getResult(0);
}

Value lap::buildZeros(OpBuilder &builder, Location loc, Type type) {
  return buildPointwise(
      builder, loc, type, {}, [&](OpBuilder &inner, ValueRange) {
        return arith::ConstantOp::create(
            inner, loc, inner.getZeroAttr(getElementTypeOrSelf(type)));
      });
}

Value lap::buildCopy(OpBuilder &builder, Location loc, Value source) {
  return buildPointwise(
      builder, loc, source.getType(), source,
      [](OpBuilder &, ValueRange elements) { return elements[0]; });
}

Value lap::getWidened(Operation *op) {
  auto generic = dyn_cast<linalg::GenericOp>(op);
  if (!generic || generic.getInputs().size() != 1 ||
      !llvm::all_of(generic.getIndexingMapsArray(),
                    [](AffineMap map) { return map.isIdentity(); }))
    return {};
  Block &body = *generic.getBody();
  auto widen =
      body.getTerminator()->getOperand(0).getDefiningOp<arith::ExtFOp>();
  return widen && widen.getIn() == body.getArgument(0) ? generic.getInputs()[0]
                                                       : Value();
}

Value lap::buildOuts(OpBuilder &builder, linalg::GenericOp op, Type type) {
  Value empty = buildEmpty(builder, op.getLoc(), type);
  auto fill = op.getOutputs()[0].getDefiningOp<linalg::FillOp>();
  if (!fill)
    return empty;
  return linalg::FillOp::create(builder, op.getLoc(), fill.getInputs(), empty)
      .getResult(0);
}

RankedTensorType lap::withSize(Value tensor, unsigned dim, const Size &size) {
  Sizes sizes = getSizes(tensor);
  sizes[dim] = size;
  return getTensorType(sizes, getElementTypeOrSelf(tensor));
}

Value lap::buildSlice(OpBuilder &builder, Value tensor, unsigned dim,
                      const Interval &range) {
  return SliceOp::create(
      builder, tensor.getLoc(), withSize(tensor, dim, range.count), tensor,
      builder.getI64IntegerAttr(dim), builder.getAttr<SizeAttr>(range.begin),
      builder.getI64IntegerAttr(1));
}

Value lap::buildConcat(OpBuilder &builder, Location loc, ValueRange parts,
                       unsigned dim) {
  if (parts.size() == 1)
    return parts[0];
  Size total;
  for (Value part : parts)
    total += getSizes(part)[dim];
  return ConcatOp::create(builder, loc, withSize(parts[0], dim, total), parts,
                          uint64_t{dim});
}

Value lap::buildReshape(OpBuilder &builder, Value tensor,
                        ArrayRef<Size> sizes) {
  Type type = getTensorType(sizes, getElementTypeOrSelf(tensor));
  if (type == tensor.getType())
    return tensor;
  return ReshapeOp::create(builder, tensor.getLoc(), type, tensor);
}
