#include "lowering/kernels/attention/gpu/Regions.h"

#include "lowering/codegen/Expr.h"
#include "lowering/kernels/attention/gpu/ScoreArithmetic.h"
#include "lowering/kernels/tiles/Interface.h"
#include "lowering/kernels/tiles/Specializer.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::emit;
using gpu::RowSums;

namespace {
/// The parameters of the functions that take a pair. Each has a prefix of them.
enum Parameter : unsigned {
  kB,
  kH,
  kQ,
  kK,
  kActive,
  kProduct,
  kQueryOffset,
  kKeyOffset,
  kGrad,
  kSums,
  kRow,
  kParameters
};
} // namespace

static Expr getParameter(RegionFunction &function, unsigned position) {
  return {function.builder, function.getParameter(position)};
}

static LaneValue getIndex(RegionFunction &function, unsigned position,
                          unsigned dimension) {
  Type i64 = function.builder.getI64Type();
  return function.bound({getParameter(function, position).to(i64)}, dimension);
}

static Expr toFlag(RegionFunction &function, LaneValue truth) {
  return Expr(function.builder, truth.value).to(function.builder.getI32Type());
}

/// Emits the score, or with `isDerivative` that.
static FailureOr<Value> emitPair(RegionFunction &function,
                                 lap::AttentionOpInterface op, Region &region,
                                 bool isDerivative,
                                 ScalarEmitter::Hook hook = nullptr) {
  auto get = [&](Parameter which) { return getParameter(function, which); };
  function.emitter.setActive({get(kActive) != 0});
  gpu::PairValues pair{get(kProduct), get(kQ), get(kQueryOffset), get(kK),
                       get(kKeyOffset)};
  SmallVector<LaneValue> arguments;
  if (isDerivative)
    arguments.emplace_back(get(kGrad));
  bool isDeferred = region.empty() && gpu::getScoreUnit(op) != 1;
  arguments.emplace_back(isDeferred ? pair.product
                                    : pair.product *
                                          op.getScaleAttr().getValueAsDouble());
  Type i64 = function.builder.getI64Type();
  arguments.append(
      {getIndex(function, kB, kB), getIndex(function, kH, kH),
       function.bound({(pair.firstQuery + pair.queryOffset).to(i64)}, kQ),
       function.bound({(pair.firstKey + pair.keyOffset).to(i64)}, kK)});
  if (region.empty()) {
    auto results = function.emit(region, arguments);
    return failed(results) ? FailureOr<Value>() : results->front().value;
  }
  function.bind(region, arguments);
  return gpu::emitScoreRegion(function, region, isDerivative, pair, hook);
}

static FailureOr<Value> emitMask(RegionFunction &function, Region &region) {
  function.emitter.setActive({getParameter(function, kActive) != 0});
  SmallVector<LaneValue> arguments;
  for (Parameter index : {kB, kH, kQ, kK})
    arguments.push_back(getIndex(function, index, index));
  auto kept = function.emit(region, arguments);
  if (failed(kept))
    return failure();
  return Value(toFlag(function, kept->front()));
}

static FailureOr<Value> emitTiles(RegionFunction &function, Region &region) {
  SmallVector<LaneValue> arguments;
  for (unsigned dimension : {kB, kH, kQ, kQ, kK, kK})
    arguments.push_back(getIndex(function, arguments.size(), dimension));
  auto results = function.emit(region, arguments);
  if (failed(results))
    return failure();
  return Value(toFlag(function, (*results)[0]) | toFlag(function, (*results)[1])
                                                     << 1);
}

/// Whether the element that `op` adds to may change with a query or key.
static bool variesWith(lap::AccumulateOp op, Parameter index) {
  // The derivative's arguments are the gradient, the score, b, h, q and k.
  constexpr unsigned kLeading = 2;
  Block *block = op->getBlock();
  llvm::DenseSet<Value> varying = {block->getArgument(0), block->getArgument(1),
                                   block->getArgument(kLeading + index)};
  auto varies = [&](Value value) { return varying.contains(value); };
  for (Operation &earlier : llvm::make_range(block->begin(), op->getIterator()))
    if (earlier.getNumRegions() || llvm::any_of(earlier.getOperands(), varies))
      varying.insert(earlier.result_begin(), earlier.result_end());
  return llvm::any_of(op.getIndices(), varies);
}

static void emitAccumulate(RegionFunction &function, lap::AccumulateOp op,
                           RowSums &rowSums) {
  OpBuilder &builder = function.builder;
  ScalarEmitter &emitter = function.emitter;
  Sizes sizes = lap::getSizes(op.getCapture());
  auto [offset, inRange] =
      emitter.locate({{}, builder.getF32Type(), sizes, rowMajorStrides(sizes)},
                     llvm::map_to_vector(op.getIndices(), [&](Value index) {
                       return emitter.lookup(index);
                     }));
  Expr element(builder, offset.value);
  if (inRange)
    element = select({builder, inRange.value}, element, -1);

  auto int32 = [&](int64_t value) {
    return constant(builder, builder.getI32Type(), value);
  };
  auto takeSlot = [&](int &taken, Parameter column) {
    return int32(taken == gpu::kRowSums || variesWith(op, column) ? -1
                                                                  : taken++);
  };
  SmallVector<Value> operands = {
      function.getParameter(kSums),
      function.getParameter(kRow),
      takeSlot(rowSums.ofQueries, kK),
      takeSlot(rowSums.ofKeys, kQ),
      int32(getLearnedPosition(op)),
      element,
      select({builder, emitter.getActive().value},
             {builder, emitter.lookup(op.getValue()).value}, 0)};

  Location loc = builder.getUnknownLoc();
  auto call = func::CallOp::create(builder, loc, gpu::kAccumulate, TypeRange(),
                                   operands);
  auto module = call->getParentOfType<ModuleOp>();
  if (module.lookupSymbol(gpu::kAccumulate))
    return;
  OpBuilder top = OpBuilder::atBlockBegin(module.getBody());
  func::FuncOp::create(top, loc, gpu::kAccumulate, call.getCalleeType())
      .setPrivate();
}

static FailureOr<Value> emitDerivative(RegionFunction &function,
                                       lap::AttentionBackwardOp backward,
                                       RowSums &rowSums) {
  return emitPair(function, backward, backward.getDerivative(), true,
                  [&](Operation *op) -> LogicalResult {
                    auto accumulate = dyn_cast<lap::AccumulateOp>(op);
                    if (!accumulate)
                      return op->emitOpError("cannot run inside a kernel");
                    emitAccumulate(function, accumulate, rowSums);
                    return success();
                  });
}

FailureOr<RowSums> gpu::defineRegions(RegionFunctions &functions,
                                      lap::AttentionOpInterface op) {
  Builder builder(op.getContext());
  Type i32 = builder.getI32Type(), f32 = builder.getF32Type();
  Type pointer = LLVM::LLVMPointerType::get(op.getContext());
  std::array<Type, kParameters> types = {i32, i32, i32, i32,     i32, f32,
                                         i32, i32, f32, pointer, i32};
  auto upTo = [&](Parameter last) {
    return ArrayRef(types).take_front(last + 1);
  };

  if (failed(functions.define("shiplap_mask", upTo(kActive), 1,
                              [&](RegionFunction &function) {
                                return emitMask(function, op.getMask());
                              })) ||
      failed(functions.define("shiplap_score", upTo(kKeyOffset), 1,
                              [&](RegionFunction &function) {
                                return emitPair(function, op, op.getScore(),
                                                false);
                              })) ||
      failed(functions.define("shiplap_tiles", SmallVector<Type>(6, i32), 1,
                              [&](RegionFunction &function) {
                                return emitTiles(function, op.getTiles());
                              })))
    return failure();

  RowSums rowSums;
  auto backward = dyn_cast<lap::AttentionBackwardOp>(op.getOperation());
  if (backward && failed(functions.define("shiplap_derivative", types, 1,
                                          [&](RegionFunction &function) {
                                            return emitDerivative(
                                                function, backward, rowSums);
                                          })))
    return failure();
  return rowSums;
}
