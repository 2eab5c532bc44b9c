// A block of the sm_90a kernels. One warp finds the tiles and has TMA load
// them. Two warpgroups, which get nearly all the registers, each compute 64
// rows.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90BLOCK_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90BLOCK_H

#include "lowering/kernels/tiles/skeleton/SwizzledSharedTile.h"

namespace shiplap::gpu {

struct TensorMaps {
  ptx::TensorMap query, key, value, outputGrad;
};

/// A block's shared memory, and a warp's part in its work.
class GroupBlock {
public:
  GroupBlock()
      : layout(shiplap_rows, shiplap_columns, getWidth(), getValueWidth(),
               shiplap_stages, shiplap_is_backward),
        warp(ptx::getWarp() - kGroupWarps), group(warp / kGroupWarps) {
    if (ptx::getThread() == 0) {
      residents.initialize();
      columns.initialize();
      values.initialize();
      ptx::fenceProxy();
    }
    ptx::syncBlock();
  }

  /// Runs `load` on one warp, and `compute` on the two warpgroups.
  template <typename Load, typename Compute>
  void specialize(Load load, Compute compute) const {
    // Together they have what the block started with, 168 for each thread.
    bool loaderHashes = shiplap_has_dropout && !shiplap_is_backward;
    if (warp >= 0) {
      loaderHashes ? ptx::raiseRegisters<232>() : ptx::raiseRegisters<240>();
      return compute();
    }
    loaderHashes ? ptx::lowerRegisters<40>() : ptx::lowerRegisters<24>();
    if (warp == -kGroupWarps)
      load();
  }

  SwizzledSharedTile getResident() const {
    return {locate(layout.resident), shiplap_rows, getWidth()};
  }
  SwizzledSharedTile getResidentValues() const {
    return {locate(layout.residentValues), shiplap_rows, getValueWidth()};
  }
  SwizzledSharedTile getColumns() const {
    return {locate(layout.stages, columns), shiplap_columns, getWidth()};
  }
  /// The backward pass loads them together with the columns.
  SwizzledSharedTile getValues() const {
    return {locate(layout.stages + layout.values,
                   shiplap_is_backward ? columns : values),
            shiplap_columns, getValueWidth()};
  }
  ptx::Shared getStatistics() const {
    return locate(layout.stages + layout.statistics, columns);
  }
  SharedKeyHashes getKeyHashes() const {
    return {
        locate(layout.hashes + columns.getLongerSlot() * 4 * shiplap_columns)};
  }
  ptx::Shared getStaging() const {
    return locate(layout.staging + warp * layout.stagingBytes);
  }
  ptx::Shared locate(int offset) const {
    return ptx::getSharedMemory() + offset;
  }

  const GroupLayout layout;
  /// Among the computing ones.
  const int warp, group;
  Queue residents{0, 1};
  Queue columns{1, shiplap_stages}, values{2, shiplap_stages};

private:
  static int getWidth() { return shiplap_slices * shiplap_slice; }
  static int getValueWidth() { return shiplap_slices * shiplap_value_slice; }
  ptx::Shared locate(int offset, const Queue &queue) const {
    return locate(offset + queue.getStage() * layout.stageBytes);
  }
};

inline constexpr int kComputingThreads = kComputingWarps * kWarp;
inline constexpr Visit kAnyTile = {0, false, false};

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90BLOCK_H
