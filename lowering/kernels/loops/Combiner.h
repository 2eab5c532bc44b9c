// The operators that reductions and scans apply.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_COMBINER_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_COMBINER_H

#include "lowering/codegen/Expr.h"

namespace shiplap::loops {

enum class Combiner {
  Add,
  Mul,
  Max,
  Min,
  MaxUnsigned,
  MinUnsigned,
  And,
  Or,
  LogAddExp
};

std::optional<Combiner> getCombiner(mlir::Operation *op);

/// The value that changes no other, as a scalar of a register type.
emit::Expr getIdentity(mlir::OpBuilder &builder, Combiner combiner,
                       mlir::Type type);

/// A maximum or minimum keeps NaN.
emit::Expr combine(Combiner combiner, emit::Expr a, emit::Expr b);

/// Combines the lanes of a vector, which number a power of two, in a tree.
emit::Expr combineLanes(Combiner combiner, emit::Expr vector);
/// Combines the halves of a vector until no more than `lanes` are left.
emit::Expr foldLanes(Combiner combiner, emit::Expr vector, unsigned lanes);
/// Lays n vectors end to end, and combines each run of n lanes into one. n is a
/// power of two.
emit::Expr combineRuns(Combiner combiner, llvm::ArrayRef<emit::Expr> vectors);

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_COMBINER_H
