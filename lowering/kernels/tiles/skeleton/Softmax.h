// The forward pass between its two matmuls: the score function, the mask, a
// running softmax and dropout.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SOFTMAX_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SOFTMAX_H

#include "lowering/kernels/tiles/skeleton/Head.h"

namespace shiplap::gpu {

/// exp(s - m) is one fused multiply-add and an exp2, but that rounds m log2(e).
/// Where the error would show in the element type, m is subtracted first.
inline bool isHuge(float rowMax) {
  return !isHalf() || __builtin_fabsf(rowMax) > 1024;
}

/// The state of a warp's queries, from `firstQuery` on.
class Softmax {
public:
  Softmax(const Head &head, int firstQuery)
      : head(head), firstQuery(firstQuery), rate(head.op) {
    head.preload(firstQuery);
    if (shiplap_has_dropout)
      dropoutKey = head.getDropoutKey();
    UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row) {
      max[row] = -kInfinity;
      sum[row] = 0;
      queryHashes[row] = dropoutKey.hashQuery(getQuery(row));
    }
  }

  /// Turns products of queries and keys into the weights of values.
  template <typename Hashes>
  void weigh(Scores &tile, const Visit &visit, const Hashes &hashes) {
    applyRegions(tile, visit);
    exponentiate(tile);
    if (shiplap_has_dropout)
      drop(tile, hashes);
  }
  void weigh(Scores &tile, const Visit &visit) {
    weigh(tile, visit, KeyHashes(dropoutKey, visit.firstColumn));
  }

  /// Brings the sum over earlier tiles to the scale of the last weights.
  void rescale(ValueSlice &output) const { output.scaleRows(decay); }

  /// Normalises the output. One warp of those that share rows `writes`. Gives a
  /// bit for each of the thread's rows that is not finite though its scores
  /// are.
  uint32_t finish(ValueSlice &output, const Task &task, bool writes) {
    float factors[kMaxRows];
    // A value spoils its column in every row, so one row tells.
    float probe = 0;
    UNROLLED_FOR (int column = 0; column < ValueSlice::getHeldColumns();
                  ++column)
      probe = __builtin_fmaf(output.at(0, column), 0, probe);
    uint32_t spoilt = 0;
    UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row) {
      float total = sumAlongRow(sum[row]);
      spoilt |= uint32_t{probe != 0 && total >= 0} << row;
      factors[row] = total == 0 ? 0 : rate.getKeptScale() / total;
      if (!writes || ptx::getLane() % 4 || getQuery(row) >= head.op.queries)
        continue;
      int64_t number = task.batch * head.op.heads + task.head;
      int64_t offset = 4 * (number * head.op.queries + getQuery(row));
      ptx::global<float>(head.op.rowMax + offset) = max[row];
      ptx::global<float>(head.op.logSum + offset) =
          total == 0 ? 0 : ptx::log2(total) * (1 / kLog2E);
    }
    output.scaleRows(factors);
    return spoilt;
  }

private:
  int getQuery(int row) const { return firstQuery + placeRow(row); }

  void applyRegions(Scores &tile, const Visit &visit) const {
    auto apply = [&](bool irregular) {
      Kept keeps(head, visit, firstQuery);
      if (irregular)
        keeps.prepare();
      tile.forEach([&](float &cell, int row, int column) {
        bool kept = !irregular || keeps(row, column);
        cell = head.score(cell, Place::ofRow(firstQuery, row),
                          Place::ofColumn(visit.firstColumn, column), kept);
        cell = kept ? cell : -kInfinity;
      });
    };
    if (visit.irregular)
      apply(true);
    else
      apply(false);
  }

  void exponentiate(Scores &tile) {
    float scale = shiplap_score_unit;
    float shifts[kMaxRows];
    bool huge = false;
    UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row) {
      float top = tile.at(row, 0);
      UNROLLED_FOR (int column = 1; column < Scores::getHeldColumns(); ++column)
        top = __builtin_fmaxf(top, tile.at(row, column));
      top = __builtin_fmaxf(max[row], maxAlongRow(top) * scale);
      shifts[row] = top == -kInfinity ? 0 : top;
      decay[row] = ptx::exp2((max[row] - shifts[row]) * kLog2E);
      max[row] = top;
      sum[row] *= decay[row];
      huge |= isHuge(shifts[row]);
    }
    if (huge)
      tile.forEach([&](float &cell, int row, int) {
        cell = cell * scale - shifts[row];
      });
    float factor = huge ? kLog2E : scale * kLog2E;
    UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row)
      shifts[row] = huge ? 0 : shifts[row] * -kLog2E;
    tile.forEach([&](float &cell, int row, int) {
      cell = ptx::exp2(__builtin_fmaf(cell, factor, shifts[row]));
      sum[row] += cell;
    });
  }

  template <typename Hashes>
  void drop(Scores &tile, const Hashes &hashes) const {
    UNROLLED_FOR (int even = 0; even < Scores::getHeldColumns(); even += 2) {
      uint32_t pair[2];
      hashes.get(even, pair[0], pair[1]);
      UNROLLED_FOR (int i = 0; i < 2 * getHeldRows(); ++i) {
        float &cell = tile.at(i / 2, even + i % 2);
        cell = rate.keeps(queryHashes[i / 2], pair[i % 2]) ? cell : 0;
      }
    }
  }

  const Head &head;
  int firstQuery;
  Rate rate;
  DropoutKey dropoutKey;
  uint32_t queryHashes[kMaxRows];
  /// `sum` covers the thread's own columns only.
  float max[kMaxRows], sum[kMaxRows], decay[kMaxRows];
};

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SOFTMAX_H
