// A grouped matmul's kernel on a GPU.
#ifndef SHIPLAP_LOWERING_KERNELS_GROUPED_MATMUL_GPUGROUPEDMATMUL_H
#define SHIPLAP_LOWERING_KERNELS_GROUPED_MATMUL_GPUGROUPEDMATMUL_H

#include "lowering/kernels/Kernel.h"

namespace shiplap {

/// It reports a failure as a diagnostic at the op.
mlir::FailureOr<Kernel> emitGpuGroupedMatmul(const KernelRequest &request);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_KERNELS_GROUPED_MATMUL_GPUGROUPEDMATMUL_H
