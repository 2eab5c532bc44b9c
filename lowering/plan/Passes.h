// The passes that make and check a plan.
#ifndef SHIPLAP_LOWERING_PLAN_PASSES_H
#define SHIPLAP_LOWERING_PLAN_PASSES_H

#include "dialects/plan/Plan.h"
#include "passes/graph/Passes.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "lowering/plan/Passes.h.inc"

/// The module's one public function, or an error.
mlir::FailureOr<mlir::func::FuncOp> findProgram(mlir::ModuleOp module);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_PLAN_PASSES_H
