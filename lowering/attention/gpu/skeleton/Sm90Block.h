// The sm_90a kernels. One warp finds the tiles and has TMA load them. Two
// warpgroups, which get nearly all the registers, each compute 64 of the rows.
#ifndef SHIPLAP_LOWERING_ATTENTION_GPU_SKELETON_SM90KERNELS_H
#define SHIPLAP_LOWERING_ATTENTION_GPU_SKELETON_SM90KERNELS_H

#include "lowering/attention/gpu/skeleton/Gradients.h"
#include "lowering/attention/gpu/skeleton/SwizzledSharedTile.h"

namespace shiplap::gpu {

struct TensorMaps {
  ptx::TensorMap query, key, value, outputGrad;
};

/// A block's shared memory, and a warp's part in its work.
class GroupBlock {
public:
  GroupBlock()
      : layout(shiplap_columns, shiplap_slice, shiplap_value_slice,
               shiplap_stages, shiplap_is_backward),
        warp(ptx::getWarp() - kGroupWarps), group(warp / kGroupWarps) {
    if (ptx::getThread() == 0) {
      residents.initialize();
      columns.initialize();
      values.initialize();
      ptx::fenceProxy();
    }
    ptx::syncBlock();
  }

  /// Runs `load` on one warp, and `compute` on the two warpgroups.
  template <typename Load, typename Compute>
  void specialize(Load load, Compute compute) const {
    // Together they have what the block started with, 168 for each thread.
    if (warp >= 0) {
      ptx::raiseRegisters<240>();
      return compute();
    }
    ptx::lowerRegisters<24>();
    if (warp == -kGroupWarps)
      load();
  }

  SwizzledSharedTile getResident() const {
    return {locate(layout.resident), shiplap_rows, shiplap_slice};
  }
  SwizzledSharedTile getResidentValues() const {
    return {locate(layout.residentValues), shiplap_rows, shiplap_value_slice};
  }
  SwizzledSharedTile getColumns() const {
    return {locate(layout.stages, columns), shiplap_columns, shiplap_slice};
  }
  /// The backward pass loads them together with the columns.
  SwizzledSharedTile getValues() const {
    return {locate(layout.stages + layout.values,
                   shiplap_is_backward ? columns : values),
            shiplap_columns, shiplap_value_slice};
  }
  ptx::Shared getStatistics() const {
    return locate(layout.stages + layout.statistics, columns);
  }
  ptx::Shared locate(int offset) const {
    return ptx::getSharedMemory() + offset;
  }

  const GroupLayout layout;
  /// Among the computing ones.
  const int warp, group;
  Queue residents{0, 1};
  Queue columns{1, shiplap_stages}, values{2, shiplap_stages};

private:
  ptx::Shared locate(int offset, const Queue &queue) const {
    return locate(offset + queue.getStage() * layout.stageBytes);
  }
};

inline constexpr int kComputingThreads = kComputingWarps * kWarp;
inline constexpr Visit kAnyTile = {0, false, false};

//===----------------------------------------------------------------------===//
// Forward
//===----------------------------------------------------------------------===//

inline void loadForward(GroupBlock &block, const TensorMaps &maps,
                        const Head &head, const Task &task) {
  int keyHead = uint32_t(task.head) / getGroup(head.op);
  auto load = [&](Queue &queue, const Visit &visit, SwizzledSharedTile shared,
                  const ptx::TensorMap &map, int which, int row) {
    queue.push(visit, shared.getBytes(), [&](ptx::Mbarrier done) {
      shared.fill(map, task.batch, which, row, done);
    });
  };
  load(block.residents, kAnyTile, block.getResident(), maps.query, task.head,
       task.firstRow);
  // Each tile's keys are needed one step before its values.
  Walk walk(head, task.firstRow);
  Visit last = {-1, false, false};
  do {
    Visit visit = walk.next();
    load(block.columns, visit, block.getColumns(), maps.key, keyHead,
         visit.firstColumn);
    if (last)
      load(block.values, last, block.getValues(), maps.value, keyHead,
           last.firstColumn);
    last = visit;
  } while (last);
}

/// The softmax of each tile runs beside the weighted sum of the tile before.
/// The two groups take turns at the tensor cores, so it also runs beside the
/// other's products.
inline void computeForward(GroupBlock &block, const Head &head,
                           const Task &task) {
  const Arguments &op = head.op;
  int firstQuery = task.firstRow + block.warp * kStrip;
  SwizzledSharedTile queries =
      block.getResident().from(block.group * kGroupRows);
  Softmax softmax(head, firstQuery);
  ValueSlice output;
  Scores scores;
  Weights weights;
  output.clear();

  block.residents.await();
  Visit visit = block.columns.awaitVisit();
  bool hasTiles = bool(visit);
  if (hasTiles) {
    startRowProducts(scores, queries, block.getColumns());
    finishProducts<0>(scores);
    block.columns.release();
    softmax.weigh(scores, visit);
    weights.set(scores);
    while ((visit = block.columns.awaitVisit())) {
      block.values.await();
      ptx::syncAt(1 + block.group, kComputingThreads);
      startRowProducts(scores, queries, block.getColumns());
      startWeightedSums(output, weights, block.getValues());
      ptx::arriveAt(2 - block.group, kComputingThreads);
      finishProducts<1>(scores);
      block.columns.release();
      softmax.weigh(scores, visit);
      pin(scores);
      finishProducts<0>(output, weights);
      block.values.release();
      softmax.rescale(output);
      weights.set(scores);
    }
  }
  block.columns.release();
  block.residents.release();
  if (hasTiles) {
    block.values.await();
    startWeightedSums(output, weights, block.getValues());
    finishProducts<0>(output, weights);
    block.values.release();
  }
  softmax.finish(output, true);
  output.store(
      {op.output, task.batch, task.head, int(op.queries), shiplap_value_width},
      firstQuery, 0);
}

/// A block stays for many tasks, and loads the next while it stores the last.
inline void runGroupForward(const Arguments &op, const TensorMaps &maps) {
  GroupBlock block;
  auto forEachTask = [&](auto run) {
    Fault fault(op);
    for (int number = ptx::getBlock(); number < Task::getCount(op);
         number += ptx::getBlockCount()) {
      Task task = Task::get(op, number);
      run(Head(op, fault, task.batch, task.head), task);
    }
  };
  block.specialize(
      [&] {
        forEachTask([&](const Head &head, const Task &task) {
          loadForward(block, maps, head, task);
        });
      },
      [&] {
        // The first group has the first turn, and takes the spare last one.
        if (block.group == 1)
          ptx::arriveAt(1, kComputingThreads);
        forEachTask([&](const Head &head, const Task &task) {
          computeForward(block, head, task);
        });
        if (block.group == 0)
          ptx::syncAt(1, kComputingThreads);
      });
}

//===----------------------------------------------------------------------===//
// Backward
//===----------------------------------------------------------------------===//

/// A warp's 16 queries by kSheetColumns columns of the query's gradient.
using QueryPatch = Tile<kSheetColumns>;

/// The sums lie as threads hold them: each 16 bytes are a thread's fragment.
inline Address locatePatch(const BackwardArguments &op, int64_t head,
                           uint32_t firstQuery, int columnBlock) {
  int64_t strip = (head * getPaddedQueries(op) + firstQuery) / kStrip;
  return op.querySums +
         (strip * (shiplap_slice / kSheetColumns) + columnBlock) * kPatchBytes;
}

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

  void add(const Head &head, int firstQuery) {
    ptx::syncAt(1, kComputingThreads);
    // Each group takes one block of columns, or the only one every other time.
    bool isWide = shiplap_slice > kSheetColumns;
    if (isWide || turn == block.group)
      addBlock(head, firstQuery, isWide ? block.group : 0);
    turn ^= 1;
  }

private:
  SwizzledSharedTile getSharedTile() const {
    return {
        block.locate(block.layout.grads + turn * shiplap_rows * kSheetPitch),
        shiplap_rows, kSheetColumns};
  }

  void addBlock(const Head &head, int firstQuery, int columnBlock) const {
    SwizzledSharedTile keys = block.getResident().from(0, columnBlock);
    QueryPatch patch;
    patch.forEach([](float &cell, int, int) { ptx::forget(cell); });
    ptx::fenceProducts();
    UNROLLED_FOR (int step = 0; step < shiplap_rows / 16; ++step)
      ptx::multiplyShared<true>(patch.cells, kSheetColumns,
                                getSharedTile().describeRows(step),
                                keys.describeRows(step), step > 0);
    ptx::commitProducts();
    finishProducts<0>(patch);

    int lane = ptx::getLane();
    ptx::Shared staged =
        block.locate(block.layout.patches + block.warp * kPatchBytes);
    if (lane == 0)
      ptx::waitForSources();
    ptx::syncWarp();
    UNROLLED_FOR (int eighth = 0; eighth < kSheetColumns / 8; ++eighth)
      ptx::storeFloats(staged + 16 * (eighth * kWarp + lane),
                       patch.getFragment(0, eighth));
    ptx::fenceProxy();
    ptx::syncWarp();
    if (lane == 0)
      ptx::addBytes(locatePatch(static_cast<const BackwardArguments &>(head.op),
                                head.getNumber(),
                                firstQuery + block.warp % kGroupWarps * kStrip,
                                columnBlock),
                    staged, kPatchBytes);
  }

  const GroupBlock &block;
  int turn = 0;
};

inline void computeBackward(GroupBlock &block, const BackwardArguments &op,
                            const Task &task) {
  Fault fault(op);
  int firstKey = task.firstRow + block.warp * kStrip;
  SwizzledSharedTile keys = block.getResident().from(block.group * kGroupRows);
  SwizzledSharedTile values =
      block.getResidentValues().from(block.group * kGroupRows);
  CaptureSums captures(op, true);
  QueryGradients queryGrads(block);
  Slice keyGrads;
  ValueSlice valueGrads;
  keyGrads.clear();
  valueGrads.clear();

  block.residents.await();
  for (int i = 0, heads = getGroup(op); i < heads; ++i) {
    Head head(op, fault, task.batch, task.head * heads + i);
    Gradients gradients(head, firstKey, captures);
    while (Visit visit = block.columns.awaitVisit()) {
      Scores scores, grads;
      startRowProducts(scores, keys, block.getColumns());
      startRowProducts(grads, values, block.getValues());
      finishProducts<1>(scores);
      gradients.compute(scores, grads, visit, block.getStatistics(), [&] {
        pin(scores);
        finishProducts<0>(grads);
      });
      Weights weights, packedGrads;
      weights.set(scores);
      packedGrads.set(grads);
      startWeightedSums(valueGrads, weights, block.getValues());
      startWeightedSums(keyGrads, packedGrads, block.getColumns());
      queryGrads.share(packedGrads);
      finishProducts<0>(valueGrads, keyGrads, weights, packedGrads);
      block.columns.release();
      queryGrads.add(head, visit.firstColumn);
    }
    block.columns.release();
  }

  captures.finish();
  keyGrads.scale(shiplap_scale);
  keyGrads.store(
      {op.keyGrad, task.batch, task.head, int(op.keys), shiplap_width},
      firstKey, 0);
  valueGrads.scale(shiplap_kept_scale);
  valueGrads.store(
      {op.valueGrad, task.batch, task.head, int(op.keys), shiplap_value_width},
      firstKey, 0);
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

/// Rounds those sums. Each warp takes 16 queries.
inline void convertQuerySums(const BackwardArguments &op) {
  static_assert(kHelperThreads / kWarp * kStrip == kStatisticsPadding);
  uint32_t blocks = getPaddedQueries(op) / kStatisticsPadding;
  uint32_t number = ptx::getBlock() / blocks, heads = op.heads;
  int first =
      ptx::getBlock() % blocks * kStatisticsPadding + ptx::getWarp() * kStrip;
  Slice grads;
  Address sums = locatePatch(op, number, first, 0) + 16 * ptx::getLane();
  UNROLLED_FOR (int eighth = 0; eighth < shiplap_slice / 8; ++eighth) {
    ptx::Floats4 four = ptx::global<ptx::Floats4>(sums + 16 * kWarp * eighth);
    UNROLLED_FOR (int i = 0; i < 4; ++i)
      grads.getFragment(0, eighth)[i] = four[i] * shiplap_scale;
  }
  grads.store({op.queryGrad, int(number / heads), int(number % heads),
               int(op.queries), shiplap_width},
              first, 0);
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_ATTENTION_GPU_SKELETON_SM90KERNELS_H
