#ifndef SHIPLAP_LAP_ATTENTION_OPS
#define SHIPLAP_LAP_ATTENTION_OPS

include "dialects/lap/Base.td"
include "dialects/lap/Interfaces.td"

class Lap_AttentionBase<string mnemonic> : Lap_Op<mnemonic,
    [Pure, IsolatedFromAbove, AttrSizedOperandSegments,
     Lap_AttentionOpInterface]> {
  dag qkv = (ins Lap_Tensor:$query, Lap_Tensor:$key, Lap_Tensor:$value);
  dag options = (ins
      Variadic<Lap_Tensor>:$captures,
      Optional<Lap_Tensor>:$block_map,
      Optional<Lap_Tensor>:$seed,
      F64Attr:$scale,
      OptionalAttr<DenseI64ArrayAttr>:$block_size,
      OptionalAttr<F64Attr>:$dropout,
      UnitAttr:$allow_tf32);
  dag functions = (region MaxSizedRegion<1>:$score, MaxSizedRegion<1>:$mask,
                          MaxSizedRegion<1>:$tiles);
  string optionsFormat = [{
    `scale` $scale (`captures` `(` $captures^ `)`)?
    (`blocks` $block_map^ `of` $block_size)?
    (`dropout` $dropout^)? (`seed` $seed^)?
    attr-dict `:` functional-type(operands, results)
    (`score` $score^)? (`mask` $mask^)? (`tiles` $tiles^)?
  }];
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

def Lap_AttentionOp : Lap_AttentionBase<"attention"> {
  let summary = "Attention with a score function, a mask and dropout";
  let description = [{
    For batch `b`, head `h`, query `q` and each kept key `k`:

    ```
    s[k]    = score(scale * dot(query[b, h, q], key[b, g, k]), b, h, q, k)
    row_max = max(s)
    log_sum = log(sum(exp(s - row_max)))
    output  = sum(dropout(exp(s - row_max - log_sum))[k] * value[b, g, k])
    ```

    `query` is [B, H, Q, D], `key` [B, G, K, D] and `value` [B, G, K, E], all
    `f32`, `f16` or `bf16`. H is a multiple of G, and `g = h / (H / G)`. D and E
    are static, from 1 to 512. `output` is [B, H, Q, E]. `row_max` and `log_sum`
    are [B, H, Q] of `f32`; they stay apart because their sum would lose
    `log_sum` in a row of huge scores. A row with no kept key, or only scores of
    -inf, has an output of zero, a `row_max` of -inf and a `log_sum` of 0.

    Each region is optional, holds scalar code, and takes the captures as its
    last arguments, to read with `tensor.extract`. A read out of range is an
    error in `mask`, and in `score` only for a kept pair.

    | Region | Arguments | Yields |
    |---|---|---|
    | `score` | `f32` score; `index` b, h, q, k | The new `f32` score |
    | `mask` | `index` b, h, q, k | `i1`: the pair is kept |
    | `tiles` | `index` b, h, first q, last q, first k, last k | Two `i1`: `mask` may keep some pair of the tile; it surely keeps all |

    The block map is [B or 1, H or 1, blocks of Q, blocks of K] of `i8`, for
    blocks of any size. In a block marked 0 no pair is kept, in one marked 1
    `mask` decides, and in one marked 2 all are kept.

    The seed is a 0-d `i64`. The dropout draw depends on it and on b, h, q and k
    alone, on every target. For a rate that is known only at run time, leave out
    `dropout` and give two `i64`: the seed, and the rate times 2^32, which is at
    most 2^32 - 1. That largest value drops every pair. With four more, a part of
    a sequence drops what the whole would. They are the positions of its first key
    and its first query, the query before which it skips some, and how many.

    ```mlir
    %out, %max, %log = lap.attention %q, %k, %v scale 0.125
        : (!qkv, !qkv, !qkv) -> (!qkv, !rows, !rows)
    mask {
    ^bb0(%b: index, %h: index, %i: index, %j: index):
      %keep = arith.cmpi sge, %i, %j : index
      lap.yield %keep : i1
    }
    ```
  }];
  let arguments = !con(qkv, options);
  let results = (outs Lap_Tensor:$output, Lap_Tensor:$row_max,
                      Lap_Tensor:$log_sum);
  let regions = functions;
  let assemblyFormat = "$query `,` $key `,` $value" # optionsFormat;
}

def Lap_AttentionBackwardOp : Lap_AttentionBase<"attention_backward"> {
  let summary = "The gradients of `lap.attention`";
  let description = [{
    It takes the forward op's operands, regions and results, the gradient of the
    output and, optionally, that of `row_max + log_sum`. It gives the gradients
    of query, key and value, then one in `f32` for each capture whose position
    is in `learned`.

    `derivative` is the derivative of `score`, which
    `-lap-differentiate-attention` fills in. It takes the gradient of the new
    score and then the arguments of `score`, and yields the gradient of the old
    score. It gives captures their gradients with `lap.accumulate`. Only kept
    pairs contribute.

    With `deterministic`, every sum is taken in a fixed order.
  }];
  let arguments = !con(qkv,
      (ins Lap_Tensor:$output, Lap_Tensor:$row_max, Lap_Tensor:$log_sum,
           Lap_Tensor:$output_grad, Optional<Lap_Tensor>:$lse_grad),
      options,
      (ins DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$learned,
           UnitAttr:$deterministic));
  let results = (outs Lap_Tensor:$query_grad, Lap_Tensor:$key_grad,
                      Lap_Tensor:$value_grad,
                      Variadic<Lap_Tensor>:$capture_grads);
  let regions = !con(functions, (region MaxSizedRegion<1>:$derivative));
  let assemblyFormat = [{
    $query `,` $key `,` $value
    `forward` `(` $output `,` $row_max `,` $log_sum `)`
    `grad` `(` $output_grad (`,` $lse_grad^)? `)`
  }] # optionsFormat # "(`derivative` $derivative^)?";
}

def Lap_DetachOp : Lap_Op<"detach", [Pure, SameTypeOperands,
    AllTypesMatch<["value", "result"]>,
    ParentOneOf<["AttentionOp", "AttentionBackwardOp"]>]> {
  let summary = "A value whose gradient stops, or goes elsewhere";
  let description = [{
    It stands in a region of attention, and gives `value`. No gradient passes to
    `value`: it goes to `surrogate`, whose own value is never used, or nowhere.
    `-lap-differentiate-attention` removes the op.

    This rounds a score, and passes its gradient straight through:

    ```mlir
    %rounded = math.roundeven %s : f32
    %result = lap.detach %rounded for %s : f32
    ```
  }];
  let arguments = (ins AnyFloat:$value, Optional<AnyFloat>:$surrogate);
  let results = (outs AnyFloat:$result);
  let assemblyFormat =
      "$value (`for` $surrogate^)? attr-dict `:` type($value)";
}

def Lap_AccumulateOp : Lap_Op<"accumulate",
    [HasParent<"AttentionBackwardOp">]> {
  let summary = "Adds to an element of a capture's gradient";
  let description = [{
    It stands in a `derivative` region, and names a learned capture.

    ```mlir
    lap.accumulate %g into %slopes[%h] : tensor<12xf32>
    ```
  }];
  let arguments = (ins F32:$value, Lap_Tensor:$capture,
                       Variadic<Index>:$indices);
  let assemblyFormat =
      "$value `into` $capture `[` $indices `]` attr-dict `:` type($capture)";
  let hasVerifier = 1;
}

#endif // SHIPLAP_LAP_ATTENTION_OPS
