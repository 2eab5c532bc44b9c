// What the GPU skeleton and the code that plans its launches agree on. It is
// freestanding.
//
// A block keeps some *rows* of the score matrix, and streams tiles of *columns*
// past them. Rows are queries, except in the kernels that give the gradients of
// keys and values, where rows are keys.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_INTERFACE_H
#define SHIPLAP_LOWERING_KERNELS_TILES_INTERFACE_H

#include <stdint.h>

namespace shiplap::gpu {

/// F32 splits each operand in two TF32 numbers, and multiplies three times.
enum class Precision : int32_t { F16, BF16, TF32, F32 };

/// What a backward kernel does with the gradients of captures. Integer sums do
/// not depend on their order, so a repeatable backward pass first measures the
/// terms, and then adds them in a fixed-point format that they cannot overflow.
enum class CaptureMode : int32_t { Ignore, Add, Measure, AddFixed };

/// How the kernel of the keys gives the query's gradient: not at all, or as f32
/// sums to which blocks add with atomics, or with TMA.
enum class QuerySums : int32_t { None, Atomic, Bulk };

inline constexpr int kWarp = 32;
/// The rows of one tensor-core instruction that a warp holds.
inline constexpr int kStrip = 16;
/// How many terms of a derivative may be summed along a row in registers.
inline constexpr int kRowSums = 4;
/// Learned captures from the last of these on share one fixed-point format.
inline constexpr int kFormats = 8;
/// The block size of the kernels that run before and after a backward pass.
inline constexpr int kHelperThreads = 256;
/// The queries that one block of `prepare` handles.
inline constexpr int kPreparedRows = 64;
/// Each head's row statistics are padded to a multiple of this many queries.
inline constexpr int kStatisticsPadding = 128;
inline constexpr int kStatisticsBytes = 16;

constexpr int roundUp(int value, int step) {
  return (value + step - 1) / step * step;
}

//===----------------------------------------------------------------------===//
// Arguments. Each field takes 8 bytes, and the regions' environment follows.
//===----------------------------------------------------------------------===//

using Address = uint64_t;

/// A tensor of [batch, head, row, width], with strides in bytes.
struct Matrices {
  Address data;
  int64_t batch, head, row;
};

struct BlockMap {
  Address data;
  int64_t batch, head, query, key;
};

struct Arguments {
  int64_t batches, heads, keyHeads, queries, keys;
  /// How many heads are worked on together: as many as share the L2 cache well.
  int64_t section;
  Matrices query, key, value, output;
  Address rowMax, logSum;
  BlockMap map;
  Address seed, fault;
  /// A counter that starts at 0, from which persistent blocks take tasks.
  Address tickets;
};

struct BackwardArguments : Arguments {
  Matrices outputGrad, queryGrad, keyGrad, valueGrad;
  Address lseGrad;
  /// What `prepare` leaves: the row statistics, and a byte for each
  /// kPreparedRows queries that says whether one has huge scores, or no key.
  Address statistics, hugeRows;
  /// The five-matmul kernel's f32 sums of the query's gradient.
  Address querySums;
  /// For each format, the largest sum of magnitudes that one of
  /// `measuringThreads` threads met.
  Address magnitudes;
  int64_t measuringThreads;
};

/// One follows BackwardArguments for each learned capture.
struct CaptureGradient {
  Address values;
  /// 64-bit fixed-point sums.
  Address fixed;
  int64_t elements;
};

//===----------------------------------------------------------------------===//
// Shared memory of the sm_80 kernels
//===----------------------------------------------------------------------===//

/// The bytes from one row to the next. An odd number of 16-byte pieces spreads
/// any eight rows over all the banks.
constexpr int getPitch(int width, int elementBytes) {
  return width * elementBytes + 16;
}

/// Offsets in bytes. Each pair of tiles is a query or key, then a value or the
/// output's gradient.
struct WarpLayout {
  int pitch, valuePitch;
  int residentValues, stages;
  /// Within a stage. If tiles are split, the rest of each element lies `rest`
  /// bytes after its leading bits.
  int streamedValues, rest, statistics, stageBytes;
  /// The scores' gradients, which the warps exchange for the fifth matmul.
  int gradPitch, grads, bytes;

  struct Shape {
    int rows, columns, width, valueWidth, elementBytes, stageCount;
    bool isBackward, splitsTiles, addsQueries;
  };
  constexpr explicit WarpLayout(const Shape &shape)
      : pitch(getPitch(shape.width, shape.elementBytes)),
        valuePitch(getPitch(shape.valueWidth, shape.elementBytes)),
        residentValues(shape.rows * pitch),
        stages(residentValues +
               (shape.isBackward ? shape.rows * valuePitch : 0)),
        streamedValues(shape.columns * pitch),
        rest(streamedValues + shape.columns * valuePitch),
        statistics(shape.splitsTiles ? 2 * rest : rest),
        stageBytes(statistics +
                   (shape.isBackward ? shape.columns * kStatisticsBytes : 0)),
        gradPitch(getPitch(shape.columns, shape.elementBytes)),
        grads(stages + shape.stageCount * stageBytes),
        bytes(grads + (shape.addsQueries ? shape.rows * gradPitch : 0)) {}
};

//===----------------------------------------------------------------------===//
// Shared memory of the sm_90a kernels
//===----------------------------------------------------------------------===//

/// A warpgroup, and the rows of its products.
inline constexpr int kGroupWarps = 4, kGroupRows = 64;
inline constexpr int kComputingWarps = 2 * kGroupWarps;
/// What one TMA copy takes of each row, in elements and in bytes.
inline constexpr int kSheetColumns = 64, kSheetPitch = 128;
/// A warp's f32 sums for that many columns.
inline constexpr int kPatchBytes = 4 * kStrip * kSheetColumns;

/// What a warp's results pass through on their way out.
inline constexpr int kStagingBytes = kStrip * kSheetPitch;

/// Offsets in bytes. Each is a multiple of 1024, where the swizzle repeats. The
/// queues come first. Widths are multiples of kSheetColumns.
struct GroupLayout {
  static constexpr int kRows = 2 * kGroupRows;
  int resident = 1024, residentValues, stages;
  /// Within a stage, which starts with the columns.
  int values, statistics, stageBytes;
  /// Backward has two sheets of the scores' gradients. Each warp's staging
  /// follows, unless the groups share their rows.
  int grads, staging, stagingBytes;
  /// Forward: dropout's hashes of the keys, for twice as many tiles as stages.
  int hashes, bytes;

  constexpr GroupLayout(int rows, int columns, int width, int valueWidth,
                        int stageCount, bool isBackward)
      : residentValues(resident + 2 * rows * width),
        stages(residentValues + (isBackward ? 2 * rows * valueWidth : 0)),
        values(2 * columns * width),
        statistics(values + 2 * columns * valueWidth),
        stageBytes(statistics + (isBackward ? columns * kStatisticsBytes : 0)),
        grads(stages + stageCount * stageBytes),
        staging(grads + (isBackward ? 2 * kRows * kSheetPitch : 0)),
        stagingBytes(rows < kRows ? 0
                     : isBackward ? kPatchBytes
                                  : kStagingBytes),
        hashes(staging + kComputingWarps * stagingBytes),
        bytes(hashes + (isBackward ? 0 : 2 * stageCount * 4 * columns)) {}
};

//===----------------------------------------------------------------------===//
// The grouped matmul
//===----------------------------------------------------------------------===//

/// Each `row` is the stride that is not 1, and no `head` is used.
struct GroupedArguments {
  int64_t groups, rows, columns, depth;
  Matrices lhs, rhs, result;
  Address ends, fault;
};

/// A block computes a square of the result, in steps of that much of the depth.
inline constexpr int kProductSide = 128, kProductDepthBytes = 128;
/// A warp's share of the square.
inline constexpr int kProductStrips = 2, kProductColumns = 64;
inline constexpr int kProductThreads = kWarp * kProductSide * kProductSide /
                                       (kProductStrips * kStrip) /
                                       kProductColumns;
/// One step of one operand, in either orientation. There are two steps of each.
inline constexpr int kOperandBytes =
    kProductSide * getPitch(kProductDepthBytes, 1);

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_INTERFACE_H
