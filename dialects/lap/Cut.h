// Says which positions of a tensor belong to one part: a chunk of rows, a
// microbatch, or a rank's share.
#ifndef SHIPLAP_DIALECTS_LAP_CUT_H
#define SHIPLAP_DIALECTS_LAP_CUT_H

#include "dialects/lap/Generics.h"

namespace shiplap::lap {

/// What is divided, such as a batch. The part at hand has the positions `own`,
/// in rising order.
struct Axis {
  Size extent;
  llvm::SmallVector<Interval, 2> own;
  /// Then only data tells which positions the part has, and `own` how many.
  bool isShuffled = false;
};

/// Where an axis lies in a tensor. Dimension `dim` is `outer` x `extent` x
/// `inner`, as when a reshape has merged the axis with its neighbours. The
/// middle factor has the positions of the axis from `offset` on.
struct Cut {
  /// The whole of `axis`, alone in its dimension.
  Cut(const Axis &axis, unsigned dim)
      : axis(&axis), dim(dim), extent(axis.extent) {}
  bool operator==(const Cut &) const = default;

  Cut along(unsigned other) const {
    Cut moved = *this;
    moved.dim = other;
    return moved;
  }
  /// The same, for that range of the middle factor.
  Cut narrow(const Size &begin, const Size &count) const;

  /// The part's positions of the middle factor.
  llvm::SmallVector<Interval, 2> getRanges() const;
  /// How many of those there are.
  Size getCount() const;
  /// The type of the part of `whole`.
  mlir::RankedTensorType getPartType(mlir::Value whole) const;

  const Axis *axis;
  unsigned dim;
  Size outer = 1, offset, extent, inner = 1;
};

/// The part of a tensor that is there as a whole.
mlir::Value buildSlice(mlir::OpBuilder &builder, mlir::Value whole,
                       const Cut &cut);

/// `base`, with the part in its place.
mlir::Value buildInserted(mlir::OpBuilder &builder, mlir::Value base,
                          mlir::Value part, const Cut &cut);

/// Scalar code: from an `index` along a part's dimension, that in the whole.
mlir::Value buildWholeIndex(mlir::OpBuilder &builder, mlir::Location loc,
                            mlir::Value local, const Cut &cut);

/// The reverse, for a position that the part has.
mlir::Value buildOwnIndex(mlir::OpBuilder &builder, mlir::Location loc,
                          mlir::Value position, const Cut &cut);

} // namespace shiplap::lap

#endif // SHIPLAP_DIALECTS_LAP_CUT_H
