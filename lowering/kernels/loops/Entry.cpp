#include "lowering/kernels/loops/Entry.h"

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <map>

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

static constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;
static constexpr int64_t kLocalAlignment = 64, kScratchAlignment = 256;
/// It tells the round apart from the other integer arguments.
static constexpr unsigned kRoundIndex = 1;

Entry::Entry(KernelDraft &draft)
    : draft(draft), target(draft.request.target),
      builder(OpBuilder::atBlockEnd(draft.module->getBody())) {
  launch.entry = draft.request.name;
  if (size_t earlier = draft.kernel.launches.size())
    launch.entry += "_finish" + std::to_string(earlier);
  Type pointer = builder.getType<LLVM::LLVMPointerType>();
  SmallVector<Type> parameters = {pointer};
  if (!target.isGpu())
    parameters.append({builder.getI64Type(), builder.getI64Type(), pointer});
  function = LLVM::LLVMFuncOp::create(
      builder, builder.getUnknownLoc(), launch.entry,
      LLVM::LLVMFunctionType::get(builder.getType<LLVM::LLVMVoidType>(),
                                  parameters));
  builder.setInsertionPointToEnd(function.addEntryBlock(builder));
}

void Entry::countWork(const LoopNest &nest) {
  auto countSteps = [&](LoopSet set) {
    double steps = 1;
    for (auto [index, loop] : llvm::enumerate(nest.loops))
      if (set & only(index))
        steps *= static_cast<double>(loop.size.evaluate(nest.typicalSymbols));
    return steps;
  };
  LoopSet all = nest.getKept() | nest.getReduced();
  std::map<std::pair<bool, unsigned>, double> touched;
  auto touch = [&](Buffer buffer, LoopSet set, Type type) {
    touched[{buffer.isScratch, buffer.index}] +=
        countSteps(set) * static_cast<double>(lap::getElementBytes(type));
  };
  for (const Node &node : nest.nodes) {
    Operation *op = node.source ? node.source.getDefiningOp() : nullptr;
    if (node.kind == Node::Kind::Load || node.isExtract())
      touch(node.buffer, node.loops, node.type);
    else if (isa<FloatType>(node.type) &&
             !isa_and_present<CastOpInterface, arith::ConstantOp>(op))
      launch.flops += countSteps(op ? node.loops : all);
  }
  for (const Store &store : nest.stores) {
    touch(store.buffer, store.everyStep ? all : nest.getKept(),
          nest.nodes[store.value].type);
    if (store.sumsRows || store.accumulates)
      launch.flops += countSteps(all);
  }
  for (auto [buffer, bytes] : touched) {
    auto [isScratch, index] = buffer;
    launch.bytes += std::min(
        countSteps(all) == 0 ? 0 : bytes,
        isScratch
            ? static_cast<double>(draft.kernel.scratch[index].bytes.evaluate(
                  nest.typicalSymbols))
            : draft.request.tensors[index].getBytes(nest.typicalSymbols));
  }
}

void Entry::finish(const LoopNest &nest, const Size &grid, uint32_t threads) {
  countWork(nest);
  finish(grid, threads, launch.bytes);
}

void Entry::finish(const Size &grid, uint32_t threads, double bytes) {
  launch.bytes = bytes;
  LLVM::ReturnOp::create(builder, builder.getUnknownLoc(), ValueRange());
  launch.grid[0] = grid;
  launch.threads = threads;
  if (target.isGpu()) {
    function.setCConv(LLVM::CConv::PTX_Kernel);
    function.setArgAttr(0, LLVM::LLVMDialect::getByValAttrName(),
                        TypeAttr::get(LLVM::LLVMArrayType::get(
                            builder.getI64Type(), arguments.size())));
    function.setArgAttr(0, LLVM::LLVMDialect::getAlignAttrName(),
                        builder.getI64IntegerAttr(sizeof(int64_t)));
    function.setPassthroughAttr(builder.getArrayAttr(
        builder.getStrArrayAttr({"nvvm.maxntid", std::to_string(threads)})));
  }
  draft.kernel.launches.push_back(std::move(launch));
}

Expr Entry::getRound() {
  return {builder, getArgument({LaunchArgument::Kind::Integer, kRoundIndex})};
}

void Entry::addRound(const Size &grid, double bytes, double operations) {
  KernelLaunch next = draft.kernel.launches.back();
  next.grid[0] = grid;
  next.bytes = bytes;
  next.flops = operations;
  for (LaunchArgument &argument : next.arguments)
    if (argument.kind == LaunchArgument::Kind::Integer &&
        argument.index == kRoundIndex)
      argument.value += 1;
  draft.kernel.launches.push_back(std::move(next));
}

Value Entry::getArgument(const LaunchArgument &argument) {
  for (auto [known, value] : llvm::zip_equal(launch.arguments, arguments))
    if (known.kind == argument.kind && known.index == argument.index &&
        known.value == argument.value)
      return value;
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(&function.front());
  Location loc = builder.getUnknownLoc();
  Type i64 = builder.getI64Type();
  Value value = LLVM::LoadOp::create(
      builder, loc, i64,
      advance({builder, function.getArgument(0)}, i64, arguments.size()));
  if (argument.kind != LaunchArgument::Kind::Integer &&
      argument.kind != LaunchArgument::Kind::Processors)
    value = LLVM::IntToPtrOp::create(builder, loc,
                                     builder.getType<LLVM::LLVMPointerType>(
                                         target.isGpu() ? kGlobalSpace : 0),
                                     value);
  launch.arguments.push_back(argument);
  return arguments.emplace_back(value);
}

Expr Entry::getSize(const Size &size) {
  if (std::optional<int64_t> known = size.getConstant())
    return int64(builder, *known);
  return {builder, getArgument({LaunchArgument::Kind::Integer, 0, size})};
}

TensorMemory Entry::getMemory(Buffer buffer, Type element) {
  return {getArgument({buffer.isScratch ? LaunchArgument::Kind::Scratch
                                        : LaunchArgument::Kind::Tensor,
                       buffer.index}),
          element};
}

int64_t Entry::getAlignment(Buffer buffer) const {
  return buffer.isScratch ? kScratchAlignment
                          : draft.request.tensors[buffer.index].alignment;
}

ScalarEmitter Entry::getEmitter(unsigned lanes) {
  return ScalarEmitter(
      builder, target, lanes,
      {[this](unsigned symbol) { return Value(getSize(Size::symbol(symbol))); },
       [this] { return getArgument({LaunchArgument::Kind::Fault}); }});
}

Value Entry::getSharedMemory() {
  constexpr StringLiteral kName = "loopTiles";
  Location loc = builder.getUnknownLoc();
  auto shared = draft.module->lookupSymbol<LLVM::GlobalOp>(kName);
  if (!shared) {
    auto top = OpBuilder::atBlockBegin(draft.module->getBody());
    shared = LLVM::GlobalOp::create(
        top, loc, LLVM::LLVMArrayType::get(builder.getI8Type(), 0),
        /*isConstant=*/false, LLVM::Linkage::External, kName, Attribute(),
        kLocalAlignment, kSharedSpace);
  }
  return LLVM::AddressOfOp::create(builder, loc, shared);
}

TensorMemory Entry::allocateLocal(Type element, int64_t count) {
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(&function.front());
  Value local = target.isGpu() ? getSharedMemory() : function.getArgument(3);
  Expr start =
      advance({builder, local}, builder.getI8Type(), launch.localBytes);
  launch.localBytes +=
      llvm::alignTo(count * lap::getElementBytes(element), kLocalAlignment);
  return {start, element};
}

} // namespace shiplap::loops
