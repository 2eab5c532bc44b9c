// What the CPU kernels and the compiler agree on: a launch's arguments and the
// layout of each thread's scratch. It is freestanding.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_INTERFACE_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_INTERFACE_H

#include <stdint.h>

namespace shiplap::cpu {

/// A tile is this many queries by this many keys, so that a row of its mask is
/// one word and its scores fit the first-level cache.
inline constexpr int64_t kTile = 64;
/// The most tiles of queries (forward) or keys (backward) that a thread holds.
inline constexpr int64_t kMaxSpan = 8;
inline constexpr int64_t kMaxLanes = 16;
/// The elements of a capture's gradient that one task of `sum_copies` sums.
inline constexpr int64_t kSumBlock = 16384;

/// Each counter has a cache line to itself.
inline constexpr int64_t kCounterStep = 8;

enum class Element : int32_t { F32, F16, BF16 };

/// A tensor of [batch, head, row, width]. Strides count elements.
struct Matrices {
  void *data;
  int64_t batchStride, headStride, rowStride;
};

struct BlockMap {
  const int8_t *data;
  int64_t batchStride, headStride, queryStride, keyStride;
};

/// The forward launch's arguments. The regions' environment follows.
struct Arguments {
  int64_t batch, heads, keyHeads, queries, keys;
  /// The most tiles that a thread holds, and the tasks of each head.
  int64_t span, chunks;
  Matrices query, key, value, output;
  float *rowMax, *logSum;
  BlockMap blockMap;
  const uint64_t *seed;
  int32_t *fault;
  int64_t processors;
};

/// The backward launch's arguments. A `Learned` for each learned capture
/// follows, and then the regions' environment.
struct BackwardArguments : Arguments {
  Matrices outputGrad, queryGrad, keyGrad, valueGrad;
  const float *lseGrad;
  /// Where chunks add up the query's gradient in f32, if it has another type.
  Matrices querySums;
  /// Zeroed words, kCounterStep apart: the next ticket, and then each task's
  /// progress.
  int64_t *counters;
};

/// The coordinates of a backward task.
enum Coordinate : int64_t { kBatch, kKeyHead, kChunk, kCoordinates };

/// The gradient of a learned capture.
struct Learned {
  float *gradient;
  /// All copies but the first, which is `gradient`. Both start zeroed.
  float *otherCopies;
  int64_t elements, copies;
  /// A bit for each Coordinate such that tasks that differ in it never add to
  /// the same element.
  int64_t separating;
};

constexpr int64_t roundUp(int64_t value, int64_t unit) {
  return (value + unit - 1) & -unit;
}

/// A panel holds a tile's rows in f32, cut into blocks of kTile columns. This
/// many floats lie from one row of a block to the next: an odd number of cache
/// lines, so that a column spreads over all the cache's sets.
inline constexpr int64_t kPitch = kTile + 16;
inline constexpr int64_t kBlock = kTile * kPitch;

constexpr int64_t getPanelFloats(int64_t width) {
  return roundUp(width, kTile) / kTile * kBlock;
}

/// Hands out offsets, in floats, of parts of a thread's scratch.
struct Layout {
  constexpr int64_t take(int64_t count) { return (floats += count) - count; }
  int64_t floats = 0;
};

/// The most tiles that a thread holds, given the columns of each one's panels.
/// They should stay in the second-level cache.
constexpr int64_t getMaxSpan(int64_t columns) {
  int64_t fitting = 1536 / columns;
  return fitting < 2 ? 2 : fitting > kMaxSpan ? kMaxSpan : fitting;
}

struct ForwardLayout : Layout {
  constexpr ForwardLayout(int64_t width, int64_t valueWidth)
      : span(getMaxSpan(width + valueWidth)), panel(getPanelFloats(width)),
        valuePanel(getPanelFloats(valueWidth)) {}

  int64_t span, panel, valuePanel;
  int64_t scores = take(kBlock), factors = take(kTile);
  int64_t keyColumns = take(panel), values = take(valuePanel);
  int64_t keyDraws = take(kTile);
  // The rest have a part for each tile of queries.
  int64_t queries = take(span * panel), outputs = take(span * valuePanel);
  int64_t maxima = take(span * kTile), sums = take(span * kTile * kMaxLanes);
  int64_t queryDraws = take(span * kTile);
};

struct BackwardLayout : Layout {
  constexpr BackwardLayout(int64_t width, int64_t valueWidth)
      : span(getMaxSpan(3 * width + 2 * valueWidth)),
        panel(getPanelFloats(width)), valuePanel(getPanelFloats(valueWidth)) {}

  int64_t span, panel, valuePanel;
  int64_t scores = take(kBlock), weights = take(kBlock), grads = take(kBlock);
  int64_t queries = take(panel), queryGrads = take(panel);
  int64_t outputGrads = take(valuePanel);
  int64_t pairedQueries = take(panel), pairedOutputGrads = take(valuePanel);
  int64_t deltas = take(kTile), queryDraws = take(kTile);
  // The rest have a part for each tile of keys.
  int64_t keys = take(span * panel), keyColumns = take(span * panel);
  int64_t valueColumns = take(span * valuePanel);
  int64_t keyGrads = take(span * panel), valueGrads = take(span * valuePanel);
  int64_t keyDraws = take(span * kTile);
};

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_INTERFACE_H
