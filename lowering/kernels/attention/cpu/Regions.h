// Defines the functions that skeleton/Specialization.h declares.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_REGIONS_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_REGIONS_H

#include "lowering/kernels/attention/RegionFunctions.h"

namespace shiplap::cpu {

/// How a derivative region adds to the gradients of captures.
struct Accumulation {
  /// For each learned capture, its Learned::separating.
  llvm::SmallVector<int64_t> separating;
  /// The lap.accumulate ops whose element is the same for all keys.
  int64_t rowSums = 0;
};

mlir::FailureOr<Accumulation> defineRegions(RegionFunctions &functions,
                                            const KernelRequest &request);

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_REGIONS_H
