// The libraries that multiply matrices, each opened on first need.
#ifndef SHIPLAP_RUNTIME_CPU_GEMM_H
#define SHIPLAP_RUNTIME_CPU_GEMM_H

#include "runtime/core/Device.h"

namespace shiplap::runtime::cpu {

template <typename T>
struct Operand {
  const T *data;
  bool columnMajor;
  int64_t leading;

  const T *at(int64_t row, int64_t column) const {
    return data +
           (columnMajor ? column * leading + row : row * leading + column);
  }
};

/// result = alpha lhs x rhs + beta result. The result is row-major, and no size
/// is 0.
template <typename T, typename Result = T>
struct Gemm {
  int64_t m, n, k;
  Operand<T> lhs, rhs;
  Result *result;
  int64_t resultLeading;
  double alpha, beta;
};

template <typename T>
using GemmFunction = void(const Gemm<T> &gemm, int threads);

/// Each fails with SHIPLAP_UNAVAILABLE if it finds no library.
GemmFunction<float> *findSingleGemm();
GemmFunction<double> *findDoubleGemm();

/// Our own fp32 gemm, for a batch of products that each take less time than a
/// library's call. Null for any other.
GemmFunction<float> *findSmallGemm(const BoundMatmul &matmul);

/// oneDNN's fp32 gemm, or null with the reason.
GemmFunction<float> *findOneDnnGemm(std::string &reason);

/// The whole command in our own bf16 code; null if that is not the fastest.
std::unique_ptr<Operation> prepareBf16Gemm(const BoundMatmul &matmul);

/// The whole command as one oneDNN primitive; null if that is not the fastest.
std::unique_ptr<Operation> prepareOneDnn(const BoundMatmul &matmul);

} // namespace shiplap::runtime::cpu

#endif // SHIPLAP_RUNTIME_CPU_GEMM_H
