// Decides which generics run together, without changing the function.
#ifndef SHIPLAP_PASSES_GRAPH_FUSIONGROUPS_H
#define SHIPLAP_PASSES_GRAPH_FUSIONGROUPS_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

#include <deque>

namespace shiplap {

/// One kernel. `domain` and `reduced` are as in lap.fusion.
struct FusionGroup {
  Sizes domain;
  llvm::SmallVector<int64_t> reduced;
  llvm::SmallVector<mlir::linalg::GenericOp> members;
  /// The member in whose place the whole group can run.
  mlir::Operation *anchor;
  /// An op outside the group reads it, so it can move no later.
  bool hasReader = false;
  /// How many members sum over the leading dimensions; -1 if one of those that
  /// reduce them could not share a kernel with reductions of rows.
  int64_t columnSums = 0;
};

struct FusionGroups {
  std::deque<FusionGroup> groups;
  /// Generics that are repeated in each kernel that reads them.
  llvm::DenseSet<mlir::Operation *> inlined;
  /// Members whose results are read from outside their group.
  llvm::DenseSet<mlir::Operation *> escaping;
};

FusionGroups findFusionGroups(mlir::Block &block);

/// Rough vector instructions for each element of one op of scalar code.
unsigned getScalarCost(mlir::Operation &op);

/// The value behind any views that a kernel can see through.
mlir::Value skipTransparentViews(mlir::Value value);

} // namespace shiplap

#endif // SHIPLAP_PASSES_GRAPH_FUSIONGROUPS_H
