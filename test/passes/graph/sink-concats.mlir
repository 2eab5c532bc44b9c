// RUN: shiplap-opt %s -split-input-file -lap-sink-concats | FileCheck %s

!half = tensor<8x4xf32>
!whole = tensor<8x8xf32>

// CHECK-LABEL: @each_part_gets_the_ops_that_follow
// CHECK: %[[LOW:.*]] = lap.slice %arg2 dim 1 from <0>
// CHECK: %[[A:.*]] = linalg.generic {{.*}} ins(%arg0, %[[LOW]]
// CHECK: %[[HIGH:.*]] = lap.slice %arg2 dim 1 from <4>
// CHECK: %[[B:.*]] = linalg.generic {{.*}} ins(%arg1, %[[HIGH]]
// CHECK: lap.concat %[[A]], %[[B]] dim 1
func.func @each_part_gets_the_ops_that_follow(%a: !half, %b: !half, %x: !whole) -> !whole {
  %c = lap.concat %a, %b dim 1 : (!half, !half) -> !whole
  %e = tensor.empty() : !whole
  %y = linalg.mul ins(%c, %x : !whole, !whole) outs(%e : !whole) -> !whole
  return %y : !whole
}

// -----

!half = tensor<8x4xf32>
!whole = tensor<8x8xf32>

// CHECK-LABEL: @matmuls_already_write_in_place
// CHECK: lap.concat
// CHECK: linalg.generic
func.func @matmuls_already_write_in_place(%a: !half, %b: !half, %x: !whole) -> !whole {
  %p = lap.matmul %x, %a : (!whole, !half) -> !half
  %q = lap.matmul %x, %b : (!whole, !half) -> !half
  %c = lap.concat %p, %q dim 1 : (!half, !half) -> !whole
  %e = tensor.empty() : !whole
  %y = linalg.exp ins(%c : !whole) outs(%e : !whole) -> !whole
  return %y : !whole
}
