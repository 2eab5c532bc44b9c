// The ops around a wide matmul's result that work on each row by itself.
#ifndef SHIPLAP_PASSES_GRAPH_ROWREGION_H
#define SHIPLAP_PASSES_GRAPH_ROWREGION_H

#include "dialects/lap/Splittable.h"

#include "llvm/ADT/SetVector.h"

namespace shiplap {

struct RowRegion {
  /// In the block's order, from the matmul on. No other op reads a tensor of
  /// theirs that is as wide as its result.
  llvm::SetVector<mlir::Operation *> members;
  /// For the members, and the other ops that work on the rows.
  llvm::DenseMap<mlir::Operation *, lap::Split> splits;
  /// The ops before the last member that need some member's whole result.
  llvm::SmallVector<mlir::Operation *> followers;

  /// Nothing if some wide tensor is needed as a whole.
  static std::optional<RowRegion> find(lap::MatmulOp matmul,
                                       const lap::Axis &rows);

  /// Nothing if the tensor has no rows, or sums over them.
  std::optional<lap::Cut> getCut(mlir::Value tensor) const;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_GRAPH_ROWREGION_H
