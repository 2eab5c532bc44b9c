// RUN: shiplap-compile %s --replay=0 -o - | FileCheck %s --check-prefix=ONE
// RUN: shiplap-compile %s --replay=0,0 -o - | FileCheck %s --check-prefix=TWO
// RUN: shiplap-compile %s --replay=0 --link-cpu-share=1 -o - | FileCheck %s --check-prefix=SHARED
// RUN: shiplap-compile %s --replay=0,1 -o - | FileCheck %s --check-prefix=GATHERS
// RUN: not shiplap-compile %s --replay=2 -o - 2>&1 | FileCheck %s --check-prefix=ABSENT

// The gradient travels from 2 s to 4 s.
// ONE: {"compute":3,"step":4}
// The second run does not wait for the first one's gradient.
// TWO: {"compute":6,"step":7}
// The last op takes twice as long beside the link.
// SHARED: {"compute":4,"step":4}
// The gather takes 1.5 s, of which the next step's first op hides 1 s.
// GATHERS: {"compute":3,"step":4.5}
// ABSENT: --replay names a function that the input lacks

!v = tensor<250xf32>
func.func @step(%x: !v, %w: !v {lap.name = "w"}) -> !v
    attributes {lap.link = #lap.link<latency = 1.0, bandwidth = 1000.0>} {
  %a = lap.call 0 "first"(%x) {lap.cost = 1.0} : (!v) -> !v
  %g = lap.call 0 "reads w"(%a, %w) {lap.cost = 1.0} : (!v, !v) -> !v
  %f = lap.all_reduce_start sum %g on "shiplap.data" {lap.parameters = ["w"]} : (!v) -> !lap.future<!v>
  lap.call 0 "last"(%x) {lap.cost = 1.0} : (!v) -> ()
  %r = lap.wait %f : !lap.future<!v>
  return %r : !v
}

// -----

!v = tensor<250xf32>
func.func @gathers(%w: !v {lap.name = "w", lap.storage = array<i64: 0, 0>}, %own: tensor<125xf32>)
    -> (!v {lap.storage = array<i64: 0, 0>})
    attributes {lap.link = #lap.link<latency = 1.0, bandwidth = 1000.0>, lap.stage = {gathers = 1}} {
  %f = lap.all_gather_start %own on "shiplap.data" : (tensor<125xf32>) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  %whole = lap.reshape %r : !v -> !v
  return %whole : !v
}
