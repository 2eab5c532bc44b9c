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
