include "mlir/Pass/PassBase.td"

def LapToPlan : Pass<"lap-to-plan", "::mlir::ModuleOp"> {
  let summary = "Turns tensors into buffers, and ops into commands";
  let description = [{
    Ops become commands in the same order, and views become strides. Each kernel
    is outlined into a private function, and equal kernels share one, so equal
    layers compile once. Gradients are written straight into their buckets.
    For a GPU, a GELU in its tanh form or a bias gradient that is a kernel by
    itself becomes the epilogue of a 16-bit matmul.

    It follows the function's layouts; if it has none, `-lap-assign-layouts`
    runs first.
  }];
  let dependentDialects = [
    "::shiplap::plan::PlanDialect", "::mlir::arith::ArithDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];
}

def SelectKernels : Pass<"plan-select-kernels", "::mlir::ModuleOp"> {
  let summary = "Chooses each launch's kernel for the target, and emits its code";
  let description = [{
    A `plan.launch` becomes the `plan.dispatch` ops of its kernel, with the
    scratch buffers and the `plan.zero` ops that those need. Launches share a
    kernel if their functions, strides and alignments are equal. The code takes
    the place of the private functions: a module of vector or per-thread code
    for a loop kernel, and a `plan.bitcode` for attention.

    The target is the function's `lap.target`, or else this machine's CPU.
  }];
}

def VerifyHazards : Pass<"plan-verify-hazards", "::mlir::func::FuncOp"> {
  let summary = "Checks that compute and communication cannot race";
  let description = [{
    While a collective is in flight, no command may write what it reads, or
    touch what it writes. No command may write an input, unless that is
    `written`. Two views of a buffer count as apart only if they are so for all
    values of the symbols that the `plan.require` ops allow.
  }];
}
