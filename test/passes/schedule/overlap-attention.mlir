// The whole schedule, on the backward of projection, attention and projection.
// RUN: shiplap-opt %s -lap-insert-gradient-sync -lap-split-gradients -lap-order-backward \
// RUN:   -lap-plan-buckets -lap-overlap | FileCheck %s

!x = tensor<?x64xf32, #lap.sizes<s0>>
!xt = tensor<64x?xf32, #lap.sizes<s0>>
!w = tensor<64x64xf32>
!qkv = tensor<1x1x?x64xf32, #lap.sizes<s0>>
!rows = tensor<1x1x?xf32, #lap.sizes<s0>>

// CHECK: %[[OUT:.*]] = lap.all_reduce_start {{.*}} lap.parameters = ["out.weight"]
// CHECK-NOT: lap.wait
// CHECK: lap.attention_backward
// CHECK: %[[IN:.*]] = lap.all_reduce_start {{.*}} lap.parameters = ["in.weight"]
// CHECK-NEXT: lap.matmul
// CHECK-NEXT: lap.wait %[[OUT]]
// CHECK-NEXT: lap.wait %[[IN]]
// CHECK-NEXT: return
func.func @backward(%dy: !x, %xt: !xt, %ot: !xt, %w: !w, %q: !qkv, %o: !qkv, %max: !rows, %log: !rows)
    -> (!x, !w {lap.gradient = "in.weight"}, !w {lap.gradient = "out.weight"})
    attributes {lap.symbols = array<i64: 1024>, lap.link = {latency = 1.0e-5, bandwidth = 1.0e8}} {
  %do = lap.matmul %dy, %w : (!x, !w) -> !x
  %heads = lap.reshape %do : !x -> !qkv
  %dq, %dk, %dv = lap.attention_backward %q, %q, %q forward(%o, %max, %log) grad(%heads) scale 0.125
      : (!qkv, !qkv, !qkv, !qkv, !rows, !rows, !qkv) -> (!qkv, !qkv, !qkv)
  %flat = lap.reshape %dq : !qkv -> !x
  %dx = lap.matmul %flat, %w : (!x, !w) -> !x
  %din = lap.matmul %xt, %flat : (!xt, !x) -> !w
  %dout = lap.matmul %ot, %dy : (!xt, !x) -> !w
  return %dx, %din, %dout : !x, !w, !w
}
