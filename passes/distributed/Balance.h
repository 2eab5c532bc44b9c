// Moves the borders between the ranks' chunks until a batch's masks give them
// equal work. Every rank keeps its number of tokens.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_BALANCE_H
#define SHIPLAP_PASSES_DISTRIBUTED_BALANCE_H

#include "passes/distributed/TokenShares.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace shiplap {

/// Gives the function two symbols for each border, and gives the shifts of
/// `#lap.tokens` that those stand for.
lap::SizesAttr declareShifts(mlir::func::FuncOp function, int64_t ranks);

/// Leaves a function whose one result has the best values of those symbols. If
/// no attention has a block map, it has no result. `shares` is null if there
/// are several lengths.
void planShifts(mlir::func::FuncOp function, const TokenShares *shares);

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_BALANCE_H
