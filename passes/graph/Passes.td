include "mlir/Pass/PassBase.td"

class GraphPass<string name> : Pass<name, "::mlir::func::FuncOp"> {
  let dependentDialects = [
    "::shiplap::lap::LapDialect", "::mlir::arith::ArithDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::tensor::TensorDialect"];
}

def VerifyInput : GraphPass<"lap-verify-input"> {
  let summary = "Checks that a function is a program that Shiplap can compile";
  let description = [{
    Op verifiers check each op alone. This checks the rest: element types,
    declared symbols, the boundary's attributes, and the forms of
    `linalg.generic`. Errors point at the op's location, which for a captured
    model is the Python source line.

    A generic has one result. An input's map lists loops, or 0 for a dimension
    of size 1, and the output's lists each parallel loop once. A reduction starts
    from a `linalg.fill` of a constant, and ends in one `arith` op that combines
    the accumulator with a value. Tensors have at most 16 dimensions.
  }];
}

def Simplify : GraphPass<"lap-simplify"> {
  let summary = "Brings a function to the form that the later passes expect";
  let description = [{
    Named `linalg` ops and constant tensors become generics, chains of views
    fold, and equal and unused ops go. A sum of a tensor and a scatter into
    zeros, which is a tied embedding's gradient, becomes a scatter into that
    tensor. A 16-bit matmul whose result is only widened and stored, as a
    weight's gradient is under autocast, writes `f32` itself.
  }];
}

def PadMatmuls : GraphPass<"lap-pad-matmuls"> {
  let summary = "Pads the rows of a GPU's large matmuls to 16 bytes";
  let description = [{
    cuBLASLt's fast kernels need that. A constant size such as a vocabulary of
    50,257 is rounded up: the operands are joined with zeros, and the result is
    sliced. An operand's producer then writes straight into the padded memory.
    It does nothing unless `lap.target` names a GPU.
  }];
}

def SplitRows : GraphPass<"lap-split-rows"> {
  let summary = "Computes a very wide matmul and its readers some rows at a time";
  let description = [{
    This keeps a language model's logits from ever being whole. It applies where
    every tensor of that width is read only by ops that work row by row or sum
    over the rows, which the two matmuls of the gradient do. A second head that
    those ops read is split with the first. There are up to 16 chunks, and sums
    over them are in at least 32 bits.

    An op may need a result of all the rows, as the gradient of a preference
    loss does. Only then is work repeated: it gets its chunks computed again.
    Where logits stay whole, a remark says why.
  }];
  let options = [Option<"leastRows", "least-rows", "int64_t", "0",
    "The fewest rows in a chunk: by default 512 on a CPU, and 2048 on a GPU">];
}

def AbsorbReshapes : GraphPass<"lap-absorb-reshapes"> {
  let summary = "Splits loops, so that reshapes do not stop fusion";
  let description = [{
    Where a reshape between two generics merges or splits dimensions, the one
    with fewer loops takes the other's. Reshapes thus move outward, to matmuls
    and the function's boundary, where they cost nothing. A kernel merges its
    loops again.
  }];
}

def SinkConcats : GraphPass<"lap-sink-concats"> {
  let summary = "Moves a concatenation past the pointwise ops that follow it";
  let description = [{
    Those ops are repeated for each of a few equal parts, which then fuse side by
    side. So a rotary embedding is one kernel, which reads its input once.
  }];
}

def FoldScaledSums : GraphPass<"lap-fold-scaled-sums"> {
  let summary = "Makes each `lap.scaled_sum` part of the op that computes its term";
  let description = [{
    A matmul takes the addend and the divisor itself, which the library applies
    as it writes the result. A scatter's base and updates take them. Anything
    else gets a `linalg.generic`, which fuses with a pointwise op or a
    reduction. So averaging, accumulating and compressing a gradient need no
    pass of their own over memory.

    They do need one after attention, a call or a collective, and where a
    scatter, or a matmul of `f32` operands, would have to narrow its result.
  }];
}

def Fuse : GraphPass<"lap-fuse"> {
  let summary = "Groups generics into `lap.fusion` ops, one for each kernel";
  let description = [{
    An op with one reader, or one that is cheaper to repeat than to store, moves
    into its readers. The rest join a kernel that loops over the same domain if
    they read its results in place, or share a large input with it. So a layer
    norm or a softmax is one kernel, with the pointwise ops around it. Sums over
    the rows, such as the gradients of biases and of a norm's weights, join the
    kernel that makes those rows.
  }];
}
