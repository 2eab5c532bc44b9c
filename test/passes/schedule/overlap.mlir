// RUN: shiplap-opt %s -lap-overlap | FileCheck %s

!v = tensor<4xf32>
!all = tensor<8xf32>
!huge = tensor<100000000xf32>

// CHECK-LABEL: @every_kind
// CHECK-NEXT: lap.all_reduce_start
// CHECK-NEXT: lap.all_gather_start
// CHECK-NEXT: lap.reduce_scatter_start
// CHECK-NEXT: lap.all_to_all_start
// CHECK-NEXT: lap.broadcast_start
// CHECK-NEXT: lap.send_start
// CHECK-NEXT: lap.recv_start
// CHECK-NEXT: "before"
// CHECK-NEXT: "after"
// CHECK-COUNT-7: lap.wait
func.func @every_kind(%v: !v, %all: !all) -> (!v, !v) {
  %x = lap.call 0 "before"(%v) {pure} : (!v) -> !v
  %f0 = lap.all_reduce_start sum %v on "g" : (!v) -> !lap.future<!v>
  %r0 = lap.wait %f0 : !lap.future<!v>
  %f1 = lap.all_gather_start %v on "g" : (!v) -> !lap.future<!all>
  %r1 = lap.wait %f1 : !lap.future<!all>
  %f2 = lap.reduce_scatter_start sum %all on "h" : (!all) -> !lap.future<!v>
  %r2 = lap.wait %f2 : !lap.future<!v>
  %f3 = lap.all_to_all_start %v on "g" : (!v) -> !lap.future<!v>
  %r3 = lap.wait %f3 : !lap.future<!v>
  %f4 = lap.broadcast_start %v from 0 on "h" : (!v) -> !lap.future<!v>
  %r4 = lap.wait %f4 : !lap.future<!v>
  %f5 = lap.send_start %v to 1 on "g" : (!v) -> !lap.future
  lap.wait %f5 : !lap.future
  %f6 = lap.recv_start from 1 on "g" : () -> !lap.future<!v>
  %r6 = lap.wait %f6 : !lap.future<!v>
  %y = lap.call 0 "after"(%x) {pure} : (!v) -> !v
  return %y, %r6 : !v, !v
}

// The receive could start at once, but the other rank expects the send first.
// CHECK-LABEL: @order_of_communication
// CHECK-NEXT: "produce"
// CHECK-NEXT: lap.send_start
// CHECK-NEXT: lap.recv_start
func.func @order_of_communication(%v: !v) -> !v {
  %x = lap.call 0 "produce"(%v) {pure} : (!v) -> !v
  %sent = lap.send_start %x to 1 on "g" : (!v) -> !lap.future
  lap.wait %sent : !lap.future
  %f = lap.recv_start from 1 on "other" : () -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  return %r : !v
}

// A call with effects may communicate, so no start crosses it. A wait may.
// CHECK-LABEL: @calls
// CHECK-NEXT: "first"
// CHECK-NEXT: lap.all_reduce_start
// CHECK-NEXT: "second"
// CHECK-NEXT: lap.wait
func.func @calls(%v: !v) -> !v {
  lap.call 0 "first"() : () -> ()
  %f = lap.all_reduce_start sum %v on "g" : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  lap.call 1 "second"() : () -> ()
  return %r : !v
}

// Each transfer takes a second. Compute that the first does not need to hide
// behind is left for the second.
// CHECK-LABEL: @shares_the_filling
// CHECK-NEXT: lap.all_reduce_start
// CHECK-NEXT: "one"
// CHECK-NEXT: lap.wait
// CHECK-NEXT: "layer"
// CHECK-NEXT: lap.all_reduce_start
// CHECK-NEXT: "two"
// CHECK-NEXT: lap.wait
// CHECK-NEXT: "last"
func.func @shares_the_filling(%v: !v) -> (!v, !v, !v) attributes {lap.link = {latency = 1.0}} {
  %f = lap.all_reduce_start sum %v on "g" : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  %x = lap.call 0 "layer"(%r) {pure} : (!v) -> !v
  %g = lap.all_reduce_start sum %x on "g" : (!v) -> !lap.future<!v>
  %s = lap.wait %g : !lap.future<!v>
  %y = lap.call 0 "last"(%s) {pure} : (!v) -> !v
  %one = lap.call 0 "one"(%v) {pure, lap.cost = 3.0} : (!v) -> !v
  %two = lap.call 0 "two"(%v) {pure, lap.cost = 3.0} : (!v) -> !v
  return %y, %one, %two : !v, !v, !v
}

// CHECK-LABEL: @limits_memory
// CHECK-NEXT: lap.all_reduce_start
// CHECK-NEXT: lap.wait
// CHECK-NEXT: "layer"
// CHECK-NEXT: "huge"
func.func @limits_memory(%v: !v) -> (!v, !huge) {
  %f = lap.all_reduce_start sum %v on "g" : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  %x = lap.call 0 "layer"(%r) {pure} : (!v) -> !v
  %huge = lap.call 0 "huge"(%v) {pure} : (!v) -> !huge
  return %x, %huge : !v, !huge
}

// The generic reads the result from inside its body.
// CHECK-LABEL: @read_in_a_region
// CHECK: lap.wait
// CHECK: linalg.generic
func.func @read_in_a_region(%v: !v) -> !v {
  %f = lap.all_reduce_start sum %v on "g" : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  %empty = tensor.empty() : !v
  %x = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]} outs(%empty : !v) {
  ^bb0(%out: f32):
    %i = linalg.index 0 : index
    %element = tensor.extract %r[%i] : !v
    linalg.yield %element : f32
  } -> !v
  return %x : !v
}
