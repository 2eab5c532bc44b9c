// RUN: shiplap-opt %s -lap-schedule="latency=1e-9 bandwidth=1e12" | FileCheck %s
// RUN: shiplap-opt %s -lap-schedule="latency=1e-9 bandwidth=1e12" -lap-schedule | FileCheck %s
// RUN: shiplap-opt %s -lap-schedule="latency=1e-9 bandwidth=1e6" | FileCheck %s

// On any link, nothing is written until every gradient has arrived.
// CHECK-LABEL: @two_layers
// CHECK: lap.all_reduce_start {{.*}}"second"
// CHECK-NOT: lap.fusion
// CHECK: lap.all_reduce_start {{.*}}"first"
// CHECK-NEXT: lap.wait
// CHECK-NEXT: lap.wait
// CHECK-DAG: lap.fusion(%arg2
// CHECK-DAG: lap.fusion(%arg3
!m = tensor<256x256xf32>
func.func @two_layers(%x: !m, %dy: !m, %first: !m {lap.storage = array<i64: 0, 0>},
                      %second: !m {lap.storage = array<i64: 1, 0>})
    -> (!m {lap.storage = array<i64: 0, 0>}, !m {lap.storage = array<i64: 1, 0>}) {
  %g2 = lap.matmul %x, %dy : (!m, !m) -> !m
  %dx = lap.matmul %dy, %second : (!m, !m) -> !m
  %g1 = lap.matmul %x, %dx : (!m, !m) -> !m
  %f1 = lap.all_reduce_start sum %g1 on "shiplap.data" {lap.parameters = ["first"]} : (!m) -> !lap.future<!m>
  %r1 = lap.wait %f1 : !lap.future<!m>
  %f2 = lap.all_reduce_start sum %g2 on "shiplap.data" {lap.parameters = ["second"]} : (!m) -> !lap.future<!m>
  %r2 = lap.wait %f2 : !lap.future<!m>
  %e = tensor.empty() : !m
  %n1 = linalg.sub ins(%first, %r1 : !m, !m) outs(%e : !m) -> !m
  %n2 = linalg.sub ins(%second, %r2 : !m, !m) outs(%e : !m) -> !m
  return %n1, %n2 : !m, !m
}

// The first gather lands in its parameter, and is still waited for first.
// CHECK-LABEL: @gathers
// CHECK: %[[FIRST:.*]] = lap.all_gather_start %arg0
// CHECK: %[[SECOND:.*]] = lap.all_gather_start %arg1
// CHECK: lap.wait %[[FIRST]]
// CHECK: lap.wait %[[SECOND]]
func.func @gathers(%a: tensor<4xf32>, %b: tensor<4xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %f1 = lap.all_gather_start %a on "shiplap.data" : (tensor<4xf32>) -> !lap.future<tensor<8xf32>>
  %r1 = lap.wait %f1 : !lap.future<tensor<8xf32>>
  %f2 = lap.all_gather_start %b on "shiplap.data" : (tensor<4xf32>) -> !lap.future<tensor<8xf32>>
  %r2 = lap.wait %f2 : !lap.future<tensor<8xf32>>
  %e = tensor.empty() : tensor<8xf32>
  %n = linalg.add ins(%r2, %r2 : tensor<8xf32>, tensor<8xf32>) outs(%e : tensor<8xf32>) -> tensor<8xf32>
  return %r1, %n : tensor<8xf32>, tensor<8xf32>
}
