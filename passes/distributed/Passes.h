// The passes that overlap communication with compute. Passes.td describes them.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_PASSES_H
#define SHIPLAP_PASSES_DISTRIBUTED_PASSES_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"

namespace shiplap {

#define GEN_PASS_DECL
#include "passes/distributed/Passes.h.inc"

/// Adds the gradients' all-reduces, before fusion. Runs on func.func.
void buildGradientSyncPipeline(mlir::OpPassManager &passes);
/// Fixes the buckets and the order of all ops, after fusion. Runs on func.func.
void buildSchedulePipeline(mlir::OpPassManager &passes);
void registerDistributedPasses();

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_PASSES_H
