// The exponential and the logarithm, for the arguments that softmax gives them.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_EXPONENTIAL_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_EXPONENTIAL_H

#include "lowering/kernels/attention/cpu/library/Vector.h"

#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace shiplap::cpu {

inline constexpr float kLog2E = 1.44269504F, kLn2 = 0.693147181F;

/// 2^x for x up to about 0, to two units in the last place. It is exactly 1 at
/// 0, exactly 0 below -127, and NaN at NaN. Denormals must be flushed. The
/// polynomials are minimax by relative error.
SHIPLAP_INLINE Floats powerOfTwo(Floats x) {
#ifdef __AVX512F__
  // From 0 to 1.
  Floats fraction =
      _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Floats power = fma(fraction, Floats(0.00186713017F), Floats(0.00901702978F));
  power = fma(fraction, power, Floats(0.0557999127F));
  power = fma(fraction, power, Floats(0.240164444F));
  power = fma(fraction, power, Floats(0.693151295F));
  return _mm512_scalef_ps(fma(fraction, power, Floats(1)), x);
#else
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in
  // the low bits.
  constexpr float kShifter = 0x1.8p23F + 127;
  x = max(Floats(-127), x);
  Floats shifted = x + kShifter;
  // From -1/2 to 1/2.
  Floats fraction = x - (shifted - kShifter);
  Floats power = fma(fraction, Floats(0.00132647272F), Floats(0.00967151281F));
  power = fma(fraction, power, Floats(0.0555073374F));
  power = fma(fraction, power, Floats(0.240222421F));
  power = fma(fraction, power, Floats(0.693146978F));
  return fma(fraction, power, Floats(1)) *
         __builtin_bit_cast(Floats, __builtin_bit_cast(Words, shifted) << 23);
#endif
}

/// For a positive normal number, or NaN.
SHIPLAP_INLINE Floats logarithm(Floats x) {
  using Ints = Vector<int32_t, kLanes>;
  constexpr auto kRootOfHalf = __builtin_bit_cast(int32_t, 0.707106781F);
  Ints bits = __builtin_bit_cast(Ints, x);
  Ints exponent = (bits - kRootOfHalf) >> 23;
  Floats mantissa = __builtin_bit_cast(Floats, bits - (exponent << 23));
  // ln m = 2 (s + s^3 / 3 + s^5 / 5 + ...), and |s| < 0.18.
  Floats s = (mantissa - 1) / (mantissa + 1), series = 0;
#pragma unroll
  for (int n = 9; n > 0; n -= 2)
    series = fma(series, s * s, Floats(2.0F / n));
  Floats result =
      fma(__builtin_convertvector(exponent, Floats), Floats(kLn2), s * series);
  return x > 0 ? result : x;
}

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_EXPONENTIAL_H
