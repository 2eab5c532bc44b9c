// RUN: shiplap-opt %s -split-input-file -lap-schedule="latency=1e-9 bandwidth=1e9" -verify-diagnostics | FileCheck %s

// The last of 3 ranks keeps 2 of 8 rows. Its gradient is padded to 9.
// CHECK-LABEL: @momentum
// CHECK-SAME: tensor<2x16xf32> {lap.sharded = #lap.sharded<"shiplap.data", dim 0 of <8>>
// CHECK: lap.reduce_scatter_start {{.*}}tensor<144xf32>{{.*}}future<tensor<48xf32>>
// CHECK-NOT: lap.all_reduce_start
// CHECK: lap.fusion
// CHECK: lap.all_gather_start {{.*}}tensor<48xf32>{{.*}}future<tensor<144xf32>>
!m = tensor<8x16xf32>
#cut = #lap.sharded<"shiplap.data", dim 0>
func.func @momentum(%g: !m, %p: !m {lap.storage = array<i64: 0, 0>},
                    %b: !m {lap.storage = array<i64: 1, 0>, lap.sharded = #cut})
    -> (!m {lap.storage = array<i64: 0, 0>, lap.name = "p"},
        !m {lap.storage = array<i64: 1, 0>, lap.sharded = #cut})
    attributes {lap.groups = [#lap.group<"shiplap.data", size = <3>, rank = <2>>]} {
  %f = lap.all_reduce_start sum %g on "shiplap.data" {lap.parameters = ["p"]} : (!m) -> !lap.future<!m>
  %r = lap.wait %f : !lap.future<!m>
  %e = tensor.empty() : !m
  %kept = linalg.add ins(%b, %r : !m, !m) outs(%e : !m) -> !m
  %new = linalg.sub ins(%p, %kept : !m, !m) outs(%e : !m) -> !m
  return %new, %kept : !m, !m
}

// -----

// An update that mixes its matrix runs on one rank, which is not this one.
// CHECK-LABEL: @mixes
// CHECK: lap.reduce_scatter_start
// CHECK: lap.all_to_all_start
// CHECK-NOT: lap.matmul
// CHECK: lap.broadcast_start
!m = tensor<8x8xf32>
#cut = #lap.sharded<"shiplap.data", dim 0>
func.func @mixes(%g: !m, %p: !m {lap.storage = array<i64: 0, 0>},
                 %b: !m {lap.storage = array<i64: 1, 0>, lap.sharded = #cut})
    -> (!m {lap.storage = array<i64: 0, 0>, lap.name = "p"},
        !m {lap.storage = array<i64: 1, 0>, lap.sharded = #cut})
    attributes {lap.groups = [#lap.group<"shiplap.data", size = <2>, rank = <1>>]} {
  %f = lap.all_reduce_start sum %g on "shiplap.data" {lap.parameters = ["p"]} : (!m) -> !lap.future<!m>
  %r = lap.wait %f : !lap.future<!m>
  %e = tensor.empty() : !m
  %kept = linalg.add ins(%b, %r : !m, !m) outs(%e : !m) -> !m
  %square = lap.matmul %kept, %kept : (!m, !m) -> !m
  %new = linalg.sub ins(%p, %square : !m, !m) outs(%e : !m) -> !m
  return %new, %kept : !m, !m
}

// -----

// The gathers are left to another module, so the parameter stays as it was.
// CHECK-LABEL: @left_out
// CHECK-SAME: lap.stage = {gathers = 1 : i64, messages = 1 : i64}
// CHECK-NOT: lap.all_gather_start
// CHECK: return %arg1,
!m = tensor<8xf32>
#cut = #lap.sharded<"shiplap.data", dim 0>
func.func @left_out(%g: !m, %p: !m {lap.storage = array<i64: 0, 0>},
                    %b: !m {lap.storage = array<i64: 1, 0>, lap.sharded = #cut})
    -> (!m {lap.storage = array<i64: 0, 0>, lap.name = "p"},
        !m {lap.storage = array<i64: 1, 0>, lap.sharded = #cut})
    attributes {lap.gathers = "left out",
                lap.groups = [#lap.group<"shiplap.data", size = <2>, rank = <0>>]} {
  %f = lap.all_reduce_start sum %g on "shiplap.data" {lap.parameters = ["p"]} : (!m) -> !lap.future<!m>
  %r = lap.wait %f : !lap.future<!m>
  %e = tensor.empty() : !m
  %kept = linalg.add ins(%b, %r : !m, !m) outs(%e : !m) -> !m
  %new = linalg.sub ins(%p, %kept : !m, !m) outs(%e : !m) -> !m
  return %new, %kept : !m, !m
}

// -----

// expected-error @below {{argument 0 is sharded over "model", which lap.groups lacks}}
func.func @no_group(%b: tensor<8xf32> {lap.sharded = #lap.sharded<"model", dim 0>}) {
  return
}

// -----

// expected-error @below {{argument 0 is sharded along dimension 1, which it lacks}}
func.func @no_dimension(%b: tensor<8xf32> {lap.sharded = #lap.sharded<"model", dim 1>})
    attributes {lap.groups = [#lap.group<"model", size = <2>, rank = <0>>]} {
  return
}
