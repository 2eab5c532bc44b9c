#include "lowering/kernels/attention/RegionFunctions.h"

#include "lowering/codegen/LowerToLLVM.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;
using namespace shiplap;

/// The environment and the fault word.
static constexpr unsigned kCommonParameters = 2;
/// The op's limit on batch, heads and lengths.
static constexpr int64_t kMaxExtent = int64_t{1} << 30;

unsigned shiplap::getLearnedPosition(lap::AccumulateOp op) {
  auto parent = cast<lap::AttentionBackwardOp>(op->getParentOp());
  auto captures =
      op->getBlock()->getArguments().take_back(parent.getCaptures().size());
  int64_t capture = llvm::find(captures, op.getCapture()) - captures.begin();
  ArrayRef<int64_t> learned = parent.getLearned();
  return llvm::find(learned, capture) - learned.begin();
}

RegionFunction::RegionFunction(RegionFunctions &owner, OpBuilder &builder,
                               Block &entry, unsigned lanes)
    : builder(builder), emitter(builder, owner.request.target, lanes,
                                {[this](unsigned symbol) {
                                   return read({LaunchArgument::Kind::Integer,
                                                0, Size::symbol(symbol)},
                                               this->builder.getI64Type());
                                 },
                                 [&entry] { return entry.getArgument(1); }}),
      owner(owner), entry(entry) {}

Value RegionFunction::getParameter(unsigned position) const {
  return entry.getArgument(kCommonParameters + position);
}

Value RegionFunction::read(LaunchArgument argument, Type type) {
  std::vector<LaunchArgument> &environment = owner.environment;
  size_t slot = llvm::find_if(environment,
                              [&](const LaunchArgument &other) {
                                return other.kind == argument.kind &&
                                       other.index == argument.index &&
                                       other.value == argument.value;
                              }) -
                environment.begin();
  if (slot == environment.size())
    environment.push_back(std::move(argument));

  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(&entry);
  Location loc = builder.getUnknownLoc();
  Value base = entry.getArgument(0);
  Value address = LLVM::GEPOp::create(
      builder, loc, base.getType(), builder.getI64Type(), base,
      ArrayRef<LLVM::GEPArg>{static_cast<int32_t>(slot)},
      LLVM::GEPNoWrapFlags::inbounds);
  auto load = LLVM::LoadOp::create(builder, loc, type, address, 8);
  load.setInvariant(true);
  return load;
}

TensorMemory RegionFunction::getTensor(unsigned index) {
  const KernelTensor &tensor = owner.request.tensors[index];
  unsigned addressSpace = owner.request.target.isGpu() ? 1 : 0;
  Value pointer =
      read({LaunchArgument::Kind::Tensor, index},
           LLVM::LLVMPointerType::get(builder.getContext(), addressSpace));
  return {pointer, tensor.element, tensor.sizes, tensor.strides};
}

TensorMemory RegionFunction::getGradient(lap::AccumulateOp op) {
  auto parent = cast<lap::AttentionBackwardOp>(op->getParentOp());
  return getTensor(getTensorIndex(
      cast<OpResult>(parent.getCaptureGrads()[getLearnedPosition(op)])));
}

LaneValue RegionFunction::bound(LaneValue index, unsigned dimension) const {
  auto op = cast<lap::AttentionOpInterface>(owner.request.op);
  Size extent = dimension == 3 ? lap::getSizes(op.getKey())[2]
                               : lap::getSizes(op.getQuery())[dimension];
  int64_t last = std::clamp<int64_t>(extent.getConstant().value_or(kMaxExtent),
                                     1, kMaxExtent) -
                 1;
  return index.within(0, dimension < 2 ? last : last + kOverhang);
}

FailureOr<SmallVector<LaneValue>>
RegionFunction::emit(Region &region, ArrayRef<LaneValue> arguments,
                     ScalarEmitter::Hook hook) {
  auto op = cast<lap::AttentionOpInterface>(owner.request.op);
  if (region.empty()) {
    auto truth = [&](bool value) {
      return LaneValue(arith::ConstantOp::create(
          builder, builder.getUnknownLoc(), builder.getBoolAttr(value)));
    };
    if (&region == &op.getMask())
      return SmallVector<LaneValue>{truth(true)};
    if (&region == &op.getTiles())
      return SmallVector<LaneValue>{truth(true), truth(op.getMask().empty())};
    if (&region != &op.getScore() && !op.getScore().empty())
      return op.emitOpError("has a score region but no derivative region; "
                            "-lap-differentiate-attention adds it");
    return SmallVector<LaneValue>{arguments.front()};
  }

  bind(region, arguments);
  return emitter.emitBlock(region.front(), hook);
}

void RegionFunction::bind(Region &region, ArrayRef<LaneValue> arguments) {
  auto op = cast<lap::AttentionOpInterface>(owner.request.op);
  for (auto [argument, value] : llvm::zip(region.getArguments(), arguments))
    emitter.bind(argument, value);
  for (auto [position, capture] :
       llvm::enumerate(region.getArguments().drop_front(arguments.size())))
    if (!capture.use_empty())
      emitter.bind(capture, getTensor(op.getCaptures().getBeginOperandIndex() +
                                      position));
}

RegionFunctions::RegionFunctions(const KernelRequest &request)
    : request(request), module(ModuleOp::create(request.op->getLoc())) {}

LogicalResult RegionFunctions::define(StringRef name, TypeRange parameters,
                                      unsigned lanes, Body body) {
  OpBuilder builder = OpBuilder::atBlockEnd(module->getBody());
  Location loc = builder.getUnknownLoc();
  SmallVector<Type> inputs(kCommonParameters,
                           LLVM::LLVMPointerType::get(builder.getContext()));
  llvm::append_range(inputs, parameters);
  auto function = func::FuncOp::create(builder, loc, name,
                                       builder.getFunctionType(inputs, {}));
  Block *entry = function.addEntryBlock();
  builder.setInsertionPointToStart(entry);

  RegionFunction inner(*this, builder, *entry, lanes);
  FailureOr<Value> result = body(inner);
  if (failed(result))
    return failure();
  auto exit = func::ReturnOp::create(
      builder, loc, *result ? ValueRange(*result) : ValueRange());
  function.setFunctionType(
      builder.getFunctionType(inputs, exit.getOperandTypes()));
  return success();
}

FailureOr<std::unique_ptr<llvm::Module>> RegionFunctions::lower() {
  return lowerToLLVM(*module, request.target, request.context);
}
