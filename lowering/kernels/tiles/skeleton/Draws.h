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

/// What one head's draws follow from.
struct DropoutKey {
  DropoutKey() = default;
  DropoutKey(const Arguments &op, int batch, int head)
      : key(dropout::headKey(ptx::global<uint64_t>(op.seed), batch, head)),
        part(op.seed + 16) {}

  uint32_t hashQuery(uint32_t query) const {
    if (shiplap_reads_part)
      query = getPart().placeQuery(query);
    return hide(dropout::spread(dropout::queryKey(key, query)));
  }
  uint32_t hashKey(uint32_t position) const {
    if (shiplap_reads_part)
      position = getPart().placeKey(position);
    return hide(dropout::spread(dropout::keyKey(key, position)));
  }

private:
  dropout::Part getPart() const {
    auto read = [&](int word) -> uint64_t {
      return ptx::global<uint64_t>(part + int64_t{8} * word);
    };
    return {read(0), read(1), read(2), read(3)};
  }

  uint64_t key = 0;
  Address part = 0;
};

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
  KeyHashes(const DropoutKey &headKey, int firstKey) {
    UNROLLED_FOR (int i = 0; i < ceilDiv(shiplap_step, kWarp); ++i)
      hashes[i] = headKey.hashKey(firstKey + i * kWarp + ptx::getLane());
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

  void fill(const DropoutKey &headKey, int firstKey) const {
#pragma nounroll
    for (int key = ptx::getLane(); key < shiplap_step; key += kWarp)
      ptx::storeWord(start + 4 * key, headKey.hashKey(firstKey + key));
    ptx::syncWarp();
  }
  void get(int even, uint32_t &first, uint32_t &second) const {
    ptx::loadPair(start + 4 * placeColumn(0) + 16 * even, first, second);
  }
};

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_DRAWS_H
