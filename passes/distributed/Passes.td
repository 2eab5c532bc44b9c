#ifndef SHIPLAP_PASSES_DISTRIBUTED
#define SHIPLAP_PASSES_DISTRIBUTED

include "mlir/Pass/PassBase.td"

class DistributedPass<string name> : Pass<name, "::mlir::func::FuncOp"> {
  let dependentDialects = [
    "::shiplap::lap::LapDialect", "::mlir::arith::ArithDialect",
    "::mlir::math::MathDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];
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
}

def SplitBatch : DistributedPass<"lap-split-batch"> {
  let summary = "Makes a function compute its batch a few rows at a time";
  let description = [{
    It acts on a function with `lap.microbatches`, the typical number of parts.
    The batch is the first dimension of arguments that are marked `lap.batch`. If
    those differ, it is the one that cuts the most memory.

    The pass follows that dimension through the function. Each sum over it is
    added up from the parts, in at least 32 bits, and an op that mixes rows gets
    its operands whole. So the results are the whole batch's, dropout included.
    What follows from the inputs alone, such as a count of labels, is computed
    whole. If rows need a sum or a mixed result, as in a contrastive loss, an
    earlier *pass* over the microbatches computes that. A mixture of experts that
    sorts its tokens for a grouped matmul sorts each microbatch's.

    The function gains four symbols: the part's number, how many there are, its
    first row and its rows. It also gains an argument for each sum, which starts
    as zeros. With `lap.pass = 0` or the like, it becomes the module that adds one
    microbatch to the sums of that pass. Run each pass over all the parts, but give
    the last part of the last pass to the function without `lap.pass`.
    `lap.stage` says how many `passes` there are, which argument is the `batch`,
    and which `arguments` a pass's module has kept.

    If that would take more than three passes or three times the arithmetic, as
    with batch norm, the function stays whole, and a warning names the op.
  }];
}

def SplitSequence : DistributedPass<"lap-split-sequence"> {
  let summary = "Makes a function compute one rank's share of a sequence";
  let description = [{
    It acts on a function with `lap.context`, the name of a group whose ranks all
    get the same arguments. The function is written at the whole length, and its
    ports keep their shapes. Each attention op gets this rank's queries and keys,
    and a `lap.tokens` that says so.

    The pass follows that cut forward and back through the function. A sum over
    the tokens gets an all-reduce. An op that mixes tokens gets its operands whole,
    and a warning names it. What no attention leads to is computed whole if it is
    needed whole, as a count of labels is. A dense mask that is a pointwise function
    of positions and of integers moves into the regions, and is never stored.

    A gradient needs no sum of its own, since its all-reduce spans the group. Nor
    does a port with `lap.term`: the ranks' tensors there add up to the whole. An
    argument with `lap.drawn`, such as a seed, may differ between the ranks, so all
    take the first one's. The same goes for the results of a call that is not pure.

    Where masks read the batch, it can choose the shares. With `lap.balance = 0` the
    function becomes one that only computes the best shifts of `#lap.tokens`. If that
    has a result, `lap.stage` gives a `block`. With `lap.balance` set to that block,
    the function gains a symbol for each element of that result; `shifts` in
    `lap.stage` counts them. Zeros are always valid.
  }];
}

def DistributeAttention : DistributedPass<"lap-distribute-attention"> {
  let summary = "Turns attention over ranks into plain attention and messages";
  let description = [{
    It acts on each op that has `lap.tokens`. The `tiles` region and the block map
    tell, when the module runs, which keys each rank's queries may keep. Only those
    travel, 64 at a time, in all-to-alls with `counts`.

    Meanwhile an op runs on each range of the rank's own keys. One more takes the
    keys that have arrived, and the results are merged in `f32`. Backward fetches
    the keys again beside one range, and sends their gradients home beside the other.

    On a CPU, a score function that reads the key gives -inf wherever the maxima of
    the earlier ops leave a pair no weight. The kernel then skips those tiles' values.

    `lap.skipped` on a start is the share of a typical rank's rows that will not travel,
    as far as the mask shows that without data.
  }];
}

def Shard : DistributedPass<"lap-shard"> {
  let summary = "Gives each rank a share of the optimizer's state, and of its work";
  let description = [{
    The function is written with whole shapes, and its state is marked
    `lap.sharded`. The pass follows those cuts through the updates. A gradient of
    which only a share is then read is reduce-scattered. A sum over a cut, such as
    the gradients' norm, gets an all-reduce. The new parameters are gathered, in
    the reverse order of their gradients.

    Large tensors travel alone, which takes no copy, and small ones are packed.
    An update that mixes its matrix, as Muon's does, runs on one rank, which
    broadcasts the result. If the rank is a symbol, every rank runs it.

    The new collectives keep their order, which the pass lists in `lap.messages`.
  }];
}

def SplitGathers : DistributedPass<"lap-split-gathers"> {
  let summary = "Parts a sharded step from the gathers that end it";
  let description = [{
    The gathers can then travel beside the next step's forward pass. With
    `lap.gathers = "left out"`, the function leaves those parameters as they were,
    and gains a result for each of this rank's messages. With `"alone"`, it gains an
    argument for each, and only gathers. `lap.stage` counts the `gathers` and the
    `messages`, and says which `arguments` are left.
  }];
}

#endif // SHIPLAP_PASSES_DISTRIBUTED
