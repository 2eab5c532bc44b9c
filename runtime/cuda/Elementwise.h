// The runtime's own small kernels.
#ifndef SHIPLAP_RUNTIME_CUDA_ELEMENTWISE_H
#define SHIPLAP_RUNTIME_CUDA_ELEMENTWISE_H

#include "runtime/cuda/Gpu.h"

namespace shiplap::runtime::cuda {

/// Each GPU loads one when `of` is first called. Use it within the GPU's Scope.
class ElementwiseKernel {
protected:
  ElementwiseKernel(const Gpu &gpu, const char *ptx);

  template <typename... Arguments>
  CUresult launch(CUstream stream, uint64_t count,
                  Arguments... arguments) const;

private:
  CUfunction function;
  uint64_t maxBlocks;
};

/// Divides 16-bit floats by a group's size. NCCL's own mean multiplies by 1/n
/// rounded to 16 bits, which is 0.2% off in bf16 for 3, 6 or 7 ranks.
class Divider : ElementwiseKernel {
public:
  explicit Divider(const Gpu &gpu);
  static const Divider &of(const Gpu &gpu);

  void divide(shiplap_dtype dtype, void *data, size_t count, int divisor,
              CUstream stream) const;
};

/// Writes a bias into each row of a matmul's result.
class RowRepeater : ElementwiseKernel {
public:
  explicit RowRepeater(const Gpu &gpu);
  static const RowRepeater &of(const Gpu &gpu);

  void fill(const BoundMatmul &matmul, const void *row, void *result,
            CUstream stream) const;
};

/// Writes whether any of the GPU's fault words is set.
class FaultReader : ElementwiseKernel {
public:
  explicit FaultReader(const Gpu &gpu);
  static const FaultReader &of(const Gpu &gpu);

  void read(CUdeviceptr table, void *flag, CUstream stream) const;
};

} // namespace shiplap::runtime::cuda

#endif // SHIPLAP_RUNTIME_CUDA_ELEMENTWISE_H
