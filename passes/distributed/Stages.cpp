#include "passes/distributed/Stages.h"

using namespace mlir;
using namespace shiplap;

void shiplap::noteStage(func::FuncOp function, StringRef name,
                        Attribute value) {
  NamedAttrList notes(function->getAttrOfType<DictionaryAttr>(lap::kStageAttr));
  notes.set(name, value);
  function->setAttr(lap::kStageAttr,
                    notes.getDictionary(function.getContext()));
}

void shiplap::replaceFunction(func::FuncOp function,
                              OwningOpRef<func::FuncOp> copy) {
  function.getBody().takeBody(copy->getBody());
  function.removeArgAttrsAttr();
  function.removeResAttrsAttr();
  function->setAttrs((*copy)->getAttrDictionary());
}

BlockArgument shiplap::appendArgument(func::FuncOp function, Type type) {
  (void)function.insertArgument(function.getNumArguments(), type, {},
                                function.getLoc());
  return function.getArguments().back();
}

void shiplap::appendResult(func::FuncOp function, Value value,
                           DictionaryAttr attributes) {
  (void)function.insertResult(function.getNumResults(), value.getType(),
                              attributes);
  cast<func::ReturnOp>(function.front().getTerminator())
      .getOperandsMutable()
      .append(value);
}

BlockArgument shiplap::findOverwritten(func::FuncOp function, unsigned result) {
  if (Attribute storage = function.getResultAttr(result, lap::kStorageAttr))
    for (BlockArgument argument : function.getArguments())
      if (function.getArgAttr(argument.getArgNumber(), lap::kStorageAttr) ==
              storage &&
          argument.getType() == function.getResultTypes()[result])
        return argument;
  return {};
}

void shiplap::keepOnly(func::FuncOp function, const BitVector &kept) {
  Block &block = function.front();
  BitVector dropped = BitVector(kept).flip();
  block.getTerminator()->eraseOperands(dropped);
  (void)function.eraseResults(dropped);
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (op.use_empty() && !op.hasTrait<OpTrait::IsTerminator>())
      op.erase();

  DenseSet<Attribute> written;
  for (unsigned result = 0; result < function.getNumResults(); ++result)
    written.insert(function.getResultAttr(result, lap::kStorageAttr));
  BitVector unread(function.getNumArguments());
  SmallVector<int64_t> positions;
  for (BlockArgument argument : function.getArguments()) {
    unsigned position = argument.getArgNumber();
    Attribute storage = function.getArgAttr(position, lap::kStorageAttr);
    bool isWritten = storage && written.contains(storage);
    unread[position] = argument.use_empty() && !isWritten;
    if (unread[position])
      continue;
    positions.push_back(position);
    if (storage && !isWritten)
      function.removeArgAttr(position, lap::kStorageAttr);
  }
  (void)function.eraseArguments(unread);
  noteStage(function, "arguments",
            DenseI64ArrayAttr::get(function.getContext(), positions));
}
