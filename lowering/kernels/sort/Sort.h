// The kernel of a lap.sort, on a CPU and on a GPU.
#ifndef SHIPLAP_LOWERING_KERNELS_SORT_SORT_H
#define SHIPLAP_LOWERING_KERNELS_SORT_SORT_H

#include "lowering/kernels/Kernel.h"

namespace shiplap {

Kernel emitSort(const KernelRequest &request);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_KERNELS_SORT_SORT_H
