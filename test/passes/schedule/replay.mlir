// RUN: shiplap-opt %s -lap-mark-overlap | FileCheck %s

!v = tensor<250xf32>

// The device stands still from 2 s until the message arrives at 3 s.
// CHECK-LABEL: @a_wait_stops_the_device
// CHECK-SAME: lap.modelled = {compute = 3000000000 : i64, finish = 4000000000 : i64
func.func @a_wait_stops_the_device(%x: !v) -> !v
    attributes {lap.link = #lap.link<latency = 1.0, bandwidth = 1000.0>} {
  %a = lap.call 0 "a"(%x) {lap.cost = 1.0} : (!v) -> !v
  %f = lap.all_reduce_start sum %a on "g" : (!v) -> !lap.future<!v>
  lap.call 0 "beside"(%x) {lap.cost = 1.0} : (!v) -> ()
  %r = lap.wait %f : !lap.future<!v>
  %b = lap.call 0 "b"(%r) {lap.cost = 1.0} : (!v) -> !v
  return %b : !v
}

// CHECK-LABEL: @groups_share_the_link
// CHECK-SAME: lap.modelled = {compute = 0 : i64, finish = 4000000000 : i64
func.func @groups_share_the_link(%x: !v, %y: !v) -> (!v, !v)
    attributes {lap.link = #lap.link<latency = 1.0, bandwidth = 1000.0>} {
  %f = lap.all_reduce_start sum %x on "g" : (!v) -> !lap.future<!v>
  %g = lap.all_reduce_start sum %y on "h" : (!v) -> !lap.future<!v>
  %a = lap.wait %f : !lap.future<!v>
  %b = lap.wait %g : !lap.future<!v>
  return %a, %b : !v, !v
}
