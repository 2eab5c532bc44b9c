// Finds the ops through which a sum over the parts can wait.
#include "passes/distributed/Partition.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

/// Whether the body's result is linear in the marked inputs, taken together.
static bool isLinearIn(GenericOp op, ArrayRef<bool> isTerm) {
  DenseSet<Value> terms;
  for (auto [argument, marked] : llvm::zip(op.getRegionInputArgs(), isTerm))
    if (marked)
      terms.insert(argument);
  if (op.getNumReductionLoops()) {
    if (!matchPattern(op.getOutputs()[0].getDefiningOp()->getOperand(0),
                      m_AnyZeroFloat()))
      return false;
    terms.insert(op.getRegionOutputArgs()[0]);
  }
  auto isLinear = [&](Value value) { return terms.contains(value); };
  auto isLinearOrZero = [&](Value value) {
    return isLinear(value) || matchPattern(value, m_AnyZeroFloat());
  };
  for (Operation &scalar : op.getBody()->without_terminator()) {
    OperandRange operands = scalar.getOperands();
    size_t count = llvm::count_if(operands, isLinear);
    if (!count)
      continue;
    bool keeps = isa<arith::NegFOp, arith::ExtFOp, arith::TruncFOp>(scalar) ||
                 (isa<arith::AddFOp, arith::SubFOp>(scalar) &&
                  llvm::all_of(operands, isLinearOrZero)) ||
                 (isa<arith::MulFOp>(scalar) && count == 1) ||
                 (isa<arith::DivFOp>(scalar) && !isLinear(operands[1])) ||
                 (isa<arith::SelectOp>(scalar) &&
                  llvm::all_of(operands.drop_front(), isLinearOrZero));
    if (!keeps)
      return false;
    terms.insert(scalar.getResult(0));
  }
  return isLinear(op.getBody()->getTerminator()->getOperand(0));
}

static std::optional<Split> followGeneric(GenericOp op, ArrayRef<bool> isTerm) {
  size_t inputs = op.getNumDpsInputs();
  auto countElements = [&](Value tensor) {
    return product(getSizes(tensor)).evaluate(getTypicalSymbols(op));
  };
  bool grows = llvm::none_of(llvm::seq(inputs), [&](size_t i) {
    return isTerm[i] &&
           countElements(op.getInputs()[i]) >= countElements(op.getResult(0));
  });
  if (grows || llvm::is_contained(isTerm.drop_front(inputs), true))
    return std::nullopt;
  // A term plus a whole, such as a penalty's gradient, takes that as a term
  // too.
  SmallVector<bool> all(isTerm);
  for (auto [input, marked] : llvm::zip(op.getInputs(), all))
    marked = isa<FloatType>(getElementTypeOrSelf(input));
  for (ArrayRef<bool> marks : {isTerm, ArrayRef<bool>(all)}) {
    if (!isLinearIn(op, marks))
      continue;
    Split split{{}, {Form::Term}};
    for (bool marked : marks)
      split.reads.push_back(marked ? Form::Term : Form::Whole);
    return split;
  }
  return std::nullopt;
}

std::optional<Split> shiplap::followTerms(Operation *op,
                                          ArrayRef<bool> isTerm) {
  if (auto generic = dyn_cast<GenericOp>(op))
    return followGeneric(generic, isTerm);
  if (!isa<PermuteOp, ReshapeOp, SliceOp, ConcatOp, ScaledSumOp, SavedOp>(op))
    return std::nullopt;
  return Split{SmallVector<Form, 3>(isTerm.size(), Form::Term), {Form::Term}};
}
