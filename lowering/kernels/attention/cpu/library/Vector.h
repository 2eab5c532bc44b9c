// Vectors of as many floats as a register holds.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_VECTOR_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_VECTOR_H

#include <stdint.h>

#define SHIPLAP_INLINE [[gnu::always_inline]] inline

namespace shiplap::cpu {

#ifdef __AVX512F__
inline constexpr int kLanes = 16;
#else
inline constexpr int kLanes = 8;
#endif
inline constexpr float kInfinity = __builtin_inff();

template <typename T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
using Floats = Vector<float, kLanes>;
using Words = Vector<uint32_t, kLanes>;

template <typename T>
SHIPLAP_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

/// If either is NaN, this gives `b`.
template <typename T>
SHIPLAP_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <typename V>
SHIPLAP_INLINE V fma(V a, V b, V c) {
  return __builtin_elementwise_fma(a, b, c);
}

template <typename V = Floats>
SHIPLAP_INLINE V load(const void *address) {
  V value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <typename V>
SHIPLAP_INLINE void store(void *address, V value) {
  __builtin_memcpy(address, &value, sizeof value);
}

using LaneMask = Vector<bool, kLanes>;

SHIPLAP_INLINE LaneMask toMask(uint32_t bits) {
  using Bits = unsigned _BitInt(kLanes);
  return __builtin_bit_cast(LaneMask, Bits(bits));
}

/// Takes lane i from `a` if bit i of `bits` is set, and otherwise from `b`.
SHIPLAP_INLINE Floats choose(uint32_t bits, Floats a, Floats b) {
  return toMask(bits) ? a : b;
}

/// Whether a comparison holds in some lane.
SHIPLAP_INLINE bool any(Vector<int32_t, kLanes> holds) {
  return __builtin_reduce_or(__builtin_convertvector(holds, LaneMask));
}

template <int N = kLanes>
SHIPLAP_INLINE float sumLanes(Vector<float, N> value) {
  if constexpr (N == 2)
    return value.x + value.y;
  else
    return sumLanes<N / 2>(value.lo + value.hi);
}

/// Lane i of the result combines all the lanes of `rows[i]`, which are lost.
template <typename Combine>
SHIPLAP_INLINE Floats reduceRows(Floats (&rows)[kLanes], Combine combine) {
#pragma unroll
  for (int block = 1; block < kLanes; block *= 2) {
#pragma unroll
    for (int row = 0; row < kLanes; row += 2 * block) {
      Floats upper = rows[row], lower = rows[row + block], own, other;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        own[lane] = lane & block ? lower[lane] : upper[lane];
        other[lane] = lane & block ? lower[lane - block] : upper[lane + block];
      }
      rows[row] = combine(own, other);
    }
  }
  return rows[0];
}

SHIPLAP_INLINE Floats sumRows(Floats (&rows)[kLanes]) {
  return reduceRows(rows, [](Floats a, Floats b) { return a + b; });
}

/// Transposes a square by swapping ever larger blocks across its diagonal.
SHIPLAP_INLINE void transpose(Floats (&rows)[kLanes]) {
#pragma unroll
  for (int block = 1; block < kLanes; block *= 2) {
#pragma unroll
    for (int row = 0; row < kLanes; ++row) {
      if (row & block)
        continue;
      Floats upper = rows[row], lower = rows[row + block];
      Floats newUpper = upper, newLower = lower;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane & block)
          newUpper[lane] = lower[lane - block];
        else
          newLower[lane] = upper[lane + block];
      }
      rows[row] = newUpper;
      rows[row + block] = newLower;
    }
  }
}

/// While one lives, this thread treats denormal numbers as zero. Tiny weights
/// are common, and some processors take a hundred times longer over them.
class FlushDenormals {
public:
  SHIPLAP_INLINE FlushDenormals() : saved(__builtin_ia32_stmxcsr()) {
    __builtin_ia32_ldmxcsr(saved | kFlushResults | kFlushOperands);
  }
  SHIPLAP_INLINE ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved); }

private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  unsigned saved;
};

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_VECTOR_H
