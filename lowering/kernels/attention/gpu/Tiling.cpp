#include "lowering/kernels/attention/gpu/Tiling.h"

#include "runtime/format/Targets.h"

#include "llvm/Support/MathExtras.h"

#include <algorithm>
#include <bit>

using namespace shiplap;
using namespace shiplap::gpu;

static constexpr int kMaxWarps = 8;

/// The widest slice whose sums leave a thread enough registers for the rest.
static int getMaxSlice(const Problem &problem) {
  return problem.isBackward || problem.getElementBytes() == 4 ? 128 : 256;
}

/// The largest power of two that a setting allows, within these bounds.
static int limit(int most, int setting, int least) {
  return static_cast<int>(
      std::bit_floor(static_cast<unsigned>(std::clamp(setting, least, most))));
}

/// The warps share a tile's queries in strips, and if there are more warps than
/// those, the width too.
static int getQuerySlice(const Tiling &tiling) {
  int slice = tiling.slice;
  for (int parts = tiling.columns;
       parts < tiling.rows && slice % (2 * kStrip) == 0; parts *= 2)
    slice /= 2;
  return slice;
}

Tiling shiplap::gpu::tileForWarps(const Problem &problem,
                                  lap::KernelAttr settings, int mostSharedKiB) {
  bool isHalf = problem.getElementBytes() == 2;
  int widest = problem.isBackward ? std::max(problem.width, problem.valueWidth)
                                  : problem.valueWidth;
  Tiling tiling;
  tiling.slices = llvm::divideCeilSigned(widest, getMaxSlice(problem));
  auto cut = [&](int width) {
    return roundUp(llvm::divideCeilSigned(width, tiling.slices), kStrip);
  };
  tiling.slice = cut(problem.width);
  tiling.valueSlice = cut(problem.valueWidth);

  // Two strips share each read of shared memory, which would otherwise be as
  // busy as the tensor cores.
  int sums = tiling.valueSlice + (problem.isBackward ? tiling.slice : 0);
  if (isHalf && !problem.isBackward &&
      sums <= (problem.needsRegisters ? 64 : 128))
    tiling.strips = 2;
  bool crowded =
      tiling.strips * sums > 128 || !isHalf ||
      (problem.needsRegisters && (problem.isBackward || tiling.strips == 2));
  tiling.columns = crowded ? 32 : 64;
  if (problem.isBackward && sums > 128 && (!isHalf || problem.needsRegisters))
    tiling.columns = 16;
  tiling.stages = 2;
  bool addsQueries = problem.isBackward && !problem.isRepeatable &&
                     tiling.slices == 1 && settings.lookup("five_matmuls", 1);
  // Wider tiles leave no room for a second copy.
  tiling.splitsTiles = problem.precision == Precision::F32 &&
                       std::max(problem.width, problem.valueWidth) <= 64 &&
                       settings.lookup("split_tiles", 1);
  tiling.columns =
      limit(tiling.columns, settings.lookup("columns", 64), kStrip);

  int groups = limit(kMaxWarps / tiling.slices, settings.lookup("warps", 4), 1);
  int sharedKiB = std::clamp(settings.lookup("shared_kib", 0),
                             kPortableSharedKiB, mostSharedKiB);
  while (true) {
    tiling.rows = groups * tiling.strips * kStrip;
    tiling.sharedBytes =
        WarpLayout({tiling.rows, tiling.columns, tiling.slices * tiling.slice,
                    tiling.slices * tiling.valueSlice,
                    problem.getElementBytes(), tiling.stages,
                    problem.isBackward, tiling.splitsTiles, addsQueries})
            .bytes;
    if (tiling.sharedBytes <= sharedKiB << 10)
      break;
    if (tiling.columns > 16)
      tiling.columns /= 2;
    else if (groups > 1)
      groups /= 2;
    else if (tiling.stages > 1)
      tiling.stages = 1;
    else // Only the widest f32 rows get here, and TF32 multiplies 8 at a time.
      tiling.columns = 8;
  }
  if (addsQueries) {
    tiling.querySums = QuerySums::Atomic;
    tiling.querySlice = getQuerySlice(tiling);
  }
  tiling.step = tiling.columns;
  tiling.threads = groups * tiling.slices * kWarp;
  return tiling;
}

std::optional<Tiling> shiplap::gpu::tileForGroups(const Problem &problem,
                                                  lap::KernelAttr settings) {
  auto [narrowest, widest] = std::minmax(problem.width, problem.valueWidth);
  if (problem.getElementBytes() != 2 || narrowest <= kSheetColumns / 2 ||
      widest > 4 * kSheetColumns)
    return std::nullopt;
  Tiling tiling;
  tiling.threads = (kGroupWarps + kComputingWarps) * kWarp;
  // A group cannot hold both gradients of wide keys. The two then share their
  // rows, and each computes the scores and half of each gradient.
  bool isWide = widest > 2 * kSheetColumns;
  tiling.slices = isWide && problem.isBackward ? 2 : 1;
  tiling.rows = GroupLayout::kRows / tiling.slices;
  auto cut = [&](int width) {
    return roundUp(width, tiling.slices * kSheetColumns) / tiling.slices;
  };
  tiling.slice = cut(problem.width);
  tiling.valueSlice = cut(problem.valueWidth);
  tiling.step = tiling.columns = limit(problem.isBackward || isWide ? 64 : 128,
                                       settings.lookup("columns", 128), 64);
  tiling.stages =
      limit(widest <= kSheetColumns ? 4 : 2, settings.lookup("stages", 4), 2);
  if (problem.isBackward)
    tiling.querySums = isWide ? QuerySums::Atomic : QuerySums::Bulk;
  tiling.sharedBytes =
      GroupLayout(tiling.rows, tiling.columns, tiling.slices * tiling.slice,
                  tiling.slices * tiling.valueSlice, tiling.stages,
                  problem.isBackward)
          .bytes;
  return tiling;
}
