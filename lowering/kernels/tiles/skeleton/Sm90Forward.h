// The sm_90a forward kernel.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90FORWARD_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90FORWARD_H

#include "lowering/kernels/tiles/skeleton/Padding.h"
#include "lowering/kernels/tiles/skeleton/Sm90Block.h"
#include "lowering/kernels/tiles/skeleton/Softmax.h"

namespace shiplap::gpu {

inline void loadForward(GroupBlock &block, const TensorMaps &maps,
                        const Head &head, const Task &task, int number) {
  int keyHead = uint32_t(task.head) / getGroup(head.op);
  auto load = [&](Queue &queue, const Visit &visit, SwizzledSharedTile shared,
                  const ptx::TensorMap &map, int which, int row) {
    queue.push(visit, shared.getBytes(), [&](ptx::Mbarrier done) {
      shared.fill(map, task.batch, which, row, done);
    });
  };
  // The queries' note tells the others which task this is.
  load(block.residents, {8 * number, false, false}, block.getResident(),
       maps.query, task.head, task.firstRow);
  // Each tile's keys are needed one step before its values.
  Walk walk(head, task.firstRow);
  Visit last = {-1, false, false};
  do {
    Visit visit = walk.next();
    if (shiplap_has_dropout && visit)
      block.getKeyHashes().fill(head.getDropoutKey(), visit.firstColumn);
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
  // This zero keeps the queries' descriptors from living through all tasks.
  int zero = hide(task.firstRow) % kStrip;
  SwizzledSharedTile queries =
      block.getResident().from(block.group * kGroupRows + zero);
  Softmax softmax(head, firstQuery);
  ValueSlice output;
  Scores scores;
  Weights weights;
  output.clear();

  Visit visit = block.columns.awaitVisit();
  auto weigh = [&] {
    SharedKeyHashes hashes = block.getKeyHashes();
    block.columns.release();
    softmax.weigh(scores, visit, hashes);
  };
  bool hasTiles = bool(visit);
  if (hasTiles) {
    startRowProducts(scores, queries, block.getColumns());
    finishProducts<0>(scores);
    weigh();
    weights.set(scores);
    while ((visit = block.columns.awaitVisit())) {
      block.values.await();
      ptx::syncAt(1 + block.group, kComputingThreads);
      startRowProducts(scores, queries, block.getColumns());
      startWeightedSums(output, weights, block.getValues());
      ptx::arriveAt(2 - block.group, kComputingThreads);
      finishProducts<1>(scores);
      weigh();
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
  uint32_t spoilt = softmax.finish(output, task, true);
  storeStaged(
      output, block.getStaging(),
      {op.output, task.batch, task.head, int(op.queries), shiplap_value_width},
      firstQuery);
  // What it shared with the main loop would hold registers there.
  Fault fault(op);
  mendRows(spoilt, Head(op, fault, hide(task.batch), hide(task.head)),
           hide(firstQuery), 0);
}

/// Each block starts with the task of its own number. Under a mask tasks differ
/// in length, so the rest go, longest first, to whichever block is free.
inline int getNextTask(const Arguments &op, int number) {
  if (!shiplap_draws_tickets)
    return number + ptx::getBlockCount();
  uint32_t ticket = ptx::getLane() == 0 ? ptx::drawTicket(op.tickets) : 0;
  return ptx::getBlockCount() + ptx::shuffle(ticket, 0);
}

/// A block stays for many tasks, and loads the next while it stores the last.
inline void runGroupForward(const Arguments &op, const TensorMaps &maps) {
  GroupBlock block;
  block.specialize(
      [&] {
        Fault fault(op);
        for (int number = ptx::getBlock(); number < Task::getCount(op);
             number = getNextTask(op, number)) {
          Task task = Task::get(op, number);
          loadForward(block, maps, Head(op, fault, task.batch, task.head), task,
                      number);
        }
        block.residents.push({-1, false, false}, 0, [](ptx::Mbarrier) {});
      },
      [&] {
        Fault fault(op);
        // The first group has the first turn, and takes the spare last one.
        if (block.group == 1)
          ptx::arriveAt(1, kComputingThreads);
        while (Visit note = block.residents.awaitVisit()) {
          Task task = Task::get(op, note.firstColumn / 8);
          computeForward(block, Head(op, fault, task.batch, task.head), task);
        }
        if (block.group == 0)
          ptx::syncAt(1, kComputingThreads);
      });
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SM90FORWARD_H
