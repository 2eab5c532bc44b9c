// The functions of skeleton/Specialization.h, made from an op's regions.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_REGIONS_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_REGIONS_H

#include "lowering/kernels/attention/RegionFunctions.h"

namespace shiplap::gpu {

/// How many terms of the derivative are summed in registers, by a kernel whose
/// rows are queries and by one whose rows are keys.
struct RowSums {
  int ofQueries = 0, ofKeys = 0;
};

mlir::FailureOr<RowSums> defineRegions(RegionFunctions &functions,
                                       lap::AttentionOpInterface op);

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_REGIONS_H
