#include "lowering/codegen/LowerToLLVM.h"
#include "lowering/kernels/Kernel.h"
#include "lowering/pipeline/Passes.h"
#include "passes/analysis/CostModel.h"
#include "runtime/format/KernelAbi.h"

#include "llvm/Bitcode/BitcodeWriter.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/Support/FormatVariadic.h"

#include <deque>

namespace shiplap {
#define GEN_PASS_DEF_SELECTKERNELS
#include "lowering/pipeline/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

namespace {
class KernelSelector {
public:
  KernelSelector(ModuleOp module, const Target &target, const Machine &machine)
      : module(module), target(target), machine(machine), builder(module) {}

  LogicalResult replace(plan::LaunchOp launch);

private:
  struct Entry {
    func::FuncOp function;
    std::vector<KernelTensor> tensors;
    Kernel kernel;
    /// The operations a second that the cost model expects of it.
    double rate;
  };

  FailureOr<const Entry *> getKernel(plan::LaunchOp launch);
  void addCode(Kernel &kernel, StringRef name, Location loc);
  Value buildScratch(Location loc, const KernelScratch &scratch);
  plan::ArgumentAttr describe(const LaunchArgument &argument, unsigned tensors);

  ModuleOp module;
  const Target &target;
  Machine machine;
  OpBuilder builder;
  llvm::LLVMContext context;
  SymbolTableCollection symbols;
  std::deque<Entry> entries;
};
} // namespace

FailureOr<Target> shiplap::getTarget(func::FuncOp program) {
  llvm::Expected<Target> target = Target::parse(lap::getTargetName(program));
  if (!target)
    return emitError(program.getLoc(), llvm::toString(target.takeError()));
  return std::move(*target);
}

static KernelTensor describeView(plan::ViewOp view, const Target &target) {
  int64_t bytes = lap::getElementBytes(view.getElement());
  int64_t alignment = target.isGpu() ? abi::kGpuBufferAlignment : bytes;
  while (!(view.getOffset().getValue() * bytes).isMultipleOf(alignment))
    alignment /= 2;
  return {view.getElement(), view.getSizes().getValues(),
          view.getStrides().getValues(), alignment};
}

static FailureOr<Kernel> emitKernel(const KernelRequest &request) {
  if (isa<lap::GroupedMatmulOp>(request.op))
    return emitGpuGroupedMatmul(request);
  if (!isa<lap::AttentionOpInterface>(request.op))
    return emitLoopKernel(request);
  return request.target.isGpu() ? emitGpuAttention(request)
                                : emitCpuAttention(request);
}

void KernelSelector::addCode(Kernel &kernel, StringRef name, Location loc) {
  auto atEnd = OpBuilder::atBlockEnd(module.getBody());
  if (kernel.loops) {
    kernel.loops->setName(name);
    atEnd.insert(kernel.loops.release());
    return;
  }
  llvm::SmallVector<char> bytes;
  llvm::raw_svector_ostream stream(bytes);
  llvm::WriteBitcodeToFile(*kernel.code, stream);
  kernel.code.reset();
  auto type = RankedTensorType::get(bytes.size(), atEnd.getI8Type());
  plan::BitcodeOp::create(
      atEnd, loc, name,
      cast<DenseIntElementsAttr>(
          DenseElementsAttr::getFromRawBuffer(type, bytes)));
}

FailureOr<const KernelSelector::Entry *>
KernelSelector::getKernel(plan::LaunchOp launch) {
  auto function = symbols.lookupNearestSymbolFrom<func::FuncOp>(
      launch, launch.getKernelAttr());
  std::vector<KernelTensor> tensors;
  for (Value view : launch->getOperands())
    tensors.push_back(describeView(view.getDefiningOp<plan::ViewOp>(), target));
  auto lieAlike = [](const KernelTensor &a, const KernelTensor &b) {
    return a.strides == b.strides && a.alignment == b.alignment;
  };
  for (const Entry &entry : entries)
    if (entry.function == function &&
        llvm::equal(entry.tensors, tensors, lieAlike))
      return &entry;

  Operation *op = function.isExternal() ? nullptr : &function.front().front();
  if (!isa_and_present<lap::FusionOp, lap::ScatterOp, lap::GroupedMatmulOp,
                       lap::AttentionOpInterface>(op))
    return launch.emitOpError("needs a kernel that holds one lap op");
  // The number keeps names apart from each other and from the C library's.
  KernelRequest request{
      op, tensors, (function.getName() + "_k" + Twine(entries.size())).str(),
      target, context};
  FailureOr<Kernel> kernel = emitKernel(request);
  if (failed(kernel))
    return failure();
  if (auto skipped = op->getAttrOfType<FloatAttr>(lap::kSkippedAttr))
    kernel->variant +=
        llvm::formatv(", skips {0:P0} of tiles", skipped.getValueAsDouble());
  if (!kernel->launches.empty())
    addCode(*kernel, request.name, op->getLoc());
  entries.push_back(
      {function, std::move(tensors), std::move(*kernel), machine.getRate(op)});
  return &entries.back();
}

Value KernelSelector::buildScratch(Location loc, const KernelScratch &scratch) {
  Value buffer = plan::BufferOp::create(
      builder, loc, builder.getType<plan::BufferType>(builder.getI8Type()),
      plan::BufferKind::Temporary,
      builder.getAttr<lap::SizeAttr>(scratch.bytes));
  Value view = plan::ViewOp::create(
      builder, loc, builder.getType<plan::ViewType>(), buffer,
      builder.getAttr<lap::SizeAttr>(0),
      builder.getAttr<lap::SizesAttr>(Sizes{scratch.bytes}),
      builder.getAttr<lap::SizesAttr>(Sizes{1}));
  if (scratch.zeroed)
    plan::ZeroOp::create(builder, loc, view);
  return view;
}

/// The views of the scratch come after the launch's `tensors`.
plan::ArgumentAttr KernelSelector::describe(const LaunchArgument &argument,
                                            unsigned tensors) {
  using Kind = LaunchArgument::Kind;
  auto make = [&](plan::ArgumentKind kind, std::optional<unsigned> view = {},
                  lap::SizeAttr value = {}, DenseI32ArrayAttr box = {}) {
    return builder.getAttr<plan::ArgumentAttr>(kind, view, value, box,
                                               argument.swizzleBytes);
  };
  switch (argument.kind) {
  case Kind::Tensor:
    return make(plan::ArgumentKind::Pointer, argument.index);
  case Kind::Scratch:
    return make(plan::ArgumentKind::Pointer, tensors + argument.index);
  case Kind::Integer:
    return make(plan::ArgumentKind::Integer, {},
                builder.getAttr<lap::SizeAttr>(argument.value));
  case Kind::Fault:
    return make(plan::ArgumentKind::Fault);
  case Kind::Processors:
    return make(plan::ArgumentKind::Processors);
  case Kind::TensorMap:
    return make(plan::ArgumentKind::TensorMap, argument.index, {},
                builder.getDenseI32ArrayAttr(
                    llvm::to_vector_of<int32_t>(argument.box)));
  }
}

LogicalResult KernelSelector::replace(plan::LaunchOp launch) {
  FailureOr<const Entry *> found = getKernel(launch);
  if (failed(found))
    return failure();
  const Kernel &kernel = (*found)->kernel;
  Location loc = launch.getLoc();
  builder.setInsertionPoint(launch);
  for (unsigned tensor : kernel.zeroedTensors)
    plan::ZeroOp::create(builder, loc, launch->getOperand(tensor));
  SmallVector<Value> outputs(launch.getOutputs());
  for (const KernelScratch &scratch : kernel.scratch)
    outputs.push_back(buildScratch(loc, scratch));
  for (const KernelLaunch &step : kernel.launches) {
    SmallVector<Attribute> arguments;
    for (const LaunchArgument &argument : step.arguments)
      arguments.push_back(describe(argument, launch.getNumOperands()));
    auto dispatch = plan::DispatchOp::create(
        builder, loc, step.entry,
        builder.getAttr<lap::SizesAttr>(
            Sizes(step.grid.begin(), step.grid.end())),
        launch.getInputs(), outputs, builder.getArrayAttr(arguments),
        step.threads, step.localBytes, step.persistent, kernel.variant,
        plan::toCount(step.bytes), plan::toCount(step.flops),
        APFloat(machine.getSeconds(step.bytes, step.flops, (*found)->rate)),
        launch.getSpare());
    dispatch->setDiscardableAttrs(launch->getDiscardableAttrDictionary());
  }
  launch.erase();
  return success();
}

namespace {
struct SelectKernels : shiplap::impl::SelectKernelsBase<SelectKernels> {
  void getDependentDialects(DialectRegistry &registry) const override {
    registerKernelDialects(registry);
  }

  void runOnOperation() override {
    ModuleOp module = getOperation();
    FailureOr<func::FuncOp> plan = findProgram(module);
    if (failed(plan))
      return signalPassFailure();
    FailureOr<Target> target = getTarget(*plan);
    if (failed(target))
      return signalPassFailure();
    KernelSelector selector(module, *target, Machine::of(*plan));
    for (plan::LaunchOp launch :
         llvm::to_vector(plan->getOps<plan::LaunchOp>()))
      if (failed(selector.replace(launch)))
        return signalPassFailure();
    for (func::FuncOp function : llvm::to_vector(module.getOps<func::FuncOp>()))
      if (function != *plan)
        function.erase();
  }
};
} // namespace
