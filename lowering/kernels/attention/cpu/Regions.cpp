#include "lowering/kernels/attention/cpu/Regions.h"

#include "lowering/codegen/Expr.h"
#include "lowering/kernels/attention/cpu/Interface.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::cpu;
using namespace shiplap::emit;

/// The parameters of the functions that take pairs. Each has a prefix of them.
enum Parameter : unsigned {
  kB,
  kH,
  kQ,
  kK,
  kActive,
  kScore,
  kGrad,
  kGradients,
  kSums,
  kAddresses,
  kParameters
};

static Expr getParameter(RegionFunction &function, unsigned position) {
  return {function.builder, function.getParameter(position)};
}

static Expr bitCast(Expr value, Type type) {
  OpBuilder &builder = value.getBuilder();
  return {builder, LLVM::BitcastOp::create(builder, builder.getUnknownLoc(),
                                           type, Value(value))};
}

static Expr loadFrom(Expr address, Type type) {
  OpBuilder &builder = address.getBuilder();
  return {builder, LLVM::LoadOp::create(builder, builder.getUnknownLoc(), type,
                                        Value(address), sizeof(float))};
}

static void storeTo(Expr address, Value value) {
  OpBuilder &builder = address.getBuilder();
  LLVM::StoreOp::create(builder, builder.getUnknownLoc(), value, Value(address),
                        sizeof(float));
}

static void addTo(Expr address, Expr value) {
  storeTo(address, loadFrom(address, value.getType()) + value);
}

/// Sets the active lanes, and gives a region's arguments: the `leading`
/// parameters, then b, h, q and k.
static SmallVector<LaneValue> enterPairs(RegionFunction &function,
                                         ArrayRef<Parameter> leading) {
  OpBuilder &builder = function.builder;
  unsigned lanes = function.emitter.getLanes();
  function.emitter.setActive({bitCast(
      getParameter(function, kActive).to(builder.getIntegerType(lanes)),
      VectorType::get(lanes, builder.getI1Type()))});
  SmallVector<LaneValue> arguments;
  for (Parameter parameter : leading)
    arguments.emplace_back(function.getParameter(parameter));
  for (Parameter index : {kB, kH, kQ, kK})
    arguments.push_back(function.bound(
        {function.getParameter(index), index == kK ? 1 : 0}, index));
  return arguments;
}

static FailureOr<Value> emitMask(RegionFunction &function, Region &region) {
  auto results = function.emit(region, enterPairs(function, {}));
  if (failed(results))
    return failure();
  OpBuilder &builder = function.builder;
  Expr kept(builder, function.emitter.spread(results->front()));
  return Value(bitCast(kept, builder.getIntegerType(kept.getLanes()))
                   .convert<arith::ExtUIOp>(builder.getI32Type()));
}

static FailureOr<Value> emitScore(RegionFunction &function, Region &region) {
  auto results = function.emit(region, enterPairs(function, kScore));
  if (failed(results))
    return failure();
  return function.emitter.spread(results->front());
}

static FailureOr<Value> emitTiles(RegionFunction &function, Region &region) {
  SmallVector<LaneValue> arguments;
  for (unsigned dimension : {kB, kH, kQ, kQ, kK, kK})
    arguments.push_back(
        function.bound(function.getParameter(arguments.size()), dimension));
  auto results = function.emit(region, arguments);
  if (failed(results))
    return failure();
  auto getBit = [&](unsigned i) {
    return Expr(function.builder, (*results)[i].value)
        .to(function.builder.getI32Type());
  };
  return Value(getBit(0) | getBit(1) << 1);
}

/// The coordinates of a task that one of `indices` repeats.
static int64_t getSeparating(RegionFunction &function,
                             ArrayRef<LaneValue> indices) {
  auto has = [&](Parameter parameter) -> int64_t {
    return llvm::any_of(indices, [&](const LaneValue &index) {
      return index.value == function.getParameter(parameter) &&
             index.step == (parameter == kK ? 1 : 0);
    });
  };
  return has(kB) << kBatch | has(kH) << kKeyHead | has(kK) << kChunk;
}

/// Adds the lanes in `mask` one by one, since some may share an element.
static void addLanes(ScalarEmitter &emitter, const TensorMemory &gradient,
                     LaneValue offset, Expr value, Expr mask) {
  OpBuilder &builder = value.getBuilder();
  Expr offsets(builder, emitter.spread(offset));
  for (unsigned lane = 0; lane < emitter.getLanes(); ++lane)
    emitIf(getLane(mask, lane), [&] {
      addTo({builder, emitter.getAddress(gradient, getLane(offsets, lane))},
            getLane(value, lane));
    });
}

/// Adds to consecutive elements, which run backwards if the offset's step is
/// -1.
static void addVector(ScalarEmitter &emitter, const TensorMemory &gradient,
                      LaneValue offset, Expr value, Expr mask) {
  OpBuilder &builder = value.getBuilder();
  Expr first(builder, offset.value);
  if (offset.step < 0) {
    auto order =
        llvm::to_vector(llvm::reverse(llvm::seq<int64_t>(value.getLanes())));
    first = first - order.front();
    value = permuteLanes(value, order);
    mask = permuteLanes(mask, order);
  }
  // Masked stores are slow on some processors.
  emitIf(
      allLanes(mask),
      [&] {
        addTo({builder, emitter.getAddress(gradient, first)}, value);
        return Exprs();
      },
      [&] {
        LaneValue offsets = LaneValue::consecutive(first);
        Expr old(builder, emitter.load(gradient, offsets, {mask}).value);
        emitter.store(gradient, offsets, {old + value}, {mask});
        return Exprs();
      });
}

static void emitAccumulate(RegionFunction &function, lap::AccumulateOp op,
                           Accumulation &accumulation) {
  OpBuilder &builder = function.builder;
  ScalarEmitter &emitter = function.emitter;
  Type pointer = LLVM::LLVMPointerType::get(builder.getContext());
  auto getSlot = [&](Parameter array, Type element, int64_t position) {
    return advance(getParameter(function, array), element,
                   int64(builder, position));
  };

  unsigned learned = getLearnedPosition(op);
  Sizes sizes = lap::getSizes(op.getCapture());
  TensorMemory gradient{
      loadFrom(getSlot(kGradients, pointer, learned), pointer),
      builder.getF32Type(), sizes, rowMajorStrides(sizes)};
  SmallVector<LaneValue> indices = llvm::map_to_vector(
      op.getIndices(), [&](Value index) { return emitter.lookup(index); });
  accumulation.separating[learned] &= getSeparating(function, indices);

  auto [offset, inRange] = emitter.locate(gradient, indices);
  Expr value(builder, emitter.spread(emitter.lookup(op.getValue())));
  Expr mask(builder, emitter.intersect(emitter.getActive(), inRange).value);
  if (!offset.isVarying() && std::abs(offset.step) == 1)
    return addVector(emitter, gradient, offset, value, mask);
  if (!offset.isUniform() || (inRange && !inRange.isUniform()))
    return addLanes(emitter, gradient, offset, value, mask);

  int64_t slot = accumulation.rowSums++;
  addTo(getSlot(kSums, value.getType(), slot), select(mask, value, 0));
  Location loc = builder.getUnknownLoc();
  storeTo(getSlot(kAddresses, pointer, slot),
          LLVM::SelectOp::create(builder, loc, emitter.any(inRange),
                                 emitter.getAddress(gradient, offset.value),
                                 LLVM::ZeroOp::create(builder, loc, pointer)));
}

static FailureOr<Value> emitDerivative(RegionFunction &function, Region &region,
                                       Accumulation &accumulation) {
  auto results =
      function.emit(region, enterPairs(function, {kGrad, kScore}),
                    [&](Operation *op) -> LogicalResult {
                      auto accumulate = dyn_cast<lap::AccumulateOp>(op);
                      if (!accumulate)
                        return op->emitOpError("cannot run inside a kernel");
                      emitAccumulate(function, accumulate, accumulation);
                      return success();
                    });
  if (failed(results))
    return failure();
  return function.emitter.spread(results->front());
}

FailureOr<Accumulation> cpu::defineRegions(RegionFunctions &functions,
                                           const KernelRequest &request) {
  auto op = cast<lap::AttentionOpInterface>(request.op);
  Builder builder(op.getContext());
  unsigned lanes = request.target.lanes;
  Type i64 = builder.getI64Type(), f32 = builder.getF32Type();
  Type floats = VectorType::get(lanes, f32);
  Type pointer = LLVM::LLVMPointerType::get(op.getContext());
  std::array<Type, kParameters> types = {
      i64,    i64,    i64,     i64,     builder.getI32Type(),
      floats, floats, pointer, pointer, pointer};
  auto upTo = [&](Parameter last) {
    return ArrayRef(types).take_front(last + 1);
  };

  if (failed(functions.define("shiplap_mask", upTo(kActive), lanes,
                              [&](RegionFunction &function) {
                                return emitMask(function, op.getMask());
                              })) ||
      failed(functions.define("shiplap_score", upTo(kScore), lanes,
                              [&](RegionFunction &function) {
                                return emitScore(function, op.getScore());
                              })) ||
      failed(functions.define("shiplap_tiles", SmallVector<Type>(6, i64), 1,
                              [&](RegionFunction &function) {
                                return emitTiles(function, op.getTiles());
                              })))
    return failure();

  Accumulation accumulation;
  auto backward = dyn_cast<lap::AttentionBackwardOp>(request.op);
  if (!backward)
    return accumulation;
  accumulation.separating.assign(backward.getLearned().size(),
                                 (1 << kCoordinates) - 1);
  if (failed(functions.define("shiplap_derivative", upTo(kAddresses), lanes,
                              [&](RegionFunction &function) {
                                return emitDerivative(function,
                                                      backward.getDerivative(),
                                                      accumulation);
                              })))
    return failure();
  return accumulation;
}
