// Verifiers of attention, its backward and their regions.
#include "dialects/lap/Lap.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

static constexpr int64_t kMaxWidth = 512;
static constexpr int64_t kMaxExtent = int64_t{1} << 30;

static LogicalResult verifyTensor(Operation *op, const Twine &role, Value value,
                                  ArrayRef<Size> sizes, Type element) {
  Type expected = getTensorType(sizes, element);
  if (value.getType() == expected)
    return success();
  return op->emitOpError() << role << " should be " << expected << ", but is "
                           << value.getType();
}

static LogicalResult verifyBlockMap(AttentionOpInterface op) {
  ArrayRef<int64_t> block = op.getBlockSize().value_or(ArrayRef<int64_t>());
  if (block.size() != 2 || block[0] < 1 || block[1] < 1)
    return op.emitOpError("block size must be two positive numbers");
  Sizes map = getSizes(op.getBlockMap()), q = getSizes(op.getQuery());
  if (map.size() != 4 || !getElementTypeOrSelf(op.getBlockMap()).isInteger(8))
    return op.emitOpError("block map must be an i8 tensor of rank 4");
  Sizes needed = {q[0], q[1], q[2].ceilDiv(block[0]),
                  getSizes(op.getKey())[2].ceilDiv(block[1])};
  for (int dim = 0; dim < 4; ++dim) {
    bool repeats = dim < 2 && map[dim] == 1;
    if (!repeats && (needed[dim] - map[dim] - 1).isNonNegative())
      return op.emitOpError("block map of shape ")
             << describe(map) << " does not cover " << describe(needed);
  }
  return success();
}

/// Checks what the forward op takes, and the three tensors that it gives.
static LogicalResult verifyAttention(AttentionOpInterface op, Value output,
                                     Value rowMax, Value logSum) {
  Sizes q = getSizes(op.getQuery()), k = getSizes(op.getKey()),
        v = getSizes(op.getValue());
  if (q.size() != 4 || k.size() != 4 || v.size() != 4)
    return op.emitOpError("query, key and value must have rank 4");
  Type element = getElementTypeOrSelf(op.getQuery());
  if (!element.isF32() && !element.isF16() && !element.isBF16())
    return op.emitOpError("supports f32, f16 and bf16, but not ") << element;
  for (const Size &width : {q[3], v[3]})
    if (int64_t n = width.getConstant().value_or(0); n < 1 || n > kMaxWidth)
      return op.emitOpError("width must be a constant from 1 to ")
             << kMaxWidth << ", but is " << width.str();
  for (const Size &extent : {q[0], q[1], q[2], k[2]})
    if (extent.getConstant().value_or(0) > kMaxExtent)
      return op.emitOpError("batch, heads and lengths must be at most ")
             << kMaxExtent << ", but one is " << extent.str();
  if (k[1] == 0 || q[1].mod(k[1]) != 0)
    return op.emitOpError("query heads (")
           << q[1].str() << ") must be a multiple of key heads (" << k[1].str()
           << ")";
  Type f32 = Float32Type::get(op.getContext());
  if (failed(verifyTensor(op, "key", op.getKey(), {q[0], k[1], k[2], q[3]},
                          element)) ||
      failed(verifyTensor(op, "value", op.getValue(), {q[0], k[1], k[2], v[3]},
                          element)) ||
      failed(verifyTensor(op, "output", output, {q[0], q[1], q[2], v[3]},
                          element)) ||
      failed(verifyTensor(op, "row_max", rowMax, {q[0], q[1], q[2]}, f32)) ||
      failed(verifyTensor(op, "log_sum", logSum, {q[0], q[1], q[2]}, f32)))
    return failure();
  if (op.getBlockMap() && failed(verifyBlockMap(op)))
    return failure();
  if (op.getDropoutAttr() && !op.getSeed())
    return op.emitOpError("dropout and its seed come together");
  if (!op.getSeed())
    return success();
  Type i64 = IntegerType::get(op.getContext(), 64);
  if (!op.getDropoutAttr())
    return verifyTensor(op, "seed without a dropout", op.getSeed(),
                        {getSizes(op.getSeed()) == Sizes{6} ? 6 : 2}, i64);
  if (double p = op.getDropoutAttr().getValueAsDouble(); !(p >= 0 && p <= 1))
    return op.emitOpError("dropout must be from 0 to 1");
  return verifyTensor(op, "seed", op.getSeed(), {}, i64);
}

/// A region takes `scores` f32 values, then `indices`, then the captures.
static LogicalResult verifyFunction(AttentionOpInterface op, StringRef name,
                                    Region &region, int scores, int indices,
                                    TypeRange results) {
  if (region.empty())
    return success();
  Builder builder(op.getContext());
  SmallVector<Type> arguments(scores, builder.getF32Type());
  arguments.append(indices, builder.getIndexType());
  llvm::append_range(arguments, op.getCaptures().getTypes());
  if (!llvm::equal(region.getArgumentTypes(), arguments))
    return op.emitOpError()
           << name << " region must take (" << TypeRange(arguments) << ")";
  auto yield = dyn_cast<YieldOp>(region.front().getTerminator());
  if (!yield || !llvm::equal(yield.getOperandTypes(), results))
    return op.emitOpError() << name << " region must yield " << results;
  for (Operation &inner : region.front())
    if (inner.getNumRegions() ||
        !llvm::all_of(inner.getResultTypes(),
                      [](Type type) { return type.isIntOrIndexOrFloat(); }))
      return inner.emitOpError("is not scalar code, as the ")
             << name << " region needs";
  return success();
}

static LogicalResult verifyFunctions(AttentionOpInterface op) {
  Builder builder(op.getContext());
  Type f32 = builder.getF32Type(), i1 = builder.getI1Type();
  if (!op.getTiles().empty() && op.getMask().empty())
    return op.emitOpError("tiles region needs a mask region");
  return failure(
      failed(verifyFunction(op, "score", op.getScore(), 1, 4, f32)) ||
      failed(verifyFunction(op, "mask", op.getMask(), 0, 4, i1)) ||
      failed(verifyFunction(op, "tiles", op.getTiles(), 0, 6, {i1, i1})));
}

LogicalResult AttentionOp::verify() {
  return verifyAttention(*this, getOutput(), getRowMax(), getLogSum());
}

LogicalResult AttentionOp::verifyRegions() { return verifyFunctions(*this); }

LogicalResult AttentionBackwardOp::verify() {
  if (failed(verifyAttention(*this, getOutput(), getRowMax(), getLogSum())))
    return failure();
  auto like = [&](const Twine &role, Value gradient, Value primal) {
    return succeeded(verifyTensor(*this, "gradient of " + role, gradient,
                                  getSizes(primal),
                                  getElementTypeOrSelf(primal)));
  };
  if (!like("output", getOutputGrad(), getOutput()) ||
      (getLseGrad() && !like("log-sum-exp", getLseGrad(), getLogSum())) ||
      !like("query", getQueryGrad(), getQuery()) ||
      !like("key", getKeyGrad(), getKey()) ||
      !like("value", getValueGrad(), getValue()))
    return failure();
  if (getLearned().size() != getCaptureGrads().size())
    return emitOpError("needs one result for each learned capture");
  for (auto [position, gradient] : llvm::zip(getLearned(), getCaptureGrads())) {
    if (static_cast<size_t>(position) >= getCaptures().size() ||
        llvm::count(getLearned(), position) > 1 ||
        !isa<FloatType>(getElementTypeOrSelf(getCaptures()[position])))
      return emitOpError("learned must name distinct floating-point captures");
    if (failed(verifyTensor(*this, "gradient of a capture", gradient,
                            getSizes(getCaptures()[position]),
                            Float32Type::get(getContext()))))
      return failure();
  }
  return success();
}

LogicalResult AttentionBackwardOp::verifyRegions() {
  if (!getDerivative().empty() && getScore().empty())
    return emitOpError("derivative region needs a score region");
  return failure(failed(verifyFunctions(*this)) ||
                 failed(verifyFunction(*this, "derivative", getDerivative(), 2,
                                       4, Float32Type::get(getContext()))));
}

LogicalResult AccumulateOp::verify() {
  auto parent = cast<AttentionBackwardOp>((*this)->getParentOp());
  if ((*this)->getParentRegion() != &parent.getDerivative())
    return emitOpError("belongs in the derivative region");
  auto argument = dyn_cast<BlockArgument>(getCapture());
  int64_t first = parent.getDerivative().getNumArguments() -
                  static_cast<int64_t>(parent.getCaptures().size());
  if (!argument ||
      !llvm::is_contained(parent.getLearned(), argument.getArgNumber() - first))
    return emitOpError("must name a learned capture");
  if (static_cast<int64_t>(getIndices().size()) !=
      getCapture().getType().getRank())
    return emitOpError("needs an index for each dimension of the capture");
  return success();
}
