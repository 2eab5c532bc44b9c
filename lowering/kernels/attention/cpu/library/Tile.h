// Finds which pairs of a tile are kept, before any arithmetic is spent on it.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_TILE_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_TILE_H

#include "lowering/kernels/attention/cpu/library/Library.h"

namespace shiplap::cpu {

/// A partly masked tile is trimmed in squares of this many queries and keys.
inline constexpr int64_t kStrip = 16;
inline constexpr int64_t kStrips = kTile / kStrip;

/// A rectangle of a tile. It starts at multiples of kStrip.
struct Piece {
  int64_t getOffset() const { return queries.begin * kPitch + keys.begin; }

  Range queries, keys;
};

class Pieces {
public:
  const Piece *begin() const { return pieces; }
  const Piece *end() const { return pieces + count; }
  void clear() { count = 0; }
  /// Adds a piece, as part of the last one if they make a rectangle.
  void add(const Piece &piece);

private:
  Piece pieces[kStrips];
  int64_t count;
};

/// False if it is cheap to see that no pair of a rectangle is kept.
bool mayKeep(const Head &head, Range queries, Range keys);

class Tile {
public:
  /// Looks at the tile that starts at these positions. If no pair is kept it
  /// gives false, and the other members mean nothing.
  bool find(const Head &head, int64_t query, int64_t key);

  int64_t firstQuery, firstKey;
  /// How many lie before the ends of the tensors.
  int64_t queries, keys;
  /// Each of the queries keeps kTile keys.
  bool isFull;
  /// Two partitions of one area that holds all kept pairs. No two pieces of the
  /// first share a query, and no two of the second a key.
  Pieces byQueries, byKeys;
  /// For each query, a bit for each kept key.
  uint64_t kept[kTile];

private:
  void fill(uint64_t bits);
  void cover(const Piece &piece);
  void findInMixedBlocks(const Head &head, Verdict mask);
  bool trim();
};

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_TILE_H
