#include "lowering/plan/Epilogues.h"
#include "lowering/plan/KernelOutliner.h"
#include "lowering/plan/Passes.h"
#include "lowering/plan/Requirements.h"
#include "passes/analysis/Strides.h"
#include "passes/layout/Layouts.h"

#include "llvm/ADT/TypeSwitch.h"

namespace shiplap {
#define GEN_PASS_DEF_LAPTOPLAN
#include "lowering/plan/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

namespace {
class PlanBuilder {
public:
  PlanBuilder(func::FuncOp program, Layouts layouts)
      : program(program), layouts(std::move(layouts)),
        outliner(program->getParentOfType<ModuleOp>()),
        builder(program.getContext()), buffers(this->layouts.buffers.size()) {}

  /// Replaces the program's body with its plan.
  void run();

private:
  Value getBuffer(Location loc, unsigned index);
  Value getView(Location loc, const Layout &layout, const Sizes &sizes);
  Value getView(Value tensor);
  SmallVector<Value> getViews(ValueRange tensors);
  Value getMatrix(Value tensor, bool byRows = false);
  Value getFlatView(Value tensor);
  template <typename PortOp>
  void buildPort(Value tensor, DictionaryAttr attrs, const Twine &fallback);
  Operation *buildStart(StartOpInterface start);
  Operation *buildLaunch(Operation *op, bool isSpare);
  std::optional<EpilogueMatch> chooseEpilogue(MatmulOp matmul);
  Operation *buildMatmul(MatmulOp matmul);
  Operation *buildGroupedMatmul(GroupedMatmulOp matmul);
  /// Null for an op that runs nothing.
  Operation *buildCommand(Operation *op);

  func::FuncOp program;
  Layouts layouts;
  KernelOutliner outliner;
  OpBuilder builder;
  std::vector<Value> buffers;
  /// The buffers in which the results lie.
  DenseSet<unsigned> returned;
  /// The fusions that have become a matmul's epilogue.
  DenseSet<Operation *> absorbed;
  /// The view of each tensor, and the token of each future.
  DenseMap<Value, Value> lowered;
};
} // namespace

Value PlanBuilder::getBuffer(Location loc, unsigned index) {
  Value &buffer = buffers[index];
  if (buffer)
    return buffer;
  bool isInput = index < program.getNumArguments();
  plan::BufferKind kind = isInput ? plan::BufferKind::Input
                          : returned.contains(index)
                              ? plan::BufferKind::Output
                              : plan::BufferKind::Temporary;
  const Buffer &memory = layouts.buffers[index];
  return buffer = plan::BufferOp::create(
             builder, loc, builder.getType<plan::BufferType>(memory.element),
             kind, builder.getAttr<SizeAttr>(memory.count),
             isInput && program.getArgAttr(index, kDonatedAttr),
             isInput && program.getArgAttr(index, kStorageAttr));
}

Value PlanBuilder::getView(Location loc, const Layout &layout,
                           const Sizes &sizes) {
  Value buffer = getBuffer(loc, layout.buffer);
  return plan::ViewOp::create(builder, loc, builder.getType<plan::ViewType>(),
                              buffer, builder.getAttr<SizeAttr>(layout.offset),
                              builder.getAttr<SizesAttr>(sizes),
                              builder.getAttr<SizesAttr>(layout.strides));
}

Value PlanBuilder::getView(Value tensor) {
  Value &view = lowered[tensor];
  if (!view)
    view =
        getView(tensor.getLoc(), layouts.tensors.at(tensor), getSizes(tensor));
  return view;
}

SmallVector<Value> PlanBuilder::getViews(ValueRange tensors) {
  return llvm::map_to_vector(tensors,
                             [&](Value tensor) { return getView(tensor); });
}

Value PlanBuilder::getMatrix(Value tensor, bool byRows) {
  Layout layout = layouts.tensors.at(tensor);
  Sizes sizes = getSizes(tensor);
  Sizes strides = *getMatrixStrides(sizes, layout.strides,
                                    getTypicalSymbols(program), byRows);
  if (strides == layout.strides)
    return getView(tensor);
  return getView(tensor.getLoc(), {layout.buffer, layout.offset, strides},
                 sizes);
}

Value PlanBuilder::getFlatView(Value tensor) {
  const Layout &layout = layouts.tensors.at(tensor);
  return getView(tensor.getLoc(), {layout.buffer, layout.offset, {1}},
                 {product(getSizes(tensor))});
}

template <typename PortOp>
void PlanBuilder::buildPort(Value tensor, DictionaryAttr attrs,
                            const Twine &fallback) {
  auto name = attrs ? attrs.getAs<StringAttr>(kNameAttr) : nullptr;
  // Views may have changed the strides of dimensions of size 1.
  Layout layout = layouts.tensors.at(tensor);
  auto strides = attrs ? attrs.getAs<SizesAttr>(kStridesAttr) : nullptr;
  Sizes sizes = getSizes(tensor);
  Sizes promised = strides ? strides.getValues() : rowMajorStrides(sizes);
  Value view = promised == layout.strides
                   ? getView(tensor)
                   : getView(tensor.getLoc(),
                             {layout.buffer, layout.offset, promised}, sizes);
  auto port = PortOp::create(builder, tensor.getLoc(),
                             name ? name.str() : fallback.str(), view,
                             attrs && attrs.contains(kUnsignedAttr));
  if (Attribute share = attrs ? attrs.get(kShardedAttr) : nullptr)
    port->setAttr(kShardedAttr, share);
}

Operation *PlanBuilder::buildStart(StartOpInterface start) {
  using plan::Collective;
  Collective kind =
      TypeSwitch<Operation *, Collective>(start)
          .Case([](AllReduceStartOp) { return Collective::AllReduce; })
          .Case([](AllGatherStartOp) { return Collective::AllGather; })
          .Case([](ReduceScatterStartOp) { return Collective::ReduceScatter; })
          .Case([](AllToAllStartOp) { return Collective::AllToAll; })
          .Case([](BroadcastStartOp) { return Collective::Broadcast; })
          .Case([](SendStartOp) { return Collective::Send; })
          .Default(Collective::Recv);
  Value future = start->getResult(0), counts, input, output;
  ValueRange results = future.user_begin()->getResults();
  if (isa<AllReduceStartOp, BroadcastStartOp>(start)) {
    const Layout &first = layouts.tensors.at(results.front());
    Size end = layouts.tensors.at(results.back()).offset +
               product(getSizes(results.back()));
    input = output = getView(start.getLoc(), {first.buffer, first.offset, {1}},
                             {end - first.offset});
  } else {
    if (start->getNumOperands())
      input = getFlatView(start->getOperand(0));
    if (!results.empty())
      output = getFlatView(results[0]);
    if (start->getNumOperands() == 2)
      counts = getFlatView(start->getOperand(1));
  }

  auto getSplits = [&](StringRef name) -> SizesAttr {
    auto rows = start->getAttrOfType<SizesAttr>(name);
    if (!rows)
      return nullptr;
    Sizes splits = rows.getValues(), sizes = getSizes(results[0]);
    for (Size &split : splits)
      split *= product(ArrayRef(sizes).drop_front());
    return builder.getAttr<SizesAttr>(splits);
  };
  auto label = start->getAttrOfType<StringAttr>("label");
  lowered[future] = plan::StartOp::create(
      builder, start.getLoc(), builder.getType<plan::TokenType>(), kind,
      label ? label.strref() : plan::stringifyCollective(kind), counts, input,
      output, start.getGroup(),
      start->getAttrOfType<ReductionAttr>("reduction"),
      start->getAttrOfType<IntegerAttr>("peer"), getSplits("input_splits"),
      getSplits("output_splits"),
      start->getAttrOfType<ArrayAttr>(kParametersAttr));
  return lowered[future].getDefiningOp();
}

Operation *PlanBuilder::buildLaunch(Operation *op, bool isSpare) {
  SmallVector<Value> inputs = getViews(op->getOperands());
  SmallVector<Value> outputs = getViews(op->getResults());
  return plan::LaunchOp::create(builder, op->getLoc(),
                                outliner.outline(op).getName(), isSpare, inputs,
                                outputs);
}

std::optional<EpilogueMatch> PlanBuilder::chooseEpilogue(MatmulOp matmul) {
  if (!isForGpu(program))
    return std::nullopt;
  std::optional<EpilogueMatch> match = findEpilogue(matmul);
  if (!match || absorbed.contains(match->fusion))
    return std::nullopt;
  auto isDense = [&](Value tensor) {
    return isRowMajor(getSizes(tensor), layouts.tensors.at(tensor).strides);
  };
  // It is written earlier than planned, when an argument may still be needed.
  Value extra = match->fusion.getResult(0);
  bool fits = layouts.tensors.at(extra).buffer >= program.getNumArguments() &&
              isDense(extra) && isDense(matmul) &&
              isDense(match->fusion.getOperand(0));
  return fits ? match : std::nullopt;
}

Operation *PlanBuilder::buildMatmul(MatmulOp matmul) {
  Location loc = matmul.getLoc();
  Value lhs = getMatrix(matmul.getLhs()), rhs = getMatrix(matmul.getRhs());
  Value bias = matmul.hasRowBias() ? getFlatView(matmul.getBias()) : nullptr;
  Value output = getMatrix(matmul, /*byRows=*/bool(bias));
  std::optional<EpilogueMatch> match = chooseEpilogue(matmul);
  Value extra = match ? getFlatView(match->fusion.getResult(0)) : nullptr;
  auto command = plan::MatmulOp::create(
      builder, loc, lhs, rhs, bias, /*ends=*/nullptr, output, extra,
      matmul.getAllowTf32(), matmul.getAccumulate(), matmul.getDivisorAttr(),
      match ? match->kind : plan::Epilogue::None);
  if (match) {
    absorbed.insert(match->fusion);
    buildLaunch(match->fusion, /*isSpare=*/true);
  }
  return command;
}

/// A GPU's library takes sizes from the host, which would have to wait for
/// them.
Operation *PlanBuilder::buildGroupedMatmul(GroupedMatmulOp matmul) {
  Value lhs = getMatrix(matmul.getLhs()), rhs = getMatrix(matmul.getRhs());
  Value ends = getFlatView(matmul.getEnds());
  Value output = getMatrix(matmul, /*byRows=*/true);
  if (isForGpu(program))
    return plan::LaunchOp::create(
        builder, matmul.getLoc(), outliner.outline(matmul).getName(),
        /*spare=*/false, ValueRange{lhs, rhs, ends}, output);
  return plan::MatmulOp::create(
      builder, matmul.getLoc(), lhs, rhs, /*bias=*/nullptr, ends, output,
      /*extra=*/nullptr, matmul.getAllowTf32(), /*accumulate=*/false,
      /*divisor=*/nullptr, plan::Epilogue::None);
}

Operation *PlanBuilder::buildCommand(Operation *op) {
  Location loc = op->getLoc();
  if (isa<FusionOp, ScatterOp, SortOp, ScanOp, AttentionOpInterface>(op))
    return absorbed.contains(op) ? nullptr : buildLaunch(op, false);
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return buildMatmul(matmul);
  if (auto matmul = dyn_cast<GroupedMatmulOp>(op))
    return buildGroupedMatmul(matmul);
  if (auto call = dyn_cast<CallOp>(op)) {
    SmallVector<Value> inputs = getViews(call.getInputs());
    SmallVector<Value> outputs = getViews(call.getOutputs());
    return plan::CallOp::create(builder, loc, call.getId(), call.getCallee(),
                                inputs, outputs);
  }
  if (auto faulted = dyn_cast<FaultedOp>(op))
    return plan::FaultedOp::create(builder, loc, getView(faulted));
  if (auto start = dyn_cast<StartOpInterface>(op))
    return buildStart(start);
  if (auto wait = dyn_cast<WaitOp>(op))
    return plan::WaitOp::create(builder, loc, lowered.at(wait.getFuture()));
  return nullptr;
}

void PlanBuilder::run() {
  auto plan = func::FuncOp::create(program.getLoc(), program.getName(),
                                   builder.getFunctionType({}, {}));
  builder.setInsertionPointToEnd(plan.addEntryBlock());
  for (Value result : program.front().getTerminator()->getOperands())
    returned.insert(layouts.tensors.at(result).buffer);
  buildRequirements(builder, program);
  for (auto [i, argument] : llvm::enumerate(program.getArguments()))
    buildPort<plan::InputOp>(argument, program.getArgAttrDict(i),
                             "input" + Twine(i));
  for (Operation &op : program.front())
    if (Operation *command = buildCommand(&op))
      for (StringRef name : {kBesideCollectiveAttr, kKernelAttr, kCallAttr})
        if (Attribute note = op.getAttr(name))
          command->setAttr(name, note);
  for (auto [i, result] :
       llvm::enumerate(program.front().getTerminator()->getOperands()))
    buildPort<plan::OutputOp>(result, program.getResultAttrDict(i),
                              "output" + Twine(i));
  func::ReturnOp::create(builder, program.getLoc());

  // On the module, the kernels find the symbols too.
  if (Attribute symbols = program->removeAttr(kSymbolsAttr))
    program->getParentOp()->setAttr(kSymbolsAttr, symbols);
  program->removeAttr(kBuffersAttr);
  program->removeAttr(kRequiresAttr);
  plan->setDiscardableAttrs(program->getDiscardableAttrDictionary());
  builder.setInsertionPoint(program);
  builder.insert(plan);
  program.erase();
}

FailureOr<func::FuncOp> shiplap::findProgram(ModuleOp module) {
  SmallVector<func::FuncOp> programs;
  for (auto function : module.getOps<func::FuncOp>())
    if (function.isPublic())
      programs.push_back(function);
  if (programs.size() == 1)
    return programs.front();
  return emitError(module.getLoc(), "expected one public func.func, but found ")
         << programs.size();
}

namespace {
struct LapToPlan : shiplap::impl::LapToPlanBase<LapToPlan> {
  void runOnOperation() override {
    FailureOr<func::FuncOp> program = findProgram(getOperation());
    if (failed(program) || failed(verifyInput(*program)))
      return signalPassFailure();
    if (!(*program)->hasAttr(kBuffersAttr)) {
      emitError(program->getLoc(), "run -lap-assign-layouts first");
      return signalPassFailure();
    }
    FailureOr<Layouts> layouts = readLayouts(*program);
    if (failed(layouts))
      return signalPassFailure();
    PlanBuilder(*program, std::move(*layouts)).run();
  }
};
} // namespace
