#include "lowering/kernels/attention/cpu/library/Tile.h"

#include "runtime/format/KernelAbi.h"

namespace shiplap::cpu {

void Pieces::add(const Piece &piece) {
  Piece &last = pieces[max<int64_t>(count - 1, 0)];
  if (count && last.keys == piece.keys &&
      last.queries.end == piece.queries.begin)
    last.queries.end = piece.queries.end;
  else if (count && last.queries == piece.queries &&
           last.keys.end == piece.keys.begin)
    last.keys.end = piece.keys.end;
  else
    pieces[count++] = piece;
}

static Verdict readBlock(const Head &head, int64_t row, int64_t column) {
  const BlockMap &map = head.arguments.blockMap;
  int8_t mark = map.data[head.b * map.batchStride + head.h * map.headStride +
                         row * map.queryStride + column * map.keyStride];
  return mark == 0 ? Verdict::None : mark == 2 ? Verdict::All : Verdict::Some;
}

/// The blocks that overlap some positions.
static Range getBlocks(Range positions, uint32_t size) {
  return {uint32_t(positions.begin) / size,
          uint32_t(positions.end - 1) / size + 1};
}

static Verdict judgeBlocks(const Head &head, Range queries, Range keys) {
  if (!head.variant.blockQueries)
    return Verdict::Some;
  Range rows = getBlocks(queries, head.variant.blockQueries);
  Range columns = getBlocks(keys, head.variant.blockKeys);
  Verdict first = readBlock(head, rows.begin, columns.begin);
  for (int64_t row = rows.begin; row < rows.end; ++row)
    for (int64_t column = columns.begin; column < columns.end; ++column)
      if (readBlock(head, row, column) != first)
        return Verdict::Mixed;
  return first;
}

static Verdict judgeMask(const Head &head, Range queries, Range keys) {
  return head.variant.judgeMask ? head.variant.judgeMask(head, queries, keys)
                                : Verdict::All;
}

bool mayKeep(const Head &head, Range queries, Range keys) {
  Verdict blocks = judgeBlocks(head, queries, keys);
  return (blocks == Verdict::Some ? judgeMask(head, queries, keys) : blocks) !=
         Verdict::None;
}

void Tile::fill(uint64_t bits) {
  using Words64 = Vector<uint64_t, kLanes / 2>;
  for (int64_t row = 0; row < kTile; row += kLanes / 2)
    store(kept + row, Words64(bits));
}

void Tile::cover(const Piece &piece) {
  byQueries.clear();
  byQueries.add(piece);
  byKeys = byQueries;
}

bool Tile::find(const Head &head, int64_t query, int64_t key) {
  firstQuery = query;
  firstKey = key;
  queries = min(kTile, head.arguments.queries - query);
  keys = min(kTile, head.arguments.keys - key);

  Range rows = {query, query + queries}, columns = {key, key + keys};
  Verdict verdict = judgeBlocks(head, rows, columns);
  if (verdict == Verdict::Mixed) {
    findInMixedBlocks(head, judgeMask(head, rows, columns));
    return trim();
  }
  if (verdict == Verdict::Some)
    verdict = judgeMask(head, rows, columns);
  if (verdict == Verdict::None)
    return false;

  fill(Range{0, keys}.getBits());
  if (verdict == Verdict::All) {
    isFull = keys == kTile;
    cover({{0, queries}, {0, keys}});
    return true;
  }
  bool varies = head.variant.maskReadsQuery;
  head.variant.applyMask(head, *this, varies ? queries : 1, kept);
  if (!varies)
    fill(kept[0]);
  return trim();
}

void Tile::findInMixedBlocks(const Head &head, Verdict mask) {
  int64_t size = head.variant.blockKeys;
  Range columns = getBlocks({firstKey, firstKey + keys}, size);
  uint64_t surelyKept[kTile], all = 0, some = 0;
  for (int64_t row = 0, known = -1; row < queries; ++row) {
    int64_t block = uint32_t(firstQuery + row) / head.variant.blockQueries;
    if (block != known) {
      known = block;
      all = some = 0;
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        int64_t start = column * size - firstKey;
        uint64_t bits =
            Range{max<int64_t>(start, 0), min(start + size, keys)}.getBits();
        Verdict mark = readBlock(head, block, column);
        all |= mark == Verdict::All ? bits : 0;
        some |= mark == Verdict::Some ? bits : 0;
      }
    }
    surelyKept[row] = all;
    kept[row] = mask == Verdict::None ? 0 : some;
  }
  if (mask == Verdict::Some)
    head.variant.applyMask(head, *this, queries, kept);
  for (int64_t row = 0; row < queries; ++row)
    kept[row] |= surelyKept[row];
}

/// The fewest whole strips that hold some bits, cut off at `limit`.
static Range getHull(uint64_t bits, int64_t limit) {
  return {__builtin_ctzll(bits) & -kStrip,
          min(roundUp(kTile - __builtin_clzll(bits), kStrip), limit)};
}

/// Makes the pieces from `kept`.
bool Tile::trim() {
  uint64_t common = ~uint64_t{0}, allQueries = 0, allKeys = 0;
  int64_t area = 0;
  byQueries.clear();
  for (int64_t first = 0; first < queries; first += kStrip) {
    Range strip = {first, min(first + kStrip, queries)};
    uint64_t bits = 0;
    for (int64_t row = strip.begin; row < strip.end; ++row) {
      bits |= kept[row];
      common &= kept[row];
    }
    if (!bits)
      continue;
    Range hull = getHull(bits, keys);
    byQueries.add({strip, hull});
    area += strip.size() * hull.size();
    allQueries |= strip.getBits();
    allKeys |= bits;
  }
  if (!area)
    return false;
  isFull = common == ~uint64_t{0};

  byKeys.clear();
  for (int64_t first = 0; first < keys; first += kStrip) {
    Range strip = {first, min(first + kStrip, keys)};
    uint64_t bits = 0;
    for (const Piece &piece : byQueries)
      if (piece.keys.begin <= first && first < piece.keys.end)
        bits |= piece.queries.getBits();
    if (!bits)
      continue;
    Range hull = getHull(bits, queries);
    byKeys.add({hull, strip});
    area -= strip.size() * hull.size();
  }
  // The second partition covers more than the first if the area has a notch.
  if (area)
    cover({getHull(allQueries, queries), getHull(allKeys, keys)});
  return true;
}

} // namespace shiplap::cpu
