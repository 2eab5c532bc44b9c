// Exponentials, logarithms and the functions that are built on them.
#include "lowering/codegen/MathFunctions.h"
#include "lowering/codegen/Polynomial.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

namespace shiplap::emit {

static constexpr Real kLn2 = std::numbers::ln2_v<Real>;
static constexpr Real kLog2E = std::numbers::log2e_v<Real>;
static constexpr Real kLog10E = std::numbers::log10e_v<Real>;
/// What rounding ln 2 to f64 leaves out, to more bits than Real has.
static constexpr double kLn2Rest = 2.3190468138462996e-17;

FloatPair addExactly(Expr a, Expr b) {
  Expr sum = a + b;
  Expr fromB = sum - a;
  return {sum, (a - (sum - fromB)) + (b - fromB)};
}

FloatPair multiplyExactly(Expr a, Expr b) {
  Expr product = a * b;
  return {product, fma(a, b, -product)};
}

Expr sqrt(Expr x) { return x.apply<mlir::math::SqrtOp>(); }

namespace {

/// e^x as 2^n (1 + fraction).
struct Exponential {
  /// n, shifted to where a float keeps its exponent.
  Expr exponent;
  Expr fraction;
  Expr n;
};

/// x as 2^exponent (1 + fraction), with 1 + fraction within sqrt(2) of 1.
struct Logarithm {
  Expr exponent, fraction;
};

} // namespace

/// e^r - 1, for |r| up to half of ln 2.
static Expr expm1Reduced(Expr r) {
  Expr tail = approximate(r, -0.3466L, 0.3466L, 2,
                          [](Real t) { return (std::expm1(t) - t) / (t * t); });
  return fma(r * r, tail, r);
}

static Exponential splitExponential(Expr x, std::optional<Expr> low = {}) {
  FloatFormat format(x);
  Expr shifted = fma(x, kLog2E, format.getRounder());
  Expr n = shifted - format.getRounder();
  double ln2 = format.round(kLn2);
  Expr r = fma(n, format.single ? ln2 - kLn2 : -kLn2Rest, fma(n, -ln2, x));
  return {shifted.toBits() << format.mantissa, expm1Reduced(low ? r + *low : r),
          n};
}

/// 2^n, for a shifted n that gives a normal number.
static Expr powerOfTwo(Expr exponent, Expr like) {
  return (exponent + like.like(1).toBits()).as(like.getElementType());
}

/// The n at which 2^n (1 + fraction) rounds to zero whatever the fraction.
static int getUnderflow(FloatFormat format) {
  return -format.bias - format.mantissa - 1;
}

/// Scales in two steps, to reach subnormal numbers and infinity. At the lowest
/// n the second factor is zero itself, which spares Intel's cores the microcode
/// that an underflow takes: masked scores make that case common.
static Expr joinExponential(Exponential e) {
  FloatFormat format(e.fraction);
  int64_t unit = int64_t(1) << format.mantissa;
  Expr first = clamp(e.exponent, -(format.mantissa + 1) * unit, unit);
  Expr scale = powerOfTwo(first, e.fraction);
  return fma(e.fraction, scale, scale) *
         powerOfTwo(e.exponent - first, e.fraction);
}

static Expr clampForExp(Expr x) {
  FloatFormat format(x);
  return clamp(x, getUnderflow(format) * kLn2, (format.bias + 1.25) * kLn2);
}

Expr exp(Expr x) { return joinExponential(splitExponential(clampForExp(x))); }

/// mantissa * 2^n, in one instruction for each register.
static Expr scaleWithAvx512(Expr mantissa, Expr n) {
  if (mantissa.getLanes() > 16)
    return joinLanes(scaleWithAvx512(getHalf(mantissa, 0), getHalf(n, 0)),
                     scaleWithAvx512(getHalf(mantissa, 1), getHalf(n, 1)));
  mlir::OpBuilder &builder = n.getBuilder();
  constexpr int kCurrentRounding = 4;
  auto scaled = mlir::LLVM::CallIntrinsicOp::create(
      builder, builder.getUnknownLoc(), n.getType(),
      builder.getStringAttr("llvm.x86.avx512.mask.scalef.ps.512"),
      {mantissa, n, mantissa, constant(builder, builder.getI16Type(), -1),
       constant(builder, builder.getI32Type(), kCurrentRounding)});
  return {builder, scaled.getResult(0)};
}

Expr expWithAvx512(Expr x) {
  Exponential e = splitExponential(clampForExp(x));
  // Scaling a zero spares an underflow, as above.
  return scaleWithAvx512(
      select(e.n == getUnderflow(FloatFormat(x)), 0, e.fraction + 1), e.n);
}

Expr expOnGpu(Expr x) {
  x = clampForExp(x);
  auto [power, error] = multiplyExactly(x, kLog2E);
  error = fma(x, kLog2E - static_cast<float>(kLog2E), error);
  return power.apply<mlir::math::Exp2Op>() * fma(error, kLn2, 1);
}

/// Near zero the exponential would cancel, and the Taylor series takes over.
Expr tanhOnGpu(Expr x) {
  constexpr double kSeriesBelow = 0.25;
  Expr a = abs(x), square = x * x;
  Expr far = 1 - 2 / ((a * (2 * kLog2E)).apply<mlir::math::Exp2Op>() + 1);
  Expr series = fma(square, 62.0 / 2835, -17.0 / 315);
  series = fma(square, fma(square, series, 2.0 / 15), -1.0 / 3);
  return select(a < kSeriesBelow, fma(x * square, series, x), copySign(far, x));
}

Expr exp2(Expr x) {
  FloatFormat format(x);
  x = clamp(x, getUnderflow(format), format.bias + 1);
  Expr shifted = x + format.getRounder();
  Expr r = x - (shifted - format.getRounder());
  Expr slope = approximate(r, -0.5, 0.5, 0.5,
                           [](Real t) { return std::expm1(t * kLn2) / t; });
  return joinExponential({shifted.toBits() << format.mantissa, r * slope});
}

Expr expm1(Expr x) {
  FloatFormat format(x);
  Exponential e = splitExponential(max(-40, clampForExp(x)));
  // Halved, so that the largest finite results do not overflow on the way.
  Expr half = powerOfTwo(e.exponent - (int64_t(1) << format.mantissa), x);
  return select(abs(x) < format.getEpsilon() / 4, x,
                2 * fma(half, e.fraction, half - 0.5));
}

static Logarithm splitLogarithm(Expr x) {
  FloatFormat format(x);
  mlir::Type type = x.getElementType();
  Expr subnormal = x < format.getSmallestNormal();
  Expr bits = select(subnormal, x * (1 / format.getEpsilon()), x).toBits();
  Expr exponent =
      (bits - x.like(std::numbers::sqrt2 / 2).toBits()) >> format.mantissa;
  Expr mantissa = (bits - (exponent << format.mantissa)).as(type);
  Expr count = exponent.to(x.getBuilder().getI32Type()).to(type);
  return {select(subnormal, count - format.mantissa, count), mantissa - 1};
}

/// ln(1 + f), for the fraction of a Logarithm.
static Expr log1pReduced(Expr f) {
  Expr tail = approximate(f, -0.293L, 0.4143L, 0.5,
                          [](Real t) { return (std::log1p(t) - t) / (t * t); });
  return fma(f * f, tail, f);
}

/// Puts in the logarithms of zero, infinity, NaN and negative numbers.
static Expr finishLogarithm(Expr x, Expr ordinary) {
  Expr edge = select(x == 0, -kInfinity, select(x < 0, kNan, x));
  return select((x > 0) & (x < kInfinity), ordinary, edge);
}

Expr log(Expr x) {
  auto [exponent, fraction] = splitLogarithm(x);
  return finishLogarithm(x, fma(exponent, kLn2, log1pReduced(fraction)));
}

Expr log2(Expr x) {
  auto [exponent, fraction] = splitLogarithm(x);
  return finishLogarithm(x, fma(log1pReduced(fraction), kLog2E, exponent));
}

Expr log1p(Expr x) {
  Expr sum = x + 1;
  auto [exponent, fraction] = splitLogarithm(sum);
  Expr lost = (x - (sum - 1)) / sum;
  Expr ordinary = fma(exponent, kLn2, log1pReduced(fraction) + lost);
  return select(sum == 1, x, finishLogarithm(sum, ordinary));
}

/// ln x to about 64 bits, for a positive and finite f64. With s = f / (2 + f),
/// ln(1 + f) = 2 s + 2 s^3 / 3 + 2 s^5 / 5 + ...
static FloatPair logPrecisely(Expr x) {
  auto [exponent, f] = splitLogarithm(x);
  FloatPair divisor = addExactly(f, 2);
  Expr s = f / divisor.high;
  Expr sLow = fma(-s, divisor.low, fma(-s, divisor.high, f)) / divisor.high;
  FloatPair square = multiplyExactly(s, s);
  FloatPair cube = multiplyExactly(square.high, s);
  cube.low = fma(square.low, s, fma(3 * square.high, sLow, cube.low));
  Expr tail = approximate(square.high, 0, 0.0295L, 0.05L, [](Real z) {
    Real sum = 0;
    for (int k = 35; k >= 5; k -= 2)
      sum = sum * z + Real(2) / k;
    return sum;
  });
  constexpr double twoThirds = 2.0 / 3;
  FloatPair factor = addExactly(square.high * tail, twoThirds);
  factor.low = fma(2 * s * sLow, tail, factor.low + (Real(2) / 3 - twoThirds));
  FloatPair series = multiplyExactly(cube.high, factor.high);
  series.low =
      fma(cube.low, factor.high, fma(cube.high, factor.low, series.low));

  FloatPair whole = multiplyExactly(exponent, kLn2);
  FloatPair first = addExactly(whole.high, 2 * s);
  FloatPair second = addExactly(first.high, series.high);
  Expr low = fma(exponent, kLn2Rest, whole.low) + fma(sLow, 2, series.low);
  return addExactly(second.high, low + (first.low + second.low));
}

Expr log10(Expr x) {
  // The extra precision makes powers of ten come out exact.
  if (FloatFormat(x).single)
    return (log(x.to(x.getBuilder().getF64Type())) * kLog10E)
        .to(x.getElementType());
  auto [high, low] = logPrecisely(x);
  Expr rest = fma(high, kLog10E - static_cast<double>(kLog10E), low * kLog10E);
  return finishLogarithm(x, fma(high, kLog10E, rest));
}

Expr pow(Expr x, Expr y) {
  Expr base = abs(x), magnitude;
  if (FloatFormat(x).single) {
    mlir::Type f64 = x.getBuilder().getF64Type();
    magnitude = exp(log(base.to(f64)) * y.to(f64)).to(x.getElementType());
  } else {
    FloatPair logarithm = logPrecisely(base);
    auto [high, low] =
        multiplyExactly(finishLogarithm(base, logarithm.high), y);
    Expr clamped = clampForExp(high);
    magnitude = joinExponential(splitExponential(
        clamped, select(clamped == high, fma(logarithm.low, y, low), 0)));
  }
  auto isWhole = [](Expr v) { return v.apply<mlir::math::TruncOp>() == v; };
  Expr result = select(base == 1, 1, magnitude);
  result = select(isWhole(y) & ~isWhole(y * 0.5), copySign(result, x), result);
  result = select((x < 0) & (x > -kInfinity) & ~isWhole(y), kNan, result);
  return select(y == 0, 1, result);
}

Expr cbrt(Expr x) {
  Expr a = abs(x);
  Expr guess = exp(log(a) * (1.0 / 3));
  Expr root = fma(a / (guess * guess) - guess, 1.0 / 3, guess);
  return select((a > 0) & (a < kInfinity), copySign(root, x), x);
}

Expr erf(Expr x) {
  // From here on erf rounds to 1.
  Real limit = FloatFormat(x).single ? 3.95L : 5.95L;
  Expr a = min(limit, abs(x));
  Expr near = approximate(a * a, 0, 1, 0.5, [](Real z) {
    return std::erf(std::sqrt(z)) / std::sqrt(z) - 1;
  });
  Exponential rest = splitExponential(approximate(
      a, 1, limit, 4, [](Real t) { return std::log(std::erfc(t)); }));
  Expr scale = powerOfTwo(rest.exponent, x);
  Expr far = fma(-scale, rest.fraction, 1 - scale);
  return copySign(select(a < 1, fma(a, near, a), far), x);
}

Expr erfc(Expr x) {
  // (1 + 2a) exp(a^2) erfc(a) hardly varies, least of all in (a - 3) / (a + 3).
  Real limit = FloatFormat(x).single ? 10.25L : 27.5L;
  Expr a = min(limit, abs(x));
  Expr scaled = approximate(
      (a - 3) / (a + 3), -1, (limit - 3) / (limit + 3), 0.25, [](Real t) {
        Real v = 3 * (1 + t) / (1 - t), square = v * v;
        Real growth = std::exp(square) * (1 + std::fma(v, v, -square));
        return (1 + 2 * v) * growth * std::erfc(v) - 1;
      });
  auto [square, error] = multiplyExactly(a, a);
  Expr factor = (scaled + 1) / fma(a, 2, 1);
  Expr tail = fma(-error, factor, factor) * exp(-square);
  return select(x < 0, 2 - tail, tail);
}

Expr tanh(Expr x) {
  Expr a = min(20, abs(x));
  Exponential e = splitExponential(a + a);
  Expr scale = powerOfTwo(e.exponent, x);
  Expr growth = fma(scale, e.fraction, scale - 1);
  return copySign(growth / (growth + 2), x);
}

/// Beyond this, e^-x is lost beside e^x.
static constexpr double kOneSided = 20;

Expr sinh(Expr x) {
  Expr a = abs(x);
  Expr large = a > kOneSided;
  Expr e = expm1(select(large, a * 0.5, a));
  Expr root = e + 1;
  return copySign(select(large, root * 0.5 * root, (e + e / root) * 0.5), x);
}

Expr cosh(Expr x) {
  Expr a = abs(x);
  Expr large = a > kOneSided;
  Expr e = exp(select(large, a * 0.5, a));
  return select(large, e * 0.5 * e, fma(e, 0.5, 0.5 / e));
}

/// Beyond this, 1 is lost beside x^2.
static constexpr double kHuge = 0x1p28;

Expr asinh(Expr x) {
  Expr a = abs(x);
  Expr huge = a > kHuge;
  Expr result = log1p(select(huge, a, fma(a, a / (1 + sqrt(fma(a, a, 1))), a)));
  return copySign(select(huge, result + kLn2, result), x);
}

Expr acosh(Expr x) {
  Expr t = x - 1;
  Expr huge = x > kHuge;
  Expr result = log1p(select(huge, x, t + sqrt(fma(t, t, t + t))));
  return select(x < 1, kNan, select(huge, result + kLn2, result));
}

Expr atanh(Expr x) {
  Expr a = abs(x);
  return copySign(log1p((a + a) / (1 - a)) * 0.5, x);
}

} // namespace shiplap::emit
