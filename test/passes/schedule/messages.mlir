// Ranks whose costs differ start their collectives in the order of one plan.
// DEFINE: %{starts} = -split-input-file -lap-schedule | FileCheck %s
// RUN: sed 's/SECONDS/1.0e-6/' %s | shiplap-opt %{starts}
// RUN: sed 's/SECONDS/10.0/' %s | shiplap-opt %{starts}

// The bucket [a] is ready before the first collective of the model, and is
// planned after it. [b] stands after the second, and is planned before it.
// CHECK-LABEL: @follows
// CHECK-SAME: lap.messages = #lap.messages<["model", ["a"], ["b"], "model", ["c"]]>
// CHECK: all_reduce_start {{.*}} on "model"
// CHECK: lap.parameters = ["a"]
// CHECK: lap.parameters = ["b"]
// CHECK: all_reduce_start {{.*}} on "model"
// CHECK: lap.parameters = ["c"]
!m = tensor<64x64xf32>
func.func @follows(%x: !m, %y: !m)
    -> (!m {lap.gradient = "a"}, !m {lap.gradient = "b"}, !m {lap.gradient = "c"})
    attributes {lap.messages = #lap.messages<["0", ["a"], ["b"], "0", ["c"]]>} {
  %a = lap.matmul %x, %x {lap.cost = SECONDS} : (!m, !m) -> !m
  %f = lap.all_reduce_start sum %y on "model" : (!m) -> !lap.future<!m>
  %r = lap.wait %f : !lap.future<!m>
  %g = lap.all_reduce_start sum %r on "model" : (!m) -> !lap.future<!m>
  %s = lap.wait %g : !lap.future<!m>
  %b = lap.matmul %r, %x {lap.cost = SECONDS} : (!m, !m) -> !m
  %c = lap.matmul %s, %x : (!m, !m) -> !m
  return %a, %b, %c : !m, !m, !m
}

// -----

// A plan from another graph: [a] needs the collective that is listed after it.
// CHECK-LABEL: @adapts
// CHECK-SAME: lap.messages = #lap.messages<["model", ["a"], ["b"]]>
// CHECK: all_reduce_start {{.*}} on "model"
// CHECK: lap.parameters = ["a"]
// CHECK: lap.parameters = ["b"]
!m = tensor<64x64xf32>
func.func @adapts(%x: !m) -> (!m {lap.gradient = "a"}, !m {lap.gradient = "b"})
    attributes {lap.messages = #lap.messages<[["a", "absent"], ["b"], "0", "0"]>} {
  %b = lap.matmul %x, %x {lap.cost = SECONDS} : (!m, !m) -> !m
  %f = lap.all_reduce_start sum %x on "model" : (!m) -> !lap.future<!m>
  %a = lap.wait %f : !lap.future<!m>
  return %a, %b : !m, !m
}
