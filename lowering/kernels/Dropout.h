// Attention's dropout draw. Every target's kernels include this file, so a seed
// gives the same draw on all of them. It is freestanding.
//
// The costly hashing is done once for each query and once for each key. A pair
// then takes two 32-bit multiplies, in whatever order a kernel visits pairs.
#ifndef SHIPLAP_LOWERING_KERNELS_DROPOUT_H
#define SHIPLAP_LOWERING_KERNELS_DROPOUT_H

#include <stdint.h>

namespace shiplap::dropout {

/// The finaliser of SplitMix64.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

inline constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

/// The seed enters by addition alone, so a shard that starts at batch b0 and
/// head h0 draws as the whole does if it adds ((b0 << 32) + h0) * kGolden.
constexpr uint64_t headKey(uint64_t seed, uint64_t batch, uint64_t head) {
  return mix(seed + ((batch << 32) + head + 1) * kGolden);
}

constexpr uint32_t queryKey(uint64_t head, uint64_t query) {
  return mix(head + (2 * query + 1) * kGolden) >> 32;
}

constexpr uint32_t keyKey(uint64_t head, uint64_t key) {
  return mix(head + (2 * key + 2) * kGolden) >> 32;
}

/// Where a part of a sequence lies in the whole. A seed of six words ends in
/// these.
struct Part {
  uint64_t firstKey, firstQuery, gapAt, gap;

  constexpr uint32_t placeKey(uint32_t key) const { return firstKey + key; }
  constexpr uint32_t placeQuery(uint32_t query) const {
    return firstQuery + query + (query >= gapAt ? gap : 0);
  }
};

/// The first step of a draw. It distributes over the sum of the two keys, so a
/// kernel may take it once for each.
template <typename Word>
constexpr Word spread(Word key) {
  return key * 0x7feb352dU;
}

template <typename Word>
constexpr Word finishDraw(Word spreadKeys) {
  return (spreadKeys ^ (spreadKeys >> 15)) * 0x846ca68bU;
}

/// A uniform word for one pair. `Word` is uint32_t or a vector of them.
template <typename Word>
constexpr Word draw(Word queryKey, Word keyKey) {
  return finishDraw(spread(queryKey + keyKey));
}

/// A pair is kept if its draw is at least this.
constexpr uint32_t threshold(double probability) {
  return probability >= 1 ? UINT32_MAX : uint32_t(probability * 0x1p32);
}

/// What a kept probability is multiplied by.
constexpr float keptScale(double probability) {
  return probability >= 1 ? 0 : float(1 / (1 - probability));
}

/// The same, for a rate that is read at run time, as its threshold.
constexpr float keptScaleAbove(uint32_t threshold) {
  return threshold == UINT32_MAX ? 0 : 0x1p32F / (float(~threshold) + 1);
}

} // namespace shiplap::dropout

#endif // SHIPLAP_LOWERING_KERNELS_DROPOUT_H
