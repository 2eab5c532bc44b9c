// The plan dialect. Its ops are described in Plan.td.
#ifndef SHIPLAP_DIALECTS_PLAN_PLAN_H
#define SHIPLAP_DIALECTS_PLAN_PLAN_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/SymbolTable.h"

#include "dialects/plan/Dialect.h.inc"
#include "dialects/plan/Enums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/plan/Attrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/plan/Types.h.inc"

#define GET_OP_CLASSES
#include "dialects/plan/Ops.h.inc"

namespace shiplap::plan {

/// On a GPU's command: the number of its trial (lowering/pipeline/Trials.h).
inline constexpr llvm::StringLiteral kTrialAttr = "plan.trial";
/// On a command that reads averaged gradients, or what follows from those.
inline constexpr llvm::StringLiteral kUpdateAttr = "plan.update";

/// Whether the op becomes a command of the module, rather than describing one.
bool isCommand(mlir::Operation *op);

/// A count of bytes or operations, which absurd sizes could make overflow.
inline int64_t toCount(double count) {
  return static_cast<int64_t>(std::clamp(count, 0.0, 0x1p62));
}

/// The views that a command writes. It reads its other views.
mlir::ValueRange getWrittenViews(mlir::Operation *command);

} // namespace shiplap::plan

#endif // SHIPLAP_DIALECTS_PLAN_PLAN_H
