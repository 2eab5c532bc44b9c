// RUN: shiplap-opt %s -split-input-file -lap-assign-layouts -verify-diagnostics | FileCheck %s

!m = tensor<2x2xf32>
// CHECK-LABEL: @a_matmul_adds_in_place
// CHECK-SAME: lap.buffers = [#lap.buffer<<4> x f32>, #lap.buffer<<68> x f32>]
// CHECK-NOT: lap.fusion
// CHECK: lap.matmul {{.*}}lap.layouts = [#lap.layout<1 at <64> strides <2, 1>>]
// CHECK-NEXT: return
func.func @a_matmul_adds_in_place(%x: !m, %all: tensor<68xf32> {lap.storage = array<i64: 0, 0>})
    -> (!m {lap.storage = array<i64: 0, 64>}) {
  %flat = lap.slice %all dim 0 from <64> step 1 : tensor<68xf32> -> tensor<4xf32>
  %old = lap.reshape %flat : tensor<4xf32> -> !m
  %new = lap.matmul %x, %x bias %old {accumulate} : (!m, !m, !m) -> !m
  return %new : !m
}

// -----

!m = tensor<2x2xf32>
// CHECK-LABEL: @a_factor_is_overwritten
// CHECK: lap.matmul {{.*}}#lap.layout<1 at
// CHECK-NEXT: lap.fusion
// CHECK-SAME: #lap.layout<0 at
func.func @a_factor_is_overwritten(%x: !m {lap.storage = array<i64: 0, 0>})
    -> (!m {lap.storage = array<i64: 0, 0>}) {
  %new = lap.matmul %x, %x : (!m, !m) -> !m
  return %new : !m
}

// -----

!m = tensor<2x2xf32>
// CHECK-LABEL: @a_late_read
// CHECK: lap.matmul {{.*}}#lap.layout<2 at
// CHECK-NEXT: lap.matmul {{.*}}#lap.layout<3 at
// CHECK-NEXT: lap.fusion
// CHECK-SAME: #lap.layout<1 at
func.func @a_late_read(%x: !m, %old: !m {lap.storage = array<i64: 0, 0>})
    -> (!m {lap.storage = array<i64: 0, 0>}, !m) {
  %new = lap.matmul %x, %x : (!m, !m) -> !m
  %late = lap.matmul %x, %old : (!m, !m) -> !m
  return %new, %late : !m, !m
}

// -----

!m = tensor<2x2xf32>
// CHECK-LABEL: @a_transpose_in_place
// CHECK: lap.fusion{{.*}}#lap.layout<1 at
// CHECK: lap.fusion{{.*}}#lap.layout<0 at
func.func @a_transpose_in_place(%x: !m {lap.storage = array<i64: 0, 0>})
    -> (!m {lap.storage = array<i64: 0, 0>}) {
  %e = tensor.empty() : !m
  %t = linalg.transpose ins(%x : !m) outs(%e : !m) permutation = [1, 0]
  return %t : !m
}

// -----

!m = tensor<2x2xf32>
// CHECK-LABEL: @a_swap
// CHECK: lap.fusion(%arg1){{.*}}#lap.layout<2 at
// CHECK: lap.fusion(%arg0){{.*}}#lap.layout<1 at
// CHECK: lap.fusion{{.*}}#lap.layout<0 at
func.func @a_swap(%a: !m {lap.storage = array<i64: 0, 0>}, %b: !m {lap.storage = array<i64: 1, 0>})
    -> (!m {lap.storage = array<i64: 0, 0>}, !m {lap.storage = array<i64: 1, 0>}) {
  return %b, %a : !m, !m
}
