// The sm_90a backward kernel, which has five matmuls.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90BACKWARD_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90BACKWARD_H

#include "lowering/kernels/tiles/skeleton/Gradients.h"
#include "lowering/kernels/tiles/skeleton/Padding.h"
#include "lowering/kernels/tiles/skeleton/QuerySums.h"
#include "lowering/kernels/tiles/skeleton/Sm90Block.h"

namespace shiplap::gpu {

/// A warp's 16 queries by kSheetColumns columns of the query's gradient.
using QueryPatch = Tile<kSheetColumns>;

inline void loadBackward(GroupBlock &block, const TensorMaps &maps,
                         const BackwardArguments &op, const Task &task) {
  Fault fault(op);
  SwizzledSharedTile keys = block.getResident(),
                     values = block.getResidentValues();
  block.residents.push(
      kAnyTile, keys.getBytes() + values.getBytes(), [&](ptx::Mbarrier done) {
        keys.fill(maps.key, task.batch, task.head, task.firstRow, done);
        values.fill(maps.value, task.batch, task.head, task.firstRow, done);
      });
  for (int i = 0, heads = getGroup(op); i < heads; ++i) {
    Head head(op, fault, task.batch, task.head * heads + i);
    Walk walk(head, task.firstRow);
    Visit visit;
    do {
      visit = walk.next();
      int first = visit.firstColumn;
      block.columns.push(
          visit, block.layout.stageBytes, [&](ptx::Mbarrier done) {
            block.getColumns().fill(maps.query, task.batch, head.head, first,
                                    done);
            block.getValues().fill(maps.outputGrad, task.batch, head.head,
                                   first, done);
            ptx::copyBytes(block.getStatistics(),
                           locateStatistics(op, head.getNumber(), first),
                           shiplap_columns * kStatisticsBytes, done);
          });
    } while (visit);
  }
}

/// The fifth product. Its left operand is the scores' gradients of both groups'
/// keys, which they exchange through one of two sheets in turn.
class QueryGradients {
public:
  explicit QueryGradients(const GroupBlock &block) : block(block) {}
  ~QueryGradients() {
    if (ptx::getLane() == 0)
      ptx::waitForAdditions();
  }

  void share(const Weights &grads) const {
    int lane = ptx::getLane();
    UNROLLED_FOR (int step = 0; step < Weights::getSteps(); ++step)
      ptx::storeMatrices(getSharedTile().locate(block.warp * kStrip + lane % 16,
                                                2 * step + lane / 16),
                         grads.words + 4 * step);
    ptx::fenceProxy();
  }

  /// Calls `startNext`, which starts one group of products, as soon as the last
  /// of its own has started. That group keeps the tensor cores busy while this
  /// sends its sums. Then it calls `finish`.
  template <typename StartNext, typename Finish>
  void add(const Head &head, int firstQuery, StartNext startNext,
           Finish finish) {
    // The widest heads have no registers for both at once.
    bool overlaps = shiplap_slices == 1;
    if (!overlaps) {
      startNext();
      finish();
    }
    ptx::syncAt(1, kComputingThreads);
    // The groups halve the blocks of columns, or take the only one in turn.
    int blocks = shiplap_slices * shiplap_slice / kSheetColumns;
    if (blocks > 1 || turn == block.group) {
      int own = ceilDiv(blocks, 2);
      UNROLLED_FOR (int i = 0; i < own; ++i) {
        int columnBlock = blocks > 1 ? block.group * own + i : 0;
        QueryPatch patch;
        startProduct(patch, columnBlock);
        if (i + 1 < own || !overlaps) {
          finishProducts<0>(patch);
        } else {
          startNext();
          finishProducts<1>(patch);
        }
        send(patch, locateQuerySums(
                        head, firstQuery + block.warp % kGroupWarps * kStrip,
                        columnBlock * kSheetColumns));
      }
      if (overlaps)
        finish();
    } else {
      startNext();
      finish();
    }
    turn ^= 1;
  }

private:
  SwizzledSharedTile getSharedTile() const {
    return {block.locate(block.layout.grads +
                         turn * GroupLayout::kRows * kSheetPitch),
            GroupLayout::kRows, kSheetColumns};
  }

  void startProduct(QueryPatch &patch, int columnBlock) const {
    SwizzledSharedTile keys = block.getResident().from(0, columnBlock);
    patch.forEach([](float &cell, int, int) { ptx::forget(cell); });
    ptx::fenceProducts();
    UNROLLED_FOR (int step = 0; step < shiplap_rows / 16; ++step)
      ptx::multiplyShared<true>(patch.cells, kSheetColumns,
                                getSharedTile().describeRows(step),
                                keys.describeRows(step), step > 0);
    ptx::commitProducts();
  }

  void send(QueryPatch &patch, Address sums) const {
    if (shiplap_query_sums == QuerySums::Atomic)
      return addAtomically(sums, patch);
    int lane = ptx::getLane();
    ptx::Shared staged = block.getStaging();
    if (lane == 0)
      ptx::waitForSources();
    ptx::syncWarp();
    UNROLLED_FOR (int eighth = 0; eighth < kSheetColumns / 8; ++eighth)
      ptx::storeFloats(staged + placeQuerySum(4 * eighth),
                       patch.getFragment(0, eighth));
    ptx::fenceProxy();
    ptx::syncWarp();
    if (lane == 0)
      ptx::addBytes(sums, staged, kPatchBytes);
  }

  const GroupBlock &block;
  int turn = 0;
};

/// Both groups call it, once the two tiles have landed.
inline void clearPadding(SwizzledSharedTile first, SwizzledSharedTile second) {
  auto clear = [](SwizzledSharedTile tile) {
#pragma nounroll
    for (int byte = 16 * (ptx::rereadThread() % kComputingThreads);
         byte < tile.getBytes(); byte += 16 * kComputingThreads)
      clearNonFinite(tile.start + byte);
  };
  clear(first);
  clear(second);
  ptx::fenceProxy();
  ptx::syncAt(2, kComputingThreads);
}

inline void computeBackward(GroupBlock &block, const BackwardArguments &op,
                            const Task &task) {
  Fault fault(op);
  // The groups take halves of the rows, or of the gradients' columns.
  int slice = shiplap_slices == 1 ? 0 : block.group;
  int firstRow = (block.group - slice) * kGroupRows;
  int firstKey = task.firstRow + firstRow + block.warp % kGroupWarps * kStrip;
  SwizzledSharedTile keys = block.getResident().from(firstRow);
  SwizzledSharedTile values = block.getResidentValues().from(firstRow);
  CaptureSums captures(op, slice == 0);
  QueryGradients queryGrads(block);
  Slice keyGrads;
  ValueSlice valueGrads;
  keyGrads.clear();
  valueGrads.clear();

  bool hasPaddedRows = Head(op, fault, task.batch, task.head * getGroup(op))
                           .hasPaddedRows(task.firstRow);
  block.residents.await();
  if (hasPaddedRows)
    clearPadding(block.getResident(), block.getResidentValues());
  for (int i = 0, heads = getGroup(op); i < heads; ++i) {
    Head head(op, fault, task.batch, task.head * heads + i);
    Gradients gradients(head, firstKey, captures);
    while (Visit visit = block.columns.awaitVisit()) {
      if (visit.padded)
        clearPadding(block.getColumns(), block.getValues());
      Scores scores, grads;
      // Wide rows have more descriptors than registers are left. This zero,
      // which ptxas cannot see through, keeps it from hoisting them.
      int zero = shiplap_slices == 1 ? 0 : uint32_t(visit.firstColumn) % kStrip;
      startRowProducts(scores, keys.from(zero), block.getColumns());
      startRowProducts(grads, values.from(zero), block.getValues());
      finishProducts<1>(scores);
      gradients.compute(scores, grads, visit, block.getStatistics(), [&] {
        pin(scores);
        finishProducts<0>(grads);
      });
      Weights weights, packedGrads;
      weights.set(scores);
      startWeightedSums(valueGrads, weights,
                        block.getValues().from(0, slice * shiplap_value_slice /
                                                      kSheetColumns));
      packedGrads.set(grads);
      queryGrads.share(packedGrads);
      queryGrads.add(
          head, visit.firstColumn,
          [&] {
            startWeightedSums(keyGrads, packedGrads,
                              block.getColumns().from(0, slice * shiplap_slice /
                                                             kSheetColumns));
          },
          [&] {
            finishProducts<0>(valueGrads, keyGrads, weights, packedGrads);
          });
      block.columns.release();
    }
    block.columns.release();
  }

  captures.finish();
  if (ptx::getLane() == 0)
    ptx::waitForSources();
  ptx::syncWarp();
  auto store = [&](auto &tile, const Matrices &all, int width, int column) {
    Matrix matrix(all, task.batch, task.head, op.keys, width);
    if (shiplap_slices == 1)
      storeStaged(tile, block.getStaging(), matrix, firstKey);
    else
      tile.store(matrix, firstKey, column);
  };
  keyGrads.scale(shiplap_scale);
  store(keyGrads, op.keyGrad, shiplap_width, slice * shiplap_slice);
  valueGrads.scale(Rate(op).getKeptScale());
  store(valueGrads, op.valueGrad, shiplap_value_width,
        slice * shiplap_value_slice);
}

/// A block holds some keys. Blocks add to the same sums of the query's
/// gradient, so those are not repeatable.
inline void runGroupBackward(const BackwardArguments &op,
                             const TensorMaps &maps) {
  GroupBlock block;
  block.specialize(
      [&] { loadBackward(block, maps, op, Task::get(op, ptx::getBlock())); },
      [&] { computeBackward(block, op, Task::get(op, ptx::getBlock())); });
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90BACKWARD_H
