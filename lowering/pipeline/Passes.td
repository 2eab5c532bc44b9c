include "mlir/Pass/PassBase.td"

def FormBuckets : Pass<"lap-form-buckets", "::mlir::func::FuncOp"> {
  let summary = "Groups the gradients of a function that is to be sharded";
  let description = [{
    `-lap-shard` needs the buckets before fusion, but only fused ops can be priced.
    So this follows `lap.messages`, and if there is none, plans it on a copy.
  }];
}

def FitMemory : Pass<"lap-fit-memory", "::mlir::ModuleOp"> {
  let summary = "Makes a scheduled program keep to its `lap.memory_limit`";
  let description = [{
    The function's `lap.memory_limit = 1048576` bounds the bytes of a run at the
    typical sizes: its inputs, its outputs, its workspace, and the results of
    one call. Kernels' scratch memory and the gaps in the workspace are known
    only in a plan. So this runs `-lap-recompute`, lowers a copy, packs that as
    the runtime would, and tries again with a lower aim if it has missed.

    A limit that cannot be met is an error, which gives the least that can.
  }];
}

def SelectKernels : Pass<"plan-select-kernels", "::mlir::ModuleOp"> {
  let summary = "Chooses each launch's kernel for the target, and emits its code";
  let description = [{
    A `plan.launch` becomes the `plan.dispatch` ops of its kernel, with the
    scratch buffers and the `plan.zero` ops that those need. Launches share a
    kernel if their functions, strides and alignments are equal. The code takes
    the place of the private functions: a module of vector or per-thread code
    for a loop kernel, and a `plan.bitcode` for attention.

    On a GPU it follows each command's `lap.kernel`. A matmul keeps its epilogue
    only if that says so.

    The target is the function's `lap.target`, or else this machine's CPU.
  }];
}
