// Builds the ops that sum up masks and rows for an attention op.
#ifndef SHIPLAP_PASSES_ATTENTION_BLOCKMAPS_H
#define SHIPLAP_PASSES_ATTENTION_BLOCKMAPS_H

#include "dialects/lap/Lap.h"

namespace shiplap {

/// The side of a block. No kernel has smaller tiles.
inline constexpr int64_t kMapBlock = 64;

/// Whether a tile's corners can show what a condition of the score region does
/// in all of it.
bool followsFromPositions(mlir::Value condition);

/// The block map of `op` for conditions of its score region. Its `tiles` region
/// has those that follow from positions, and `others` the rest.
mlir::Value buildBlockMap(mlir::ImplicitLocOpBuilder &builder,
                          lap::AttentionOpInterface op,
                          llvm::ArrayRef<mlir::Value> others);

/// The blocks of an op's map, or blocks of `kMapBlock` if it has none.
struct BlockGrid {
  /// `keys` is their whole length.
  BlockGrid(lap::AttentionOpInterface op, Size keys);

  /// Scalar code: whether the map and the tiles may keep a pair in that column
  /// of blocks. The queries lie in one row of them.
  mlir::Value mayKeep(mlir::ImplicitLocOpBuilder &builder, mlir::Value batch,
                      mlir::Value head, mlir::Value firstQuery,
                      mlir::Value lastQuery, mlir::Value column) const;

  lap::AttentionOpInterface op;
  Size keys;
  int64_t height = kMapBlock, width = kMapBlock;
  /// The batches and the heads, or 1 if the answer is the same for all; and the
  /// columns.
  Sizes extents;
};

/// Some consecutive queries of each batch and head, as two [B, H] of i32.
struct RowRange {
  mlir::Value first, last;

  /// Scalar code: whether it has any of the queries from `low` to `high`.
  mlir::Value meets(mlir::ImplicitLocOpBuilder &builder, mlir::Value batch,
                    mlir::Value head, mlir::Value low, mlir::Value high) const;
};

/// The shortest range that has each row whose maximum is not above `threshold`.
RowRange buildLowRows(mlir::ImplicitLocOpBuilder &builder, mlir::Value rowMax,
                      float threshold);

/// The map with no block of those rows marked as empty.
mlir::Value buildMapWithRows(mlir::ImplicitLocOpBuilder &builder,
                             mlir::Value map, const RowRange &rows);

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_BLOCKMAPS_H
