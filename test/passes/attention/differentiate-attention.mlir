// RUN: shiplap-opt %s -split-input-file -lap-differentiate-attention | FileCheck %s

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>
!t = tensor<4xf32>

// CHECK-LABEL: @learned_factor
// CHECK: derivative {
// CHECK-NEXT: ^bb0(%[[G:[^:]*]]: f32, %[[S:[^:]*]]: f32, %{{[^:]*}}: index, %[[H:[^:]*]]: index, {{.*}}, %[[T:[^:]*]]: tensor<4xf32>):
// CHECK-DAG: %[[F:.*]] = tensor.extract %[[T]][%[[H]]]
// CHECK-DAG: %[[DS:.*]] = arith.mulf %[[G]], %[[F]]
// CHECK-DAG: %[[DT:.*]] = arith.mulf %[[G]], %[[S]]
// CHECK: lap.accumulate %[[DT]] into %[[T]][%[[H]]]
// CHECK: lap.yield %[[DS]]
func.func @learned_factor(%x: !x, %r: !r, %t: !t) -> !x {
  %d:4 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%x)
      scale 0.25 captures(%t) {learned = array<i64: 0>}
      : (!x, !x, !x, !x, !r, !r, !x, !t) -> (!x, !x, !x, !t)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %c: !t):
    %factor = tensor.extract %c[%h] : !t
    %new = arith.mulf %s, %factor : f32
    lap.yield %new : f32
  }
  return %d#0 : !x
}

// -----

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>
!t = tensor<4xf32>

// CHECK-LABEL: @fixed_bias_costs_nothing
// CHECK: derivative {
// CHECK-NEXT: ^bb0(%[[G:[^:]*]]: f32, %[[S:[^:]*]]: f32, %{{[^:]*}}: index, %[[H:[^:]*]]: index, {{.*}}, %[[T:[^:]*]]: tensor<4xf32>):
// CHECK-NEXT: lap.yield %[[G]]
func.func @fixed_bias_costs_nothing(%x: !x, %r: !r, %t: !t) -> !x {
  %d:3 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%x)
      scale 0.25 captures(%t)
      : (!x, !x, !x, !x, !r, !r, !x, !t) -> (!x, !x, !x)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %c: !t):
    %factor = tensor.extract %c[%h] : !t
    %new = arith.addf %s, %factor : f32
    lap.yield %new : f32
  }
  return %d#0 : !x
}

// -----

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>
!t = tensor<4xf32>

// CHECK-LABEL: @zero_stays_zero_through_an_infinite_slope
// CHECK: derivative {
// CHECK-NEXT: ^bb0(%[[G:[^:]*]]: f32, %[[S:[^:]*]]: f32, %{{[^:]*}}: index, %[[H:[^:]*]]: index, {{.*}}, %[[T:[^:]*]]: tensor<4xf32>):
// CHECK: %[[SLOPE:.*]] = arith.divf %[[G]], %[[S]]
// CHECK: %[[OFF:.*]] = arith.cmpf oeq, %[[G]]
// CHECK: %[[DS:.*]] = arith.select %[[OFF]], %{{.*}}, %[[SLOPE]]
// CHECK: lap.yield %[[DS]]
func.func @zero_stays_zero_through_an_infinite_slope(%x: !x, %r: !r, %t: !t) -> !x {
  %d:3 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%x)
      scale 0.25 captures(%t)
      : (!x, !x, !x, !x, !r, !r, !x, !t) -> (!x, !x, !x)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %c: !t):
    %new = math.log %s : f32
    lap.yield %new : f32
  }
  return %d#0 : !x
}

// -----

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>
!t = tensor<4xf32>

// CHECK-LABEL: @a_step_has_no_slope
// CHECK: derivative {
// CHECK-NEXT: ^bb0(%[[G:[^:]*]]: f32, %[[S:[^:]*]]: f32, %{{[^:]*}}: index, %[[H:[^:]*]]: index, {{.*}}, %[[T:[^:]*]]: tensor<4xf32>):
// CHECK-NEXT: %[[ZERO:.*]] = arith.constant 0.0
// CHECK-NEXT: lap.yield %[[ZERO]]
func.func @a_step_has_no_slope(%x: !x, %r: !r, %t: !t) -> !x {
  %d:4 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%x)
      scale 0.25 captures(%t) {learned = array<i64: 0>}
      : (!x, !x, !x, !x, !r, !r, !x, !t) -> (!x, !x, !x, !t)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %c: !t):
    %factor = tensor.extract %c[%h] : !t
    %sum = arith.addf %s, %factor : f32
    %new = math.floor %sum : f32
    lap.yield %new : f32
  }
  return %d#0 : !x
}

// -----

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>

// CHECK-LABEL: @detach_redirects_a_gradient_and_goes
// CHECK: score {
// CHECK-NEXT: ^bb0(%[[S:[^:]*]]: f32,
// CHECK-NEXT: %[[NEW:.*]] = math.exp %[[S]]
// CHECK-NEXT: lap.yield %[[NEW]]
// CHECK: derivative {
// CHECK-NEXT: ^bb0(%[[G:[^:]*]]: f32,
// CHECK-NEXT: %[[DS:.*]] = arith.negf %[[G]]
// CHECK-NEXT: lap.yield %[[DS]]
func.func @detach_redirects_a_gradient_and_goes(%x: !x, %r: !r) -> !x {
  %d:3 = lap.attention_backward %x, %x, %x forward(%x, %r, %r) grad(%x)
      scale 0.25 : (!x, !x, !x, !x, !r, !r, !x) -> (!x, !x, !x)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
    %value = math.exp %s : f32
    %surrogate = arith.negf %s : f32
    %new = lap.detach %value for %surrogate : f32
    lap.yield %new : f32
  }
  return %d#0 : !x
}
