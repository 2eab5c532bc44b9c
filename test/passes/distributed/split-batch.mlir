// RUN: shiplap-opt %s -split-input-file -lap-simplify -lap-split-batch -verify-diagnostics | FileCheck %s

// The last microbatch adds its term of a weight's gradient to the others'.
// CHECK-LABEL: @last
// CHECK-SAME: %arg2: tensor<4x4xf32>)
// CHECK-SAME: lap.stage = {batch = 0 : i64, passes = 1 : i64}
// CHECK: %[[ROWS:.*]] = lap.slice %arg0 dim 0 from <s2> {{.*}}#lap.sizes<s3>
// CHECK: lap.matmul %[[ROWS]], %arg1
// CHECK: %[[TERM:.*]] = lap.matmul
// CHECK: lap.scaled_sum %[[TERM]] onto %arg2
!x = tensor<8x4xf32>
!w = tensor<4x4xf32>
func.func @last(%x: !x {lap.batch}, %w: !w) -> !w attributes {lap.microbatches = 2} {
  %y = lap.matmul %x, %w : (!x, !w) -> !x
  %t = lap.permute %y [1, 0] : !x -> tensor<4x8xf32>
  %g = lap.matmul %t, %y : (tensor<4x8xf32>, !x) -> !w
  return %g : !w
}

// -----

// Rows need a sum over the batch, so a first pass computes only that, in place.
// CHECK-LABEL: @first_of_two
// CHECK-SAME: %arg2: tensor<4x4xf32> {lap.storage
// CHECK-SAME: lap.stage = {arguments = array<i64: 0, 1, 2>, batch = 0 : i64, passes = 2 : i64}
// CHECK-COUNT-2: lap.matmul
// CHECK-NOT: lap.matmul
// CHECK: lap.scaled_sum
!x = tensor<8x4xf32>
!w = tensor<4x4xf32>
func.func @first_of_two(%x: !x {lap.batch}, %w: !w) -> !w
    attributes {lap.microbatches = 2, lap.pass = 0} {
  %y = lap.matmul %x, %w : (!x, !w) -> !x
  %t = lap.permute %y [1, 0] : !x -> tensor<4x8xf32>
  %sum = lap.matmul %t, %y : (tensor<4x8xf32>, !x) -> !w
  %z = lap.matmul %y, %sum : (!x, !w) -> !x
  %g = lap.matmul %t, %z : (tensor<4x8xf32>, !x) -> !w
  return %g : !w
}

// -----

// A call with effects cannot run once for each part.
// CHECK-LABEL: @whole
// CHECK-NOT: lap.slice
// CHECK: return
!x = tensor<8x4xf32>
!w = tensor<4x4xf32>
func.func @whole(%x: !x {lap.batch}, %w: !w) -> !x attributes {lap.microbatches = 2} {
  // expected-warning @below {{mixes the rows of the batch, which therefore runs whole}}
  %drawn = lap.call 0 "draw"(%w) : (!w) -> !w
  %y = lap.matmul %x, %drawn : (!x, !w) -> !x
  return %y : !x
}
