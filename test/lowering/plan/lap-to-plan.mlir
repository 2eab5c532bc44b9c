// RUN: shiplap-opt %s -split-input-file -lap-assign-layouts -lap-to-plan -plan-verify-hazards | shiplap-opt -split-input-file | FileCheck %s

!x = tensor<?x8xf32, #lap.sizes<s0>>
!xt = tensor<8x?xf32, #lap.sizes<s0>>
!w = tensor<8x8xf32>
!b = tensor<8xf32>

// CHECK-LABEL: @gradients_go_straight_into_their_bucket
// CHECK: %[[BUCKET:.*]] = plan.buffer output <128>
// CHECK: %[[BIAS:.*]] = plan.view %[[BUCKET]] at <0> sizes <8> strides <1>
// CHECK: plan.launch @{{.*}} writes(%[[BIAS]])
// CHECK: %[[WEIGHT:.*]] = plan.view %[[BUCKET]] at <64> sizes <8, 8> strides <1, 8>
// CHECK: plan.matmul {{.*}} writes %[[WEIGHT]]
// CHECK: %[[ALL:.*]] = plan.view %[[BUCKET]] at <0> sizes <128> strides <1>
// CHECK: %[[T:.*]] = plan.start all_reduce "all_reduce" reads %[[ALL]] writes %[[ALL]]
// CHECK-NEXT: plan.wait %[[T]]
// CHECK-NOT: plan.launch
// CHECK: return
func.func @gradients_go_straight_into_their_bucket(%x: !x, %g: !x) -> (!w, !b)
    attributes {lap.symbols = array<i64: 64>} {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : !b
  %s0 = linalg.fill ins(%zero : f32) outs(%e : !b) -> !b
  %db = linalg.reduce { arith.addf } ins(%g : !x) outs(%s0 : !b) dimensions = [0]
  %xt = lap.permute %x [1, 0] : !x -> !xt
  %dwt = lap.matmul %xt, %g : (!xt, !x) -> !w
  %dw = lap.permute %dwt [1, 0] : !w -> !w
  %f = lap.all_reduce_start mean %db, %dw on "data" : (!b, !w) -> !lap.future<!b, !w>
  %rb, %rw = lap.wait %f : !lap.future<!b, !w>
  return %rw, %rb : !w, !b
}

// -----

!h = tensor<4x8xf32>

// CHECK-LABEL: @pieces_are_reduced_inside_their_result
// CHECK: %[[OUT:.*]] = plan.buffer output <64>
// CHECK: plan.view %[[OUT]] at <0> sizes <32>
// CHECK-NEXT: plan.start
// CHECK: plan.view %[[OUT]] at <32> sizes <32>
// CHECK-NEXT: plan.start
// CHECK-NOT: plan.launch
// CHECK: return
func.func @pieces_are_reduced_inside_their_result(%a: !h, %b: !h, %w: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %p = lap.matmul %a, %w : (!h, tensor<8x8xf32>) -> !h
  %f = lap.all_reduce_start sum %p on "data" : (!h) -> !lap.future<!h>
  %q = lap.matmul %b, %w : (!h, tensor<8x8xf32>) -> !h
  %g = lap.all_reduce_start sum %q on "data" : (!h) -> !lap.future<!h>
  %rp = lap.wait %f : !lap.future<!h>
  %rq = lap.wait %g : !lap.future<!h>
  %c = lap.concat %rp, %rq dim 0 : (!h, !h) -> tensor<8x8xf32>
  return %c : tensor<8x8xf32>
}

// -----

!w = tensor<8x8xf32>

// CHECK-LABEL: @a_value_that_is_read_later_is_not_reduced_in_place
// CHECK: plan.matmul {{.*}} writes %[[P:[0-9]+]]
// CHECK: plan.launch @copy reads(%[[P]])
// CHECK: plan.start
// CHECK: plan.matmul %[[P]], %[[P]]
func.func @a_value_that_is_read_later_is_not_reduced_in_place(%x: !w) -> (!w, !w) {
  %p = lap.matmul %x, %x : (!w, !w) -> !w
  %f = lap.all_reduce_start sum %p on "data" : (!w) -> !lap.future<!w>
  %q = lap.matmul %p, %p : (!w, !w) -> !w
  %r = lap.wait %f : !lap.future<!w>
  return %r, %q : !w, !w
}

// -----

!w = tensor<8x8xf32>

// CHECK-LABEL: @equal_layers_share_a_kernel
// CHECK: plan.launch @[[KERNEL:[a-z_0-9]+]] reads
// CHECK: plan.launch @[[KERNEL]] reads
// CHECK: func.func private @[[KERNEL]](
// CHECK-NOT: func.func private
func.func @equal_layers_share_a_kernel(%x: !w) -> !w {
  %e = tensor.empty() : !w
  %a = linalg.exp ins(%x : !w) outs(%e : !w) -> !w
  %m = lap.matmul %a, %x : (!w, !w) -> !w
  %b = linalg.exp ins(%m : !w) outs(%e : !w) -> !w
  return %b : !w
}

// -----

!q = tensor<2x4x?x16xf32, #lap.sizes<s0>>
!split = tensor<2x?x4x16xf32, #lap.sizes<s0>>
!rows = tensor<2x4x?xf32, #lap.sizes<s0>>
!flat = tensor<?x64xf32, #lap.sizes<2 * s0>>

// CHECK-LABEL: @heads_split_and_merge_with_no_copy
// CHECK-NOT: @copy
// CHECK: plan.view %{{.*}} sizes <2, 4, s0, 16> strides <64 * s0, 16, 64, 1>
// CHECK: plan.view %{{.*}} sizes <2, 4, s0, 16> strides <64 * s0, 16, 64, 1>
// CHECK: plan.launch @attention
// CHECK-NOT: @copy
// CHECK: plan.matmul
func.func @heads_split_and_merge_with_no_copy(%x: !flat, %w: tensor<64x64xf32>) -> !flat
    attributes {lap.symbols = array<i64: 128>} {
  %s = lap.reshape %x : !flat -> !split
  %q = lap.permute %s [0, 2, 1, 3] : !split -> !q
  %o, %m, %l = lap.attention %q, %q, %q scale 0.25 : (!q, !q, !q) -> (!q, !rows, !rows)
  %t = lap.permute %o [0, 2, 1, 3] : !q -> !split
  %r = lap.reshape %t : !split -> !flat
  %y = lap.matmul %r, %w : (!flat, tensor<64x64xf32>) -> !flat
  return %y : !flat
}

// -----

!x = tensor<?xf32, #lap.sizes<s0>>

// CHECK-LABEL: @a_slice_is_checked_when_sizes_are_known
// CHECK: plan.require <s0 - 6> "model.py:7: a slice from 2 to 5 leaves a dimension of size s0"
func.func @a_slice_is_checked_when_sizes_are_known(%x: !x) -> tensor<4xf32>
    attributes {lap.symbols = array<i64: 128>} {
  %s = lap.slice %x dim 0 from <2> step 1 : !x -> tensor<4xf32> loc("model.py":7:0)
  return %s : tensor<4xf32>
}
