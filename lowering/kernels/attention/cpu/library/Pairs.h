// AVX-512's products of bf16 numbers in pairs. A pair takes a float's place.
// The instructions are spelled out, since they are chosen only at run time.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PAIRS_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PAIRS_H

#include "lowering/kernels/attention/cpu/library/Library.h"

#include <cpuid.h>

namespace shiplap::cpu {

inline constexpr bool kHasPairs = kLanes == 16;

/// Intel's processors have the instruction too, but at no more than f32's rate.
inline bool pairsAreFaster() {
  // Asking is slow in a virtual machine.
  static int known = -1;
  int answer = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (answer < 0) {
    unsigned a = 0, b = 0, c = 0, d = 0;
    answer = __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx &&
             __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVX512BF16);
    __atomic_store_n(&known, answer, __ATOMIC_RELAXED);
  }
  return answer;
}

SHIPLAP_INLINE Floats addPairs(Floats a, Floats b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

/// All of `low` in bf16, and then all of `high`.
SHIPLAP_INLINE Floats narrow(Floats low, Floats high) {
  Floats result;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(result) : "v"(low), "v"(high));
  return result;
}

// These two take one block of a panel, and may work in place.

/// Pairs neighbours in each row.
SHIPLAP_INLINE void pairColumns(float *to, const float *from, int64_t rows,
                                int64_t columns) {
  uint64_t present = Range{0, columns}.getBits();
  for (int64_t first = 0; first < columns; first += 2 * kLanes) {
    auto read = [&](int64_t row, int64_t column) {
      return __builtin_masked_load(toMask(present >> column),
                                   from + row * kPitch + column, Floats(0));
    };
    for (int64_t row = 0; row < rows; ++row)
      store(to + row * kPitch + first / 2,
            narrow(read(row, first), read(row, first + kLanes)));
  }
}

/// Pairs each row with the next.
SHIPLAP_INLINE void pairRows(float *to, const float *from, int64_t rows,
                             int64_t columns) {
  using Halves = Vector<uint16_t, 2 * kLanes>;
  for (int64_t row = 0; row < rows;
       row += 2, from += 2 * kPitch, to += kPitch) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats next = row + 1 < rows ? load(from + kPitch + column) : Floats(0);
      auto apart =
          __builtin_bit_cast(Halves, narrow(load(from + column), next));
      Halves paired;
#pragma unroll
      for (int i = 0; i < 2 * kLanes; ++i)
        paired[i] = apart[i / 2 + i % 2 * kLanes];
      store(to + column, paired);
    }
  }
}

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PAIRS_H
