#include "dialects/lap/Generics.h"
#include "passes/graph/Passes.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_FOLDSCALEDSUMS
#include "passes/graph/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

namespace {
/// Carries one lap.scaled_sum up to the ops that compute its term.
class Folder {
public:
  explicit Folder(ScaledSumOp sum)
      : builder(sum), loc(sum.getLoc()), divisor(sum.getDivisorAttr()),
        element(sum.getType().getElementType()) {}

  /// Builds (term + addend) / divisor, as early as it can. `addend` may be
  /// null.
  Value fold(Value term, Value addend);

private:
  void moveAfter(ArrayRef<Value> values);
  Value rebuild(Operation *op, ArrayRef<Value> operands);
  Value invert(ViewOpInterface view, Value tensor);
  Value buildGeneric(Value term, Value addend);

  OpBuilder builder;
  Location loc;
  SizeAttr divisor;
  Type element;
};
} // namespace

/// Puts the builder after the last of the values that are not null.
void Folder::moveAfter(ArrayRef<Value> values) {
  Operation *last = nullptr;
  for (Value value : values)
    if (Operation *op = value ? value.getDefiningOp() : nullptr;
        op && (!last || last->isBeforeInBlock(op)))
      last = op;
  if (last)
    builder.setInsertionPointAfter(last);
  else
    builder.setInsertionPointToStart(builder.getBlock());
}

/// The same op on other operands, with elements of the sum's type.
Value Folder::rebuild(Operation *op, ArrayRef<Value> operands) {
  SmallVector<Value> earlier(operands);
  earlier.push_back(op->getResult(0));
  moveAfter(earlier);
  Operation *clone = builder.clone(*op);
  clone->setOperands(operands);
  Value result = clone->getResult(0);
  result.setType(getTensorType(getSizes(result), element));
  return result;
}

/// The tensor of which `tensor` is that permute or reshape.
Value Folder::invert(ViewOpInterface view, Value tensor) {
  moveAfter(tensor);
  Type type =
      getTensorType(getSizes(view.getSource()), getElementTypeOrSelf(tensor));
  if (auto permute = dyn_cast<PermuteOp>(*view))
    return PermuteOp::create(builder, loc, type, tensor,
                             invertPermutationVector(permute.getOrder()));
  return ReshapeOp::create(builder, loc, type, tensor);
}

static Value convert(OpBuilder &builder, Location loc, Value value, Type type) {
  unsigned from = value.getType().getIntOrFloatBitWidth();
  if (from < type.getIntOrFloatBitWidth())
    return arith::ExtFOp::create(builder, loc, type, value);
  if (value.getType() != type)
    return arith::TruncFOp::create(builder, loc, type, value);
  return value;
}

Value Folder::buildGeneric(Value term, Value addend) {
  moveAfter({term, addend});
  SmallVector<Value> inputs{term};
  if (addend)
    inputs.push_back(addend);
  bool isDouble = element.isF64() || llvm::any_of(inputs, [](Value input) {
                    return getElementTypeOrSelf(input).isF64();
                  });
  Type wide = isDouble ? builder.getF64Type() : builder.getF32Type();
  auto body = [&](OpBuilder &inner, ValueRange elements) {
    Value sum = convert(inner, loc, elements[0], wide);
    if (addend)
      sum = arith::AddFOp::create(inner, loc, sum,
                                  convert(inner, loc, elements[1], wide));
    if (divisor) { // By its reciprocal, as a matmul library does.
      Value count = arith::IndexCastOp::create(
          inner, loc, inner.getI64Type(),
          SizeOp::create(inner, loc, inner.getIndexType(), divisor));
      Value one =
          arith::ConstantOp::create(inner, loc, inner.getFloatAttr(wide, 1));
      Value scale = arith::DivFOp::create(
          inner, loc, one, arith::SIToFPOp::create(inner, loc, wide, count));
      sum = arith::MulFOp::create(inner, loc, sum, scale);
    }
    return convert(inner, loc, sum, element);
  };
  return buildPointwise(builder, loc, getTensorType(getSizes(term), element),
                        inputs, body);
}

Value Folder::fold(Value term, Value addend) {
  bool keepsType = getElementTypeOrSelf(term) == element &&
                   (!addend || getElementTypeOrSelf(addend) == element);
  if (keepsType && !addend && !divisor)
    return term;
  Operation *op = term.getDefiningOp();
  if (!op || !term.hasOneUse())
    return buildGeneric(term, addend);

  if (isa<PermuteOp, ReshapeOp>(op)) {
    Value inner = addend ? invert(cast<ViewOpInterface>(op), addend) : addend;
    return rebuild(op, fold(op->getOperand(0), inner));
  }
  // Parts of an addend could interleave, and so could not be updated in place.
  if (isa<ConcatOp>(op) && !addend)
    return rebuild(op, llvm::map_to_vector(op->getOperands(), [&](Value part) {
                     return fold(part, {});
                   }));
  if (Value narrow = getWidened(op);
      narrow && !addend && getElementTypeOrSelf(narrow) == element)
    return fold(narrow, {});
  // Under autocast, a matmul can write a compressed gradient itself.
  if (auto matmul = dyn_cast<MatmulOp>(op);
      matmul && !matmul.getBias() && !matmul.getDivisor() &&
      (keepsType ||
       (addend && getElementTypeOrSelf(addend) == element && element.isF32() &&
        getElementBytes(term.getType()) == 2) ||
       (!addend && getElementTypeOrSelf(matmul.getLhs()) == element))) {
    SmallVector<Value> operands(op->getOperands());
    if (addend)
      operands.push_back(addend);
    Value result = rebuild(op, operands);
    result.getDefiningOp<MatmulOp>().setDivisorAttr(divisor);
    result.getDefiningOp<MatmulOp>().setAccumulate(bool(addend));
    return result;
  }
  // In low precision, small updates would vanish against a large addend.
  if (auto scatter = dyn_cast<ScatterOp>(op);
      scatter && keepsType && scatter.getAccumulate() &&
      (!addend || getElementBytes(element) >= 4)) {
    SmallVector<Value> operands(op->getOperands());
    operands[0] = fold(scatter.getBase(), addend);
    operands[1] = fold(scatter.getUpdates(), {});
    return rebuild(op, operands);
  }
  return buildGeneric(term, addend);
}

/// Moves a chain of views up to the tensor that it starts from.
static void hoistViews(Value value) {
  auto view = value.getDefiningOp<ViewOpInterface>();
  if (!view)
    return;
  hoistViews(view.getSource());
  if (Operation *source = view.getSource().getDefiningOp())
    view->moveAfter(source);
  else
    view->moveBefore(&view->getBlock()->front());
}

void shiplap::foldScaledSums(func::FuncOp function) {
  // The last microbatch's gradient is added to the others, and then divided.
  for (ScaledSumOp sum : function.getOps<ScaledSumOp>())
    if (auto inner = sum.getTerm().getDefiningOp<ScaledSumOp>();
        inner && inner->hasOneUse() && !inner.getDivisor() &&
        !sum.getAddend()) {
      sum.getTermMutable().assign(inner.getTerm());
      if (inner.getAddend())
        sum.getAddendMutable().assign(inner.getAddend());
    }
  eraseDeadOps(function.front());
  for (ScaledSumOp sum : llvm::to_vector(function.getOps<ScaledSumOp>())) {
    if (sum.getAddend())
      hoistViews(sum.getAddend());
    sum.replaceAllUsesWith(Folder(sum).fold(sum.getTerm(), sum.getAddend()));
    sum.erase();
  }
  eraseDeadOps(function.front());
}

namespace {
struct FoldScaledSums : shiplap::impl::FoldScaledSumsBase<FoldScaledSums> {
  void runOnOperation() override {
    if (failed(normaliseInput(getOperation())))
      return signalPassFailure();
    foldScaledSums(getOperation());
  }
};
} // namespace
