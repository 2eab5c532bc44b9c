// RUN: shiplap-opt %s -lap-recompute | FileCheck %s

!v = tensor<250xf32>
!big = tensor<2500xf32>

// One of %a and %b must go while %big is alive.
// CHECK-LABEL: @the_cheaper_tensor_goes
// CHECK: "aten.big"
// CHECK: "aten.small"
// CHECK-NEXT: %[[X:.*]] = lap.saved %arg0
// CHECK-NEXT: %[[AGAIN:.*]] = lap.call 1 "aten.cheap"(%[[X]])
// CHECK-NEXT: "aten.end"(%{{.*}}, %[[AGAIN]], %{{.*}})
func.func @the_cheaper_tensor_goes(%x: !v) -> !v attributes {lap.memory_limit = 14500} {
  %a = lap.call 0 "aten.dear"(%x) {pure, lap.cost = 2.0} : (!v) -> !v
  %b = lap.call 1 "aten.cheap"(%x) {pure, lap.cost = 1.0} : (!v) -> !v
  %big = lap.call 2 "aten.big"(%a, %b) {lap.cost = 9.0} : (!v, !v) -> !big
  %s = lap.call 3 "aten.small"(%big) : (!big) -> !v
  %r = lap.call 4 "aten.end"(%a, %b, %s) : (!v, !v, !v) -> !v
  return %r : !v
}

// CHECK-LABEL: @nothing_is_repeated_if_it_fits
// CHECK-NOT: lap.saved
func.func @nothing_is_repeated_if_it_fits(%x: !v) -> !v attributes {lap.memory_limit = 14000} {
  %b = lap.call 1 "aten.cheap"(%x) {pure, lap.cost = 1.0} : (!v) -> !v
  %big = lap.call 2 "aten.big"(%b) {lap.cost = 9.0} : (!v) -> !big
  %s = lap.call 3 "aten.small"(%big) : (!big) -> !v
  %r = lap.call 4 "aten.end"(%b, %s) : (!v, !v) -> !v
  return %r : !v
}

// CHECK-LABEL: @collectives_draws_and_unknown_calls_run_once
// CHECK-NOT: lap.saved
func.func @collectives_draws_and_unknown_calls_run_once(%x: !v) -> !v
    attributes {lap.memory_limit = 1} {
  %a = lap.call 0 "aten.poisson"(%x) : (!v) -> !v
  %b = lap.call 1 "mine.op"(%x) {pure} : (!v) -> !v
  %f = lap.all_reduce_start sum %x on "g" : (!v) -> !lap.future<!v>
  %c = lap.wait %f : !lap.future<!v>
  %big = lap.call 2 "aten.big"(%a, %b, %c) {lap.cost = 9.0} : (!v, !v, !v) -> !big
  %s = lap.call 3 "aten.small"(%big) : (!big) -> !v
  %r = lap.call 4 "aten.end"(%a, %b, %c, %s) : (!v, !v, !v, !v) -> !v
  return %r : !v
}

// Only %a is needed after the wait, which takes 3 s.
// CHECK-LABEL: @work_during_a_wait_is_free
// CHECK: "aten.small"
// CHECK-NOT: aten.cheap
// CHECK: lap.all_reduce_start
// CHECK-NEXT: lap.saved
// CHECK-NEXT: "aten.dear"
// CHECK-NEXT: lap.wait
func.func @work_during_a_wait_is_free(%x: !v) -> !v attributes {
    lap.memory_limit = 14500, lap.link = #lap.link<latency = 2.0, bandwidth = 1000.0>} {
  %a = lap.call 0 "aten.dear"(%x) {pure, lap.cost = 2.0} : (!v) -> !v
  %b = lap.call 1 "aten.cheap"(%x) {pure, lap.cost = 1.0} : (!v) -> !v
  %big = lap.call 2 "aten.big"(%a, %b) {lap.cost = 9.0} : (!v, !v) -> !big
  %s = lap.call 3 "aten.small"(%big) : (!big) -> !v
  %t = lap.call 4 "aten.middle"(%b, %s) : (!v, !v) -> !v
  %f = lap.all_reduce_start sum %t on "g" : (!v) -> !lap.future<!v>
  %u = lap.wait %f : !lap.future<!v>
  %r = lap.call 5 "aten.end"(%a, %u) : (!v, !v) -> !v
  return %r : !v
}

// Without %m in flight, it would fit as it is.
// CHECK-LABEL: @a_message_in_flight_stays_alive
// CHECK: "aten.small"
// CHECK: "aten.cheap"
func.func @a_message_in_flight_stays_alive(%x: !v) -> !v attributes {lap.memory_limit = 14500} {
  %m = lap.call 0 "aten.message"(%x) : (!v) -> !v
  %f = lap.all_reduce_start sum %m on "g" : (!v) -> !lap.future<!v>
  %b = lap.call 1 "aten.cheap"(%x) {pure, lap.cost = 1.0} : (!v) -> !v
  %big = lap.call 2 "aten.big"(%b) {lap.cost = 9.0} : (!v) -> !big
  %s = lap.call 3 "aten.small"(%big) : (!big) -> !v
  %c = lap.wait %f : !lap.future<!v>
  %r = lap.call 4 "aten.end"(%b, %c, %s) : (!v, !v, !v) -> !v
  return %r : !v
}
