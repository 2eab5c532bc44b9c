// RUN: shiplap-opt %s -lap-insert-gradient-sync -split-input-file -verify-diagnostics | FileCheck %s
// RUN: shiplap-opt %s -lap-insert-gradient-sync -lap-insert-gradient-sync -split-input-file -verify-diagnostics | FileCheck %s

!m = tensor<8x8xf32>

// CHECK-LABEL: @linear
// CHECK:      %[[DW:.*]] = lap.matmul
// CHECK-NEXT: %[[F:.*]] = lap.all_reduce_start mean %[[DW]] on "shiplap.data" {label = "fc.weight", lap.parameters = ["fc.weight"]}
// CHECK-NEXT: %[[DX:.*]] = lap.matmul
// CHECK-NEXT: %[[MEAN:.*]] = lap.wait %[[F]]
// CHECK-NEXT: return %[[DX]], %[[MEAN]]
func.func @linear(%dy: !m, %x: !m, %w: !m) -> (!m, !m {lap.gradient = "fc.weight"}) {
  %dw = lap.matmul %x, %dy : (!m, !m) -> !m
  %dx = lap.matmul %dy, %w : (!m, !m) -> !m
  return %dx, %dw : !m, !m
}

// In y = x + a + b, one tensor is the gradient of all three. x's stays local.
// CHECK-LABEL: @shared
// CHECK-COUNT-2: lap.all_reduce_start mean %arg0
// CHECK-NEXT: %[[A:.*]] = lap.wait
// CHECK-NEXT: %[[B:.*]] = lap.wait
// CHECK-NEXT: return %arg0, %[[A]], %[[B]]
func.func @shared(%dy: !m) -> (!m, !m {lap.gradient = "a"}, !m {lap.gradient = "b"}) {
  return %dy, %dy, %dy : !m, !m, !m
}

// -----

// expected-error @below {{two results are the gradient of "a"}}
func.func @repeated_name(%g: tensor<4xf32>) -> (tensor<4xf32> {lap.gradient = "a"}, tensor<4xf32> {lap.gradient = "a"}) {
  return %g, %g : tensor<4xf32>, tensor<4xf32>
}

// -----

// expected-error @below {{the gradient of "a" must be a floating-point tensor}}
func.func @integers(%g: tensor<4xi32>) -> (tensor<4xi32> {lap.gradient = "a"}) {
  return %g : tensor<4xi32>
}

// -----

// expected-error @below {{lap.gradient must be #lap.gradient<...>}}
func.func @unnamed(%g: tensor<4xf32>) -> (tensor<4xf32> {lap.gradient}) {
  return %g : tensor<4xf32>
}
