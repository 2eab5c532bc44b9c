// Describes a plan's commands and buckets.
#include "dialects/lap/Origin.h"
#include "dialects/plan/Plan.h"
#include "lowering/kernels/Kernel.h"
#include "lowering/module/ModuleWriter.h"
#include "passes/analysis/CostModel.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace shiplap;
namespace json = llvm::json;

StringRef shiplap::getCommandName(Operation *command) {
  return TypeSwitch<Operation *, StringRef>(command)
      .Case([](plan::DispatchOp op) { return op.getEntry(); })
      .Case([](plan::CallOp op) { return op.getCallee(); })
      .Case([](plan::StartOp op) { return op.getLabel(); })
      .Case([](plan::WaitOp op) {
        return getCommandName(op.getToken().getDefiningOp());
      })
      .Default(command->getName().stripDialect());
}

static Sizes getShape(Value view) {
  return view.getDefiningOp<plan::ViewOp>().getSizes().getValues();
}

static int64_t getBytes(Value view) {
  auto op = view ? view.getDefiningOp<plan::ViewOp>() : nullptr;
  return op ? product(getShape(view)).evaluate(lap::getTypicalSymbols(op)) *
                  lap::getElementBytes(op.getElement())
            : 0;
}

/// A size such as a chunk's would fill a line, so it is shown as "~512".
static std::string describeShape(Value view) {
  constexpr size_t kLongest = 16;
  SmallVector<std::string> words;
  for (const Size &size : getShape(view))
    words.push_back(
        size.str().size() <= kLongest
            ? size.str()
            : "~" + std::to_string(size.evaluate(
                        lap::getTypicalSymbols(view.getDefiningOp()))));
  return "[" + llvm::join(words, ", ") + "]";
}

static const char *describe(plan::Epilogue epilogue) {
  if (epilogue == plan::Epilogue::None)
    return "";
  return epilogue <= plan::Epilogue::GeluOnly ? ", GELU" : ", bias gradient";
}

static void addWork(json::Object &command, plan::MatmulOp op) {
  ArrayRef<int64_t> typical = lap::getTypicalSymbols(op);
  double bytes = 0, flops = 2;
  for (Value operand : op->getOperands()) {
    if (operand == op.getOutput() &&
        op.getEpilogue() == plan::Epilogue::GeluOnly)
      continue;
    auto view = operand.getDefiningOp<plan::ViewOp>();
    bytes += (operand == op.getOutput() && op.getAccumulate() ? 2 : 1) *
             KernelTensor{view.getElement(), view.getSizes().getValues(),
                          view.getStrides().getValues()}
                 .getBytes(typical);
  }
  Sizes sides = getShape(op.getLhs());
  sides.push_back(getShape(op.getRhs()).back());
  for (const Size &side : sides)
    flops *= static_cast<double>(side.evaluate(typical));
  bytes = flops == 0 ? 0 : bytes;
  Machine machine = Machine::of(op->getParentOp());
  command["bytes"] = plan::toCount(bytes);
  command["flops"] = plan::toCount(flops);
  command["seconds"] = machine.getSeconds(
      bytes, flops,
      machine.getMatmulRate(
          op.getLhs().getDefiningOp<plan::ViewOp>().getElement(),
          op.getAllowTf32()));
}

/// What a reader needs to price a kernel at other sizes or on another machine:
/// the sizes of its tensors, and whether it reads 16-bit elements.
static void addPricing(json::Object &command, Operation *op) {
  json::Array shapes;
  for (Value operand : op->getOperands()) {
    auto view = operand.getDefiningOp<plan::ViewOp>();
    json::Array shape;
    for (const Size &size : view ? getShape(view) : Sizes())
      shape.push_back(size.str());
    shapes.push_back(std::move(shape));
  }
  command["shapes"] = std::move(shapes);
  auto first = op->getNumOperands()
                   ? op->getOperand(0).getDefiningOp<plan::ViewOp>()
                   : nullptr;
  command["is_half"] = first && lap::getElementBytes(first.getElement()) == 2;
}

static json::Object describeCommand(Operation *op) {
  std::string variant =
      TypeSwitch<Operation *, std::string>(op)
          .Case([](plan::DispatchOp op) { return op.getVariant().str(); })
          .Case([](plan::MatmulOp op) {
            return describeShape(op.getLhs()) + " x " +
                   describeShape(op.getRhs()) + describe(op.getEpilogue()) +
                   (op.getEnds() ? ", grouped" : "");
          })
          .Case([](plan::StartOp op) {
            return plan::stringifyCollective(op.getKind()).str();
          })
          .Default(std::string());
  json::Object command{
      {"kind", isa<plan::DispatchOp, plan::FaultedOp>(op)
                   ? "launch"
                   : op->getName().stripDialect().str()},
      {"name", json::fixUTF8(getCommandName(op))},
      {"variant", variant},
      {"source", json::fixUTF8(lap::getOriginLine(op->getLoc()))},
      {"module", json::fixUTF8(lap::getOriginModule(op->getLoc()))},
      {"beside_collective", op->hasAttr(lap::kBesideCollectiveAttr)}};
  if (auto trial = op->getAttrOfType<IntegerAttr>(plan::kTrialAttr))
    command["trial"] = trial.getInt();
  if (op->hasAttr(plan::kUpdateAttr))
    command["update"] = true;
  if (auto start = dyn_cast<plan::StartOp>(op)) {
    command["group"] = json::fixUTF8(start.getGroup());
    command["collective"] = plan::stringifyCollective(start.getKind());
    command["bytes"] =
        std::max(getBytes(start.getInput()), getBytes(start.getOutput()));
  }
  if (auto matmul = dyn_cast<plan::MatmulOp>(op))
    addWork(command, matmul);
  if (auto faulted = dyn_cast<plan::FaultedOp>(op)) {
    command["bytes"] = getBytes(faulted.getView());
    command["flops"] = 0;
    command["seconds"] = Machine::of(op->getParentOp()).launch;
  }
  if (auto dispatch = dyn_cast<plan::DispatchOp>(op)) {
    if (dispatch.getSpare())
      command["kind"] = "spare";
    command["bytes"] = dispatch.getBytes();
    command["flops"] = dispatch.getFlops();
    command["seconds"] = dispatch.getSeconds().convertToDouble();
  }
  if (isa<plan::CallOp>(op)) {
    double bytes = 0;
    for (Value operand : op->getOperands())
      bytes += static_cast<double>(getBytes(operand));
    command["bytes"] = plan::toCount(bytes);
    command["flops"] = 0;
    command["seconds"] = Machine::of(op->getParentOp()).getCallSeconds(bytes);
  }
  if (command.get("seconds"))
    addPricing(command, op);
  return command;
}

/// `commands` ends at the bucket's wait.
static json::Object describeBucket(plan::StartOp start,
                                   ArrayRef<Operation *> commands) {
  json::Array parameters, overlaps;
  if (ArrayAttr names = start.getParametersAttr())
    for (StringRef name : names.getAsValueRange<StringAttr>())
      parameters.push_back(json::fixUTF8(name));
  for (size_t i = llvm::find(commands, start) - commands.begin();
       i < commands.size(); ++i)
    if (!isa<plan::StartOp, plan::WaitOp>(commands[i]))
      overlaps.push_back(i);
  return json::Object{{"label", json::fixUTF8(start.getLabel())},
                      {"parameters", std::move(parameters)},
                      {"bytes", std::max(getBytes(start.getInput()),
                                         getBytes(start.getOutput()))},
                      {"overlaps", std::move(overlaps)}};
}

json::Object shiplap::describePlan(func::FuncOp plan) {
  SmallVector<Operation *> earlier;
  json::Array commands, buckets;
  auto getBuffer = [](Value view) -> Value {
    auto op = view.getDefiningOp<plan::ViewOp>();
    return op ? op.getBuffer() : Value();
  };
  DenseMap<Value, StringRef> inputs;
  json::Object lastUses;
  for (Operation &op : plan.front()) {
    if (auto input = dyn_cast<plan::InputOp>(op))
      inputs[getBuffer(input.getView())] = input.getPort();
    if (!plan::isCommand(&op))
      continue;
    auto wait = dyn_cast<plan::WaitOp>(op);
    auto start =
        wait ? wait.getToken().getDefiningOp<plan::StartOp>() : nullptr;
    // A collective uses its buffers until it is waited for.
    for (Value operand : (start ? start.getOperation() : &op)->getOperands())
      if (auto input = inputs.find(getBuffer(operand)); input != inputs.end())
        lastUses[json::fixUTF8(input->second)] = earlier.size();
    earlier.push_back(&op);
    commands.push_back(describeCommand(&op));
    if (start && (start.getKind() == plan::Collective::AllReduce ||
                  start.getParametersAttr()))
      buckets.push_back(describeBucket(start, earlier));
  }
  Machine machine = Machine::of(plan);
  return json::Object{
      {"commands", std::move(commands)},
      {"machine", json::Object{{"flops", machine.flops},
                               {"half_flops", machine.halfFlops},
                               {"bandwidth", machine.bandwidth},
                               {"launch", machine.launch}}},
      {"symbols", json::Array(lap::getTypicalSymbols(plan))},
      {"buckets", std::move(buckets)},
      {"last_uses", std::move(lastUses)}};
}
