// Says which code stands in for each math op.
#include "lowering/codegen/MathFunctions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/StringMap.h"

using namespace mlir;

namespace shiplap::emit {

/// C's fmod, which is exact: each step takes 20 bits off the quotient.
static Expr remainder(Expr x, Expr y) {
  FloatFormat format(x);
  Expr valid = (abs(x) < kInfinity) & (abs(y) > 0);
  Expr divisor = select(valid, abs(y), 1);
  int64_t mantissa = (int64_t(1) << format.mantissa) - 1;
  Expr digits = select(divisor < format.getSmallestNormal(),
                       divisor * (1 / format.getEpsilon()), divisor)
                    .toBits() &
                mantissa;
  Exprs rest = emitWhile(
      {select(valid, abs(x), 0)},
      [&](const Exprs &carried) { return anyLane(carried[0] >= divisor); },
      [&](const Exprs &carried) {
        Expr r = carried[0];
        Expr beside =
            ((r.toBits() & ~mantissa) | digits).as(r.getElementType());
        Expr multiple = select(r < format.getSmallestNormal(), divisor,
                               max(beside * 0x1p-20, divisor));
        Expr next = fma(-(r / multiple).apply<math::TruncOp>(), multiple, r);
        return Exprs{
            select(r >= divisor, select(next < 0, next + multiple, next), r)};
      });
  return select(valid, copySign(rest[0], x), kNan);
}

/// As in PyTorch, a negative power rounds towards zero.
static Expr powInteger(Expr base, Expr power) {
  Exprs state = emitWhile(
      {base.like(1), base, select(power < 0, power & 1, power)},
      [](const Exprs &carried) { return anyLane(carried[2] != 0); },
      [](const Exprs &carried) {
        Expr product = carried[0], square = carried[1], rest = carried[2];
        return Exprs{select((rest & 1) != 0, product * square, product),
                     square * square, rest >> 1};
      });
  return select((power < 0) & (base != 1) & (base != -1), 0, state[0]);
}

static Expr powFloat(Expr x, Expr y) {
  APFloat power(0.0);
  if (matchPattern(Value(y), m_ConstantFloat(&power))) {
    if (power.isExactlyValue(1))
      return x;
    if (power.isExactlyValue(2))
      return x * x;
    if (power.isExactlyValue(3))
      return x * x * x;
    if (power.isExactlyValue(-1))
      return 1 / x;
  }
  return pow(x, y);
}

/// A maximum or minimum that keeps NaN. LLVM's also orders the two zeros, which
/// on x86 doubles its cost and which PyTorch does not promise.
static Expr keepNan(Expr (*choose)(Expr, Expr), Expr a, Expr b) {
  if (matchPattern(Value(b), m_Constant()))
    std::swap(a, b);
  return select(isNan(a), a, choose(a, b));
}

/// Empty if the op needs no replacing.
static Exprs expand(Operation *op, const Exprs &operands,
                    const Target &target) {
  static const llvm::StringMap<Expr (*)(Expr)> unary = {
      {"math.acos", acos},   {"math.acosh", acosh}, {"math.asin", asin},
      {"math.asinh", asinh}, {"math.atanh", atanh}, {"math.cbrt", cbrt},
      {"math.cosh", cosh},   {"math.erf", erf},     {"math.erfc", erfc},
      {"math.exp", exp},     {"math.exp2", exp2},   {"math.expm1", expm1},
      {"math.log", log},     {"math.log10", log10}, {"math.log1p", log1p},
      {"math.log2", log2},   {"math.sinh", sinh},   {"math.tanh", tanh}};
  Expr x = operands.front(), y = operands.back();
  if (isa<math::IPowIOp>(op))
    return {powInteger(x, y)};
  if (!x.getElementType().isF32() && !x.getElementType().isF64())
    return {};
  if (target.isGpu() && x.getWidth() == 32) {
    if (isa<math::Exp2Op>(op))
      return {};
    if (isa<math::ExpOp>(op))
      return {expOnGpu(x)};
    if (isa<math::TanhOp>(op))
      return {tanhOnGpu(x)};
  }
  if (isa<math::ExpOp>(op) && target.lanes == 16 && x.getLanes() >= 16 &&
      x.getWidth() == 32)
    return {expWithAvx512(x)};
  if (auto *function = unary.lookup(op->getName().getStringRef()))
    return {function(x)};
  if (isa<math::SinOp, math::CosOp, math::TanOp, math::SincosOp>(op)) {
    auto [sine, cosine] = sinCos(x, target);
    if (isa<math::SincosOp>(op))
      return {sine, cosine};
    return {isa<math::TanOp>(op)   ? sine / cosine
            : isa<math::SinOp>(op) ? sine
                                   : cosine};
  }
  if (isa<math::AtanOp>(op))
    return {atan2(x, x.like(1))};
  if (isa<math::Atan2Op>(op))
    return {atan2(x, y)};
  if (isa<math::PowFOp>(op))
    return {powFloat(x, y)};
  if (isa<math::FPowIOp>(op)) {
    Type f64 = x.getBuilder().getF64Type();
    return {powFloat(x.to(f64), y.to(f64)).to(x.getElementType())};
  }
  if (isa<math::RsqrtOp>(op))
    return {1 / sqrt(x)};
  if (isa<math::ClampFOp>(op))
    return {clamp(x, operands[1], y)};
  if (isa<arith::RemFOp>(op))
    return {remainder(x, y)};
  if (!target.isGpu() && isa<arith::MaximumFOp, arith::MinimumFOp>(op))
    return {keepNan(isa<arith::MaximumFOp>(op) ? max : min, x, y)};
  return {};
}

void expandMathOps(Operation *root, const Target &target) {
  SmallVector<Operation *> ops;
  root->walk([&](Operation *op) {
    if (isa<math::MathDialect>(op->getDialect()) ||
        isa<arith::RemFOp, arith::MaximumFOp, arith::MinimumFOp>(op))
      ops.push_back(op);
  });
  for (Operation *op : ops) {
    OpBuilder builder(op);
    Exprs operands;
    for (Value operand : op->getOperands())
      operands.emplace_back(builder, operand);
    Exprs results = expand(op, operands, target);
    if (results.empty())
      continue;
    op->replaceAllUsesWith(SmallVector<Value>(results.begin(), results.end()));
    op->erase();
  }
}

} // namespace shiplap::emit
