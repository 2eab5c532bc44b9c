#include "passes/attention/Tables.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;

Value shiplap::getInteger(ScalarBuilder &builder, int64_t value, Type type) {
  return arith::ConstantOp::create(builder,
                                   builder.getIntegerAttr(type, value));
}

Value shiplap::getSize(ScalarBuilder &builder, const Size &size) {
  if (size.isConstant())
    return arith::ConstantIndexOp::create(builder, *size.getConstant());
  return lap::SizeOp::create(builder, builder.getIndexType(),
                             builder.getAttr<lap::SizeAttr>(size));
}

Value shiplap::tabulate(ScalarBuilder &builder, const Sizes &sizes,
                        Type element, ValueRange inputs,
                        function_ref<Value(ScalarBuilder &, ValueRange)> body) {
  return lap::buildPointwise(
      builder, builder.getLoc(), lap::getTensorType(sizes, element), inputs,
      [&](OpBuilder &outer, ValueRange elements) {
        ScalarBuilder inner(builder.getLoc(), outer);
        SmallVector<Value> arguments;
        for (size_t dim = 0; dim < sizes.size(); ++dim)
          arguments.push_back(linalg::IndexOp::create(inner, dim));
        llvm::append_range(arguments, elements);
        return body(inner, arguments);
      });
}

Value shiplap::reduce(ScalarBuilder &builder, StringRef combine, Value source,
                      unsigned dim, int64_t initial, unsigned count) {
  Sizes sizes = lap::getSizes(source);
  AffineMap all = builder.getMultiDimIdentityMap(sizes.size());
  SmallVector<utils::IteratorType> loops(sizes.size(),
                                         utils::IteratorType::parallel);
  std::fill_n(loops.begin() + dim, count, utils::IteratorType::reduction);
  sizes.erase(sizes.begin() + dim, sizes.begin() + dim + count);
  AffineMap kept =
      all.dropResults(llvm::to_vector(llvm::seq<int64_t>(dim, dim + count)));
  Type element = getElementTypeOrSelf(source);
  Type type = lap::getTensorType(sizes, element);
  Value start =
      linalg::FillOp::create(builder, getInteger(builder, initial, element),
                             lap::buildEmpty(builder, builder.getLoc(), type))
          .getResult(0);
  return linalg::GenericOp::create(
             builder, type, source, start, ArrayRef<AffineMap>{all, kept},
             loops,
             [&](OpBuilder &inner, Location loc, ValueRange elements) {
               Operation *total =
                   inner.create(loc, inner.getStringAttr(combine),
                                {elements[1], elements[0]}, element);
               linalg::YieldOp::create(inner, loc, total->getResults());
             })
      .getResult(0);
}

Value shiplap::readElement(ScalarBuilder &builder, Value tensor,
                           ValueRange place) {
  SmallVector<Value> indices(place);
  for (auto [index, size] : llvm::zip(indices, lap::getSizes(tensor)))
    if (size == 1)
      index = getSize(builder, 0);
  return tensor::ExtractOp::create(builder, tensor, indices);
}

Value shiplap::convertFloat(ScalarBuilder &builder, Value value, Type type) {
  if (value.getType() == type)
    return value;
  if (value.getType().getIntOrFloatBitWidth() < type.getIntOrFloatBitWidth())
    return arith::ExtFOp::create(builder, type, value);
  return arith::TruncFOp::create(builder, type, value);
}

Value shiplap::buildWideSum(ScalarBuilder &builder, ValueRange terms) {
  Value sum = convertFloat(builder, terms[0], builder.getF32Type());
  for (Value term : terms.drop_front())
    sum = arith::AddFOp::create(builder, sum,
                                convertFloat(builder, term, sum.getType()));
  return convertFloat(builder, sum, terms[0].getType());
}
