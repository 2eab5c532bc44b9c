#include "passes/attention/Masks.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

#include <cmath>

using namespace mlir;
using namespace shiplap;

/// A number is a mask if it is at most this, where it takes a score's place.
static constexpr double kLeastFill = -1e3;
/// The same, where something is added to it, which is taken to be less than
/// half as large. The least f16 counts.
static constexpr double kLeastSummand = -6e4;

SmallVector<Operation *> shiplap::getComputation(Value value) {
  DenseSet<Value> needed = {value};
  SmallVector<Operation *> ops;
  for (Operation &op : llvm::reverse(*value.getParentBlock())) {
    if (llvm::none_of(op.getResults(),
                      [&](Value result) { return needed.contains(result); }))
      continue;
    needed.insert_range(op.getOperands());
    ops.push_back(&op);
  }
  std::reverse(ops.begin(), ops.end());
  return ops;
}

bool shiplap::dependsOn(Value value, ScoreArgument argument) {
  Value source = value.getParentBlock()->getArgument(argument);
  return value == source ||
         llvm::any_of(getComputation(value), [&](Operation *op) {
           return llvm::is_contained(op->getOperands(), source);
         });
}

Value shiplap::recompute(OpBuilder &builder, Value value, IRMapping &mapping,
                         const DenseMap<Value, Value> &shortcuts) {
  for (Operation *op : getComputation(value)) {
    if (mapping.contains(op->getResult(0)))
      continue;
    if (Value simpler = shortcuts.lookup(op->getResult(0)))
      mapping.map(op->getResult(0), mapping.lookup(simpler));
    else
      builder.clone(*op, mapping);
  }
  return mapping.lookup(value);
}

static std::optional<double> getNumber(Value value) {
  FloatAttr number;
  if (!matchPattern(value, m_Constant(&number)))
    return std::nullopt;
  return number.getValueAsDouble();
}

/// What `op` gives for constant operands, or null.
static TypedAttr evaluate(Operation &op, ArrayRef<Attribute> operands) {
  // Upstream folds no conversion that rounds.
  if (auto number = dyn_cast<FloatAttr>(operands[0]);
      number && isa<arith::TruncFOp>(op))
    return FloatAttr::get(op.getResult(0).getType(), number.getValueAsDouble());
  Operation *copy = op.clone();
  SmallVector<OpFoldResult> results;
  TypedAttr result;
  if (succeeded(copy->fold(operands, results)) && results.size() == 1)
    result = dyn_cast_if_present<TypedAttr>(dyn_cast<Attribute>(results[0]));
  copy->destroy();
  return result;
}

/// If `value` is one of two constants: the condition, and those.
static std::tuple<Value, Attribute, Attribute> getChoice(Value value) {
  Builder builder(value.getContext());
  if (value.getType().isInteger(1))
    return {value, builder.getBoolAttr(true), builder.getBoolAttr(false)};
  auto select = value.getDefiningOp<arith::SelectOp>();
  Attribute ifTrue, ifFalse;
  if (select && matchPattern(select.getTrueValue(), m_Constant(&ifTrue)) &&
      matchPattern(select.getFalseValue(), m_Constant(&ifFalse)))
    return {select.getCondition(), ifTrue, ifFalse};
  return {};
}

void shiplap::foldIntoSelects(Block &score) {
  for (Operation &op : llvm::make_early_inc_range(score.without_terminator())) {
    auto isBoolean = [](Type type) { return type.isInteger(1); };
    if (!isa<arith::ArithDialect, math::MathDialect>(op.getDialect()) ||
        isa<arith::SelectOp>(op) || op.getNumResults() != 1 ||
        !op.getNumOperands() ||
        (isBoolean(op.getResult(0).getType()) &&
         llvm::all_of(op.getOperandTypes(), isBoolean)))
      continue;
    SetVector<Value> conditions;
    SmallVector<Attribute> ifTrue, ifFalse;
    for (Value operand : op.getOperands()) {
      auto [condition, first, second] = getChoice(operand);
      if (matchPattern(operand, m_Constant(&first)))
        second = first;
      else
        conditions.insert(condition);
      ifTrue.push_back(first);
      ifFalse.push_back(second);
    }
    if (conditions.size() > 1 || conditions.contains(Value()))
      continue;
    TypedAttr first = evaluate(op, ifTrue), second = evaluate(op, ifFalse);
    if (!first || !second)
      continue;
    ImplicitLocOpBuilder builder(op.getLoc(), &op);
    Value result = arith::ConstantOp::create(builder, first);
    if (first != second)
      result =
          arith::SelectOp::create(builder, conditions[0], result,
                                  arith::ConstantOp::create(builder, second));
    op.getResult(0).replaceAllUsesWith(result);
    op.erase();
  }
}

namespace {

/// Walks back from the new score, through the ops that keep a low number low.
class MaskFinder {
public:
  MaskFinder(Block &score, ArrayRef<int64_t> added)
      : score(score), added(added),
        builder(score.getTerminator()->getLoc(), score.getTerminator()) {}

  Masks run() {
    visit(score.getTerminator()->getOperand(0), 1, kLeastFill);
    masks.threshold = static_cast<float>(highest / 2);
    return std::move(masks);
  }

private:
  /// The new score holds `value` times `factor`. A mask there is at most
  /// `least`.
  void visit(Value value, double factor, double least) {
    Operation *op = value.getDefiningOp();
    if (!op || factor == 0 || !std::isfinite(factor) ||
        !visited.insert(value).second)
      return;
    if (isa<arith::ExtFOp, arith::TruncFOp, lap::DetachOp>(op)) {
      visit(op->getOperand(0), factor, least);
      skipRounding(op);
    } else if (auto select = dyn_cast<arith::SelectOp>(op)) {
      visitSelect(select, factor, least);
    } else if (isa<arith::AddFOp, arith::SubFOp>(op)) {
      visitSum(op, factor);
    } else if (least == kLeastSummand && mayHoldMask(value, factor)) {
      Value scaled =
          arith::MulFOp::create(builder, widen(value), number(factor));
      masks.conditions.push_back(arith::CmpFOp::create(
          builder, arith::CmpFPredicate::UGT, scaled, number(kLeastSummand)));
      highest = std::max(highest, kLeastSummand);
    } else if (op->getNumOperands() == 2) {
      visitWithNumber(op, factor, least);
    }
  }

  void visitSelect(arith::SelectOp select, double factor, double least) {
    for (bool keepsTrue : {true, false}) {
      Value kept = select.getOperand(keepsTrue ? 1 : 2);
      std::optional<double> fill =
          getNumber(select.getOperand(keepsTrue ? 2 : 1));
      if (!fill || !(*fill * factor <= least))
        continue;
      if (!dependsOn(select.getCondition(), kScore)) {
        require(select.getCondition(), keepsTrue);
        masks.whenKept[select] = kept;
      }
      highest = std::max(highest, *fill * factor);
      return visit(kept, factor, least);
    }
  }

  void visitSum(Operation *op, double factor) {
    bool adds = isa<arith::AddFOp>(op);
    visit(op->getOperand(0), factor, kLeastSummand);
    visit(op->getOperand(1), adds ? factor : -factor, kLeastSummand);
    for (unsigned side = adds ? 0 : 1; side < 2; ++side)
      if (getNumber(resolve(op->getOperand(side))) == 0)
        masks.whenKept[op->getResult(0)] = op->getOperand(1 - side);
  }

  void visitWithNumber(Operation *op, double factor, double least) {
    std::optional<double> other = getNumber(op->getOperand(1));
    if (!other)
      return;
    Value source = op->getOperand(0);
    if (isa<arith::MulFOp, arith::DivFOp>(op)) {
      visit(source, isa<arith::MulFOp>(op) ? factor * *other : factor / *other,
            least);
    } else if (isa<arith::MinimumFOp>(op) && factor > 0) {
      visit(source, factor, least);
    } else if (isa<arith::MaximumFOp>(op) && *other * factor <= least &&
               factor > 0) {
      highest = std::max(highest, *other * factor);
      visit(source, factor, least);
    }
  }

  /// Whether only data can say that a summand is a mask.
  bool mayHoldMask(Value value, double factor) const {
    Operation *op = value.getDefiningOp();
    if (isa<arith::ConstantOp>(op) || dependsOn(value, kScore))
      return false;
    auto read = dyn_cast<tensor::ExtractOp>(op);
    return std::abs(factor) >= -kLeastSummand ||
           (read && (dependsOn(value, kQuery) || dependsOn(value, kKey)) &&
            llvm::is_contained(
                added, cast<BlockArgument>(read.getTensor()).getArgNumber() -
                           kCaptures));
  }

  /// A score is rounded only so that a mask absorbs it.
  void skipRounding(Operation *op) {
    auto narrowing = op->getOperand(0).getDefiningOp<arith::TruncFOp>();
    if (!isa<arith::ExtFOp>(op) || !narrowing)
      return;
    Value sum = narrowing.getIn();
    if (sum.getType() == op->getResult(0).getType() &&
        masks.whenKept.contains(sum) && dependsOn(sum, kScore))
      masks.whenKept[op->getResult(0)] = sum;
  }

  /// Adds that `condition` is `wanted`, as several conditions if it has parts.
  void require(Value condition, bool wanted) {
    Operation *op = condition.getDefiningOp();
    if (isa<arith::XOrIOp>(op) && matchPattern(op->getOperand(1), m_One()))
      return require(op->getOperand(0), !wanted);
    if (wanted ? isa<arith::AndIOp>(op) : isa<arith::OrIOp>(op)) {
      require(op->getOperand(0), wanted);
      return require(op->getOperand(1), wanted);
    }
    masks.conditions.push_back(
        wanted ? condition
               : arith::XOrIOp::create(
                     builder, condition,
                     arith::ConstantIntOp::create(builder, 1, 1)));
  }

  Value resolve(Value value) const {
    while (Value simpler = masks.whenKept.lookup(value))
      value = simpler;
    return value;
  }
  Value number(double value) {
    return arith::ConstantOp::create(
        builder, builder.getF32FloatAttr(static_cast<float>(value)));
  }
  Value widen(Value value) {
    return convertScalarToDtype(builder, value.getLoc(), value,
                                builder.getF32Type(), /*isUnsignedCast=*/false);
  }

  Block &score;
  ArrayRef<int64_t> added;
  ImplicitLocOpBuilder builder;
  DenseSet<Value> visited;
  /// Of the numbers that the masks give.
  double highest = -std::numeric_limits<double>::infinity();
  Masks masks;
};

} // namespace

Masks shiplap::findMasks(Block &score, ArrayRef<int64_t> added) {
  return MaskFinder(score, added).run();
}
