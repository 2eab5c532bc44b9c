#include "passes/memory/FusionParts.h"

#include "passes/graph/Passes.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

static OperandRange getYields(Operation *fusion) {
  return fusion->getRegion(0).front().getTerminator()->getOperands();
}

Value shiplap::getYielded(Value result) {
  return getYields(
      result.getDefiningOp())[cast<OpResult>(result).getResultNumber()];
}

FusionPart::FusionPart(FusionOp fusion, ArrayRef<Value> results,
                       bool readsResults)
    : fusion(fusion), yielded(llvm::map_to_vector(results, getYielded)) {
  for (SmallVector<Value> left = yielded; !left.empty();) {
    Value value = left.pop_back_val();
    Operation *producer = value.getDefiningOp();
    if (!producer ||
        (readsResults && llvm::is_contained(getYields(fusion), value) &&
         !llvm::is_contained(yielded, value)))
      inputs.insert(value);
    else if (members.insert(producer).second)
      producer->walk([&](Operation *reader) {
        for (Value operand : reader->getOperands())
          if (operand.getParentBlock() == producer->getBlock())
            left.push_back(operand);
      });
  }
}

SmallVector<Value> FusionPart::getReads() const {
  OperandRange yields = getYields(fusion);
  return llvm::map_to_vector(inputs, [&](Value input) -> Value {
    if (auto argument = dyn_cast<BlockArgument>(input))
      return fusion->getOperand(argument.getArgNumber());
    return fusion->getResult(llvm::find(yields, input) - yields.begin());
  });
}

SmallVector<Value> FusionPart::build(OpBuilder &builder,
                                     ValueRange reads) const {
  // The ops are fused in a function of their own, apart from their neighbours.
  Location loc = fusion->getLoc();
  OwningOpRef<func::FuncOp> scratch = func::FuncOp::create(
      loc, "part", builder.getFunctionType(reads, ValueRange(yielded)));
  (*scratch)->setAttr(kSymbolsAttr,
                      builder.getDenseI64ArrayAttr(getTypicalSymbols(fusion)));
  Block *block = scratch->addEntryBlock();
  OpBuilder inner = OpBuilder::atBlockEnd(block);
  IRMapping mapping;
  mapping.map(inputs, block->getArguments());
  auto mapAll = [&](ValueRange values) {
    return llvm::map_to_vector(values,
                               [&](Value old) { return mapping.lookup(old); });
  };
  for (Operation &op : fusion->getRegion(0).front())
    if (members.contains(&op))
      inner.clone(op, mapping);
  auto end = func::ReturnOp::create(inner, loc, mapAll(yielded));
  fuse(*scratch);

  mapping.clear();
  mapping.map(block->getArguments(), reads);
  for (Operation &op : block->without_terminator())
    builder.clone(op, mapping);
  return mapAll(end.getOperands());
}
