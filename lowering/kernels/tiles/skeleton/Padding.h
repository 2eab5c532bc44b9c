// Keeps what no pair keeps out of the results, even if it is not finite.
//
// Tensor cores multiply whole tiles, in which a weight of zero times a NaN is
// a NaN. So the forward pass looks at its results, and computes a spoilt row
// again. The backward pass clears such elements in shared memory first. That
// hides none that a pair keeps, since the row's statistics are then NaN too.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PADDING_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PADDING_H

#include "lowering/kernels/tiles/skeleton/Head.h"

namespace shiplap::gpu {

/// Makes zeros of the infinities and NaNs in 16 bytes.
inline void clearNonFinite(ptx::Shared piece) {
  uint32_t exponents = !isHalf()                             ? 0x7f800000
                       : shiplap_precision == Precision::F16 ? 0x7c007c00
                                                             : 0x7f807f80;
  uint32_t signs = isHalf() ? 0x80008000 : 0x80000000;
  ptx::Words4 words = ptx::loadWords(piece);
  // An exponent of all ones carries into the place of the sign.
  ptx::Words4 found = (words & exponents) + (signs - exponents);
  if (!((found[0] | found[1] | found[2] | found[3]) & signs))
    return;
  found &= signs;
  words &= ~(found | (found - (found >> (isHalf() ? 15 : 31))));
  uint32_t cleared[] = {words[0], words[1], words[2], words[3]};
  ptx::storeWords(piece, cleared);
}

inline float readElement(const Matrix &matrix, int row, int column) {
  Address address = matrix.locate(row, column);
  return isHalf() ? ptx::unpack(ptx::global<uint16_t>(address))
                  : ptx::global<float>(address);
}

/// One row of the output from its definition, without the tensor cores. The
/// lanes of a warp share its keys, and then its columns. Its loops never
/// diverge, which made the kernel's main loop spill registers.
class ExactRow {
public:
  ExactRow(const Head &head, int query, int firstColumn)
      : head(head), op(head.op), query(query),
        column(firstColumn + ptx::rereadThread() % kWarp),
        columnEnd(min(firstColumn + shiplap_value_slice, shiplap_value_width)),
        keyHead(uint32_t(head.head) / getGroup(op)) {}

  /// Takes the warp's worth of the visit's keys that starts there.
  void add(const Visit &visit, int firstKey) {
    int key = firstKey + ptx::rereadThread() % kWarp;
    bool kept = key < visit.firstColumn + shiplap_columns &&
                head.keeps(visit, query, key);
    float score = getScore(min(key, op.keys - 1), kept);
    float top = __builtin_fmaxf(max, score);
    UNROLLED_FOR (int lanes = 1; lanes < kWarp; lanes *= 2)
      top = __builtin_fmaxf(top, ptx::shuffleXor(top, lanes));
    float shift = top == -kInfinity ? 0 : top;
    float decay = ptx::exp2((max - shift) * kLog2E);
    float weight = ptx::exp2((score - shift) * kLog2E);
    max = top;
    total = total * decay + weight;
    UNROLLED_FOR (int i = 0; i < getHeld(); ++i)
      sums[i] = decay == 0 ? 0 : sums[i] * decay;
    if (shiplap_has_dropout && !survives(key))
      weight = 0;
    Matrix values(op.value, head.batch, keyHead, 0, 0);
    for (uint32_t lanes = ptx::ballot(weight != 0); lanes; lanes &= lanes - 1) {
      int lane = __builtin_ctz(lanes);
      float factor = asFloat(ptx::shuffle(asBits(weight), lane));
      UNROLLED_FOR (int i = 0; i < getHeld(); ++i)
        sums[i] += factor * readElement(values, firstKey + lane,
                                        min(column + i * kWarp,
                                            shiplap_value_width - 1));
    }
  }

  void store() {
    UNROLLED_FOR (int lanes = 1; lanes < kWarp; lanes *= 2)
      total += ptx::shuffleXor(total, lanes);
    float factor = total == 0 ? 0 : Rate(op).getKeptScale() / total;
    Matrix output(op.output, head.batch, head.head, 0, 0);
    UNROLLED_FOR (int i = 0; i < getHeld(); ++i)
      if (column + i * kWarp < columnEnd)
        storeElement(output.locate(query, column + i * kWarp),
                     sums[i] * factor);
  }

private:
  static int getHeld() { return ceilDiv(shiplap_value_slice, kWarp); }

  float getScore(int key, bool kept) const {
    Matrix queries(op.query, head.batch, head.head, 0, 0);
    Matrix keys(op.key, head.batch, keyHead, 0, 0);
    float product = 0;
#pragma nounroll
    for (int i = 0; i < shiplap_width; ++i)
      product += readElement(queries, query, i) * readElement(keys, key, i);
    float score = head.score(product, {query, 0}, {key, 0}, kept);
    return kept ? score * shiplap_score_unit : -kInfinity;
  }

  bool survives(int key) const {
    DropoutKey seed = head.getDropoutKey();
    return Rate(op).keeps(seed.hashQuery(query), seed.hashKey(key));
  }

  const Head &head;
  const Arguments &op;
  int query, column, columnEnd, keyHead;
  float max = -kInfinity, total = 0;
  float sums[4 * kMaxCells / 2 / kWarp] = {};
};

/// Stores a warp's slice of the spoilt rows again. `spoilt` has a bit for each
/// row that the thread held, and the warp's first is `firstQuery`.
inline void mendRows(uint32_t spoilt, const Head &head, int firstQuery,
                     int firstColumn) {
  if (!shiplap_drops_pairs || !ptx::ballot(spoilt))
    return;
  ptx::syncWarp();
#pragma nounroll
  for (int row = 0; row < shiplap_strips * kStrip; ++row) {
    uint32_t holders = ptx::ballot(spoilt >> row / 8 & 1) >> row % 8 * 4 & 15;
    if (!holders || firstQuery + row >= head.op.queries)
      continue;
    ExactRow exact(head, firstQuery + row, firstColumn);
    Walk walk(head, firstQuery - uint32_t(firstQuery) % shiplap_rows);
    while (Visit visit = walk.next())
#pragma nounroll
      for (int first = 0; first < shiplap_columns; first += kWarp)
        exact.add(visit, visit.firstColumn + first);
    exact.store();
  }
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PADDING_H
