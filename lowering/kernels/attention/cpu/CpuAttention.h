// Attention's kernels on a CPU.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_CPUATTENTION_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_CPUATTENTION_H

#include "lowering/kernels/Kernel.h"

namespace shiplap {

/// It reports a failure as a diagnostic at the op.
mlir::FailureOr<Kernel> emitCpuAttention(const KernelRequest &request);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_CPUATTENTION_H
