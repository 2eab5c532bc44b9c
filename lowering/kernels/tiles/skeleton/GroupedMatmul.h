// A matmul for each group of rows, or of the depth. Each block reads the
// groups' ends to find its own work, so the host never needs them.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_GROUPEDMATMUL_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_GROUPEDMATMUL_H

#include "lowering/kernels/tiles/skeleton/PaddedSharedTile.h"
#include "runtime/format/KernelAbi.h"

namespace shiplap::gpu {

struct Group {
  int index, begin, end;
};

/// One after the last holds the rows that no group has. A wrong one is empty.
inline Group readGroup(const GroupedArguments &op, int index) {
  int length = shiplap_groups_depth ? op.depth : op.rows;
  auto endOf = [&](int group) {
    return group < 0           ? 0
           : group < op.groups ? ptx::global<int32_t>(op.ends + 4L * group)
                               : length;
  };
  int begin = endOf(index - 1), end = endOf(index);
  if (0 <= begin && begin <= end && end <= length)
    return {index, begin, end};
  ptx::global<int32_t>(op.fault) = int32_t(abi::Fault::IndexOutOfRange);
  return {index, 0, 0};
}

/// The rows of a square, counted over all groups. Each lane looks at one group.
inline Group findRows(const GroupedArguments &op, int square) {
  int lane = ptx::getLane();
  for (int first = 0; first <= op.groups; first += kWarp) {
    Group group = readGroup(op, first + lane);
    int own = ceilDiv(group.end - group.begin, kProductSide), through = own;
    UNROLLED_FOR (int step = 1; step < kWarp; step *= 2) {
      int earlier = ptx::shuffle(through, lane - step);
      through += lane >= step ? earlier : 0;
    }
    int holder = __builtin_popcount(ptx::ballot(through <= square));
    if (holder < kWarp) {
      int begin = group.begin + (square - through + own) * kProductSide;
      return {first + holder, int(ptx::shuffle(begin, holder)),
              int(ptx::shuffle(group.end, holder))};
    }
    square -= ptx::shuffle(through, kWarp - 1);
  }
  return {};
}

/// What a block needs of one operand: its rows or columns, over the depth.
class Factor {
public:
  Factor(const Matrices &all, int group, bool runsDeep, int first, int count,
         int firstDepth, int depth)
      : matrix(all, group, 0, runsDeep ? count : depth,
               runsDeep ? depth : count),
        runsDeep(runsDeep) {
    matrix.data = runsDeep ? matrix.locate(first, firstDepth)
                           : matrix.locate(firstDepth, first);
  }

  static int getStep() { return kProductDepthBytes / getElementBytes(); }

  void fill(ptx::Shared start, int depth) const {
    Matrix rest = matrix;
    if (runsDeep) {
      rest.data = matrix.locate(0, depth);
      rest.width -= depth;
    }
    getTile(start).fill(rest, runsDeep ? 0 : depth, getLines());
  }
  void round(ptx::Shared start) const { getTile(start).round(getLines()); }

  /// 16 rows or columns, over one multiply's depth. A left operand's four
  /// quarters go along those first, and a right one's along the depth.
  Operand<4> load(ptx::Shared start, int side, int depth, bool isLeft) const {
    PaddedSharedTile tile = getTile(start);
    int lane = ptx::getLane(), half = getDepth() / 2;
    auto sideOf = [&](int i) { return side + 8 * (isLeft ? i % 2 : i / 2); };
    auto depthOf = [&](int i) {
      return depth + half * (isLeft ? i / 2 : i % 2);
    };
    if (runsDeep)
      return tile.loadMatrices(
          tile.from(sideOf(lane / 8) + lane % 8, depthOf(lane / 8)).start);
    return tile.load([&](uint32_t *words, int) {
      if (isHalf())
        return ptx::loadMatrices(
            words,
            tile.from(depthOf(lane / 8) + lane % 8, sideOf(lane / 8)).start,
            /*transposed=*/true);
      UNROLLED_FOR (int i = 0; i < 4; ++i)
        words[i] = ptx::loadWord(
            tile.from(depthOf(i) + lane % 4, sideOf(i) + lane / 4).start);
    });
  }

private:
  int getLines() const { return runsDeep ? kProductSide : getStep(); }
  PaddedSharedTile getTile(ptx::Shared start) const {
    if (runsDeep)
      return {start, getPitch(kProductDepthBytes, 1)};
    // Eight elements spread the lines that one load reads over all the banks.
    int padding = 8 * getElementBytes();
    return {start, kProductSide * getElementBytes() + padding, 0, padding};
  }

  Matrix matrix;
  bool runsDeep;
};

/// Adds the product to the warp's tile, which starts at that row and column.
inline void multiplyFactors(Scores &sums, const Factor &lhs, const Factor &rhs,
                            int depth, int row, int column) {
  ptx::Shared memory = ptx::getSharedMemory();
  auto fill = [&](ptx::Shared stage, int from) {
    if (from >= depth)
      return;
    lhs.fill(stage, from);
    rhs.fill(stage + kOperandBytes, from);
  };
  fill(memory, 0);
  for (int done = 0, offset = 0; done < depth; done += Factor::getStep()) {
    ptx::Shared left = memory + offset, right = left + kOperandBytes;
    ptx::waitForCopies();
    lhs.round(left);
    rhs.round(right);
    ptx::syncBlock();
    offset = 2 * kOperandBytes - offset;
    fill(memory + offset, done + Factor::getStep());
    auto multiplyAt = [&](int at) {
      Operand<4> strips[kProductStrips];
      UNROLLED_FOR (int strip = 0; strip < kProductStrips; ++strip)
        strips[strip] = lhs.load(left, row + strip * kStrip, at, true);
      UNROLLED_FOR (int eighth = 0; eighth < kProductColumns / 8; eighth += 2) {
        Operand<4> pair = rhs.load(right, column + 8 * eighth, at, false);
        UNROLLED_FOR (int strip = 0; strip < kProductStrips; ++strip)
          UNROLLED_FOR (int i = 0; i < 2; ++i)
            multiplyFragment(sums.getFragment(strip, eighth + i), strips[strip],
                             pair, 2 * i);
      }
    };
    if (isHalf()) {
      UNROLLED_FOR (int at = 0; at < Factor::getStep(); at += getDepth())
        multiplyAt(at);
      continue;
    }
    // Unrolled, float32's operands would spill.
#pragma clang loop unroll(disable)
    for (int at = 0; at < Factor::getStep(); at += getDepth())
      multiplyAt(at);
  }
}

inline void runGroupedMatmul(const GroupedArguments &op) {
  uint32_t across = ceilDiv(op.columns, kProductSide);
  uint32_t square = ptx::getBlock() / across;
  int firstColumn = ptx::getBlock() % across * kProductSide;
  Group rows, depths;
  if (shiplap_groups_depth) {
    uint32_t down = ceilDiv(op.rows, kProductSide);
    depths = readGroup(op, square / down);
    rows = {depths.index, int(square % down) * kProductSide, int(op.rows)};
  } else {
    rows = findRows(op, square);
    depths = {rows.index, 0, rows.index < op.groups ? int(op.depth) : 0};
    if (rows.begin == rows.end)
      return;
  }
  int depth = depths.end - depths.begin;
  Factor lhs(op.lhs, 0, shiplap_lhs_runs_deep, rows.begin,
             rows.end - rows.begin, depths.begin, depth);
  Factor rhs(op.rhs, rows.index, shiplap_rhs_runs_deep, firstColumn,
             op.columns - firstColumn, depths.begin, depth);

  constexpr int kWarpsAcross = kProductSide / kProductColumns;
  uint32_t warp = ptx::getWarp();
  int row = warp / kWarpsAcross * kProductStrips * kStrip;
  int column = warp % kWarpsAcross * kProductColumns;
  Scores sums;
  sums.clear();
  multiplyFactors(sums, lhs, rhs, depth, row, column);

  column += firstColumn;
  Matrix result(op.result, rows.index, 0, rows.end,
                min(op.columns - column, kProductColumns));
  result.data = result.locate(0, column);
  sums.store(result, rows.begin + row, 0);
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_GROUPEDMATMUL_H
