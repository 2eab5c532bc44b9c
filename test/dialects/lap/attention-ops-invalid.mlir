// RUN: shiplap-opt %s -split-input-file -verify-diagnostics

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @rank(%q: !r, %k: !x, %v: !x) {
  // expected-error @+1 {{must have rank 4}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!r, !x, !x) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @element_type(%q: tensor<1x2x8x4xf64>, %k: !x, %v: !x) {
  // expected-error @+1 {{supports f32, f16 and bf16, but not 'f64'}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (tensor<1x2x8x4xf64>, !x, !x) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @width(%q: !x, %k: !x, %v: tensor<1x2x8x513xf32>) {
  // expected-error @+1 {{width must be a constant from 1 to 512, but is 513}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, tensor<1x2x8x513xf32>) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @length(%q: !x, %k: tensor<1x2x1073741825x4xf32>, %v: !x) {
  // expected-error @+1 {{must be at most 1073741824, but one is 1073741825}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, tensor<1x2x1073741825x4xf32>, !x) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @heads(%q: !x, %k: tensor<1x3x8x4xf32>, %v: !x) {
  // expected-error @+1 {{query heads (2) must be a multiple of key heads (3)}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, tensor<1x3x8x4xf32>, !x) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @key_width(%q: !x, %k: tensor<1x2x8x5xf32>, %v: !x) {
  // expected-error @+1 {{key should be}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, tensor<1x2x8x5xf32>, !x) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @value_length(%q: !x, %k: !x, %v: tensor<1x2x9x4xf32>) {
  // expected-error @+1 {{value should be}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, tensor<1x2x9x4xf32>) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @output_shape(%q: !x, %k: !x, %v: !x) {
  // expected-error @+1 {{output should be}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, !x) -> (tensor<1x2x9x4xf32>, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @row_max_type(%q: !x, %k: !x, %v: !x) {
  // expected-error @+1 {{row_max should be}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, !x) -> (!x, tensor<1x2x8xf16>, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @log_sum_type(%q: !x, %k: !x, %v: !x) {
  // expected-error @+1 {{log_sum should be}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, !x) -> (!x, !r, tensor<1x2x8xf16>)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @block_size(%q: !x, %k: !x, %v: !x, %t: tensor<1x1x2x2xi8>) {
  // expected-error @+1 {{block size must be two positive numbers}}
  %o:3 = lap.attention %q, %k, %v scale 1.0 blocks %t of [4, 0]
      : (!x, !x, !x, tensor<1x1x2x2xi8>) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @block_map_type(%q: !x, %k: !x, %v: !x, %t: tensor<1x1x2x2xi32>) {
  // expected-error @+1 {{block map must be an i8 tensor of rank 4}}
  %o:3 = lap.attention %q, %k, %v scale 1.0 blocks %t of [4, 4]
      : (!x, !x, !x, tensor<1x1x2x2xi32>) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @block_map_too_small(%q: !x, %k: !x, %v: !x, %t: tensor<1x1x2x2xi8>) {
  // expected-error @+1 {{does not cover [1, 2, 2, 3]}}
  %o:3 = lap.attention %q, %k, %v scale 1.0 blocks %t of [4, 3]
      : (!x, !x, !x, tensor<1x1x2x2xi8>) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @seed_without_rate(%q: !x, %k: !x, %v: !x, %t: tensor<i64>) {
  // expected-error @+1 {{seed without a dropout should be}}
  %o:3 = lap.attention %q, %k, %v scale 1.0 seed %t
      : (!x, !x, !x, tensor<i64>) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @dropout_without_seed(%q: !x, %k: !x, %v: !x) {
  // expected-error @+1 {{dropout and its seed come together}}
  %o:3 = lap.attention %q, %k, %v scale 1.0 {dropout = 0.5}
      : (!x, !x, !x) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @dropout_range(%q: !x, %k: !x, %v: !x, %t: tensor<i64>) {
  // expected-error @+1 {{dropout must be from 0 to 1}}
  %o:3 = lap.attention %q, %k, %v scale 1.0 dropout 1.5 seed %t
      : (!x, !x, !x, tensor<i64>) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @seed_type(%q: !x, %k: !x, %v: !x, %t: tensor<i32>) {
  // expected-error @+1 {{seed should be}}
  %o:3 = lap.attention %q, %k, %v scale 1.0 dropout 0.5 seed %t
      : (!x, !x, !x, tensor<i32>) -> (!x, !r, !r)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @score_arguments(%q: !x, %k: !x, %v: !x) {
  // expected-error @+1 {{score region must take}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, !x) -> (!x, !r, !r)
  score {
  ^bb0(%s: f32):
    lap.yield %s : f32
  }
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @mask_result(%q: !x, %k: !x, %v: !x) {
  // expected-error @+1 {{mask region must yield}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, !x) -> (!x, !r, !r)
  mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index):
    lap.yield %i : index
  }
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @tensor_in_a_region(%q: !x, %k: !x, %v: !x) {
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, !x) -> (!x, !r, !r)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
    // expected-error @+1 {{is not scalar code, as the score region needs}}
    %e = tensor.empty() : tensor<2xf32>
    lap.yield %s : f32
  }
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @tiles_without_mask(%q: !x, %k: !x, %v: !x) {
  // expected-error @+1 {{tiles region needs a mask region}}
  %o:3 = lap.attention %q, %k, %v scale 1.0
      : (!x, !x, !x) -> (!x, !r, !r)
  tiles {
  ^bb0(%b: index, %h: index, %i: index, %j: index, %m: index, %n: index):
    %yes = arith.constant true
    lap.yield %yes, %yes : i1, i1
  }
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @output_gradient(%x: !x, %r: !r, %g: !r, %t: tensor<2xf32>) {
  // expected-error @+1 {{gradient of output should be}}
  %d:3 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t)
      : (!x, !x, !x, !x, !r, !r, !r, tensor<2xf32>) -> (!x, !x, !x)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @key_gradient(%x: !x, %r: !r, %g: !x, %t: tensor<2xf32>) {
  // expected-error @+1 {{gradient of key should be}}
  %d:3 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t)
      : (!x, !x, !x, !x, !r, !r, !x, tensor<2xf32>) -> (!x, !r, !x)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @learned_without_result(%x: !x, %r: !r, %g: !x, %t: tensor<2xf32>) {
  // expected-error @+1 {{needs one result for each learned capture}}
  %d:3 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t) {learned = array<i64: 0>}
      : (!x, !x, !x, !x, !r, !r, !x, tensor<2xf32>) -> (!x, !x, !x)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @learned_out_of_range(%x: !x, %r: !r, %g: !x, %t: tensor<2xf32>) {
  // expected-error @+1 {{learned must name distinct floating-point captures}}
  %d:4 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t) {learned = array<i64: 1>}
      : (!x, !x, !x, !x, !r, !r, !x, tensor<2xf32>) -> (!x, !x, !x, tensor<2xf32>)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @learned_integers(%x: !x, %r: !r, %g: !x, %t: tensor<2xi32>) {
  // expected-error @+1 {{learned must name distinct floating-point captures}}
  %d:4 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t) {learned = array<i64: 0>}
      : (!x, !x, !x, !x, !r, !r, !x, tensor<2xi32>) -> (!x, !x, !x, tensor<2xf32>)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @capture_gradient(%x: !x, %r: !r, %g: !x, %t: tensor<3xf32>) {
  // expected-error @+1 {{gradient of a capture should be}}
  %d:4 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t) {learned = array<i64: 0>}
      : (!x, !x, !x, !x, !r, !r, !x, tensor<3xf32>) -> (!x, !x, !x, tensor<2xf32>)
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @derivative_without_score(%x: !x, %r: !r, %g: !x, %t: tensor<2xf32>) {
  // expected-error @+1 {{derivative region needs a score region}}
  %d:3 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t)
      : (!x, !x, !x, !x, !r, !r, !x, tensor<2xf32>) -> (!x, !x, !x)
  derivative {
  ^bb0(%d0: f32, %s: f32, %b: index, %h: index, %i: index, %j: index, %c: tensor<2xf32>):
    lap.yield %d0 : f32
  }
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @accumulate_in_the_score(%x: !x, %r: !r, %g: !x, %t: tensor<2xf32>) {
  %d:4 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t) {learned = array<i64: 0>}
      : (!x, !x, !x, !x, !r, !r, !x, tensor<2xf32>) -> (!x, !x, !x, tensor<2xf32>)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %c: tensor<2xf32>):
    // expected-error @+1 {{belongs in the derivative region}}
    lap.accumulate %s into %c[%h] : tensor<2xf32>
    lap.yield %s : f32
  }
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @accumulate_into_a_fixed_capture(%x: !x, %r: !r, %g: !x, %t: tensor<2xf32>) {
  %d:3 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t)
      : (!x, !x, !x, !x, !r, !r, !x, tensor<2xf32>) -> (!x, !x, !x)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %c: tensor<2xf32>):
    lap.yield %s : f32
  }
  derivative {
  ^bb0(%d0: f32, %s: f32, %b: index, %h: index, %i: index, %j: index, %c: tensor<2xf32>):
    // expected-error @+1 {{must name a learned capture}}
    lap.accumulate %d0 into %c[%h] : tensor<2xf32>
    lap.yield %d0 : f32
  }
  return
}

// -----

!x = tensor<1x2x8x4xf32>
!r = tensor<1x2x8xf32>

func.func @accumulate_indices(%x: !x, %r: !r, %g: !x, %t: tensor<2xf32>) {
  %d:4 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%g)
      scale 1.0 captures(%t) {learned = array<i64: 0>}
      : (!x, !x, !x, !x, !r, !r, !x, tensor<2xf32>) -> (!x, !x, !x, tensor<2xf32>)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %c: tensor<2xf32>):
    lap.yield %s : f32
  }
  derivative {
  ^bb0(%d0: f32, %s: f32, %b: index, %h: index, %i: index, %j: index, %c: tensor<2xf32>):
    // expected-error @+1 {{needs an index for each dimension}}
    lap.accumulate %d0 into %c[] : tensor<2xf32>
    lap.yield %d0 : f32
  }
  return
}
