// The elementary functions, as straight-line code on f32 and f64 scalars and
// vectors. Each is good to a few units in the last place for every argument,
// and treats zeros, infinities and NaN as C does.
#ifndef SHIPLAP_LOWERING_CODEGEN_MATHFUNCTIONS_H
#define SHIPLAP_LOWERING_CODEGEN_MATHFUNCTIONS_H

#include "lowering/codegen/Expr.h"
#include "lowering/codegen/Target.h"

#include <cmath>
#include <limits>

namespace shiplap::emit {

/// Replaces the ops that the target would call a library for, or run slowly.
void expandMathOps(mlir::Operation *root, const Target &target);

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// The layout of an f32 or an f64.
struct FloatFormat {
  explicit FloatFormat(Expr x)
      : single(x.getWidth() == 32), mantissa(single ? 23 : 52),
        bias(single ? 127 : 1023) {}

  double round(long double x) const {
    return single ? static_cast<float>(x) : static_cast<double>(x);
  }
  double getEpsilon() const { return std::ldexp(1, -mantissa); }
  double getSmallestNormal() const { return std::ldexp(1, 1 - bias); }
  /// Adding this rounds a small number to an integer, which then fills the
  /// sum's low bits.
  double getRounder() const { return std::ldexp(1.5, mantissa); }

  bool single;
  int mantissa, bias;
};

/// The unrounded sum of two floats, for twice the precision.
struct FloatPair {
  Expr high, low;
};
FloatPair addExactly(Expr a, Expr b);
FloatPair multiplyExactly(Expr a, Expr b);

Expr exp(Expr x);
/// The same result for 16 lanes of f32, with one instruction for the scaling.
Expr expWithAvx512(Expr x);
/// exp by way of the GPU's own exp2, for f32.
Expr expOnGpu(Expr x);
Expr tanhOnGpu(Expr x);
Expr exp2(Expr x);
Expr expm1(Expr x);
Expr log(Expr x);
Expr log2(Expr x);
Expr log10(Expr x);
Expr log1p(Expr x);
Expr pow(Expr x, Expr y);
Expr cbrt(Expr x);
Expr sqrt(Expr x);
Expr erf(Expr x);
Expr erfc(Expr x);
Expr sinh(Expr x);
Expr cosh(Expr x);
Expr tanh(Expr x);
Expr asinh(Expr x);
Expr acosh(Expr x);
Expr atanh(Expr x);

/// The sine and the cosine. Huge arguments branch to a loop over a table.
std::pair<Expr, Expr> sinCos(Expr x, const Target &target);
Expr asin(Expr x);
Expr acos(Expr x);
Expr atan2(Expr y, Expr x);

} // namespace shiplap::emit

#endif // SHIPLAP_LOWERING_CODEGEN_MATHFUNCTIONS_H
