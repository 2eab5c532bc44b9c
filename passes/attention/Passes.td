#ifndef SHIPLAP_PASSES_ATTENTION
#define SHIPLAP_PASSES_ATTENTION

include "mlir/Pass/PassBase.td"

def FindAttentionMasks
    : Pass<"lap-find-attention-masks", "::mlir::func::FuncOp"> {
  let summary = "Skips the tiles that a score function masks with a low number";
  let description = [{
    Attention that is written around a softmax has no mask. Its score function
    puts -inf or a very low number in a score's place, or adds one. On an op
    that has `lap.find_masks`, and neither a mask nor a block map, the pass:

    - moves constant factors of the old score into `scale`;
    - makes a mask of each `select` of a number up to -1,000. Where something is
      added to that, the number must be up to -60,000, and the other summands
      are taken to be below half its size;
    - does the same where a summand that is read from one of the listed
      captures, or is scaled that much, turns out to be that low;
    - builds a block map, if the mask reads tensors.

    The results stay those of the score function. A masked pair has no weight,
    unless its row has no score above half the mask's number. A second forward
    op computes those rows, with every key, and the backward op keeps all their
    pairs. Neither is needed if each query surely keeps its own key.

    An op that has the attribute and a mask gets only a block map, unless its
    `tiles` region can judge the mask alone. A condition such as
    `document[q] == document[k]` is bounded by each block's least and greatest
    entries, so the map takes no look at each pair.

    Given the score

    ```mlir
    ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
      %keep = arith.cmpi sge, %i, %j : index
      %low = arith.constant -1.0e9 : f32
      %masked = arith.select %keep, %s, %low : f32
      lap.yield %masked : f32
    ```

    the mask yields `%keep`, and the score `%s`.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def SimplifyAttention : Pass<"lap-simplify-attention", "::mlir::func::FuncOp"> {
  let summary = "Leaves attention's kernels the least work that is still right";
  let description = [{
    On `lap.attention` and `lap.attention_backward`, the pass:

    - folds the regions, using the ranges of b, h, q and k;
    - moves the condition of a score `select(c, s, -inf)` into the mask, where
      it can skip tiles;
    - drops an identity score, a mask that keeps every pair, and captures that
      nothing reads;
    - derives the `tiles` region from the mask by interval arithmetic. What it
      cannot bound, such as a table read at q or an overflow, counts as "may be
      kept, and may not";
    - records in `lap.skipped` the share of 64 x 64 tiles that the mask rules
      out at the typical sizes, as far as it can tell without data;
    - does in 32 bits the integer arithmetic that provably fits.

    Given the mask

    ```mlir
    ^bb0(%b: index, %h: index, %i: index, %j: index):
      %keep = arith.cmpi sge, %i, %j : index
      lap.yield %keep : i1
    ```

    the `tiles` region says that some pair is kept if the last query is not
    before the first key, and that all are if the first query is not before the
    last key.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::tensor::TensorDialect"];
}

def DifferentiateAttention
    : Pass<"lap-differentiate-attention", "::mlir::func::FuncOp"> {
  let summary = "Fills in the derivative of each backward's score region";
  let description = [{
    Reverse mode over the floating-point ops of `arith` and `math`. Each read of
    a learned capture becomes a `lap.accumulate`. Gradients are `f32` even where
    the score function computes in less. Each `lap.detach` is obeyed, and then
    removed, from forward ops too.

    Ties and zeros follow PyTorch: `maximumf` and `minimumf` split a tie evenly,
    and `absf` has slope 0 at 0. Unlike in PyTorch, a gradient of zero stays
    zero through an infinite slope, so the branch that a `select` does not take
    never gives NaN.

    With `%t` learned, the score

    ```mlir
    ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %t: tensor<2xf32>):
      %factor = tensor.extract %t[%h] : tensor<2xf32>
      %scaled = arith.mulf %s, %factor : f32
      lap.yield %scaled : f32
    ```

    gets a derivative that adds `g * s` to the gradient of `%t[%h]` and yields
    `g * factor`.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect"];
}

#endif // SHIPLAP_PASSES_ATTENTION
