// The backward pass between its matmuls: probabilities are recomputed, and
// their gradients taken back through dropout, softmax and the score function.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_GRADIENTS_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_GRADIENTS_H

#include "lowering/kernels/tiles/skeleton/Captures.h"
#include "lowering/kernels/tiles/skeleton/Statistics.h"

namespace shiplap::gpu {

/// The state of a warp's rows, from `firstRow` on, within one query head.
class Gradients {
public:
  Gradients(const Head &head, int firstRow, CaptureSums &captures)
      : head(head), firstRow(firstRow), captures(captures), rate(head.op),
        keptScale(rate.getKeptScale()) {
    head.preload(firstRow);
    if (shiplap_has_dropout)
      dropoutKey = head.getDropoutKey();
    UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row) {
      if (shiplap_rows_are_keys) {
        ofRows[row].words[kHash] = dropoutKey.hashKey(firstRow + placeRow(row));
        continue;
      }
      Address start =
          locateStatistics(static_cast<const BackwardArguments &>(head.op),
                           head.getNumber(), firstRow);
      UNROLLED_FOR (int i = 0; i < kStatistics; ++i)
        ofRows[row].words[i] = ptx::global<uint32_t>(
            start + placeStatistic(Statistic(i), placeRow(row)));
    }
  }
  ~Gradients() { captures.finishRows(); }

  /// Turns `products` of queries and keys into the weights that values had, and
  /// `grads` of those weights into the gradients of the scaled products.
  /// Neither includes the constant factors of the scale and of dropout.
  ///
  /// If rows are keys, the columns' statistics are at `statistics`. `grads` is
  /// not touched before `awaitGrads` is called.
  template <typename Await>
  void compute(Scores &products, Scores &grads, const Visit &visit,
               ptx::Shared statistics, Await awaitGrads) {
    KeyHashes hashes(dropoutKey, visit.firstColumn);
    auto sweep = [&](bool irregular, bool weighs, bool differentiates) {
      Kept keeps(head, visit, firstRow);
      if (irregular)
        keeps.prepare();
      UNROLLED_FOR (int even = 0; even < Scores::getHeldColumns(); even += 2) {
        Line ofColumns[2];
        auto fetch = [&](Statistic which) {
          if (shiplap_rows_are_keys)
            ptx::loadPair(statistics + placeStatistic(which, placeColumn(0)) +
                              4 * even * kStatisticsBytes,
                          ofColumns[0].words[which], ofColumns[1].words[which]);
          else if (which == kHash)
            hashes.get(even, ofColumns[0].words[kHash],
                       ofColumns[1].words[kHash]);
        };
        if (weighs)
          fetch(kOffset);
        if (weighs && irregular)
          fetch(kShift);
        if (differentiates)
          fetch(kDelta);
        if (differentiates && shiplap_has_dropout)
          fetch(kHash);

        UNROLLED_FOR (int i = 0; i < 2 * getHeldRows(); ++i) {
          int row = i / 2, column = even + i % 2;
          Pair pair = {row, Place::ofRow(firstRow, row),
                       Place::ofColumn(visit.firstColumn, column),
                       shiplap_rows_are_keys ? ofColumns[i % 2] : ofRows[row],
                       shiplap_rows_are_keys ? ofRows[row] : ofColumns[i % 2]};
          float &cell = products.at(row, column);
          float product = cell;
          if (weighs)
            cell = getProbability(pair, cell, irregular,
                                  !irregular || keeps(row, column));
          if (differentiates)
            differentiate(pair, product, cell, grads.at(row, column));
        }
      }
    };

    // A derivative that needs the score shares work with the score function.
    bool together = shiplap_derivative_reads_score;
    if (together)
      awaitGrads();
    if (visit.irregular || !isHalf())
      sweep(/*irregular=*/true, /*weighs=*/true, together);
    else
      sweep(/*irregular=*/false, /*weighs=*/true, together);
    if (together)
      return;
    awaitGrads();
    sweep(/*irregular=*/false, /*weighs=*/false, /*differentiates=*/true);
  }

private:
  /// A query's statistics, or a key's hash.
  struct Line {
    uint32_t words[kStatistics];
    float get(Statistic which) const { return asFloat(words[which]); }
  };
  struct Pair {
    int heldRow;
    Place row, column;
    const Line &query, &key;
  };

  float getProbability(const Pair &pair, float product, bool irregular,
                       bool kept) const {
    float offset = pair.query.get(kOffset);
    float score = head.score(product, pair.row, pair.column, kept);
    if (!irregular)
      return ptx::exp2(
          __builtin_fmaf(score, shiplap_score_unit * kLog2E, offset));
    score = score * shiplap_score_unit - pair.query.get(kShift);
    float power = __builtin_fmaf(score, kLog2E, offset);
    return ptx::exp2(kept ? power : -kInfinity);
  }

  void differentiate(const Pair &pair, float product, float &weight,
                     float &grad) {
    float probability = weight, delta = pair.query.get(kDelta);
    if (shiplap_has_dropout) {
      bool survives =
          rate.keeps(pair.query.words[kHash], pair.key.words[kHash]);
      weight = survives ? weight : 0;
      grad = __builtin_fmaf(survives ? grad : 0, keptScale, -delta);
    } else {
      grad -= delta;
    }
    grad *= probability;
    if (!shiplap_has_score)
      return;
    // The derivative may not be finite where the pair is not kept.
    bool active = probability != 0;
    float result = head.differentiate(grad, product, pair.row, pair.column,
                                      active, captures, pair.heldRow);
    // Nor may the value, unless it is among the block's rows, which are
    // cleared.
    bool isFinite = shiplap_derivative_is_identity && shiplap_rows_are_keys;
    grad = active || isFinite ? result : 0;
  }

  const Head &head;
  int firstRow;
  CaptureSums &captures;
  Rate rate;
  float keptScale;
  DropoutKey dropoutKey;
  Line ofRows[kMaxRows];
};

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_GRADIENTS_H
