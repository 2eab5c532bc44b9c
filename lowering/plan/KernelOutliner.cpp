#include "lowering/plan/KernelOutliner.h"

#include "dialects/lap/Lap.h"
#include "dialects/lap/Origin.h"

using namespace mlir;
using namespace shiplap;

func::FuncOp KernelOutliner::outline(Operation *op) {
  OpBuilder builder(op->getContext());
  FunctionType type =
      builder.getFunctionType(op->getOperandTypes(), op->getResultTypes());
  std::string name;
  if (!isa<lap::AttentionOpInterface, lap::GroupedMatmulOp>(op))
    name = lap::getOriginName(op->getLoc());
  if (name.empty())
    name = op->getName().stripDialect();

  OwningOpRef<func::FuncOp> kernel =
      func::FuncOp::create(op->getLoc(), name, type);
  kernel->setPrivate();
  builder.setInsertionPointToEnd(kernel->addEntryBlock());
  Operation *clone = builder.clone(*op);
  clone->setOperands(kernel->getArguments());
  // Notes that passes left on the op, such as its cost, are no part of it.
  clone->setDiscardableAttrs(builder.getDictionaryAttr({}));
  if (Attribute skipped = op->getAttr(lap::kSkippedAttr))
    clone->setAttr(lap::kSkippedAttr, skipped);
  func::ReturnOp::create(builder, op->getLoc(), clone->getResults());

  for (func::FuncOp known : byType[type])
    if (OperationEquivalence::isRegionEquivalentTo(
            &known.getBody(), &kernel->getBody(),
            OperationEquivalence::IgnoreLocations))
      return known;
  symbols.insert(*kernel);
  return byType[type].emplace_back(kernel.release());
}
