#ifndef SHIPLAP_LAP_COLLECTIVE_OPS
#define SHIPLAP_LAP_COLLECTIVE_OPS

include "dialects/lap/Base.td"
include "dialects/lap/Interfaces.td"

class Lap_StartOp<string mnemonic>
    : Lap_Op<mnemonic, [Lap_Communicates, Lap_StartOpInterface]> {
  let results = (outs Lap_FutureType:$future);
  let hasVerifier = 1;
  string tail = " `on` $group attr-dict `:` functional-type(operands, results)";
}

def Lap_AllReduceStartOp : Lap_StartOp<"all_reduce_start"> {
  let summary = "Starts to combine tensors over a group, as one bucket";
  let description = [{
    The operands have one element type. They lie side by side in one buffer,
    which their producers write into, and travel as one message. The future has
    exactly one use, a `lap.wait`, whose results are the only way to the reduced
    values.

    ```mlir
    %f = lap.all_reduce_start mean %a, %b on "data"
        : (tensor<8xf32>, tensor<4xf32>) -> !lap.future<tensor<8xf32>, tensor<4xf32>>
    ```
  }];
  let arguments = (ins Variadic<Lap_Tensor>:$inputs,
                       Lap_ReductionAttr:$reduction, StrAttr:$group,
                       OptionalAttr<StrAttr>:$label);
  let assemblyFormat = "$reduction $inputs" # tail;
}

def Lap_AllGatherStartOp : Lap_StartOp<"all_gather_start"> {
  let summary = "Starts to join the ranks' tensors along dimension 0";
  let arguments = (ins Lap_Tensor:$input, StrAttr:$group);
  let assemblyFormat = "$input" # tail;
}

def Lap_ReduceScatterStartOp : Lap_StartOp<"reduce_scatter_start"> {
  let summary = "Starts to combine tensors, each rank keeping its share of dimension 0";
  let arguments = (ins Lap_Tensor:$input, Lap_ReductionAttr:$reduction,
                       StrAttr:$group);
  let assemblyFormat = "$reduction $input" # tail;
}

def Lap_AllToAllStartOp : Lap_StartOp<"all_to_all_start"> {
  let summary = "Starts to send each rank its share of dimension 0";
  let description = [{
    The splits count positions along dimension 0 for and from each rank. Without
    them the shares are equal.

    Where data decides the shares, `counts` takes their place. It is [2, ranks] of
    `i64`: the elements for each rank, and those from each. The shares lie at the
    front of the operand and of the result, whose other elements have no value.
    On a GPU, the host waits for the counts.
  }];
  let arguments = (ins Lap_Tensor:$input, Optional<Lap_Tensor>:$counts,
                       StrAttr:$group,
                       OptionalAttr<Lap_SizesAttr>:$input_splits,
                       OptionalAttr<Lap_SizesAttr>:$output_splits,
                       OptionalAttr<StrAttr>:$label);
  let assemblyFormat = "$input (`counts` $counts^)?" # tail;
}

def Lap_BroadcastStartOp : Lap_StartOp<"broadcast_start"> {
  let summary = "Starts to give every rank the tensor of rank `peer`";
  let arguments = (ins Lap_Tensor:$input, I32Attr:$peer, StrAttr:$group);
  let assemblyFormat = "$input `from` $peer" # tail;
}

def Lap_SendStartOp : Lap_StartOp<"send_start"> {
  let summary = "Starts to send a tensor to rank `peer`; its future is empty";
  let arguments = (ins Lap_Tensor:$input, I32Attr:$peer, StrAttr:$group);
  let assemblyFormat = "$input `to` $peer" # tail;
}

def Lap_RecvStartOp : Lap_StartOp<"recv_start"> {
  let summary = "Starts to receive a tensor from rank `peer`";
  let arguments = (ins I32Attr:$peer, StrAttr:$group);
  let assemblyFormat = "`from` $peer" # tail;
}

def Lap_WaitOp : Lap_Op<"wait", [Lap_Communicates]> {
  let summary = "Waits for a collective, and gives its results";
  let description = [{
    ```mlir
    %a, %b = lap.wait %f : !lap.future<tensor<8xf32>, tensor<4xf32>>
    ```
  }];
  let arguments = (ins Lap_FutureType:$future);
  let results = (outs Variadic<Lap_Tensor>:$outputs);
  let builders = [OpBuilder<(ins "::mlir::Value":$future), [{
    build($_builder, $_state,
          ::llvm::cast<FutureType>(future.getType()).getTypes(), future);
  }]>];
  let assemblyFormat =
      "$future attr-dict `:` custom<Awaited>(type($future), type($outputs))";
  let hasVerifier = 1;
}

#endif // SHIPLAP_LAP_COLLECTIVE_OPS
