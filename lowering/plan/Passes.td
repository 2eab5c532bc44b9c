include "mlir/Pass/PassBase.td"

def LapToPlan : Pass<"lap-to-plan", "::mlir::ModuleOp"> {
  let summary = "Turns tensors into buffers, and ops into commands";
  let description = [{
    Ops become commands in the same order, and views become strides. Each kernel
    is outlined into a private function, and equal kernels share one, so equal
    layers compile once. Gradients are written straight into their buckets.
    For a GPU, a GELU in its tanh form or a bias gradient that is a kernel by
    itself becomes the epilogue of a 16-bit matmul.

    It follows the layouts that `-lap-assign-layouts` has given the function.
  }];
  let dependentDialects = [
    "::shiplap::plan::PlanDialect", "::mlir::arith::ArithDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];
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

def VerifyMessages : Pass<"plan-verify-messages", "::mlir::func::FuncOp"> {
  let summary = "Checks that collectives start in the order of `lap.messages`";
}

def VerifyMemory : Pass<"plan-verify-memory", "::mlir::func::FuncOp"> {
  let summary = "Checks that a run keeps to `lap.memory_limit`";
  let description = [{
    It packs the temporaries with the runtime's own code, at the typical sizes.
  }];
}
