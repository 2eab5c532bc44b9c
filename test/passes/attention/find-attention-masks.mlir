// RUN: shiplap-opt %s -split-input-file -lap-find-attention-masks | FileCheck %s

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>

// CHECK-LABEL: @each_query_keeps_its_own_key
// CHECK: lap.attention {{.*}} scale 2.500000e-01
// CHECK: ^bb0(%[[S:.*]]: f32,
// CHECK-NEXT: lap.yield %[[S]]
// CHECK: mask {
// CHECK: arith.cmpi sge
// CHECK-NOT: lap.attention
func.func @each_query_keeps_its_own_key(%x: !x) -> !x {
  %o:3 = lap.attention %x, %x, %x scale 1.0
      {lap.find_masks = array<i64>} : (!x, !x, !x) -> (!x, !r, !r)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
    %factor = arith.constant 0.25 : f32
    %scaled = arith.mulf %s, %factor : f32
    %keep = arith.cmpi sge, %i, %j : index
    %low = arith.constant -1.0e9 : f32
    %masked = arith.select %keep, %scaled, %low : f32
    lap.yield %masked : f32
  }
  return %o#0 : !x
}

// -----

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>

// CHECK-LABEL: @a_row_that_keeps_nothing_is_done_again
// CHECK: lap.attention
// CHECK: mask {
// CHECK: arith.cmpi sgt
// CHECK: arith.constant -5.000000e+08
// CHECK: lap.attention
// CHECK: arith.constant -1.000000e+09
func.func @a_row_that_keeps_nothing_is_done_again(%x: !x) -> !x {
  %o:3 = lap.attention %x, %x, %x scale 1.0
      {lap.find_masks = array<i64>} : (!x, !x, !x) -> (!x, !r, !r)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
    %factor = arith.constant 0.25 : f32
    %scaled = arith.mulf %s, %factor : f32
    %keep = arith.cmpi sgt, %i, %j : index
    %low = arith.constant -1.0e9 : f32
    %masked = arith.select %keep, %scaled, %low : f32
    lap.yield %masked : f32
  }
  return %o#0 : !x
}

// -----

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>

// CHECK-LABEL: @a_mild_number_is_no_mask
// CHECK: arith.select
// CHECK-NOT: mask {
func.func @a_mild_number_is_no_mask(%x: !x) -> !x {
  %o:3 = lap.attention %x, %x, %x scale 1.0
      {lap.find_masks = array<i64>} : (!x, !x, !x) -> (!x, !r, !r)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
    %factor = arith.constant 0.25 : f32
    %scaled = arith.mulf %s, %factor : f32
    %keep = arith.cmpi sge, %i, %j : index
    %low = arith.constant -20.0 : f32
    %masked = arith.select %keep, %scaled, %low : f32
    lap.yield %masked : f32
  }
  return %o#0 : !x
}

// -----

!x = tensor<2x4x256x16xf32>
!r = tensor<2x4x256xf32>

// CHECK-LABEL: @an_added_tensor_gets_a_block_map
// CHECK: lap.attention {{.*}} blocks %
// CHECK: mask {
// CHECK: arith.cmpf ugt
func.func @an_added_tensor_gets_a_block_map(%x: !x, %c: tensor<256x256xf32>) -> !x {
  %o:3 = lap.attention %x, %x, %x scale 1.0 captures(%c)
      {lap.find_masks = array<i64: 0>} : (!x, !x, !x, tensor<256x256xf32>) -> (!x, !r, !r)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index, %t: tensor<256x256xf32>):
    %added = tensor.extract %t[%i, %j] : tensor<256x256xf32>
    %sum = arith.addf %s, %added : f32
    lap.yield %sum : f32
  }
  return %o#0 : !x
}

// -----

!x = tensor<1x1x262144x16xf32>
!r = tensor<1x1x262144xf32>
!t = tensor<262144xi64>

// Each block's least and greatest document decide the map.
// CHECK-LABEL: @a_mask_of_documents_takes_no_look_at_each_pair
// CHECK-NOT: 4096x4096x64x64
// CHECK: -> tensor<1x1x4096x1x64x1xi64>
// CHECK: -> tensor<1x1x1x4096x1x64xi64>
// CHECK-NOT: 4096x4096x64x64
// CHECK: -> tensor<1x1x4096x4096xi8>
// CHECK: lap.attention {{.*}} blocks
func.func @a_mask_of_documents_takes_no_look_at_each_pair(%x: !x, %t: !t) -> !x {
  %o:3 = lap.attention %x, %x, %x scale 1.0 captures(%t)
      {lap.find_masks = array<i64>} : (!x, !x, !x, !t) -> (!x, !r, !r)
  mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index, %documents: !t):
    %own = tensor.extract %documents[%i] : !t
    %other = tensor.extract %documents[%j] : !t
    %same = arith.cmpi eq, %own, %other : i64
    %causal = arith.cmpi sge, %i, %j : index
    %keep = arith.andi %same, %causal : i1
    lap.yield %keep : i1
  }
  return %o#0 : !x
}
