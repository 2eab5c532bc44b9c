// RUN: shiplap-opt %s -split-input-file -lap-absorb-reshapes | FileCheck %s

!fine = tensor<?x3x4xf32, #lap.sizes<s0>>
!flat = tensor<?x4xf32, #lap.sizes<3 * s0>>

// CHECK-LABEL: @a_reader_takes_the_merged_loops_apart
// CHECK: %[[A:.*]] = linalg.generic
// CHECK-NOT: lap.reshape
// CHECK: %[[B:.*]] = linalg.generic {{.*}} ins(%[[A]] : tensor<?x3x4xf32
// CHECK: lap.reshape %[[B]]
func.func @a_reader_takes_the_merged_loops_apart(%x: !fine) -> !flat attributes {lap.symbols = array<i64: 8>} {
  %n = lap.size <s0>
  %m = lap.size <3 * s0>
  %e = tensor.empty(%n) : !fine
  %a = linalg.exp ins(%x : !fine) outs(%e : !fine) -> !fine
  %r = lap.reshape %a : !fine -> !flat
  %f = tensor.empty(%m) : !flat
  %b = linalg.tanh ins(%r : !flat) outs(%f : !flat) -> !flat
  return %b : !flat
}

// -----

// CHECK-LABEL: @a_producer_takes_its_readers_loops
// CHECK: %[[X:.*]] = lap.reshape %arg0
// CHECK: %[[A:.*]] = linalg.generic {{.*}} ins(%[[X]] : tensor<2x3xf32>)
// CHECK-NOT: lap.reshape
// CHECK: linalg.generic {{.*}} ins(%[[A]]
func.func @a_producer_takes_its_readers_loops(%x: tensor<6xf32>) -> tensor<2x3xf32> {
  %e = tensor.empty() : tensor<6xf32>
  %a = linalg.exp ins(%x : tensor<6xf32>) outs(%e : tensor<6xf32>) -> tensor<6xf32>
  %r = lap.reshape %a : tensor<6xf32> -> tensor<2x3xf32>
  %f = tensor.empty() : tensor<2x3xf32>
  %b = linalg.tanh ins(%r : tensor<2x3xf32>) outs(%f : tensor<2x3xf32>) -> tensor<2x3xf32>
  return %b : tensor<2x3xf32>
}

// -----

// CHECK-LABEL: @shapes_that_share_no_loops_keep_their_reshape
// CHECK: linalg.generic
// CHECK: lap.reshape {{.*}} tensor<2x3xf32> -> tensor<3x2xf32>
// CHECK: linalg.generic
func.func @shapes_that_share_no_loops_keep_their_reshape(%x: tensor<2x3xf32>) -> tensor<3x2xf32> {
  %e = tensor.empty() : tensor<2x3xf32>
  %a = linalg.exp ins(%x : tensor<2x3xf32>) outs(%e : tensor<2x3xf32>) -> tensor<2x3xf32>
  %r = lap.reshape %a : tensor<2x3xf32> -> tensor<3x2xf32>
  %f = tensor.empty() : tensor<3x2xf32>
  %b = linalg.tanh ins(%r : tensor<3x2xf32>) outs(%f : tensor<3x2xf32>) -> tensor<3x2xf32>
  return %b : tensor<3x2xf32>
}
