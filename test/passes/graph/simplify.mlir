// RUN: shiplap-opt %s -split-input-file -lap-simplify | FileCheck %s

// CHECK-LABEL: @views_cancel
// CHECK-NEXT: return %arg0
func.func @views_cancel(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %a = lap.permute %x [1, 0] : tensor<2x3xf32> -> tensor<3x2xf32>
  %b = lap.permute %a [1, 0] : tensor<3x2xf32> -> tensor<2x3xf32>
  %c = lap.reshape %b : tensor<2x3xf32> -> tensor<6xf32>
  %d = lap.reshape %c : tensor<6xf32> -> tensor<2x3xf32>
  return %d : tensor<2x3xf32>
}

// -----

// CHECK-LABEL: @a_widened_product_is_written_in_f32
// CHECK-NEXT: lap.matmul {{.*}} -> tensor<4x2xf32>
// CHECK-NEXT: lap.permute
// CHECK-NEXT: return
func.func @a_widened_product_is_written_in_f32(%a: tensor<4x8xbf16>, %b: tensor<8x2xbf16>) -> tensor<2x4xf32> {
  %m = lap.matmul %a, %b : (tensor<4x8xbf16>, tensor<8x2xbf16>) -> tensor<4x2xbf16>
  %t = lap.permute %m [1, 0] : tensor<4x2xbf16> -> tensor<2x4xbf16>
  %e = tensor.empty() : tensor<2x4xf32>
  %w = linalg.copy ins(%t : tensor<2x4xbf16>) outs(%e : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %w : tensor<2x4xf32>
}

// -----

!table = tensor<9x3xf32>

// CHECK-LABEL: @tied_embedding_gradient
// CHECK-NEXT: %[[SUM:.*]] = lap.scatter %arg1 into %arg0[%arg2]
// CHECK-NEXT: return %[[SUM]]
func.func @tied_embedding_gradient(%head: !table, %rows: tensor<2x3xf32>, %ids: tensor<2x3xi64>) -> !table {
  %zeros = arith.constant dense<0.0> : !table
  %s = lap.scatter %rows into %zeros[%ids] dims [-1, 1] {accumulate}
      : (!table, tensor<2x3xf32>, tensor<2x3xi64>) -> !table
  %e = tensor.empty() : !table
  %sum = linalg.add ins(%head, %s : !table, !table) outs(%e : !table) -> !table
  return %sum : !table
}

// -----

// CHECK-LABEL: @a_reduction_of_one_element_is_pointwise
// CHECK: iterator_types = ["parallel"]
// CHECK-NOT: "reduction"
func.func @a_reduction_of_one_element_is_pointwise(%x: tensor<4x1xf32>) -> tensor<4xf32> {
  %c = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<4xf32>
  %z = linalg.fill ins(%c : f32) outs(%e : tensor<4xf32>) -> tensor<4xf32>
  %s = linalg.reduce { arith.addf } ins(%x : tensor<4x1xf32>) outs(%z : tensor<4xf32>) dimensions = [1]
  return %s : tensor<4xf32>
}

// -----

// CHECK-LABEL: @unused_collectives_stay
// CHECK-COUNT-2: lap.all_reduce_start
func.func @unused_collectives_stay(%x: tensor<4xf32>) {
  %f = lap.all_reduce_start sum %x on "data" : (tensor<4xf32>) -> !lap.future<tensor<4xf32>>
  %g = lap.all_reduce_start sum %x on "data" : (tensor<4xf32>) -> !lap.future<tensor<4xf32>>
  %a = lap.wait %f : !lap.future<tensor<4xf32>>
  %b = lap.wait %g : !lap.future<tensor<4xf32>>
  return
}
