#include "dialects/lap/Generics.h"
#include "passes/graph/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_VERIFYINPUT
#include "passes/graph/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

static constexpr int64_t kMaxRank = 16;

static bool isElementType(Type type) {
  return type.isF32() || type.isF16() || type.isBF16() || type.isF64() ||
         (type.isSignlessInteger() &&
          llvm::is_contained({1U, 8U, 16U, 32U, 64U},
                             type.getIntOrFloatBitWidth()));
}

static LogicalResult verifyType(Operation *op, Type type) {
  if (type.isIndex() || isa<FutureType>(type))
    return success();
  auto tensor = dyn_cast<TensorType>(type);
  Type element = tensor ? tensor.getElementType() : type;
  if (!isElementType(element))
    return op->emitError("unsupported element type ")
           << element << ": Shiplap has f32, f16, bf16, f64, i1 and i8 to i64";
  if (tensor && !isSizedTensor(tensor))
    return op->emitError() << type
                           << " needs a rank, and a size for each '?', as in "
                              "tensor<?x4xf32, #lap.sizes<s0>>";
  if (tensor && tensor.getRank() > kMaxRank)
    return op->emitError("a tensor has at most ") << kMaxRank << " dimensions";
  return success();
}

LogicalResult shiplap::verifySymbols(func::FuncOp function) {
  size_t declared = getTypicalSymbols(function).size(), used = 0;
  auto note = [&](const Size &size) {
    used = std::max<size_t>(used, size.getSymbolCount());
  };
  // The walker remembers what it has seen, so it visits each type once.
  AttrTypeWalker walker;
  walker.addWalk([&](SizeAttr size) { note(size.getValue()); });
  walker.addWalk(
      [&](SizesAttr sizes) { llvm::for_each(sizes.getValues(), note); });
  WalkResult walk = function->walk<WalkOrder::PreOrder>([&](Operation *op) {
    walker.walk(op->getAttrDictionary());
    for (Type type : op->getResultTypes())
      walker.walk(type);
    if (used <= declared)
      return WalkResult::advance();
    emitError(op->getLoc(), "uses the symbol s")
        << used - 1 << ", but the function's " << kSymbolsAttr << " declares "
        << declared << " symbols";
    return WalkResult::interrupt();
  });
  return failure(walk.wasInterrupted());
}

static LogicalResult verifyPort(func::FuncOp function, const Twine &port,
                                Type type, DictionaryAttr attrs,
                                bool isResult) {
  auto error = [&] { return function.emitError() << port << ' '; };
  if (!isa<TensorType>(type))
    return error() << "must be a tensor, but is " << type;
  if (failed(verifyType(function, type)))
    return failure();
  if (!attrs)
    return success();
  Sizes sizes = getSizes(type);
  if (auto strides = attrs.getAs<SizesAttr>(kStridesAttr)) {
    if (strides.getValues().size() != sizes.size())
      return error() << "needs " << kStridesAttr << " = #lap.sizes<...> with "
                     << sizes.size() << " entries";
    bool isEmpty = product(sizes) == 0;
    for (auto [size, stride] : llvm::zip(sizes, strides.getValues())) {
      if (stride.getConstant().value_or(0) < 0)
        return error() << "has a negative stride";
      if (isResult && stride == 0 && size != 1 && !isEmpty)
        return error() << "has a stride of 0, so its elements would overlap";
    }
  }
  auto storage = attrs.getAs<DenseI64ArrayAttr>(kStorageAttr);
  if (storage && !isResult && (storage[1] || attrs.contains(kDonatedAttr)))
    return error() << "is a shared buffer, so it has no offset and is not "
                      "donated";
  return success();
}

static LogicalResult verifyBoundary(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitError("a program must have a body of one block");
  DenseSet<Attribute> names;
  DenseMap<int64_t, Type> storageTypes;
  for (auto [i, type] : llvm::enumerate(function.getArgumentTypes())) {
    if (failed(verifyPort(function, "argument " + Twine(i), type,
                          function.getArgAttrDict(i), false)))
      return failure();
    Location loc = function.getArgument(i).getLoc();
    if (Attribute name = function.getArgAttr(i, kNameAttr);
        name && !names.insert(name).second)
      return emitError(loc, "two arguments have the name ") << name;
    auto storage =
        function.getArgAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr);
    if (storage &&
        !storageTypes.try_emplace(storage[0], getElementTypeOrSelf(type))
             .second)
      return emitError(loc, "two arguments are storage ") << storage[0];
  }
  for (auto [i, type] : llvm::enumerate(function.getResultTypes())) {
    if (failed(verifyPort(function, "result " + Twine(i), type,
                          function.getResultAttrDict(i), true)))
      return failure();
    Type element = getElementTypeOrSelf(type);
    auto storage =
        function.getResultAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr);
    if (storage &&
        storageTypes.try_emplace(storage[0], element).first->second != element)
      return function.emitError("results in storage ")
             << storage[0] << " must have one element type";
  }
  return success();
}

static LogicalResult verifyReduction(linalg::LinalgOp op) {
  auto fill = op.getDpsInits()[0].getDefiningOp<linalg::FillOp>();
  if (!fill || !matchPattern(fill.getInputs()[0], m_Constant()))
    return op.emitError("a reduction must start from a linalg.fill of a "
                        "constant");
  Value accumulator = op.getRegionOutputArgs()[0];
  Operation *last =
      op.getBlock()->getTerminator()->getOperand(0).getDefiningOp();
  if (!accumulator.hasOneUse() || *accumulator.user_begin() != last ||
      !last->hasOneUse() ||
      !isa<arith::AddFOp, arith::MulFOp, arith::MaximumFOp, arith::MinimumFOp,
           arith::AddIOp, arith::MulIOp, arith::MaxSIOp, arith::MinSIOp,
           arith::MaxUIOp, arith::MinUIOp, arith::AndIOp, arith::OrIOp>(last))
    return op.emitError(
        "a reduction must yield the sum, product, maximum, "
        "minimum, 'and' or 'or' of its accumulator and a value");
  return success();
}

static LogicalResult verifyLinalg(linalg::LinalgOp op) {
  if (op->getNumResults() != 1 || !op.hasPureTensorSemantics())
    return op.emitError("a linalg op must work on tensors and have one result");
  Sizes loops = getLoopSizes(op);
  for (OpOperand &operand : op->getOpOperands()) {
    if (!isa<TensorType>(operand.get().getType()))
      continue;
    AffineMap map = op.getMatchingIndexingMap(&operand);
    for (auto [expr, size] :
         llvm::zip(map.getResults(), getSizes(operand.get()))) {
      auto dim = dyn_cast<AffineDimExpr>(expr);
      if (!dim && (expr != 0 || size != 1))
        return op.emitError("the indexing map of operand ")
               << operand.getOperandNumber()
               << " may hold only loops, and 0 for a dimension of size 1";
      if (dim && loops[dim.getPosition()] != size)
        return op.emitError("loop ")
               << dim.getPosition() << " has size " << size.str()
               << " in operand " << operand.getOperandNumber() << ", but "
               << loops[dim.getPosition()].str() << " in another";
    }
  }
  AffineMap output = op.getMatchingIndexingMap(op.getDpsInitOperand(0));
  for (auto [loop, kind] : llvm::enumerate(op.getIteratorTypesArray()))
    if (llvm::count(output.getResults(),
                    getAffineDimExpr(loop, op.getContext())) !=
        (kind == utils::IteratorType::parallel))
      return op.emitError("the output's indexing map must list each parallel "
                          "loop once, and no other");
  if (op.getNumReductionLoops())
    return verifyReduction(op);
  return success();
}

static LogicalResult verifyOp(Operation *op) {
  for (Type type : op->getResultTypes())
    if (failed(verifyType(op, type)))
      return failure();
  auto isTensor = llvm::IsaPred<TensorType>;
  bool onTensors = llvm::any_of(op->getResultTypes(), isTensor);
  bool inGraph = isa<func::FuncOp, FusionOp>(op->getParentOp());
  if (isa<YieldOp, SizeOp, func::ReturnOp>(op))
    return success();
  if (!inGraph) {
    bool isScalarCode =
        isa<arith::ArithDialect, math::MathDialect>(op->getDialect()) ||
        isa<tensor::ExtractOp, linalg::IndexOp, linalg::YieldOp, AccumulateOp,
            DetachOp>(op);
    if (isScalarCode && !onTensors)
      return success();
    return op->emitOpError("cannot stand in scalar code");
  }
  if (auto linalgOp = dyn_cast<linalg::LinalgOp>(op))
    return verifyLinalg(linalgOp);
  if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
    if (onTensors && !isa<SplatElementsAttr>(constant.getValue()))
      return op->emitError("a constant tensor must have one value throughout: "
                           "pass this one as an argument");
    return success();
  }
  if (isa<LapDialect>(op->getDialect()) || isa<tensor::EmptyOp>(op) ||
      (isa<arith::ArithDialect, math::MathDialect>(op->getDialect()) &&
       !onTensors))
    return success();
  return op->emitOpError("is not supported: write it with lap ops or as a "
                         "linalg.generic");
}

LogicalResult shiplap::verifyInput(func::FuncOp function) {
  if (failed(verifyBoundary(function)) || failed(verifySymbols(function)))
    return failure();
  WalkResult walk = function.getBody().walk(
      [&](Operation *op) { return WalkResult(verifyOp(op)); });
  return failure(walk.wasInterrupted());
}

namespace {
struct VerifyInput : shiplap::impl::VerifyInputBase<VerifyInput> {
  void runOnOperation() override {
    if (failed(verifyInput(getOperation())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace
