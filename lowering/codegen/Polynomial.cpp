#include "lowering/codegen/Polynomial.h"

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

using namespace shiplap;
using namespace shiplap::emit;

static_assert(std::numeric_limits<Real>::digits >= 64,
              "fitting f64 polynomials takes more than f64");

static constexpr int kNodes = 48;
using Coefficients = std::array<Real, kNodes>;

/// The Chebyshev series of `f` on [-1, 1]. Cut short, it is close to the best
/// polynomial of its degree.
static Coefficients getChebyshevSeries(llvm::function_ref<Real(Real)> f) {
  static const auto cosines = [] {
    std::array<Real, 4 * kNodes> table;
    for (int i = 0; i < 4 * kNodes; ++i)
      table[i] = std::cos(std::numbers::pi_v<Real> * i / (2 * kNodes));
    return table;
  }();
  Coefficients series{};
  for (int node = 1; node < 2 * kNodes; node += 2) {
    Real weighted = f(cosines[node]) * 2 / kNodes;
    for (int k = 0; k < kNodes; ++k)
      series[k] += weighted * cosines[k * node % (4 * kNodes)];
  }
  series[0] /= 2;
  return series;
}

Expr emit::approximate(Expr x, Real low, Real high, Real tolerance,
                       llvm::function_ref<Real(Real)> f) {
  Real middle = (low + high) / 2, radius = (high - low) / 2;
  Coefficients series =
      getChebyshevSeries([&](Real t) { return f(middle + radius * t); });
  Real allowed = std::ldexp(tolerance, x.getWidth() == 32 ? -24 : -53);
  int degree = kNodes - 1;
  while (degree > 1 && std::abs(series[degree]) < allowed)
    --degree;

  // Powers of x would cancel on an interval far from zero.
  Real origin = low > 0 ? static_cast<float>(middle) : 0;
  Real shift = (origin - middle) / radius;
  Coefficients powers{}, previous{}, current{1};
  for (int k = 0; k <= degree; ++k) {
    Coefficients next{};
    for (int i = 0; i <= degree; ++i) {
      powers[i] += series[k] * current[i];
      Real product = shift * current[i] + (i ? current[i - 1] / radius : 0);
      next[i] = k ? 2 * product - previous[i] : product;
    }
    previous = std::exchange(current, next);
  }

  if (origin != 0)
    x = x - origin;
  Expr sum = x.like(powers[degree]);
  for (int i = degree - 1; i >= 0; --i)
    sum = fma(sum, x, powers[i]);
  return sum;
}
