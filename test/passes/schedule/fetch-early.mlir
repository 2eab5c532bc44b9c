// RUN: shiplap-opt %s -lap-configure=bandwidth=1e15 -lap-configure=latency=1e-9 -lap-fetch-early | FileCheck %s --check-prefixes=CHECK,LATE
// RUN: shiplap-opt %s -lap-configure=bandwidth=1e3 -lap-fetch-early | FileCheck %s --check-prefixes=CHECK,EARLY
// RUN: shiplap-opt %s -lap-configure=bandwidth=1e3 -lap-configure=memory-limit=1000000 -lap-fetch-early | FileCheck %s --check-prefixes=CHECK,LATE

// On a slow link the keys leave earlier, but not before they are computed.
// CHECK-LABEL: func @fetch(
// CHECK: "before"
// CHECK: "keys"
// EARLY: lap.all_to_all_start
// CHECK: "gradients"
// LATE: lap.all_to_all_start
// CHECK: "tiles"
// CHECK: lap.wait
!x = tensor<1024xf32>
func.func @fetch(%counts: tensor<2x2xi64>) -> (!x, !x, !x, !x)
    attributes {lap.groups = [#lap.group<"c", size = <2>, rank = <0>>]} {
  %before = lap.call 0 "before"() {lap.cost = 1.0e-3, pure} : () -> !x
  %keys = lap.call 1 "keys"() {lap.cost = 1.0e-3, pure} : () -> !x
  %gradients = lap.call 2 "gradients"() {lap.cost = 1.0e-3, pure} : () -> !x
  %future = lap.all_to_all_start %keys counts %counts on "c" : (!x, tensor<2x2xi64>) -> !lap.future<!x>
  %tiles = lap.call 3 "tiles"() {lap.cost = 1.0e-3, pure} : () -> !x
  %others = lap.wait %future : !lap.future<!x>
  return %before, %gradients, %tiles, %others : !x, !x, !x, !x
}
