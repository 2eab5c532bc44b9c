// The kernel of a fusion, a scatter or a scan.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_LOOPKERNEL_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_LOOPKERNEL_H

#include "lowering/kernels/Kernel.h"

namespace shiplap {

/// It reports a failure as a diagnostic at the op.
mlir::FailureOr<Kernel> emitLoopKernel(const KernelRequest &request);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_LOOPKERNEL_H
