include "mlir/Pass/PassBase.td"

class LayoutPass<string name> : Pass<name, "::mlir::func::FuncOp"> {
  let dependentDialects = [
    "::shiplap::lap::LapDialect", "::mlir::arith::ArithDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];
}

def FoldLayouts : LayoutPass<"lap-fold-layouts"> {
  let summary = "Turns views into strides, and adds the copies that must remain";
  let description = [{
    Permutes, slices, broadcasts and most reshapes cost nothing: their readers
    take strides. A producer writes straight into the result, bucket or
    concatenation that its value ends in, and otherwise in the order of
    dimensions that spares its readers a copy. Where no choice works, this pass
    adds a copy as a `linalg.generic`, which can then fuse.
  }];
}

def AssignLayouts : LayoutPass<"lap-assign-layouts"> {
  let summary = "Gives each tensor a buffer, an offset and strides";
  let description = [{
    The function gets `lap.buffers`, and each op `lap.layouts`. The choices are
    those of `-lap-fold-layouts`, made again on the scheduled function, where a
    bucket's gradients lie side by side. Generics that remain are fused.

    A result is written straight over an argument if every op reads that part
    of it earlier, or element by element as it writes it. Otherwise a copy at
    the function's end puts it there.
  }];
}
