#include "passes/attention/Passes.h"
#include "passes/attention/Regions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

#include <numbers>

namespace shiplap {
#define GEN_PASS_DEF_DIFFERENTIATEATTENTION
#include "passes/attention/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using Predicate = arith::CmpFPredicate;

namespace {

/// A float in the region being built, so that rules read as formulas.
struct Real {
  ImplicitLocOpBuilder *builder;
  Value value;

  template <typename Op, typename... Others>
  Real apply(Others... others) const {
    return {builder, Op::create(*builder, value, like(others).value...)};
  }
  /// A constant, or another float, in the type of this one.
  Real like(double constant) const {
    return {builder,
            arith::ConstantOp::create(
                *builder, builder->getFloatAttr(value.getType(), constant))};
  }
  Real like(Real other) const { return other.as(value.getType()); }
  Real as(Type type) const {
    unsigned from = value.getType().getIntOrFloatBitWidth();
    if (from == type.getIntOrFloatBitWidth())
      return *this;
    if (from < type.getIntOrFloatBitWidth())
      return {builder, arith::ExtFOp::create(*builder, type, value)};
    return {builder, arith::TruncFOp::create(*builder, type, value)};
  }
  Value is(Predicate predicate, auto other) const {
    return arith::CmpFOp::create(*builder, predicate, value, like(other).value);
  }
  /// This where `condition` holds, and `other` elsewhere.
  Real where(Value condition, auto other) const {
    return {builder, arith::SelectOp::create(*builder, condition, value,
                                             like(other).value)};
  }
  Real unless(Value condition) const { return like(0).where(condition, *this); }

  Real operator-() const { return apply<arith::NegFOp>(); }
  Real operator+(auto other) const { return apply<arith::AddFOp>(other); }
  Real operator-(auto other) const { return apply<arith::SubFOp>(other); }
  Real operator*(auto other) const { return apply<arith::MulFOp>(other); }
  Real operator/(auto other) const { return apply<arith::DivFOp>(other); }
};

} // namespace

static bool isFloat(Value value) { return isa<FloatType>(value.getType()); }

/// Ops whose slope is zero wherever it exists.
static bool isStep(Operation *op) {
  return isa<math::FloorOp, math::CeilOp, math::RoundOp, math::RoundEvenOp,
             math::TruncOp>(op);
}

/// The operands to which an op passes gradients.
static MutableArrayRef<OpOperand> getVaryingOperands(Operation *op) {
  if (isStep(op))
    return {};
  return op->getOpOperands().drop_front(isa<lap::DetachOp>(op) ? 1 : 0);
}

/// Ops whose slope can be infinite, or NaN, at finite operands.
static bool isSteep(Operation *op) {
  if (isa<arith::DivFOp>(op))
    return !matchPattern(op->getOperand(1), m_Constant());
  return isa<math::ExpOp, math::Exp2Op, math::ExpM1Op, math::LogOp,
             math::Log2Op, math::Log10Op, math::Log1pOp, math::SqrtOp,
             math::RsqrtOp, math::CbrtOp, math::PowFOp, math::FPowIOp,
             math::SinhOp, math::CoshOp, math::AsinOp, math::AcosOp,
             math::AcoshOp, math::AtanhOp, math::Atan2Op>(op);
}

/// Ops that pass the gradient on, or do not, without multiplying it.
static bool isSwitch(Operation *op) {
  return isa<arith::SelectOp, arith::MaximumFOp, arith::MinimumFOp,
             arith::MaxNumFOp, arith::MinNumFOp, math::ClampFOp>(op);
}

/// The gradient of `x`, given the gradient `g` of `y = op(x)`.
static std::optional<Real> pullUnary(Operation *op, Real g, Real x, Real y) {
  using namespace std::numbers;
  if (isa<arith::ExtFOp, arith::TruncFOp>(op))
    return g;
  if (isa<arith::NegFOp>(op))
    return -g;
  if (isa<math::AbsFOp>(op))
    return g.where(x.is(Predicate::OGT, 0),
                   (-g).where(x.is(Predicate::OLT, 0), 0));
  if (isa<math::ExpOp>(op))
    return g * y;
  if (isa<math::Exp2Op>(op))
    return g * y * ln2;
  if (isa<math::ExpM1Op>(op))
    return g * (y + 1);
  if (isa<math::LogOp>(op))
    return g / x;
  if (isa<math::Log2Op>(op))
    return g / (x * ln2);
  if (isa<math::Log10Op>(op))
    return g / (x * ln10);
  if (isa<math::Log1pOp>(op))
    return g / (x + 1);
  if (isa<math::SqrtOp>(op))
    return g / (y * 2);
  if (isa<math::RsqrtOp>(op))
    return g * (y * y * y * -0.5);
  if (isa<math::CbrtOp>(op))
    return g / (y * y * 3);
  if (isa<math::SinOp>(op))
    return g * x.apply<math::CosOp>();
  if (isa<math::CosOp>(op))
    return -g * x.apply<math::SinOp>();
  if (isa<math::TanOp>(op))
    return g * (y * y + 1);
  if (isa<math::SinhOp>(op))
    return g * x.apply<math::CoshOp>();
  if (isa<math::CoshOp>(op))
    return g * x.apply<math::SinhOp>();
  if (isa<math::TanhOp>(op))
    return g * (y.like(1) - y * y);
  if (isa<math::AsinOp>(op))
    return g * (x.like(1) - x * x).apply<math::RsqrtOp>();
  if (isa<math::AcosOp>(op))
    return -g * (x.like(1) - x * x).apply<math::RsqrtOp>();
  if (isa<math::AtanOp>(op))
    return g / (x * x + 1);
  if (isa<math::AsinhOp>(op))
    return g * (x * x + 1).apply<math::RsqrtOp>();
  if (isa<math::AcoshOp>(op))
    return g * (x * x - 1).apply<math::RsqrtOp>();
  if (isa<math::AtanhOp>(op))
    return g / (x.like(1) - x * x);
  if (isa<math::ErfOp, math::ErfcOp>(op))
    return g * (-(x * x)).apply<math::ExpOp>() *
           (isa<math::ErfOp>(op) ? 2 * inv_sqrtpi : -2 * inv_sqrtpi);
  return std::nullopt;
}

/// The gradient of `a` if `first`, else of `b`, where `y = op(a, b)`.
static std::optional<Real> pullBinary(Operation *op, bool first, Real g, Real a,
                                      Real b, Real y) {
  Real own = first ? a : b, other = first ? b : a;
  if (isa<arith::AddFOp>(op))
    return g;
  if (isa<arith::SubFOp>(op))
    return first ? g : -g;
  if (isa<arith::MulFOp>(op))
    return g * other;
  if (isa<arith::DivFOp>(op))
    return first ? g / b : -g * (y / b);
  if (isa<arith::RemFOp>(op))
    return first ? g : -g * (a / b).apply<math::TruncOp>();
  if (isa<arith::MaximumFOp, arith::MinimumFOp>(op)) {
    Predicate loses =
        isa<arith::MaximumFOp>(op) ? Predicate::OLT : Predicate::OGT;
    return (g * 0.5)
        .where(a.is(Predicate::OEQ, b), g)
        .unless(own.is(loses, other));
  }
  if (isa<arith::MaxNumFOp, arith::MinNumFOp>(op)) {
    Predicate wins =
        isa<arith::MaxNumFOp>(op) ? Predicate::OGE : Predicate::OLE;
    Value toFirst = arith::OrIOp::create(*g.builder, a.is(wins, b),
                                         b.is(Predicate::UNO, b));
    return first ? g.where(toFirst, 0) : g.unless(toFirst);
  }
  if (isa<math::PowFOp>(op) && first)
    return (g * (b * a.apply<math::PowFOp>(b - 1)))
        .unless(b.is(Predicate::OEQ, 0));
  if (isa<math::PowFOp>(op))
    return (g * (y * a.apply<math::LogOp>()))
        .unless(arith::AndIOp::create(*g.builder, a.is(Predicate::OEQ, 0),
                                      b.is(Predicate::OGE, 0)));
  if (isa<math::Atan2Op>(op)) {
    Real norm = a * a + b * b;
    return (g * (first ? b : -a) / norm).unless(norm.is(Predicate::OEQ, 0));
  }
  if (isa<math::CopySignOp>(op) && first)
    return g.where(a.is(Predicate::OEQ, y), -g).unless(a.is(Predicate::OEQ, 0));
  if (isa<math::CopySignOp>(op))
    return g.like(0);
  return std::nullopt;
}

namespace {

/// Appends the reverse sweep to a block that holds the forward one.
class ReverseSweep {
public:
  ReverseSweep(Location loc, Block *block)
      : builder(ImplicitLocOpBuilder::atBlockEnd(loc, block)) {}

  /// Returns the gradient of `score`, given `gradient` for `result`.
  FailureOr<Value> run(Value score, ArrayRef<Value> learned, Value result,
                       Value gradient) {
    SmallVector<Operation *> forward(
        llvm::make_pointer_range(*builder.getBlock()));
    active.insert(score);
    active.insert_range(learned);
    for (Operation *op : forward)
      if (llvm::any_of(getVaryingOperands(op), [&](OpOperand &operand) {
            return active.contains(operand.get());
          }))
        active.insert_range(llvm::make_filter_range(op->getResults(), isFloat));

    if (active.contains(result))
      gradients[result] = gradient;
    for (Operation *op : llvm::reverse(forward))
      for (OpResult output : op->getResults())
        if (gradients.contains(output) && failed(pullBack(output)))
          return failure();
    if (Value total = gradients.lookup(score))
      return total;
    return read(score).like(0).value;
  }

private:
  /// `value` in the type that its gradient has.
  Real read(Value value) {
    Real real = {&builder, value};
    return value.getType().isF64() ? real : real.as(builder.getF32Type());
  }

  std::optional<Real> pull(OpResult output, unsigned operand, Real g) {
    Operation *op = output.getOwner();
    auto in = [&](unsigned position) { return read(op->getOperand(position)); };
    if (isa<lap::DetachOp>(op))
      return g;
    if (isa<arith::SelectOp>(op))
      return operand == 1 ? g.where(op->getOperand(0), 0)
                          : g.unless(op->getOperand(0));
    if (isa<math::FmaOp>(op))
      return operand == 2 ? g : g * in(1 - operand);
    if (isa<math::ClampFOp>(op)) {
      Value below = in(0).is(Predicate::OLT, in(1));
      Value above = in(0).is(Predicate::OGT, in(2));
      return operand == 0 ? g.unless(below).unless(above)
                          : g.where(operand == 1 ? below : above, 0);
    }
    if (isa<math::SincosOp>(op))
      return output.getResultNumber() == 0 ? g * read(op->getResult(1))
                                           : -g * read(op->getResult(0));
    if (isa<math::FPowIOp>(op)) {
      Value power = op->getOperand(1);
      Value one = arith::ConstantIntOp::create(builder, power.getType(), 1);
      Real lower = {&builder, math::FPowIOp::create(
                                  builder, in(0).value,
                                  arith::SubIOp::create(builder, power, one))};
      Real n = {&builder,
                arith::SIToFPOp::create(builder, g.value.getType(), power)};
      return (g * (n * lower)).unless(n.is(Predicate::OEQ, 0));
    }
    if (!llvm::all_of(op->getOperands(), isFloat))
      return std::nullopt;
    if (op->getNumOperands() == 1)
      return pullUnary(op, g, in(0), read(output));
    if (op->getNumOperands() == 2)
      return pullBinary(op, operand == 0, g, in(0), in(1), read(output));
    return std::nullopt;
  }

  LogicalResult pullBack(OpResult output) {
    Operation *op = output.getOwner();
    builder.setLoc(op->getLoc());
    Real g = {&builder, gradients[output]};
    if (auto extract = dyn_cast<tensor::ExtractOp>(op)) {
      lap::AccumulateOp::create(builder, g.as(builder.getF32Type()).value,
                                extract.getTensor(), extract.getIndices());
      return success();
    }
    bool mayBeOff = switched.contains(output);
    bool multiplies =
        !isSwitch(op) &&
        !isa<arith::AddFOp, arith::SubFOp, arith::NegFOp, arith::ExtFOp,
             arith::TruncFOp, math::AbsFOp, lap::DetachOp>(op);
    for (OpOperand &operand : getVaryingOperands(op)) {
      if (!active.contains(operand.get()))
        continue;
      std::optional<Real> share = pull(output, operand.getOperandNumber(), g);
      if (!share)
        return op->emitOpError("has no derivative, and a gradient of the score "
                               "function passes through it");
      // Zero times an infinite slope is taken to be zero. The check is left out
      // where neither is likely, which covers the common score functions.
      if (isSteep(op) || (mayBeOff && multiplies))
        share = share->unless(g.is(Predicate::OEQ, 0));
      if (mayBeOff || isSwitch(op))
        switched.insert(operand.get());
      Real added = read(operand.get()).like(*share);
      Value &total = gradients[operand.get()];
      total = total ? (Real{&builder, total} + added).value : added.value;
    }
    return success();
  }

  ImplicitLocOpBuilder builder;
  /// What the score or a learned capture flows into.
  DenseSet<Value> active;
  /// Values whose gradient came through a switch, so may be exactly zero.
  DenseSet<Value> switched;
  DenseMap<Value, Value> gradients;
};

} // namespace

static LogicalResult differentiate(lap::AttentionBackwardOp op) {
  Block &score = op.getScore().front();
  Block *block = addFunctionBlock(op, op.getDerivative(), 2, 4);
  IRMapping mapping;
  mapping.map(score.getArguments(), block->getArguments().drop_front());
  auto builder = OpBuilder::atBlockEnd(block);
  for (Operation &inner : score.without_terminator())
    builder.clone(inner, mapping);

  auto captures = block->getArguments().take_back(op.getCaptures().size());
  SmallVector<Value> learned;
  for (int64_t position : op.getLearned())
    learned.push_back(captures[position]);
  FailureOr<Value> gradient =
      ReverseSweep(op.getLoc(), block)
          .run(block->getArgument(1), learned,
               mapping.lookup(getYielded(op.getScore())),
               block->getArgument(0));
  if (failed(gradient))
    return failure();
  lap::YieldOp::create(builder, op.getLoc(), *gradient);
  cleanUpRegions(op);
  return success();
}

static void removeDetaches(Operation *op) {
  bool hasChanged = false;
  op->walk([&](lap::DetachOp detach) {
    detach.replaceAllUsesWith(detach.getValue());
    detach.erase();
    hasChanged = true;
  });
  if (hasChanged)
    cleanUpRegions(op);
}

namespace {
struct DifferentiateAttention
    : shiplap::impl::DifferentiateAttentionBase<DifferentiateAttention> {
  void runOnOperation() override {
    for (auto op : getOperation().getOps<lap::AttentionBackwardOp>())
      if (!op.getScore().empty() && op.getDerivative().empty() &&
          failed(differentiate(op)))
        return signalPassFailure();
    for (auto op : getOperation().getOps<lap::AttentionOpInterface>())
      removeDetaches(op);
  }
};
} // namespace
