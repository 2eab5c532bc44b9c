// Attention's kernels on a GPU.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_GPUATTENTION_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_GPUATTENTION_H

#include "lowering/kernels/Kernel.h"

namespace shiplap {

/// It reports a failure as a diagnostic at the op.
mlir::FailureOr<Kernel> emitGpuAttention(const KernelRequest &request);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_GPUATTENTION_H
