// The choice of kernel and of tile sizes for an op.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_TILING_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_TILING_H

#include "dialects/lap/Lap.h"
#include "lowering/kernels/tiles/Interface.h"

#include <optional>

namespace shiplap::gpu {

/// What the choice depends on.
struct Problem {
  Precision precision;
  int width, valueWidth;
  bool isBackward;
  /// A score function, dropout or a mask that reads captures needs registers
  /// beside the tiles.
  bool needsRegisters;
  bool isRepeatable;

  int getElementBytes() const { return precision <= Precision::BF16 ? 2 : 4; }
};

/// The fields mean what the holes of the same names in
/// skeleton/Specialization.h do.
struct Tiling {
  int threads = kHelperThreads;
  int rows = 0, columns = 0, strips = 1, step = 0, stages = 0;
  int slices = 1, slice = 0, valueSlice = 0;
  QuerySums querySums = QuerySums::None;
  int querySlice = 0;
  bool splitsTiles = false;
  int sharedBytes = 0;

  bool operator==(const Tiling &) const = default;
};

/// For the mma.sync kernels. A block may have up to `mostSharedKiB`.
Tiling tileForWarps(const Problem &problem, lap::KernelAttr settings,
                    int mostSharedKiB);

/// For the wgmma kernels; nothing if they do not take the type or the widths.
std::optional<Tiling> tileForGroups(const Problem &problem,
                                    lap::KernelAttr settings);

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_GPU_TILING_H
