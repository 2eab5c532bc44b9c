// Passes on the tensor graph: checking, layouts and fusion.
#ifndef SHIPLAP_PASSES_GRAPH_PASSES_H
#define SHIPLAP_PASSES_GRAPH_PASSES_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Pass/Pass.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/graph/Passes.h.inc"

/// Checks that the function uses no symbol beyond those that it declares.
mlir::LogicalResult verifySymbols(mlir::func::FuncOp function);

/// What -lap-verify-input checks.
mlir::LogicalResult verifyInput(mlir::func::FuncOp function);

/// Verifies the function, and leaves generics as its only linalg ops but for
/// the fills that start reductions. Each pass here starts with this, so that it
/// can run alone on a hand-written file.
mlir::LogicalResult normaliseInput(mlir::func::FuncOp function);

/// Replaces a view by its source, or shortens a chain of views, where it can.
void foldView(mlir::RewriterBase &rewriter, mlir::Operation *view);

/// Erases the ops of `block` whose results nothing needs.
void eraseDeadOps(mlir::Block &block);

/// What -lap-fold-scaled-sums does, to a normalised function.
void foldScaledSums(mlir::func::FuncOp function);

/// What -lap-fuse does, to a normalised function.
void fuse(mlir::func::FuncOp function);

} // namespace shiplap

#endif // SHIPLAP_PASSES_GRAPH_PASSES_H
