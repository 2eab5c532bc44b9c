#include "lowering/codegen/LowerToLLVM.h"
#include "lowering/kernels/attention/cpu/CpuAttention.h"
#include "lowering/kernels/attention/gpu/GpuAttention.h"
#include "lowering/kernels/grouped_matmul/GpuGroupedMatmul.h"
#include "lowering/kernels/loops/LoopKernel.h"
#include "lowering/kernels/sort/Sort.h"
#include "lowering/pipeline/Passes.h"
#include "passes/analysis/CostModel.h"
#include "passes/analysis/GradientSync.h"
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

static constexpr StringLiteral kCallFamily = "call",
                               kEpilogueFamily = "epilogue";
/// How many callbacks, from its `lap.call` on, may compute an attention op.
static constexpr int kCallMethods = 3;

namespace {
class KernelSelector {
public:
  KernelSelector(ModuleOp module, const Target &target, const Machine &machine,
                 Trials &trials)
      : module(module), target(target), machine(machine), trials(trials),
        builder(module) {}

  LogicalResult run(func::FuncOp plan);

private:
  struct Entry {
    func::FuncOp function;
    std::vector<KernelTensor> tensors;
    Kernel kernel;
    /// The operations a second that the cost model expects of it.
    double rate;
    /// The `lap.kernel` and the `lap.call` of its launches.
    Attribute asked, call;
    lap::KernelAttr choice;
    int64_t trial;
  };

  LogicalResult replace(plan::LaunchOp launch);
  LogicalResult settleEpilogue(plan::MatmulOp matmul);
  lap::KernelAttr getChoice(int64_t trial, Operation *command);
  int64_t addTrial(llvm::json::Object fields, StringRef op,
                   ArrayRef<lap::KernelAttr> candidates);

  FailureOr<const Entry *> getKernel(plan::LaunchOp launch);
  void addCode(Kernel &kernel, StringRef name, Location loc);
  Value buildScratch(Location loc, const KernelScratch &scratch);
  plan::ArgumentAttr describe(const LaunchArgument &argument, unsigned tensors);

  ModuleOp module;
  const Target &target;
  Machine machine;
  Trials &trials;
  OpBuilder builder;
  llvm::LLVMContext context;
  SymbolTableCollection symbols;
  std::deque<Entry> entries;
  /// The description of each trial of an epilogue, and its number.
  std::vector<std::pair<llvm::json::Object, int64_t>> epilogues;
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
  if (isa<lap::SortOp>(request.op))
    return emitSort(request);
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

lap::KernelAttr KernelSelector::getChoice(int64_t trial, Operation *command) {
  if (!target.isGpu())
    return nullptr;
  return trials.choices.lookup_or(
      trial, command->getAttrOfType<lap::KernelAttr>(lap::kKernelAttr));
}

int64_t KernelSelector::addTrial(llvm::json::Object fields, StringRef op,
                                 ArrayRef<lap::KernelAttr> candidates) {
  llvm::json::Array texts;
  for (Attribute candidate : candidates)
    texts.push_back(llvm::formatv("{0}", candidate).str());
  fields["op"] = op.str();
  fields["candidates"] = std::move(texts);
  trials.descriptions.push_back(std::move(fields));
  return std::ssize(trials.descriptions) - 1;
}

static LogicalResult checkChoice(Operation *op, lap::KernelAttr choice,
                                 ArrayRef<lap::KernelAttr> candidates) {
  constexpr StringLiteral kSettings[] = {
      "columns", "stages",        "tickets",      "section_mib",
      "warps",   "shared_kib",    "five_matmuls", "split_tiles",
      "method",  "row_cache_kib", "parts"};
  if (!choice)
    return success();
  for (NamedAttribute setting : choice.getSettings())
    if (!llvm::is_contained(kSettings, setting.getName()))
      return op->emitError("no kernel has the setting ") << setting.getName();
  if (llvm::none_of(candidates, [&](lap::KernelAttr candidate) {
        return candidate.getFamily() == choice.getFamily();
      }))
    return op->emitError("this op has no kernel ")
           << choice << "; its default is " << candidates[0];
  return success();
}

/// Without the epilogue, the launch that follows the matmul always runs.
LogicalResult KernelSelector::settleEpilogue(plan::MatmulOp matmul) {
  lap::KernelAttr candidates[] = {
      lap::KernelAttr::get(builder.getContext(), "separate"),
      lap::KernelAttr::get(builder.getContext(), kEpilogueFamily)};
  llvm::json::Object fields = describeEpilogue(matmul);
  auto known = llvm::find_if(
      epilogues, [&](const auto &other) { return other.first == fields; });
  if (known == epilogues.end())
    known = epilogues.insert(known,
                             {fields, addTrial(fields, "matmul", candidates)});
  lap::KernelAttr choice = getChoice(known->second, matmul);
  if (!choice && trials.preferred == candidates[1])
    choice = trials.preferred;
  if (failed(checkChoice(matmul, choice, candidates)))
    return failure();
  matmul->setAttr(plan::kTrialAttr, builder.getI64IntegerAttr(known->second));
  if (choice && choice.getFamily() == kEpilogueFamily)
    return success();
  matmul.setEpilogue(plan::Epilogue::None);
  matmul.getExtraMutable().clear();
  Operation *next = matmul->getNextNode();
  while (next && !plan::isCommand(next))
    next = next->getNextNode();
  if (auto launch = dyn_cast_if_present<plan::LaunchOp>(next))
    launch.setSpare(false);
  return success();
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
  Attribute asked = launch->getAttr(lap::kKernelAttr);
  Attribute call = target.isGpu() ? launch->getAttr(lap::kCallAttr) : nullptr;
  for (const Entry &entry : entries)
    if (entry.function == function && entry.asked == asked &&
        entry.call == call && llvm::equal(entry.tensors, tensors, lieAlike))
      return &entry;

  Operation *op = function.isExternal() ? nullptr : &function.front().front();
  if (!isa_and_present<lap::FusionOp, lap::ScatterOp, lap::SortOp, lap::ScanOp,
                       lap::GroupedMatmulOp, lap::AttentionOpInterface>(op))
    return launch.emitOpError("needs a kernel that holds one lap op");
  // The number keeps names apart from each other and from the C library's.
  KernelRequest request{
      op, tensors, (function.getName() + "_k" + Twine(entries.size())).str(),
      target, context};
  int64_t trial = std::ssize(trials.descriptions);
  lap::KernelAttr choice = getChoice(trial, launch);
  auto emit = [&] {
    bool isCall = choice && choice.getFamily() == kCallFamily;
    request.choice = isCall ? nullptr : choice;
    FailureOr<Kernel> kernel = emitKernel(request);
    for (int method = 0; succeeded(kernel) && call && method < kCallMethods;
         ++method)
      kernel->candidates.push_back(
          lap::KernelAttr::get(op->getContext(), kCallFamily)
              .with("method", method));
    return kernel;
  };
  FailureOr<Kernel> kernel = emit();
  if (succeeded(kernel) && !choice && trials.preferred &&
      llvm::is_contained(llvm::drop_begin(kernel->candidates, target.isGpu()),
                         trials.preferred)) {
    choice = trials.preferred;
    kernel = emit();
  }
  if (failed(kernel) || failed(checkChoice(op, choice, kernel->candidates)))
    return failure();
  if (target.isGpu()) {
    llvm::json::Object fields;
    if (isa<lap::GroupedMatmulOp, lap::AttentionOpInterface>(op) ||
        kernel->candidates.size() > 1)
      fields = describeAsProgram(op, tensors, call != nullptr);
    fields["family"] = kernel->variant;
    if (call)
      fields["call"] = cast<IntegerAttr>(call).getInt();
    addTrial(std::move(fields), op->getName().stripDialect(),
             kernel->candidates);
  }
  if (choice && choice.getFamily() == kCallFamily)
    *kernel = {};
  if (auto skipped = op->getAttrOfType<FloatAttr>(lap::kSkippedAttr))
    kernel->variant +=
        llvm::formatv(", skips {0:P0} of tiles", skipped.getValueAsDouble());
  if (!kernel->launches.empty())
    addCode(*kernel, request.name, op->getLoc());
  entries.push_back({function, std::move(tensors), std::move(*kernel),
                     machine.getRate(op), asked, call, choice, trial});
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
  if (target.isGpu())
    launch->setAttr(plan::kTrialAttr,
                    builder.getI64IntegerAttr((*found)->trial));
  if (lap::KernelAttr choice = (*found)->choice;
      choice && choice.getFamily() == kCallFamily) {
    auto call = plan::CallOp::create(
        builder, loc,
        cast<IntegerAttr>((*found)->call).getInt() + choice.lookup("method", 0),
        launch.getKernel(), launch.getInputs(), launch.getOutputs());
    call->setDiscardableAttrs(launch->getDiscardableAttrDictionary());
  }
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

/// The commands that read averaged gradients, or what is computed from those.
static DenseSet<Operation *> findUpdateCommands(func::FuncOp plan) {
  DenseSet<Operation *> updates;
  DenseSet<Value> averaged;
  auto getBuffer = [](Value view) {
    return view.getDefiningOp<plan::ViewOp>().getBuffer();
  };
  for (Operation &op : plan.front()) {
    ValueRange written;
    if (auto wait = dyn_cast<plan::WaitOp>(op)) {
      auto start = wait.getToken().getDefiningOp<plan::StartOp>();
      if (start.getGroup() == kGradientGroup)
        written = start->getOperands();
    } else if (isa<plan::LaunchOp, plan::MatmulOp>(op) &&
               llvm::any_of(op.getOperands(), [&](Value view) {
                 return averaged.contains(getBuffer(view));
               })) {
      updates.insert(&op);
      written = op.getOperands();
    }
    averaged.insert_range(llvm::map_range(written, getBuffer));
  }
  return updates;
}

LogicalResult KernelSelector::run(func::FuncOp plan) {
  for (Operation *update : findUpdateCommands(plan))
    update->setAttr(plan::kUpdateAttr, builder.getUnitAttr());
  for (Operation &op : llvm::make_early_inc_range(plan.front())) {
    auto launch = dyn_cast<plan::LaunchOp>(op);
    auto matmul = dyn_cast<plan::MatmulOp>(op);
    if ((launch && failed(replace(launch))) ||
        (matmul && matmul.getExtra() && failed(settleEpilogue(matmul))))
      return failure();
  }
  return success();
}

namespace {
struct SelectKernels : shiplap::impl::SelectKernelsBase<SelectKernels> {
  explicit SelectKernels(Trials *trials = nullptr) : trials(trials) {}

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
    Trials unused;
    if (failed(KernelSelector(module, *target, Machine::of(*plan),
                              trials ? *trials : unused)
                   .run(*plan)))
      return signalPassFailure();
    for (func::FuncOp function : llvm::to_vector(module.getOps<func::FuncOp>()))
      if (function != *plan)
        function.erase();
  }

  Trials *trials;
};
} // namespace

std::unique_ptr<Pass> shiplap::createSelectKernels(Trials *trials) {
  return std::make_unique<SelectKernels>(trials);
}
