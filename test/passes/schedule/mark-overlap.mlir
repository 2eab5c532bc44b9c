// RUN: shiplap-opt %s -lap-mark-overlap | FileCheck %s

!v = tensor<250xf32>
// The transfer takes 1.5 s, though its wait comes last.
// CHECK-LABEL: @only_while_the_link_is_busy
// CHECK: "before"(%arg0) {lap.cost
// CHECK: "beside"(%arg0) {lap.beside_collective
// CHECK: "partly beside"(%arg0) {lap.beside_collective
// CHECK: "after"(%arg0) {lap.cost
func.func @only_while_the_link_is_busy(%x: !v) -> !v
    attributes {lap.link = #lap.link<latency = 0.5, bandwidth = 1000.0>} {
  lap.call 0 "before"(%x) {lap.cost = 1.0} : (!v) -> ()
  %f = lap.all_reduce_start sum %x on "g" : (!v) -> !lap.future<!v>
  lap.call 0 "beside"(%x) {lap.cost = 1.0} : (!v) -> ()
  lap.call 0 "partly beside"(%x) {lap.cost = 1.0} : (!v) -> ()
  lap.call 0 "after"(%x) {lap.cost = 1.0} : (!v) -> ()
  %r = lap.wait %f : !lap.future<!v>
  return %r : !v
}

// CHECK-LABEL: @an_earlier_graphs_bucket
// CHECK: "beside"(%arg0) {lap.beside_collective
// CHECK: "barely beside"(%arg0) {lap.cost
func.func @an_earlier_graphs_bucket(%x: !v) attributes {lap.link = #lap.link<backlog = 1.05>} {
  lap.call 0 "beside"(%x) {lap.cost = 1.0} : (!v) -> ()
  lap.call 0 "barely beside"(%x) {lap.cost = 1.0} : (!v) -> ()
  return
}

// CHECK-LABEL: @never_an_update
// CHECK: "beside"(%arg0) {lap.beside_collective
// CHECK: "update"(%{{.*}}) {lap.cost
func.func @never_an_update(%x: !v, %y: !v) -> !v
    attributes {lap.link = #lap.link<latency = 0.5, bandwidth = 100.0>} {
  %f = lap.all_reduce_start sum %x on "shiplap.data" : (!v) -> !lap.future<!v>
  %g = lap.all_reduce_start sum %y on "shiplap.data" : (!v) -> !lap.future<!v>
  %a = lap.wait %f : !lap.future<!v>
  lap.call 0 "beside"(%x) {lap.cost = 1.0} : (!v) -> ()
  %u = lap.call 0 "update"(%a) {lap.cost = 1.0} : (!v) -> !v
  %b = lap.wait %g : !lap.future<!v>
  return %u : !v
}
