// RUN: shiplap-opt %s -split-input-file -lap-schedule="target=sm_80" | FileCheck %s

// The flag follows the gradient's start, and a gather that no gradient needs.
// That gather does not move into the kernel that reads it behind the flag.
// CHECK-LABEL: @step
// CHECK-DAG: lap.all_reduce_start {{.*}}"w"
// CHECK-DAG: tensor.extract
// CHECK: %[[FLAG:.*]] = lap.faulted
// CHECK-NEXT: lap.all_reduce_start max %[[FLAG]]
// CHECK-NOT: tensor.extract
// CHECK: return
!m = tensor<256x256xf32>
!v = tensor<256xf32>
!flag = tensor<1xi32>
#same = affine_map<(i) -> (i)>
func.func @step(%x: !m, %w: !m, %table: !v, %ids: tensor<256xi64>) -> (!m, !v) {
  %e = tensor.empty() : !v
  %picked = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
      ins(%ids : tensor<256xi64>) outs(%e : !v) {
  ^bb0(%id: i64, %out: f32):
    %at = arith.index_cast %id : i64 to index
    %one = tensor.extract %table[%at] : !v
    linalg.yield %one : f32
  } -> !v
  %g = lap.matmul %x, %w : (!m, !m) -> !m
  %f = lap.all_reduce_start sum %g on "shiplap.data" {lap.parameters = ["w"]} : (!m) -> !lap.future<!m>
  %sum = lap.wait %f : !lap.future<!m>
  %own = lap.faulted : !flag
  %h = lap.all_reduce_start max %own on "shiplap.data" : (!flag) -> !lap.future<!flag>
  %any = lap.wait %h : !lap.future<!flag>
  %kept = linalg.generic {indexing_maps = [#same, affine_map<(i) -> (0)>, #same], iterator_types = ["parallel"]}
      ins(%picked, %any : !v, !flag) outs(%e : !v) {
  ^bb0(%new: f32, %bad: i32, %out: f32):
    %real = arith.sitofp %bad : i32 to f32
    %gated = arith.mulf %new, %real : f32
    linalg.yield %gated : f32
  } -> !v
  %n = tensor.empty() : !m
  %next = linalg.sub ins(%w, %sum : !m, !m) outs(%n : !m) -> !m
  return %next, %kept : !m, !v
}

// -----

// A sharded gradient is still reduce-scattered. The flag does not wait for it.
// CHECK-LABEL: @sharded
// CHECK: lap.reduce_scatter_start
// CHECK-NOT: lap.wait
// CHECK: lap.faulted
// CHECK: lap.all_reduce_start max
// CHECK: lap.all_gather_start
!m = tensor<256x256xf32>
!flag = tensor<1xi32>
#same = affine_map<(i, j) -> (i, j)>
#share = #lap.sharded<"shiplap.data", dim 0>
func.func @sharded(%x: !m, %w: !m, %momentum: !m {lap.sharded = #share})
    -> (!m {lap.name = "w"}, !m {lap.sharded = #share})
    attributes {lap.groups = [#lap.group<"shiplap.data", size = <2>, rank = <1>>]} {
  %g = lap.matmul %x, %w : (!m, !m) -> !m
  %f = lap.all_reduce_start sum %g on "shiplap.data" {lap.parameters = ["w"]} : (!m) -> !lap.future<!m>
  %sum = lap.wait %f : !lap.future<!m>
  %own = lap.faulted : !flag
  %h = lap.all_reduce_start max %own on "shiplap.data" : (!flag) -> !lap.future<!flag>
  %any = lap.wait %h : !lap.future<!flag>
  %e = tensor.empty() : !m
  %moved = linalg.generic {indexing_maps = [#same, #same, affine_map<(i, j) -> (0)>, #same], iterator_types = ["parallel", "parallel"]}
      ins(%momentum, %sum, %any : !m, !m, !flag) outs(%e : !m) {
  ^bb0(%old: f32, %term: f32, %bad: i32, %out: f32):
    %zero = arith.constant 0 : i32
    %isFine = arith.cmpi eq, %bad, %zero : i32
    %new = arith.addf %old, %term : f32
    %gated = arith.select %isFine, %new, %old : f32
    linalg.yield %gated : f32
  } -> !m
  %next = linalg.sub ins(%w, %moved : !m, !m) outs(%e : !m) -> !m
  return %next, %moved : !m, !m
}
