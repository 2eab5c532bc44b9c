// RUN: shiplap-opt %s -lap-fold-scaled-sums | FileCheck %s

// CHECK-LABEL: @into_a_transposed_matmul
// CHECK-SAME: %[[X:.*]]: tensor<2x3xf32>, %[[Y:.*]]: tensor<3x4xf32>, %[[OLD:.*]]: tensor<4x2xf32>
// CHECK-NEXT: %[[BIAS:.*]] = lap.permute %[[OLD]] [1, 0]
// CHECK-NEXT: %[[SUM:.*]] = lap.matmul %[[X]], %[[Y]] bias %[[BIAS]] over <s0> {accumulate}
// CHECK-NEXT: lap.permute %[[SUM]] [1, 0]
// CHECK-NEXT: return
func.func @into_a_transposed_matmul(%x: tensor<2x3xf32>, %y: tensor<3x4xf32>, %old: tensor<4x2xf32>)
    -> tensor<4x2xf32> attributes {lap.symbols = array<i64: 2>} {
  %p = lap.matmul %x, %y : (tensor<2x3xf32>, tensor<3x4xf32>) -> tensor<2x4xf32>
  %t = lap.permute %p [1, 0] : tensor<2x4xf32> -> tensor<4x2xf32>
  %s = lap.scaled_sum %t onto %old over <s0> : (tensor<4x2xf32>, tensor<4x2xf32>) -> tensor<4x2xf32>
  return %s : tensor<4x2xf32>
}

// CHECK-LABEL: @a_matmul_with_another_reader_stays
// CHECK: %[[P:.*]] = lap.matmul %{{.*}}, %{{.*}} :
// CHECK: linalg.generic {{.*}} ins(%[[P]] :
// CHECK: arith.mulf
func.func @a_matmul_with_another_reader_stays(%x: tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2x2xf32>) {
  %p = lap.matmul %x, %x : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  %s = lap.scaled_sum %p over <3> : (tensor<2x2xf32>) -> tensor<2x2xf32>
  return %s, %p : tensor<2x2xf32>, tensor<2x2xf32>
}

// CHECK-LABEL: @a_widened_matmul_is_already_compressed
// CHECK-NEXT: %[[P:.*]] = lap.matmul %{{.*}}, %{{.*}} over <3>
// CHECK-NEXT: return %[[P]]
func.func @a_widened_matmul_is_already_compressed(%x: tensor<2x2xbf16>) -> tensor<2x2xbf16> {
  %p = lap.matmul %x, %x : (tensor<2x2xbf16>, tensor<2x2xbf16>) -> tensor<2x2xbf16>
  %e = tensor.empty() : tensor<2x2xf32>
  %w = linalg.copy ins(%p : tensor<2x2xbf16>) outs(%e : tensor<2x2xf32>) -> tensor<2x2xf32>
  %s = lap.scaled_sum %w over <3> : (tensor<2x2xf32>) -> tensor<2x2xbf16>
  return %s : tensor<2x2xbf16>
}

// CHECK-LABEL: @into_a_scatter
// CHECK-DAG: %[[BASE:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<9xf32>)
// CHECK-DAG: %[[ROWS:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<2xf32>)
// CHECK: %[[SUM:.*]] = lap.scatter %[[ROWS]] into %[[BASE]]
// CHECK-NEXT: return %[[SUM]]
func.func @into_a_scatter(%base: tensor<9xf32>, %rows: tensor<2xf32>, %ids: tensor<2xi64>, %old: tensor<9xf32>)
    -> tensor<9xf32> {
  %g = lap.scatter %rows into %base[%ids] dims [-1] {accumulate}
      : (tensor<9xf32>, tensor<2xf32>, tensor<2xi64>) -> tensor<9xf32>
  %s = lap.scaled_sum %g onto %old over <3> : (tensor<9xf32>, tensor<9xf32>) -> tensor<9xf32>
  return %s : tensor<9xf32>
}
