#ifndef SHIPLAP_PASSES_DISTRIBUTED
#define SHIPLAP_PASSES_DISTRIBUTED

include "mlir/Pass/PassBase.td"

class DistributedPass<string name> : Pass<name, "::mlir::func::FuncOp"> {
  let dependentDialects = ["::shiplap::lap::LapDialect"];
}

def InsertGradientSync : DistributedPass<"lap-insert-gradient-sync"> {
  let summary = "Averages each result that is marked `lap.gradient` over ranks";
  let description = [{
    Each gradient gets an all-reduce of its own on the group `shiplap.data`,
    started right after its producer and waited for at the end. `lap.parameters`
    on the start says whose gradients it carries. It also allows the passes
    below to regroup and reorder these collectives, as they may no others.

    The function's `lap.link`, `lap.machine`, `lap.bucket_cap` and `lap.messages`
    steer those passes.
  }];
}

def SplitGradients : DistributedPass<"lap-split-gradients"> {
  let summary = "Cuts large gradients into pieces that travel one by one";
  let description = [{
    A large gradient that is finished last, such as a tied embedding's, has no
    compute left to hide behind. Cut into ranges of rows, together with the
    matmul that makes it, each piece travels while the next is computed. The
    cost model chooses the number of pieces. `lap.piece` numbers their starts.

    A gradient above `lap.bucket_cap` is cut too, unless the cap is under 64 KiB.
  }];
  let dependentDialects = ["::shiplap::lap::LapDialect",
                           "::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

#endif // SHIPLAP_PASSES_DISTRIBUTED
