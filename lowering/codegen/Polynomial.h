// Polynomial approximations, fitted while compiling so that the source names
// the function and the error allowed instead of a table of coefficients.
#ifndef SHIPLAP_LOWERING_CODEGEN_POLYNOMIAL_H
#define SHIPLAP_LOWERING_CODEGEN_POLYNOMIAL_H

#include "lowering/codegen/Expr.h"

namespace shiplap::emit {

using Real = long double;

/// The polynomial of lowest degree that follows the smooth function `f` on
/// [low, high], at `x`. Before rounding it is off by about `tolerance` times
/// the spacing of x's type at 1/2. `f` is not asked for the ends or the middle.
Expr approximate(Expr x, Real low, Real high, Real tolerance,
                 llvm::function_ref<Real(Real)> f);

} // namespace shiplap::emit

#endif // SHIPLAP_LOWERING_CODEGEN_POLYNOMIAL_H
