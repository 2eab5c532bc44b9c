// Describes a plan's commands and buckets.
#include "dialects/lap/Origin.h"
#include "dialects/plan/Plan.h"
#include "lowering/module/ModuleWriter.h"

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

static json::Object describeCommand(Operation *op) {
  std::string variant =
      TypeSwitch<Operation *, std::string>(op)
          .Case([](plan::DispatchOp op) { return op.getVariant().str(); })
          .Case([](plan::MatmulOp op) {
            return lap::describe(getShape(op.getLhs())) + " x " +
                   lap::describe(getShape(op.getRhs()));
          })
          .Case([](plan::StartOp op) {
            return plan::stringifyCollective(op.getKind()).str();
          })
          .Default(std::string());
  json::Object command{
      {"kind", isa<plan::DispatchOp>(op) ? "launch"
                                         : op->getName().stripDialect().str()},
      {"name", json::fixUTF8(getCommandName(op))},
      {"variant", variant},
      {"source", json::fixUTF8(lap::getOriginLine(op->getLoc()))},
      {"beside_collective", op->hasAttr(lap::kBesideCollectiveAttr)}};
  if (auto start = dyn_cast<plan::StartOp>(op))
    command["group"] = json::fixUTF8(start.getGroup());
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
  Size bytes = product(getShape(start.getInput())) *
               lap::getElementBytes(
                   start.getInput().getDefiningOp<plan::ViewOp>().getElement());
  return json::Object{{"label", json::fixUTF8(start.getLabel())},
                      {"parameters", std::move(parameters)},
                      {"bytes", bytes.evaluate(lap::getTypicalSymbols(start))},
                      {"overlaps", std::move(overlaps)}};
}

json::Object shiplap::describePlan(func::FuncOp plan) {
  SmallVector<Operation *> earlier;
  json::Array commands, buckets;
  for (Operation &op : plan.front()) {
    if (!plan::isCommand(&op))
      continue;
    earlier.push_back(&op);
    commands.push_back(describeCommand(&op));
    auto wait = dyn_cast<plan::WaitOp>(op);
    auto start =
        wait ? wait.getToken().getDefiningOp<plan::StartOp>() : nullptr;
    if (start && start.getKind() == plan::Collective::AllReduce)
      buckets.push_back(describeBucket(start, earlier));
  }
  return json::Object{{"commands", std::move(commands)},
                      {"buckets", std::move(buckets)}};
}
