// The circular functions and their inverses.
#include "lowering/codegen/MathFunctions.h"
#include "lowering/codegen/Polynomial.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <array>
#include <numbers>

using llvm::APInt;

namespace shiplap::emit {

static constexpr Real kPi = std::numbers::pi_v<Real>;
/// Their sum is pi / 2 to 160 bits.
static constexpr std::array<double, 3> kHalfPi = {
    1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33};

static constexpr int kDigitBits = 24;
/// Enough of 2 / pi for the largest f64 that is nearest a multiple of pi / 2.
static constexpr int kDigits = 50;
/// The table is scaled up by 2 to this power, or its end would underflow.
static constexpr int kTableScale = 500;

/// Terms of kDigitBits bits each that sum to 2 / pi, from Machin's formula.
static llvm::SmallVector<double> getTwoOverPi() {
  constexpr unsigned point = kDigitBits * kDigits + 64, width = 2 * point + 2;
  auto arccot = [](uint64_t n) {
    APInt sum(width, 0), power = APInt::getOneBitSet(width, point).udiv(n);
    for (uint64_t k = 1; !power.isZero(); k += 2, power = power.udiv(n * n))
      sum += k % 4 == 1 ? power.udiv(k) : -power.udiv(k);
    return sum;
  };
  APInt halfPi = arccot(5) * 8 - arccot(239) * 2;
  APInt bits = APInt::getOneBitSet(width, 2 * point).udiv(halfPi);
  llvm::SmallVector<double> terms;
  for (int end = kDigitBits; end <= kDigitBits * kDigits; end += kDigitBits)
    terms.push_back(
        std::ldexp(bits.extractBitsAsZExtValue(kDigitBits, point - end),
                   kTableScale - end));
  return terms;
}

/// Splits a huge x into a count of quarter turns, right modulo 4, and an angle,
/// by summing the fractions of its exact products with the digits of 2 / pi.
static Exprs reduceHugeAngle(Expr x, const Target &target) {
  static const llvm::SmallVector<double> digits = getTwoOverPi();
  mlir::OpBuilder &builder = x.getBuilder();
  mlir::Type f64 = builder.getF64Type();
  Expr table = getTable(builder, "shiplap_two_over_pi", digits, target.isGpu());
  Expr scaled = x.to(f64) * std::ldexp(1, -kTableScale);
  Expr zero = scaled.like(0);
  auto nearest = [](Expr v) { return v.apply<mlir::math::RoundEvenOp>(); };
  Exprs sums = emitFor(
      int64(builder, 0), FloatFormat(x).single ? 10 : kDigits, 1,
      {zero, zero, zero}, [&](Expr i, const Exprs &carried) {
        Expr turns = carried[0];
        FloatPair angle{carried[1], carried[2]};
        Expr digit(builder,
                   mlir::LLVM::LoadOp::create(builder, builder.getUnknownLoc(),
                                              f64, advance(table, f64, i)));
        FloatPair product = multiplyExactly(scaled, digit);
        for (Expr part : {product.high, product.low}) {
          part = fma(nearest(part * 0.25), -4, part);
          FloatPair sum = addExactly(angle.high, part);
          Expr whole = nearest(sum.high);
          turns = turns + whole;
          angle = addExactly(sum.high - whole, sum.low + angle.low);
        }
        return Exprs{turns, angle.high, angle.low};
      });
  Expr angle =
      fma(sums[1], kHalfPi[0], fma(sums[1], kHalfPi[1], sums[2] * kHalfPi[0]));
  return {sums[0].to(x.getElementType()), angle.to(x.getElementType())};
}

std::pair<Expr, Expr> sinCos(Expr x, const Target &target) {
  FloatFormat format(x);
  std::array<double, 3> parts = kHalfPi;
  if (format.single) {
    parts[0] = format.round(kHalfPi[0]);
    parts[1] = format.round(kHalfPi[0] - parts[0]);
    parts[2] = kHalfPi[0] - parts[0] - parts[1] + kHalfPi[1];
  }
  Expr turns = fma(x, 2 / kPi, format.getRounder()) - format.getRounder();
  Expr r = x;
  for (double part : parts)
    r = fma(turns, -part, r);

  Expr huge = abs(x) > (format.single ? 0x1p16 : 0x1p30);
  Exprs reduced = emitIf(
      anyLane(huge),
      [&] {
        Exprs slow = reduceHugeAngle(x, target);
        return Exprs{select(huge, slow[0], turns), select(huge, slow[1], r)};
      },
      [&] { return Exprs{turns, r}; });
  Expr quadrant = (reduced[0] + format.getRounder()).toBits();
  r = reduced[1];

  // The intervals allow for a count of turns that was rounded the wrong way.
  Expr square = r * r;
  Expr sine =
      fma(r * square,
          approximate(square, 0, 0.63L, 0.5,
                      [](Real z) {
                        return (std::sin(std::sqrt(z)) / std::sqrt(z) - 1) / z;
                      }),
          r);
  Expr cosine = fma(square,
                    approximate(square, 0, 0.63L, 0.25,
                                [](Real z) {
                                  Real half = std::sin(std::sqrt(z) / 2);
                                  return -2 * half * half / z;
                                }),
                    1);
  auto turned = [&](Expr count) {
    Expr value = select((count & 1) == 0, sine, cosine);
    return select((count & 2) == 0, value, -value);
  };
  return {select(x == 0, x, turned(quadrant)), turned(quadrant + 1)};
}

/// a * pi - b, with the part of pi that does not fit in a float.
static Expr subtractFromPi(Real a, Expr b) {
  double high = FloatFormat(b).round(a * kPi);
  return high - (b - (a * kPi - high));
}

/// asin(a) up to 1/2, and beyond that half of acos(a).
static Expr asinReduced(Expr a) {
  Expr small = a <= 0.5;
  Expr square = select(small, a * a, fma(a, -0.5, 0.5));
  Expr t = select(small, a, sqrt(square));
  Expr tail = approximate(square, 0, 0.25, 0.5, [](Real z) {
    return (std::asin(std::sqrt(z)) / std::sqrt(z) - 1) / z;
  });
  return fma(t * square, tail, t);
}

Expr asin(Expr x) {
  Expr a = abs(x);
  Expr angle = asinReduced(a);
  return copySign(select(a <= 0.5, angle, subtractFromPi(0.5, 2 * angle)), x);
}

Expr acos(Expr x) {
  Expr a = abs(x);
  Expr angle = asinReduced(a);
  return select(a <= 0.5, subtractFromPi(0.5, copySign(angle, x)),
                select(x < 0, subtractFromPi(1, 2 * angle), 2 * angle));
}

Expr atan2(Expr y, Expr x) {
  Expr across = abs(x), up = abs(y);
  Expr steep = up > across;
  Expr t = select(steep, across, up) / select(steep, up, across);
  // Two zeros or two infinities would give NaN.
  t = select(up == 0, 0, select(up == across, 1, t));
  Expr square = t * t;
  Expr tail = approximate(square, 0, 1, 0.25, [](Real z) {
    return (std::atan(std::sqrt(z)) / std::sqrt(z) - 1) / z;
  });
  Expr angle = fma(t * square, tail, t);
  angle = select(steep, subtractFromPi(0.5, angle), angle);
  angle = select(x.toBits() < 0, subtractFromPi(1, angle), angle);
  return select(isNan(x), x, copySign(angle, y));
}

} // namespace shiplap::emit
