// Dropout's draws, from a hash of each query and one of each key.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_DRAWS_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_DRAWS_H

#include "lowering/kernels/Dropout.h"
#include "lowering/kernels/tiles/skeleton/Tile.h"

namespace shiplap::gpu {

/// LLVM would otherwise undo `spread`'s sharing, and multiply for each pair.
inline uint32_t hide(uint32_t word) {
  asm("" : "+r"(word));
  return word;
}
inline uint32_t hashQuery(uint64_t headKey, int query) {
  return hide(dropout::spread(dropout::queryKey(headKey, uint32_t(query))));
}
inline uint32_t hashKey(uint64_t headKey, int key) {
  return hide(dropout::spread(dropout::keyKey(headKey, uint32_t(key))));
}

/// Dropout's rate, as a constant or read from memory.
class Rate {
public:
  explicit Rate(const Arguments &op)
      : threshold(shiplap_reads_rate ? ptx::global<uint32_t>(op.seed + 8)
                                     : shiplap_dropout_threshold) {}

  bool keeps(uint32_t queryHash, uint32_t keyHash) const {
    return dropout::finishDraw(queryHash + keyHash) >= threshold;
  }
  /// 1 without dropout.
  float getKeptScale() const {
    return shiplap_reads_rate ? dropout::keptScaleAbove(threshold)
                              : shiplap_kept_scale;
  }

private:
  uint32_t threshold;
};

/// The hashes of the keys in a warp's columns. Each lane computes a few, and
/// fetches the ones that it needs.
class KeyHashes {
public:
  KeyHashes(uint64_t headKey, int firstKey) {
    UNROLLED_FOR (int i = 0; i < ceilDiv(shiplap_step, kWarp); ++i)
      hashes[i] = hashKey(headKey, firstKey + i * kWarp + ptx::getLane());
  }
  /// Of the thread's columns `even` and the next.
  void get(int even, uint32_t &first, uint32_t &second) const {
    first = ptx::shuffle(hashes[even / 8], placeColumn(even % 8));
    second = ptx::shuffle(hashes[even / 8], placeColumn(even % 8 + 1));
  }

private:
  uint32_t hashes[4];
};

/// The same, where one warp computes them for the whole block.
struct SharedKeyHashes {
  ptx::Shared start;

  void fill(uint64_t headKey, int firstKey) const {
#pragma nounroll
    for (int key = ptx::getLane(); key < shiplap_step; key += kWarp)
      ptx::storeWord(start + 4 * key, hashKey(headKey, firstKey + key));
    ptx::syncWarp();
  }
  void get(int even, uint32_t &first, uint32_t &second) const {
    ptx::loadPair(start + 4 * placeColumn(0) + 16 * even, first, second);
  }
};

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_DRAWS_H
