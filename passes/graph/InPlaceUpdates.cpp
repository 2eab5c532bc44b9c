// Checks the functions whose results overwrite an argument.
#include "passes/graph/Layouts.h"
#include "passes/graph/Passes.h"
#include "passes/graph/Strides.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// Whether each element of the operand is read only to give the same element of
/// the result.
static bool isUpdatedInPlace(OpOperand &use, unsigned result) {
  Operation *op = use.getOwner();
  unsigned operand = use.getOperandNumber();
  if (isa<ScatterOp, MatmulOp>(op))
    return operand == (isa<ScatterOp>(op) ? 0 : 2);
  auto fusion = dyn_cast<FusionOp>(op);
  if (!fusion)
    return isa<StartOpInterface>(op) && operand == result;
  Value value = fusion.getBody()->getArgument(operand);
  while (value.hasOneUse()) {
    OpOperand &next = *value.use_begin();
    auto generic = dyn_cast<linalg::GenericOp>(next.getOwner());
    if (!generic)
      return isa<YieldOp>(next.getOwner()) && next.getOperandNumber() == result;
    if (generic.getMatchingIndexingMap(&next) !=
        generic.getIndexingMapsArray().back())
      return false;
    value = generic.getResult(0);
  }
  return false;
}

/// The tensors that `op` writes.
static ValueRange getWritten(Operation &op) {
  if (isa<StartOpInterface>(op))
    return op.user_begin()->getResults();
  return isa<ConcatOp, WaitOp>(op) ? ValueRange() : op.getResults();
}

LogicalResult shiplap::verifyInPlaceUpdates(func::FuncOp function,
                                            const Layouts &layouts) {
  struct Write {
    Operation *op;
    unsigned result;
    const Layout &layout;
    Span span;
  };
  std::vector<std::vector<Write>> writes(function.getNumArguments());
  for (Operation &op : function.front()) {
    if (isa<ViewOpInterface>(op))
      continue;
    for (auto [i, tensor] : llvm::enumerate(getWritten(op)))
      if (auto found = layouts.tensors.find(tensor);
          found != layouts.tensors.end() &&
          found->second.buffer < writes.size())
        writes[found->second.buffer].push_back(
            {&op,
             unsigned(i),
             found->second,
             {found->second.offset, getSizes(tensor), found->second.strides}});

    for (OpOperand &use : op.getOpOperands()) {
      auto argument = dyn_cast<BlockArgument>(skipViews(use.get()));
      if (!argument || writes[argument.getArgNumber()].empty())
        continue;
      const Layout &layout = layouts.tensors.at(use.get());
      Sizes sizes = getSizes(use.get());
      Span read(layout.offset, sizes, layout.strides);
      for (const Write &write : writes[argument.getArgNumber()]) {
        if (read.isApartFrom(write.span) ||
            (write.op == &op && layout.coincides(write.layout, sizes) &&
             isUpdatedInPlace(use, write.result)))
          continue;
        InFlightDiagnostic error = op.emitOpError("may read argument ")
                                   << argument.getArgNumber()
                                   << " where a result has overwritten it";
        return error.attachNote(write.op->getLoc()) << "written here";
      }
    }
  }
  return success();
}
