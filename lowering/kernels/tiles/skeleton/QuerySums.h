// The f32 sums of the query's gradient, to which the blocks of a five-matmul
// kernel add. Each strip of 16 queries lies as a warp's threads hold it.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_QUERYSUMS_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_QUERYSUMS_H

#include "lowering/kernels/tiles/skeleton/Statistics.h"

namespace shiplap::gpu {

/// Where a strip's sums begin, from a column that is a multiple of 8.
inline Address locateQuerySums(const Head &head, uint32_t firstQuery,
                               int column) {
  const auto &op = static_cast<const BackwardArguments &>(head.op);
  int64_t query = head.getNumber() * getPaddedQueries(op) + firstQuery;
  return op.querySums +
         4 * (query * shiplap_slices * shiplap_slice + kStrip * column);
}

/// In bytes from there. An atomic takes one cell of each thread, and TMA four.
inline int placeQuerySum(int cell) {
  return shiplap_query_sums == QuerySums::Bulk
             ? 16 * (cell / 4 * kWarp + ptx::getLane()) + cell % 4 * 4
             : 4 * (cell * kWarp + ptx::getLane());
}

template <const int &Width>
void addAtomically(Address sums, Tile<Width> &patch) {
  // Constants from one address become immediates, and take no registers.
  Address first = sums + placeQuerySum(0);
  UNROLLED_FOR (int cell = 0; cell < Width / 2; ++cell)
    ptx::atomicAdd(first + 4 * kWarp * cell, patch.cells[cell]);
}

/// Scales the sums, and calls `store(tile, matrix, first query)` for each warp.
template <typename Store>
void convertQuerySums(const BackwardArguments &op, Store store) {
  static_assert(kHelperThreads / kWarp * kStrip == kStatisticsPadding);
  uint32_t blocks = getPaddedQueries(op) / kStatisticsPadding;
  uint32_t number = ptx::getBlock() / blocks, heads = op.heads;
  int first =
      ptx::getBlock() % blocks * kStatisticsPadding + ptx::getWarp() * kStrip;
  Fault fault(op);
  Head head(op, fault, number / heads, number % heads);
  Slice grads;
  Address sums = locateQuerySums(head, first, 0);
  UNROLLED_FOR (int cell = 0; cell < shiplap_slice / 2; cell += 4) {
    ptx::Floats4 four;
    if (shiplap_query_sums == QuerySums::Bulk)
      four = ptx::global<ptx::Floats4>(sums + placeQuerySum(cell));
    else
      UNROLLED_FOR (int i = 0; i < 4; ++i)
        four[i] = ptx::global<float>(sums + placeQuerySum(cell + i));
    UNROLLED_FOR (int i = 0; i < 4; ++i)
      grads.cells[cell + i] = four[i] * shiplap_scale;
  }
  store(grads,
        Matrix(op.queryGrad, head.batch, head.head, op.queries, shiplap_width),
        first);
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_QUERYSUMS_H
