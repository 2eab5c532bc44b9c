// RUN: shiplap-opt %s -split-input-file -lap-fold-layouts | FileCheck %s

// CHECK-LABEL: @a_transposed_slice_is_strides
// CHECK-NOT: linalg.generic
func.func @a_transposed_slice_is_strides(%x: tensor<4x8xf32>, %w: tensor<4x2xf32>) -> tensor<3x2xf32> {
  %s = lap.slice %x dim 1 from <2> step 1 : tensor<4x8xf32> -> tensor<4x3xf32>
  %t = lap.permute %s [1, 0] : tensor<4x3xf32> -> tensor<3x4xf32>
  %y = lap.matmul %t, %w : (tensor<3x4xf32>, tensor<4x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// -----

// CHECK-LABEL: @a_matmul_needs_a_stride_of_one
// CHECK: %[[COPY:.*]] = linalg.generic
// CHECK: lap.matmul %[[COPY]], %arg1
func.func @a_matmul_needs_a_stride_of_one(%x: tensor<4x8xf32>, %w: tensor<4x2xf32>) -> tensor<4x2xf32> {
  %s = lap.slice %x dim 1 from <0> step 2 : tensor<4x8xf32> -> tensor<4x4xf32>
  %y = lap.matmul %s, %w : (tensor<4x4xf32>, tensor<4x2xf32>) -> tensor<4x2xf32>
  return %y : tensor<4x2xf32>
}

// -----

// CHECK-LABEL: @a_result_never_shares_memory
// CHECK: %[[Y:.*]] = lap.matmul
// CHECK: %[[AGAIN:.*]] = linalg.generic {{.*}} ins(%[[Y]]
// CHECK: %[[X:.*]] = linalg.generic {{.*}} ins(%arg0
// CHECK: return %[[Y]], %[[AGAIN]], %[[X]]
!x = tensor<4x4xf32>
func.func @a_result_never_shares_memory(%x: !x) -> (!x, !x, !x) {
  %y = lap.matmul %x, %x : (!x, !x) -> !x
  return %y, %y, %x : !x, !x, !x
}

// -----

// The first copy is no cheaper in row-major order, since the second reshape
// needs a copy then too. But that is the only order that serves its purpose.
// CHECK-LABEL: @a_copy_suits_the_op_that_it_is_for
// CHECK: %[[COPY:.*]] = linalg.generic
// CHECK: lap.reshape %[[COPY]]
func.func @a_copy_suits_the_op_that_it_is_for(%x: tensor<4x6xf32>) -> tensor<2x4xf32> {
  %t = lap.permute %x [1, 0] : tensor<4x6xf32> -> tensor<6x4xf32>
  %r = lap.reshape %t : tensor<6x4xf32> -> tensor<3x8xf32>
  %s = lap.slice %r dim 1 from <1> step 1 : tensor<3x8xf32> -> tensor<3x4xf32>
  %f = lap.reshape %s : tensor<3x4xf32> -> tensor<2x6xf32>
  %y = lap.slice %f dim 1 from <1> step 1 : tensor<2x6xf32> -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}
