// The guesses in GPU kernels, as hidden options of the compiler. They are no
// part of its interface: benchmarks/tune_gpu.py sweeps them to pick defaults.
#ifndef SHIPLAP_LOWERING_KERNELS_TUNING_H
#define SHIPLAP_LOWERING_KERNELS_TUNING_H

#include "llvm/Support/CommandLine.h"

namespace shiplap::tuning {

extern llvm::cl::opt<int> sectionMiB, sm90Columns, sm90Stages, sm80Columns,
    sm80Warps, rowCacheKiB, columnSumParts;
extern llvm::cl::opt<bool> tickets, fiveMatmuls, splitTiles, epilogues;

} // namespace shiplap::tuning

#endif // SHIPLAP_LOWERING_KERNELS_TUNING_H
