#include "runtime/cpu/Halves.h"

#include <bit>
#include <immintrin.h>

using namespace shiplap::runtime;

__attribute__((target("avx2,f16c"))) static void
widenRow(bool isBf16, const uint16_t *from, float *to, int64_t count) {
  int64_t i = 0;
  if (isBf16) {
    for (; i < count; ++i)
      to[i] = std::bit_cast<float>(uint32_t(from[i]) << 16);
    return;
  }
  for (; i + 8 <= count; i += 8)
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(
                                 reinterpret_cast<const __m128i *>(from + i))));
  for (; i < count; ++i)
    to[i] = _cvtsh_ss(from[i]);
}

__attribute__((target("avx2,f16c"))) static void
narrowRow(bool isBf16, const float *from, uint16_t *to, int64_t count) {
  int64_t i = 0;
  if (isBf16) {
    for (; i < count; ++i) {
      auto bits = std::bit_cast<uint32_t>(from[i]);
      uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
      // Rounding could carry a NaN over into infinity or zero.
      to[i] =
          ((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : rounded) >> 16;
    }
    return;
  }
  for (; i + 8 <= count; i += 8)
    _mm_storeu_si128(
        reinterpret_cast<__m128i *>(to + i),
        _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  for (; i < count; ++i)
    to[i] = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
}

void cpu::widen(shiplap_dtype dtype, const uint16_t *from, float *to,
                int64_t count) {
  widenRow(dtype == SHIPLAP_BF16, from, to, count);
}

void cpu::narrow(shiplap_dtype dtype, const float *from, uint16_t *to,
                 int64_t count) {
  narrowRow(dtype == SHIPLAP_BF16, from, to, count);
}
