// RUN: shiplap-opt %s -lap-schedule | FileCheck %s

// What a checkpoint computes again is not merged with the forward pass.
// CHECK-LABEL: @recomputed
// CHECK-COUNT-2: lap.matmul
!m = tensor<4x4xf32>
func.func @recomputed(%x: !m, %w: !m) -> (!m, !m) {
  %first = lap.matmul %x, %w : (!m, !m) -> !m
  %kept = lap.saved %x : !m
  %again = lap.matmul %kept, %w : (!m, !m) -> !m
  return %first, %again : !m, !m
}
