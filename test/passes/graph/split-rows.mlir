// RUN: shiplap-opt %s -lap-split-rows=least-rows=5000 | FileCheck %s

!x = tensor<8192x8xbf16>
!w = tensor<8x4096xbf16>
!wide = tensor<8192x4096xbf16>
!tall = tensor<4096x8192xbf16>
!sum = tensor<4096x8xbf16>

// CHECK-LABEL: @chunks_are_summed_in_f32
// CHECK: lap.matmul {{.*}} -> tensor<5000x4096xbf16>
// CHECK: math.exp
// CHECK: %[[FIRST:.*]] = lap.matmul {{.*}} -> tensor<4096x8xf32>
// CHECK: lap.matmul {{.*}} -> tensor<3192x4096xbf16>
// CHECK: math.exp
// CHECK: lap.matmul {{.*}} bias %[[FIRST]] {accumulate}
// CHECK: arith.truncf
func.func @chunks_are_summed_in_f32(%x: !x, %w: !w) -> !sum {
  %y = lap.matmul %x, %w : (!x, !w) -> !wide
  %e = tensor.empty() : !wide
  %p = linalg.exp ins(%y : !wide) outs(%e : !wide) -> !wide
  %t = lap.permute %p [1, 0] : !wide -> !tall
  %s = lap.matmul %t, %x : (!tall, !x) -> !sum
  return %s : !sum
}

// CHECK-LABEL: @a_returned_tensor_stays_whole
// CHECK-NEXT: lap.matmul %arg0, %arg1
func.func @a_returned_tensor_stays_whole(%x: !x, %w: !w) -> !wide {
  %y = lap.matmul %x, %w : (!x, !w) -> !wide
  return %y : !wide
}

// CHECK-LABEL: @so_does_one_that_waits_for_its_own_sum
// CHECK-NEXT: lap.matmul %arg0, %arg1
func.func @so_does_one_that_waits_for_its_own_sum(%x: !x, %w: !w) -> !x {
  %y = lap.matmul %x, %w : (!x, !w) -> !wide
  %t = lap.permute %y [1, 0] : !wide -> !tall
  %s = lap.matmul %t, %x : (!tall, !x) -> !sum
  %r = lap.matmul %y, %s : (!wide, !sum) -> !x
  return %r : !x
}

!row = tensor<8192xbf16>

// The division needs the peak of all rows, so it gets chunks of its own.
// CHECK-LABEL: @what_needs_all_rows_gets_them_again
// CHECK-COUNT-2: lap.matmul
// CHECK: arith.maximumf
// CHECK: lap.saved %arg0
// CHECK-COUNT-2: lap.matmul
// CHECK-NOT: tensor<8192x4096xbf16>
func.func @what_needs_all_rows_gets_them_again(%x: !x, %w: !w) -> !row {
  %y = lap.matmul %x, %w : (!x, !w) -> !wide
  %low = arith.constant 0xFF80 : bf16
  %e = tensor.empty() : tensor<bf16>
  %f = linalg.fill ins(%low : bf16) outs(%e : tensor<bf16>) -> tensor<bf16>
  %peak = linalg.reduce {arith.maximumf} ins(%y : !wide) outs(%f : tensor<bf16>) dimensions = [0, 1]
  %g = tensor.empty() : !row
  %h = linalg.fill ins(%low : bf16) outs(%g : !row) -> !row
  %r = linalg.generic {iterator_types = ["parallel", "reduction"], indexing_maps = [
      affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> ()>, affine_map<(i, j) -> (i)>]}
      ins(%y, %peak : !wide, tensor<bf16>) outs(%h : !row) {
  ^bb0(%logit: bf16, %most: bf16, %total: bf16):
    %ratio = arith.divf %logit, %most : bf16
    %next = arith.maximumf %total, %ratio : bf16
    linalg.yield %next : bf16
  } -> !row
  return %r : !row
}
