// A CPU's loads that are consecutive along another loop than the lanes'.
#include "lowering/kernels/loops/CpuEmitter.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

/// Each round interleaves the first half of the rows with the second.
static Exprs transpose(Exprs rows) {
  int64_t count = rows.size();
  for (int64_t round = 1; round < count; round *= 2) {
    Exprs next;
    for (int64_t row = 0; row < count; ++row) {
      SmallVector<int64_t> order;
      for (int64_t lane = 0; lane < count; ++lane)
        order.push_back(row % 2 * count / 2 + lane / 2 + lane % 2 * count);
      next.push_back(pickLanes(rows[row / 2], rows[(row + count) / 2], order));
    }
    rows = std::move(next);
  }
  return rows;
}

/// Moves a square of one vector's width into the tile, which has a row for each
/// step of the transposed loop.
void CpuEmitter::transposeBlock(const Scope &outer, const Node &load,
                                const TensorMemory &tile, Expr row,
                                Expr column) {
  unsigned across = *schedule.transposedLoop, lanes = schedule.lanes;
  LaneValue mask;
  if (!nest.loops[across].size.isMultipleOf(lanes))
    mask = getFirstLanes(ends[across] - row, lanes);
  Exprs vectors;
  for (unsigned lane = 0; lane < lanes; ++lane) {
    Scope scope = outer;
    Expr position = column + lane;
    if (!nest.loops[laneLoop].size.isMultipleOf(lanes))
      position = min(position, ends[laneLoop] - 1);
    scope.enter(laneLoop, position);
    scope.enterLanes(across, row, lanes, mask);
    vectors.emplace_back(
        builder, scope.load(load.buffer, load.position, load.type).value);
  }
  int64_t width = schedule.tiles[laneLoop];
  Expr corner = (row - begins[across]) * width + (column - begins[laneLoop]);
  for (auto [index, vector] : llvm::enumerate(transpose(vectors)))
    entry.getEmitter(lanes).store(
        tile, LaneValue::consecutive(corner + index * width), {vector});
}

void CpuEmitter::transposeLoads(Scope &scope) {
  unsigned across = *schedule.transposedLoop;
  int64_t width = schedule.tiles[laneLoop];
  for (auto [id, node] : llvm::enumerate(nest.nodes)) {
    if (!node.isTransposedLoad(laneLoop, across))
      continue;
    TensorMemory tile = entry.allocateLocal(getRegisterType(node.type),
                                            width * schedule.tiles[across]);
    emitFor(begins[laneLoop], ends[laneLoop], schedule.lanes, [&](Expr column) {
      emitFor(begins[across], ends[across], schedule.lanes, [&](Expr row) {
        transposeBlock(scope, node, tile, row, column);
      });
    });
    scope.redirect(id, [this, tile, across, width](const Scope &step) {
      LaneValue offset = getOffsetInTile(step);
      offset.value = (step.getPosition(across) - begins[across]) * width +
                     Expr(builder, offset.value);
      return step.getEmitter().load(tile, offset);
    });
  }
}

} // namespace shiplap::loops
