// The sm_80 kernels, in which each warp multiplies on its own. They take every
// element type, width and alignment.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM80KERNELS_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM80KERNELS_H

#include "lowering/kernels/tiles/skeleton/Gradients.h"
#include "lowering/kernels/tiles/skeleton/PaddedSharedTile.h"
#include "lowering/kernels/tiles/skeleton/Padding.h"
#include "lowering/kernels/tiles/skeleton/QuerySums.h"

namespace shiplap::gpu {

/// A block's shared memory, and a warp's part in its work.
class WarpBlock {
public:
  WarpBlock()
      : layout({shiplap_rows, shiplap_columns, shiplap_slices * shiplap_slice,
                shiplap_slices * shiplap_value_slice, getElementBytes(),
                shiplap_stages, shiplap_is_backward, shiplap_splits_tiles,
                shiplap_query_sums != QuerySums::None}) {
    uint32_t warp = ptx::getWarp();
    row = warp / shiplap_slices * shiplap_strips * kStrip;
    slice = warp % shiplap_slices;
  }

  PaddedSharedTile getResident() const {
    return {ptx::getSharedMemory(), layout.pitch};
  }
  PaddedSharedTile getResidentValues() const {
    return {ptx::getSharedMemory() + layout.residentValues, layout.valuePitch};
  }
  PaddedSharedTile getGrads() const {
    return {ptx::getSharedMemory() + layout.grads, layout.gradPitch};
  }
  /// To be called once those two have been asked for.
  void roundResidents() const {
    if (!getResident().isRounded())
      return;
    ptx::waitForCopies();
    getResident().round(shiplap_rows);
    if (shiplap_is_backward)
      getResidentValues().round(shiplap_rows);
  }

  /// All threads call it, once the two tiles have landed.
  static void clearPadding(PaddedSharedTile first, PaddedSharedTile second,
                           int rows) {
    first.forEachSixteenBytes(rows, clearNonFinite);
    second.forEachSixteenBytes(rows, clearNonFinite);
    ptx::syncBlock();
  }

  struct Stage {
    PaddedSharedTile columns, values;
    ptx::Shared statistics;
  };

  /// Calls `use(visit, stage)` for each tile of the walk, while the next one is
  /// being copied. Copies started earlier have landed by the first call.
  template <typename Use>
  void stream(Walk walk, const Matrix &columns, const Matrix &values,
              Address statistics, Use use) const {
    auto fill = [&](const Visit &visit, int number) {
      Stage stage = getStage(number);
      stage.columns.fill(columns, visit.firstColumn, shiplap_columns);
      stage.values.fill(values, visit.firstColumn, shiplap_columns);
      int thread = ptx::getThread();
      if (shiplap_rows_are_keys && thread < shiplap_columns)
        ptx::copyAsync(stage.statistics + thread * kStatisticsBytes,
                       statistics + int64_t{visit.firstColumn + thread} *
                                        kStatisticsBytes,
                       kStatisticsBytes, kStatisticsBytes);
    };
    // The first round only copies, so that the code for that stands once.
    Visit visit = {-1, false, false};
    int number = 0;
    do {
      Visit next = walk.next();
      if (visit) {
        ptx::waitForCopies();
        getStage(number).columns.round(shiplap_columns);
        getStage(number).values.round(shiplap_columns);
      }
      ptx::syncBlock();
      if (shiplap_stages == 2 && next)
        fill(next, number ^ 1);
      if (visit)
        use(visit, getStage(number));
      if (shiplap_stages == 1 && next) {
        ptx::syncBlock();
        fill(next, 0);
      }
      number ^= shiplap_stages - 1;
      visit = next;
    } while (visit);
    ptx::waitForCopies();
  }

  /// The warp's first row within the block, and its slice of the results.
  int row, slice;

private:
  Stage getStage(int number) const {
    ptx::Shared start =
        ptx::getSharedMemory() + layout.stages + number * layout.stageBytes;
    int rest = shiplap_splits_tiles ? layout.rest : 0;
    return {{start, layout.pitch, rest},
            {start + layout.streamedValues, layout.valuePitch, rest},
            start + layout.statistics};
  }

  WarpLayout layout;
};

inline void runWarpForward(const Arguments &op) {
  Fault fault(op);
  Task task = Task::get(op, ptx::getBlock());
  Head head(op, fault, task.batch, task.head);
  int keyHead = uint32_t(task.head) / getGroup(op);
  WarpBlock block;
  block.getResident().fill(
      {op.query, task.batch, task.head, int(op.queries), shiplap_width},
      task.firstRow, shiplap_rows);
  block.roundResidents();

  int firstQuery = task.firstRow + block.row;
  int firstColumn = block.slice * shiplap_value_slice;
  Softmax softmax(head, firstQuery);
  ValueSlice output;
  output.clear();
  block.stream(
      Walk(head, task.firstRow),
      {op.key, task.batch, keyHead, int(op.keys), shiplap_width},
      {op.value, task.batch, keyHead, int(op.keys), shiplap_value_width}, 0,
      [&](const Visit &visit, const WarpBlock::Stage &stage) {
        Scores scores;
        multiplyRows(scores, block.getResident().from(block.row), stage.columns,
                     shiplap_width);
        softmax.weigh(scores, visit);
        softmax.rescale(output);
        addWeighted(output, scores, stage.values.from(0, firstColumn));
      });
  // Finding the task again spares the main loop the registers that held it.
  task = Task::get(op, ptx::rereadBlock());
  uint32_t spoilt = softmax.finish(output, task, block.slice == 0);
  output.store(
      {op.output, task.batch, task.head, int(op.queries), shiplap_value_width},
      firstQuery, firstColumn);
  mendRows(spoilt, Head(op, fault, task.batch, task.head), firstQuery,
           firstColumn);
}

/// The fifth product. The warps exchange the scores' gradients, and each then
/// takes some queries against all of the block's keys.
inline void addQueryGradients(const WarpBlock &block, const Head &head,
                              Scores &grads, int firstQuery) {
  storeScores(block.getGrads().from(block.row), grads);
  ptx::syncBlock();
  uint32_t strips = shiplap_columns / kStrip;
  uint32_t patches = strips * (shiplap_slice / shiplap_query_slice);
  for (uint32_t number = block.row / kStrip; number < patches;
       number += shiplap_rows / kStrip) {
    int query = number % strips * kStrip;
    int column = number / strips * shiplap_query_slice;
    Tile<shiplap_query_slice> patch;
    patch.clear();
    addTransposed(patch, block.getGrads().from(0, query),
                  block.getResident().from(0, column), shiplap_rows);
    addAtomically(locateQuerySums(head, firstQuery + query, column), patch);
  }
}

/// Gives the gradients of the block's rows: of keys and values, or of queries.
/// With one launch for each, no two blocks add to the same result, so the sums
/// are repeatable. Otherwise that of the keys also adds to the queries'.
inline void runWarpBackward(const BackwardArguments &op) {
  Fault fault(op);
  Task task = Task::get(op, ptx::getBlock());
  bool byKey = shiplap_rows_are_keys;
  auto getRows = [&](const Matrices &all, int width) {
    return Matrix(all, task.batch, task.head, getRowCount(op), width);
  };
  WarpBlock block;
  block.getResident().fill(getRows(byKey ? op.key : op.query, shiplap_width),
                           task.firstRow, shiplap_rows);
  block.getResidentValues().fill(
      getRows(byKey ? op.value : op.outputGrad, shiplap_value_width),
      task.firstRow, shiplap_rows);
  block.roundResidents();

  int firstRow = task.firstRow + block.row;
  int firstColumn = block.slice * shiplap_slice;
  int firstValueColumn = block.slice * shiplap_value_slice;
  CaptureSums captures(op, block.slice == 0);
  Slice rowGrads;
  ValueSlice valueGrads;
  rowGrads.clear();
  if (byKey)
    valueGrads.clear();

  int heads = byKey ? getGroup(op) : 1;
  bool hasPaddedRows = Head(op, fault, task.batch, task.head * heads)
                           .hasPaddedRows(task.firstRow);
  for (int i = 0; i < heads; ++i) {
    Head head(op, fault, task.batch, task.head * heads + i);
    auto getColumns = [&](const Matrices &all, int width) {
      return Matrix(all, task.batch,
                    byKey ? head.head : uint32_t(head.head) / getGroup(op),
                    getColumnCount(op), width);
    };
    Gradients gradients(head, firstRow, captures);
    block.stream(
        Walk(head, task.firstRow),
        getColumns(byKey ? op.query : op.key, shiplap_width),
        getColumns(byKey ? op.outputGrad : op.value, shiplap_value_width),
        locateStatistics(op, head.getNumber(), 0),
        [&](const Visit &visit, const WarpBlock::Stage &stage) {
          if (hasPaddedRows)
            WarpBlock::clearPadding(block.getResident(),
                                    block.getResidentValues(), shiplap_rows);
          hasPaddedRows = false;
          if (visit.padded)
            WarpBlock::clearPadding(stage.columns, stage.values,
                                    shiplap_columns);
          Scores weights, grads;
          multiplyRows(weights, block.getResident().from(block.row),
                       stage.columns, shiplap_width);
          gradients.compute(weights, grads, visit, stage.statistics, [&] {
            multiplyRows(grads, block.getResidentValues().from(block.row),
                         stage.values, shiplap_value_width);
          });
          if (byKey)
            addWeighted(valueGrads, weights,
                        stage.values.from(0, firstValueColumn));
          addWeighted(rowGrads, grads, stage.columns.from(0, firstColumn));
          if (shiplap_query_sums != QuerySums::None)
            addQueryGradients(block, head, grads, visit.firstColumn);
        });
  }

  captures.finish();
  task = Task::get(op, ptx::rereadBlock());
  rowGrads.scale(shiplap_scale);
  rowGrads.store(getRows(byKey ? op.keyGrad : op.queryGrad, shiplap_width),
                 firstRow, firstColumn);
  if (!byKey)
    return;
  valueGrads.scale(Rate(op).getKeptScale());
  valueGrads.store(getRows(op.valueGrad, shiplap_value_width), firstRow,
                   firstValueColumn);
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM80KERNELS_H
