// The passes that add communication. Passes.td describes them.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_PASSES_H
#define SHIPLAP_PASSES_DISTRIBUTED_PASSES_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Pass/Pass.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/distributed/Passes.h.inc"

/// Whether `-lap-shard` has yet to cut some argument.
bool needsSharding(mlir::func::FuncOp function);

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_PASSES_H
