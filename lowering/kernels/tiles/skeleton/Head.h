// The order in which blocks take their rows, and what the op's regions say of
// one head's pairs and tiles.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_HEAD_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_HEAD_H

#include "lowering/kernels/tiles/skeleton/Draws.h"
#include "runtime/format/KernelAbi.h"

namespace shiplap::gpu {

inline int getRowCount(const Arguments &op) {
  return shiplap_rows_are_keys ? op.keys : op.queries;
}
inline int getColumnCount(const Arguments &op) {
  return shiplap_rows_are_keys ? op.queries : op.keys;
}
/// How many query heads share a key head.
inline int getGroup(const Arguments &op) {
  return uint32_t(op.heads) / uint32_t(op.keyHeads);
}

/// A block's rows. `head` is a key head if they are keys.
struct Task {
  int batch, head, firstRow;

  static int getCount(const Arguments &op) {
    return op.batches * (shiplap_rows_are_keys ? op.keyHeads : op.heads) *
           ceilDiv(getRowCount(op), shiplap_rows);
  }

  /// Within each section of heads, the rows that a causal mask leaves the most
  /// work come first, so that the last blocks to finish are short.
  static Task get(const Arguments &op, uint32_t number) {
    uint32_t heads = shiplap_rows_are_keys ? op.keyHeads : op.heads;
    uint32_t tiles = ceilDiv(getRowCount(op), shiplap_rows);
    uint32_t section = op.section;
    uint32_t first = number / (section * tiles) * section;
    uint32_t within = number - first * tiles;
    uint32_t size = min(section, op.batches * heads - first);
    uint32_t head = first + within % size, tile = within / size;
    return {int(head / heads), int(head % heads),
            int(shiplap_rows_are_keys ? tile : tiles - 1 - tile) *
                shiplap_rows};
  }
};

/// What the backward pass knows of each kPreparedRows queries.
enum RowFlag { kHasHugeRow = 1, kHasEmptyRow = 2 };

/// A tile of columns in which some pair may be kept.
struct Visit {
  /// Negative if there is no tile left.
  int firstColumn;
  /// The mask must be asked about each pair.
  bool masked;
  /// It is masked, overhangs an end, or has a row of huge scores.
  bool irregular;
  /// In the backward pass: no pair may keep some of its columns.
  bool padded = false;

  explicit operator bool() const { return firstColumn >= 0; }
};

/// Holds a thread's fault, and reports it at the end of its scope.
class Fault {
public:
  explicit Fault(const Arguments &op) : op(op) {}
  ~Fault() {
    if (word)
      ptx::global<int32_t>(op.fault) = word;
  }
  int32_t word = 0;

private:
  const Arguments &op;
};

/// One query head. Its functions take a row and a column of the score matrix.
class Head {
public:
  Head(const Arguments &op, Fault &fault, int batch, int head)
      : op(op), batch(batch), head(head), fault(&fault.word) {}

  /// Among the heads of all batches.
  int64_t getNumber() const { return batch * op.heads + head; }
  DropoutKey getDropoutKey() const { return {op, batch, head}; }

  bool keeps(const Visit &visit, int row, int column) const {
    int q = getQuery(row, column), k = getKey(row, column);
    bool inside = (q < int(op.queries)) & (k < int(op.keys));
    int mark = !shiplap_block_queries ? kAsk : !visit.masked ? kAll : kAsk;
    if (straddlesBlocks())
      mark = getMark(uint32_t(min(q, op.queries - 1)) / shiplap_block_queries,
                     uint32_t(min(k, op.keys - 1)) / shiplap_block_keys);
    bool asks = inside & (mark == kAsk);
    bool answer =
        shiplap_mask(getEnvironment(), fault, batch, head, q, k, asks);
    return (asks & answer) | (inside & (mark == kAll));
  }

  /// In units of `shiplap_score_unit`.
  float score(float product, Place row, Place column, bool active) const {
    Place q = getQuery(row, column), k = getKey(row, column);
    return shiplap_score(getEnvironment(), fault, batch, head, q.first, k.first,
                         active, product, q.offset, k.offset);
  }

  float differentiate(float grad, float product, Place row, Place column,
                      bool active, CaptureSums &sums, int heldRow) const {
    Place q = getQuery(row, column), k = getKey(row, column);
    return shiplap_derivative(getEnvironment(), fault, batch, head, q.first,
                              k.first, active, product, q.offset, k.offset,
                              grad, &sums, heldRow);
  }

  /// Reads what the score function needs for the head and for the thread's
  /// rows. LLVM moves no load out of a branch in a loop, but reuses these.
  void preload(int firstRow) const {
    if (shiplap_has_score)
      UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row)
        ptx::keep(score(asFloat(ptx::getLane()), Place::ofRow(firstRow, row),
                        {ptx::getLane(), 0}, false));
  }

  /// Judges the block's rows against the tile at `firstColumn`.
  Visit classify(int firstRow, int firstColumn) const {
    int rowEnd = firstRow + shiplap_rows;
    int columnEnd = firstColumn + shiplap_columns;
    int firstQuery = getQuery(firstRow, firstColumn);
    int firstKey = getKey(firstRow, firstColumn);
    int queryEnd = getQuery(rowEnd, columnEnd);
    int keyEnd = getKey(rowEnd, columnEnd);
    int lastQuery = min(queryEnd, op.queries) - 1;
    int lastKey = min(keyEnd, op.keys) - 1;
    int verdict = shiplap_tiles(getEnvironment(), fault, batch, head,
                                firstQuery, lastQuery, firstKey, lastKey);
    bool some = verdict & 1, all = verdict & 2;
    if (shiplap_block_queries)
      applyMap(firstQuery, lastQuery, firstKey, lastKey, some, all);
    // Queries past the end do no harm unless a score function sees them.
    bool overhangs = keyEnd > int(op.keys) ||
                     (shiplap_has_score && queryEnd > int(op.queries));
    int flags = getRowFlags(firstQuery, lastQuery);
    bool padded =
        shiplap_is_backward && shiplap_drops_pairs &&
        (shiplap_rows_are_keys ? flags & kHasEmptyRow
                               : !all && !keepsKeys(firstKey, lastKey));
    return {some ? firstColumn : -1, !all,
            !all || overhangs || (isHalf() && flags & kHasHugeRow), padded};
  }

  /// In the backward pass: whether no pair may keep some of the block's rows.
  bool hasPaddedRows(int firstRow) const {
    if (!shiplap_drops_pairs)
      return false;
    int lastRow = min(firstRow + shiplap_rows, getRowCount(op)) - 1;
    return shiplap_rows_are_keys
               ? shiplap_has_score || !keepsKeys(firstRow, lastRow)
               : getRowFlags(firstRow, lastRow) & kHasEmptyRow;
  }

  const Arguments &op;
  const int batch, head;

private:
  /// The marks of a block map.
  enum { kNone, kAsk, kAll };

  template <typename T>
  static T getQuery(T row, T column) {
    return shiplap_rows_are_keys ? column : row;
  }
  template <typename T>
  static T getKey(T row, T column) {
    return shiplap_rows_are_keys ? row : column;
  }
  static bool straddlesBlocks() {
    return shiplap_block_queries % getQuery(shiplap_rows, shiplap_columns) ||
           shiplap_block_keys % getKey(shiplap_rows, shiplap_columns);
  }

  const int64_t *getEnvironment() const {
    int bytes = shiplap_is_backward
                    ? sizeof(BackwardArguments) +
                          shiplap_learned * sizeof(CaptureGradient)
                    : sizeof(Arguments);
    return reinterpret_cast<const int64_t *>(&op) + bytes / 8;
  }

  int getMark(int queryBlock, int keyBlock) const {
    const BlockMap &map = op.map;
    return ptx::global<int8_t>(map.data + batch * map.batch + head * map.head +
                               queryBlock * map.query + keyBlock * map.key);
  }

  /// Turns what is known of the mask into what is known of the kept pairs.
  void applyMap(uint32_t firstQuery, uint32_t lastQuery, uint32_t firstKey,
                uint32_t lastKey, bool &some, bool &all) const {
    bool maskSome = some, maskAll = all;
    some = false;
    all = true;
    auto meet = [&](int mark) {
      some |= mark == kAll || (mark == kAsk && maskSome);
      all &= mark == kAll || (mark == kAsk && maskAll);
    };
    uint32_t queries = shiplap_block_queries, keys = shiplap_block_keys;
    if (!straddlesBlocks())
      return meet(getMark(firstQuery / queries, firstKey / keys));
    for (uint32_t i = firstQuery / queries; i <= lastQuery / queries; ++i)
      for (uint32_t j = firstKey / keys; j <= lastKey / keys; ++j)
        meet(getMark(i, j));
  }

  /// Whether the last query is sure to keep them all, as under a causal mask.
  bool keepsKeys(int firstKey, int lastKey) const {
    int query = op.queries - 1;
    if (query < 0)
      return true;
    int verdict = shiplap_tiles(getEnvironment(), fault, batch, head, query,
                                query, firstKey, lastKey);
    bool some = verdict & 1, all = verdict & 2;
    if (shiplap_block_queries)
      applyMap(query, query, firstKey, lastKey, some, all);
    return all;
  }

  int getRowFlags(uint32_t firstQuery, uint32_t lastQuery) const {
    if (!shiplap_is_backward || !(isHalf() || shiplap_drops_pairs))
      return 0;
    Address flags =
        static_cast<const BackwardArguments &>(op).hugeRows +
        getNumber() * (roundUp(op.queries, kStatisticsPadding) / kPreparedRows);
    // No tile has more than twice kPreparedRows queries.
    return ptx::global<uint8_t>(flags + firstQuery / kPreparedRows) |
           ptx::global<uint8_t>(flags + lastQuery / kPreparedRows);
  }

  int32_t *fault;
};

/// Which of a thread's pairs are kept, in an irregular tile.
class Kept {
public:
  Kept(const Head &head, const Visit &visit, int firstRow)
      : head(head), visit(visit), firstRow(firstRow) {}

  /// Unrolled beside the scores, a mask's loads would hold too many registers.
  /// So such a mask is asked beforehand, a few columns at a time.
  void prepare() {
    if (!shiplap_mask_reads_memory)
      return;
#pragma unroll 2
    for (int column = 0; column < Scores::getHeldColumns(); ++column)
      UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row)
        bits[row] |= uint32_t{ask(row, column)} << column;
  }
  bool operator()(int row, int column) const {
    return shiplap_mask_reads_memory ? bits[row] >> column & 1
                                     : ask(row, column);
  }

private:
  bool ask(int row, int column) const {
    return head.keeps(visit, firstRow + placeRow(row),
                      visit.firstColumn + placeColumn(column));
  }

  const Head &head;
  const Visit &visit;
  int firstRow;
  uint32_t bits[kMaxRows] = {};
};

/// Finds the tiles that a block must visit. A whole warp calls it, and judges
/// 32 tiles at a time. Keys are visited from the last, where scores under a
/// causal mask tend to be largest, so that the running maximum settles early.
class Walk {
public:
  Walk(const Head &head, int firstRow)
      : head(head), firstRow(firstRow),
        tiles(ceilDiv(getColumnCount(head.op), shiplap_columns)) {}

  Visit next() {
    uint32_t pending;
    while (!(pending = ptx::ballot(verdict))) {
      if (judged >= tiles)
        return {-1, false, false};
      if (judged + ptx::getLane() < tiles)
        if (Visit visit =
                head.classify(firstRow, place(judged + ptx::getLane())))
          verdict = kPending | visit.masked * kMasked |
                    visit.irregular * kIrregular | visit.padded * kPadded;
      judged += kWarp;
    }
    int lane = __builtin_ctz(pending);
    uint32_t found = ptx::shuffle(verdict, lane);
    verdict = lane == ptx::getLane() ? 0 : verdict;
    return {place(judged - kWarp + lane), bool(found & kMasked),
            bool(found & kIrregular),
            shiplap_is_backward && shiplap_drops_pairs && found & kPadded};
  }

private:
  int place(int tile) const {
    return (shiplap_rows_are_keys ? tile : tiles - 1 - tile) * shiplap_columns;
  }

  const Head &head;
  int firstRow, tiles, judged = 0;
  enum { kPending = 1, kMasked = 2, kIrregular = 4, kPadded = 8 };
  /// Of the lane's tile among the last 32, until that is visited.
  uint32_t verdict = 0;
};

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_HEAD_H
