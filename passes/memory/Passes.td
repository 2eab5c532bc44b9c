include "mlir/Pass/PassBase.td"

def Recompute : Pass<"lap-recompute", "::mlir::func::FuncOp"> {
  let summary = "Frees tensors early, and computes them again when they are needed";
  let description = [{
    It works on a scheduled function, until its arguments, its results and its
    live tensors fit `lap.memory_limit` at the typical sizes. Each move frees the
    most bytes at the peak for a second of work, and work that can run while the
    device would wait for a collective costs nothing. If the limit is out of
    reach, it gets as near as it can with at most twice the function's work.

    No other op moves. Collectives and updates are never repeated, nor is a call,
    unless it is `pure` and one of PyTorch's own ops. A repeated op reads through
    a `lap.saved`, so that no pass merges it with the first.
  }];
  let dependentDialects = [
    "::shiplap::lap::LapDialect", "::mlir::arith::ArithDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];
}
