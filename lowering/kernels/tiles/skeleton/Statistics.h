// What the backward pass needs to know of each query, and the kernel that works
// it out.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_STATISTICS_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_STATISTICS_H

#include "lowering/kernels/tiles/skeleton/Softmax.h"

namespace shiplap::gpu {

/// A probability is exp2((score - shift) log2(e) + offset). The shift is zero
/// unless the row is huge. `delta` is what softmax's derivative subtracts from
/// the gradient of each probability, and `hash` is dropout's.
///
/// Queries are stored in pairs, so that one load gives a thread a statistic of
/// two neighbouring columns.
enum Statistic { kOffset, kDelta, kShift, kHash, kStatistics };
static_assert(4 * kStatistics == kStatisticsBytes);

/// In bytes from the start of the statistics of an even query.
inline int placeStatistic(Statistic statistic, uint32_t query) {
  return query / 2 * 2 * kStatisticsBytes + 8 * statistic + query % 2 * 4;
}

inline int getPaddedQueries(const Arguments &op) {
  return roundUp(op.queries, kStatisticsPadding);
}

inline Address locateStatistics(const BackwardArguments &op, int64_t head,
                                int evenQuery) {
  return op.statistics +
         (head * getPaddedQueries(op) + evenQuery) * kStatisticsBytes;
}

/// The lanes of a row each take every fourth piece of it.
inline float dotRows(Address a, Address b) {
  int bytes = shiplap_value_width * getElementBytes();
  float sum = 0;
  auto add = [&](uint32_t x, uint32_t y) {
    sum = isHalf() ? __builtin_fmaf(ptx::unpack(x), ptx::unpack(y), sum)
                   : __builtin_fmaf(asFloat(x), asFloat(y), sum);
  };
  int lane = ptx::getLane() % 4;
  if (shiplap_input_alignment < 16 || bytes % 16) {
    for (int i = lane * getElementBytes(); i < bytes;
         i += 4 * getElementBytes())
      if (isHalf())
        add(ptx::global<uint16_t>(a + i), ptx::global<uint16_t>(b + i));
      else
        add(ptx::global<uint32_t>(a + i), ptx::global<uint32_t>(b + i));
    return sum;
  }
#pragma unroll 4
  for (int i = 16 * lane; i < bytes; i += 64) {
    ptx::Words4 x = ptx::global<ptx::Words4>(a + i);
    ptx::Words4 y = ptx::global<ptx::Words4>(b + i);
    UNROLLED_FOR (int word = 0; word < 4; ++word) {
      add(x[word], y[word]);
      if (isHalf())
        add(x[word] >> 16, y[word] >> 16);
    }
  }
  return sum;
}

/// Four lanes share a query. Queries of the padding get no probability.
inline void prepareStatistics(const BackwardArguments &op) {
  static_assert(kHelperThreads == 4 * kPreparedRows);
  uint32_t block = ptx::getBlock(),
           blocks = getPaddedQueries(op) / kPreparedRows;
  uint32_t number = block / blocks;
  int batch = number / uint32_t(op.heads), head = number % uint32_t(op.heads);
  int query = block % blocks * kPreparedRows + ptx::getThread() / 4;

  float rowMax = -kInfinity, logSum = 0, delta = 0;
  if (query < op.queries) {
    int64_t offset = 4 * (number * op.queries + query);
    rowMax = ptx::global<float>(op.rowMax + offset);
    logSum = ptx::global<float>(op.logSum + offset);
    auto locate = [&](const Matrices &all) {
      return Matrix(all, batch, head, 0, 0).locate(query, 0);
    };
    delta = dotRows(locate(op.output), locate(op.outputGrad));
    if (shiplap_has_lse_grad && ptx::getLane() % 4 == 0)
      delta -= ptx::global<float>(op.lseGrad + offset);
  }
  delta = sumAlongRow(delta);

  bool empty = rowMax == -kInfinity && logSum == 0;
  bool huge = !empty && isHuge(rowMax);
  float offset = (huge ? logSum : rowMax + logSum) * -kLog2E;
  // A delta that is not finite spoils all the row's gradients, though the
  // element behind it may be cleared as padding.
  offset = empty ? -kInfinity : __builtin_fmaf(delta, 0, offset);
  uint32_t hash = 0;
  if (shiplap_has_dropout)
    hash = DropoutKey(op, batch, head).hashQuery(query);
  auto statistic = Statistic(ptx::getLane() % 4);
  ptx::global<uint32_t>(locateStatistics(op, number, 0) +
                        int64_t{query / 2 * 2} * kStatisticsBytes +
                        placeStatistic(statistic, query % 2)) =
      statistic == kOffset  ? asBits(offset)
      : statistic == kDelta ? asBits(empty ? 0 : delta)
      : statistic == kShift ? asBits(huge ? rowMax : 0)
                            : hash;

  int flags = ptx::syncBlockAny(huge) ? kHasHugeRow : 0;
  if (shiplap_drops_pairs && ptx::syncBlockAny(empty && query < op.queries))
    flags |= kHasEmptyRow;
  if (ptx::getThread() == 0)
    ptx::global<uint8_t>(op.hugeRows + block) = flags;
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_STATISTICS_H
