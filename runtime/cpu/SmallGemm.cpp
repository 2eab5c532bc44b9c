#include "runtime/cpu/Features.h"
#include "runtime/cpu/Gemm.h"

#include <algorithm>
#include <immintrin.h>

using namespace shiplap::runtime;
using namespace shiplap::runtime::cpu;

/// The columns of the result that one register sums.
static constexpr int64_t kColumns = 8;
static constexpr int64_t kMostDepth = 64, kMostWork = 1 << 14;

/// Gives the result's rows from `i` on their columns from `j` on, of which
/// those in the mask exist. `panel` holds those columns of `rhs`.
template <int Rows>
__attribute__((target("avx2,fma"), always_inline)) static inline void
multiplyRows(const Gemm<float> &gemm, const __m256 *panel, int64_t i, int64_t j,
             __m256i inside) {
  int64_t down = gemm.lhs.columnMajor ? 1 : gemm.lhs.leading;
  int64_t across = gemm.lhs.columnMajor ? gemm.lhs.leading : 1;
  const float *column = gemm.lhs.at(i, 0);
  __m256 sums[Rows] = {};
  for (int64_t p = 0; p < gemm.k; ++p)
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r)
      sums[r] = _mm256_fmadd_ps(_mm256_set1_ps(column[p * across + r * down]),
                                panel[p], sums[r]);
  __m256 alpha = _mm256_set1_ps(float(gemm.alpha));
  __m256 beta = _mm256_set1_ps(float(gemm.beta));
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    float *out = gemm.result + (i + r) * gemm.resultLeading + j;
    __m256 row = _mm256_mul_ps(alpha, sums[r]);
    if (gemm.beta != 0)
      row = _mm256_fmadd_ps(beta, _mm256_maskload_ps(out, inside), row);
    if (j + kColumns <= gemm.n)
      _mm256_storeu_ps(out, row);
    else
      _mm256_maskstore_ps(out, inside, row);
  }
}

__attribute__((target("avx2,fma"))) static void
multiply(const Gemm<float> &given, int /*threads*/) {
  const Gemm<float> gemm = given; // No store can alias a copy.
  const int64_t n = gemm.n, k = gemm.k;
  __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  for (int64_t j = 0; j < n; j += kColumns) {
    int64_t columns = std::min(kColumns, n - j);
    __m256i inside = _mm256_cmpgt_epi32(_mm256_set1_epi32(int(columns)), lanes);
    __m256 panel[kMostDepth];
    if (gemm.rhs.columnMajor) {
      const float *at[kColumns];
      for (int64_t c = 0; c < kColumns; ++c)
        at[c] = gemm.rhs.at(0, j + std::min(c, columns - 1));
      for (int64_t p = 0; p < k; ++p)
        panel[p] = _mm256_setr_ps(at[0][p], at[1][p], at[2][p], at[3][p],
                                  at[4][p], at[5][p], at[6][p], at[7][p]);
    } else {
      for (int64_t p = 0; p < k; ++p)
        panel[p] = _mm256_maskload_ps(gemm.rhs.at(p, j), inside);
    }

    int64_t i = 0;
    for (; i + 8 <= gemm.m; i += 8)
      multiplyRows<8>(gemm, panel, i, j, inside);
    if (gemm.m - i >= 4) {
      multiplyRows<4>(gemm, panel, i, j, inside);
      i += 4;
    }
    for (; i < gemm.m; ++i)
      multiplyRows<1>(gemm, panel, i, j, inside);
  }
}

GemmFunction<float> *cpu::findSmallGemm(const BoundMatmul &matmul) {
  double work = double(matmul.m) * double(std::max(matmul.n, kColumns)) *
                double(std::max<int64_t>(matmul.k, 1));
  bool isSmall =
      matmul.batch > 1 && matmul.k <= kMostDepth && work <= kMostWork;
  return isSmall && hasFeature("avx2") && hasFeature("fma") ? multiply
                                                            : nullptr;
}
