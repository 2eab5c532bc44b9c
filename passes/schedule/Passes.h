// The passes that order compute and communication. Passes.td describes them.
#ifndef SHIPLAP_PASSES_SCHEDULE_PASSES_H
#define SHIPLAP_PASSES_SCHEDULE_PASSES_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Pass/Pass.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/schedule/Passes.h.inc"

/// Attention's keys are given this many times their modelled time on the link.
inline constexpr double kKeySlack = 2;

struct MessagePlan;

/// Moves each gradient's start, with what it needs, above the collectives that
/// the plan puts after its bucket.
void startBucketsInTime(mlir::func::FuncOp function, const MessagePlan &plan);

} // namespace shiplap

#endif // SHIPLAP_PASSES_SCHEDULE_PASSES_H
