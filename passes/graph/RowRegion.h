// The ops around a wide matmul's result that work on each row by itself.
#ifndef SHIPLAP_PASSES_GRAPH_ROWREGION_H
#define SHIPLAP_PASSES_GRAPH_ROWREGION_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "llvm/ADT/SetVector.h"

namespace shiplap {

struct RowRegion {
  /// In the block's order, from the matmul on. No other op reads a tensor of
  /// theirs that is as wide as its result.
  llvm::SetVector<mlir::Operation *> members;
  /// The dimension that counts rows. A member that sums over them has none.
  llvm::DenseMap<mlir::Value, unsigned> rowDims;
  /// The ops before the last member that need some member's whole result.
  llvm::SmallVector<mlir::Operation *> followers;

  /// Nothing if some wide tensor is needed as a whole.
  static std::optional<RowRegion> find(lap::MatmulOp matmul);

  /// The loop of `op` that walks the rows of all its inputs that have them.
  std::optional<unsigned> getRowLoop(mlir::linalg::GenericOp op) const;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_GRAPH_ROWREGION_H
