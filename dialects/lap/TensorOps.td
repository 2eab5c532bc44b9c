#ifndef SHIPLAP_LAP_TENSOR_OPS
#define SHIPLAP_LAP_TENSOR_OPS

include "dialects/lap/Base.td"
include "dialects/lap/Interfaces.td"

def Lap_SizeOp : Lap_Op<"size", [Pure]> {
  let summary = "The value of a symbolic integer";
  let description = [{
    It may stand in any scalar region.

    ```mlir
    %tokens = lap.size <s0 * s1>
    ```
  }];
  let arguments = (ins Lap_SizeAttr:$value);
  let results = (outs Index:$result);
  let assemblyFormat = "$value attr-dict";
}

class Lap_ViewOp<string mnemonic, list<Trait> traits = []> : Lap_Op<mnemonic,
    [Pure, Lap_ViewOpInterface,
     AllElementTypesMatch<["source", "result"]>] # traits> {
  let results = (outs Lap_Tensor:$result);
  let hasVerifier = 1;
  let hasFolder = 1;
  defvar types = " attr-dict `:` type($source) `->` type($result)";
  string typesFormat = types;
}

def Lap_PermuteOp : Lap_ViewOp<"permute"> {
  let summary = "Reorders dimensions";
  let description = [{
    Dimension `i` of the result is dimension `order[i]` of the source.

    ```mlir
    %t = lap.permute %w [1, 0] : tensor<8x4xf32> -> tensor<4x8xf32>
    ```
  }];
  let arguments = (ins Lap_Tensor:$source, DenseI64ArrayAttr:$order);
  let assemblyFormat = "$source $order" # typesFormat;
}

def Lap_ReshapeOp : Lap_ViewOp<"reshape"> {
  let summary = "Gives the same elements, in row-major order, another shape";
  let description = [{
    The number of elements must not change.

    ```mlir
    %rows = lap.reshape %x : tensor<2x3x4xf32> -> tensor<6x4xf32>
    ```
  }];
  let arguments = (ins Lap_Tensor:$source);
  let assemblyFormat = "$source" # typesFormat;
}

def Lap_BroadcastOp : Lap_ViewOp<"broadcast"> {
  let summary = "Repeats a tensor along its dimensions of size 1";
  let description = [{
    The rank and all other sizes must not change.

    ```mlir
    %b = lap.broadcast %x : tensor<1x4xf32> -> tensor<6x4xf32>
    ```
  }];
  let arguments = (ins Lap_Tensor:$source);
  let assemblyFormat = "$source" # typesFormat;
}

def Lap_SavedOp : Lap_ViewOp<"saved", [AllTypesMatch<["source", "result"]>]> {
  let summary = "A tensor that the forward pass keeps for the backward pass";
  let description = [{
    It gives its operand, and costs nothing. No pass fuses or merges ops across
    it, so what a checkpoint computes again from the result stays apart from
    the equal ops of the forward pass.

    ```mlir
    %kept = lap.saved %x : tensor<4xf32>
    ```
  }];
  let arguments = (ins Lap_Tensor:$source);
  let assemblyFormat = "$source attr-dict `:` type($source)";
  let hasVerifier = 0;
  let hasFolder = 0;
}

def Lap_SliceOp : Lap_ViewOp<"slice"> {
  let summary = "Takes evenly spaced positions along one dimension";
  let description = [{
    The result's type says how many. The step is positive, and the positions
    must lie inside the source; where that depends on symbols, the module
    checks it when their values are given.

    ```mlir
    %k = lap.slice %qkv dim 1 from <64> step 1
        : tensor<8x192xf32> -> tensor<8x64xf32>
    ```
  }];
  let arguments = (ins Lap_Tensor:$source, I64Attr:$dim, Lap_SizeAttr:$start,
                       I64Attr:$step);
  let assemblyFormat =
      "$source `dim` $dim `from` $start `step` $step" # typesFormat;
}

def Lap_ConcatOp : Lap_Op<"concat", [Pure, SameOperandsAndResultElementType]> {
  let summary = "Joins tensors along one dimension";
  let description = [{
    All other sizes must agree. Where it can, each part's producer writes
    straight into the result.

    ```mlir
    %c = lap.concat %a, %b dim 0 : (tensor<2xf32>, tensor<3xf32>) -> tensor<5xf32>
    ```
  }];
  let arguments = (ins Variadic<Lap_Tensor>:$parts, I64Attr:$dim);
  let results = (outs Lap_Tensor:$result);
  let assemblyFormat =
      "$parts `dim` $dim attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Lap_MatmulOp : Lap_Op<"matmul", [Pure, AllElementTypesMatch<["lhs", "rhs"]>]> {
  let summary = "A matrix product, or a batch of them";
  let description = [{
    The operands are floating-point, and both of rank 2 or both of rank 3. The
    bias is a vector that is added to each row, or with `accumulate` a tensor of
    the result's shape. Unless it is a vector, the sum may have a `divisor`.
    `allow_tf32` lets a GPU round `f32` operands to TF32.

    The result has the operands' element type. Without a vector as its bias, a
    product of 16-bit operands may be `f32` instead.

    ```mlir
    %y = lap.matmul %x, %w bias %b
        : (tensor<6x4xf32>, tensor<4x8xf32>, tensor<8xf32>) -> tensor<6x8xf32>
    ```
  }];
  let arguments = (ins Lap_Tensor:$lhs, Lap_Tensor:$rhs,
                       Optional<Lap_Tensor>:$bias, UnitAttr:$allow_tf32,
                       UnitAttr:$accumulate, OptionalAttr<Lap_SizeAttr>:$divisor);
  let results = (outs Lap_Tensor:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs (`bias` $bias^)? (`over` $divisor^)? attr-dict `:`
    functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    bool hasRowBias() { return getBias() && !getAccumulate(); }
  }];
  let hasVerifier = 1;
}

def Lap_GroupedMatmulOp : Lap_Op<"grouped_matmul",
    [Pure, AllElementTypesMatch<["lhs", "rhs", "result"]>]> {
  let summary = "A matrix product for each group, where data gives the groups' sizes";
  let description = [{
    `ends` holds an `i32` for each group: the position after its last. The first
    group starts at 0, and any may be empty. An end that lies before the one in
    front of it, or beyond the operand, is an error when the module runs.

    If `rhs` has a matrix for each group, the groups are rows of `lhs` and of the
    result. Rows after the last group are zero. If `rhs` is one matrix, the
    groups are parts of the depth, and the result has a matrix for each.

    ```mlir
    %y = lap.grouped_matmul %x, %w ends %e
        : (tensor<6x4xf32>, tensor<3x4x8xf32>, tensor<3xi32>) -> tensor<6x8xf32>
    %dw = lap.grouped_matmul %xt, %dy ends %e
        : (tensor<4x6xf32>, tensor<6x8xf32>, tensor<3xi32>) -> tensor<3x4x8xf32>
    ```
  }];
  let arguments = (ins Lap_Tensor:$lhs, Lap_Tensor:$rhs, Lap_Tensor:$ends,
                       UnitAttr:$allow_tf32);
  let results = (outs Lap_Tensor:$result);
  let assemblyFormat = [{
    $lhs `,` $rhs `ends` $ends attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    bool groupsDepth() { return getRhs().getType().getRank() == 2; }
  }];
  let hasVerifier = 1;
}

def Lap_ScaledSumOp : Lap_Op<"scaled_sum", [Pure]> {
  let summary = "A tensor plus an addend, over a divisor, in another float type";
  let description = [{
    The addend and the divisor are optional, and all shapes are equal. This is
    what data parallelism does to a gradient before it is sent.
    `-lap-fold-scaled-sums` makes it part of the op that computes the term, so
    its rounding is not fixed.

    ```mlir
    %m = lap.scaled_sum %gradient onto %earlier over <s2>
        : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xbf16>
    ```
  }];
  let arguments = (ins Lap_Tensor:$term, Optional<Lap_Tensor>:$addend,
                       OptionalAttr<Lap_SizeAttr>:$divisor);
  let results = (outs Lap_Tensor:$result);
  let assemblyFormat = [{
    $term (`onto` $addend^)? (`over` $divisor^)? attr-dict `:`
    functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Lap_ScatterOp : Lap_Op<"scatter", [Pure, AllTypesMatch<["base", "result"]>,
    AllElementTypesMatch<["base", "updates"]>]> {
  let summary = "Writes or adds elements at computed positions";
  let description = [{
    The result is `base`, with each element of `updates` stored into it or,
    with `accumulate`, added to it. `dims` has an entry for each dimension of
    `base`, which says where an element's position along it comes from: `d`
    means the element's own position along dimension `d` of `updates`, and -1
    means the next tensor of `indices`. Those are integers with the shape of
    `updates`. An index out of range is an error when the module runs.

    With `deterministic`, sums are taken in a fixed order on every target.

    ```mlir
    %grad = lap.scatter %rows into %zeros[%ids] dims [-1, 1] {accumulate}
        : (tensor<100x8xf32>, tensor<6x8xf32>, tensor<6x8xi64>) -> tensor<100x8xf32>
    ```
  }];
  let arguments = (ins Lap_Tensor:$base, Lap_Tensor:$updates,
                       Variadic<Lap_Tensor>:$indices, DenseI64ArrayAttr:$dims,
                       UnitAttr:$accumulate, UnitAttr:$deterministic);
  let results = (outs Lap_Tensor:$result);
  let assemblyFormat = [{
    $updates `into` $base `[` $indices `]` `dims` $dims attr-dict `:`
    functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Lap_SortOp : Lap_Op<"sort",
    [Pure, AllElementTypesMatch<["source", "values"]>]> {
  let summary = "The first elements along one dimension, in sorted order";
  let description = [{
    The results' type says how many, so this is also a top-k. `indices` holds
    the `i64` position of each in the source. The sort is stable: equal elements
    keep their order. NaN is the largest number, and the two zeros are equal.
    Integers are signed, except for `i1` and with `is_unsigned`.

    The dimension may have at most 2^31 - 1 elements.

    ```mlir
    %best, %where = lap.sort %scores dim 1 {descending}
        : tensor<6x64xf32> -> tensor<6x2xf32>, tensor<6x2xi64>
    ```
  }];
  let arguments = (ins Lap_Tensor:$source, I64Attr:$dim, UnitAttr:$descending,
                       UnitAttr:$is_unsigned);
  let results = (outs Lap_Tensor:$values, Lap_Tensor:$indices);
  let assemblyFormat = [{
    $source `dim` $dim attr-dict `:` type($source) `->` type($values) `,`
    type($indices)
  }];
  let hasVerifier = 1;
}

def Lap_ScanOp : Lap_Op<"scan", [Pure]> {
  let summary = "Running totals along one dimension";
  let description = [{
    Each element of the result combines the source's up to and including its
    own position, or with `reverse` from there to the end. A minimum or maximum
    keeps NaN, and takes integers as signed. The order of the operations is not
    specified, but is the same in every run.

    The result has the source's shape. Its elements are as wide or wider, and
    are not `i1`. Both are floats, or both integers; `logsumexp` needs floats.

    ```mlir
    %ends = lap.scan sum %counts dim 0 : tensor<8xi32> -> tensor<8xi64>
    ```
  }];
  let arguments = (ins Lap_ScanKindAttr:$kind, Lap_Tensor:$source, I64Attr:$dim,
                       UnitAttr:$reverse);
  let results = (outs Lap_Tensor:$result);
  let assemblyFormat = [{
    $kind $source `dim` $dim attr-dict `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Lap_CallOp : Lap_Op<"call",
    [DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Calls back into the program that runs the module";
  let description = [{
    The callback gets the number, and strided views of the operands and
    results. It fills the results and must not change the operands. Calls keep
    their order and are never dropped, unless they are `pure`.

    With `rows`, a pure call can also take a part of a batch. That has an entry
    for each operand and each result: its dimension of the batch, or -1 for an
    operand that is read whole and for a result that is a sum over the batch.

    ```mlir
    %y = lap.call 0 "aten.convolution"(%x, %w) {pure}
        : (tensor<1x3x8x8xf32>, tensor<4x3x1x1xf32>) -> tensor<1x4x8x8xf32>
    ```
  }];
  let arguments = (ins I32Attr:$id, StrAttr:$callee,
                       Variadic<Lap_Tensor>:$inputs, UnitAttr:$pure,
                       OptionalAttr<DenseI32ArrayAttr>:$rows);
  let results = (outs Variadic<Lap_Tensor>:$outputs);
  let assemblyFormat = [{
    $id $callee `(` $inputs `)` attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Lap_FaultedOp : Lap_Op<"faulted", [Lap_Communicates]> {
  let summary = "Whether a kernel has faulted, without a wait of the host";
  let description = [{
    A GPU's kernel that meets an index out of range or a division by zero goes
    on, and the host learns of it later. The result is 1 if that has happened in
    an op before this one, or in any earlier run on the same GPU whose error was
    not yet raised when this run began. Otherwise it is 0, as it always is on a
    CPU, where a fault stops the run.

    Each op that stands before this one also runs before it. Only the waits for
    gradients, and what follows from those, may run later.

    ```mlir
    %flag = lap.faulted : tensor<1xi32>
    ```
  }];
  let results = (outs StaticShapeTensorOf<[I32]>:$flag);
  let assemblyFormat = "attr-dict `:` type($flag)";
  let hasVerifier = 1;
}

def Lap_FusionOp : Lap_Op<"fusion", [Pure, IsolatedFromAbove, SingleBlock]> {
  let summary = "Pointwise ops and reductions that run as one kernel";
  let description = [{
    The body takes the operands and yields the results. It holds
    `linalg.generic` ops of one result each, the ops that make their `outs`
    (`lap.size`, `tensor.empty`, `linalg.fill`, `arith.constant`), and views; a
    reshape there only adds or drops dimensions of size 1. `tensor.extract`
    reads block arguments alone.

    The *roots* are the reductions and the yielded generics. Every other op is
    evaluated wherever it is read. The kernel loops over `domain`, of which the
    dimensions `reduced` are reduced. Leaving out loops of size 1, a root's
    loops are, in order, either the whole domain or the dimensions that are not
    reduced. A reduction loops over the whole domain, reduces exactly `reduced`,
    and starts from a `linalg.fill`. Its body ends in one `arith` op that
    combines the accumulator with a value that does not depend on it.

    A reduction's result is only read at the reader's own position along the
    dimensions that are kept. Unless `reduced` is the domain's tail, only roots
    that loop over those dimensions alone read it.

    If `reduced` is the tail, and of constant size, the body may also hold
    *column sums*: `f32` or `f64` sums over exactly the other dimensions. What
    reads one loops over `reduced` alone, and reads no other kind of reduction.
  }];
  let arguments = (ins Variadic<Lap_Tensor>:$inputs, Lap_SizesAttr:$domain,
                       DenseI64ArrayAttr:$reduced);
  let results = (outs Variadic<Lap_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    `(` $inputs `)` `domain` $domain `reduced` $reduced attr-dict `:`
    functional-type(operands, results) $region
  }];
  let hasRegionVerifier = 1;
}

def Lap_YieldOp : Lap_Op<"yield", [Pure, Terminator,
    ParentOneOf<["FusionOp", "AttentionOp", "AttentionBackwardOp"]>]> {
  let summary = "Gives a region's results";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

#endif // SHIPLAP_LAP_TENSOR_OPS
