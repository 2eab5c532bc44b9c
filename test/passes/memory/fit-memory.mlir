// RUN: shiplap-opt %s -lap-schedule=memory-limit=700000 | FileCheck %s
// RUN: shiplap-opt %s -lap-schedule=memory-limit=700000 | shiplap-opt -lap-compile -o %t
// RUN: not shiplap-opt %s -lap-schedule=memory-limit=1000 2>&1 | FileCheck %s --check-prefix=LEAST
// RUN: not shiplap-opt %s -lap-schedule=memory-limit=1GB 2>&1 | FileCheck %s --check-prefix=BAD
// RUN: shiplap-opt %s -lap-schedule -lap-assign-layouts -lap-to-plan -plan-select-kernels -o %t
// RUN: not shiplap-opt %t -lap-configure=memory-limit=700000 -plan-verify-memory 2>&1 \
// RUN:   | FileCheck %s --check-prefix=VERIFY

!q = tensor<1x1x1024x16xf32>
!row = tensor<1x1x1024xf32>
!big = tensor<131072xf32>

// Both attentions are as large, but the window's skips most of its tiles.
// CHECK: "aten.small"
// CHECK-NOT: scale 1.0
// CHECK: lap.attention {{.*}} scale 2.0
// CHECK-NOT: lap.attention
// CHECK: "aten.end"
// LEAST: error: lap.memory_limit is 1000, but the least that can be met is {{5[0-9]+}} bytes
// BAD: lap.memory_limit must be a positive integer
// VERIFY: error: a run takes {{7[0-9]+}} bytes, but lap.memory_limit is 700000
func.func @a_window_goes_before_full_attention(%q: !q) -> tensor<4xf32> {
  %a, %am, %as = lap.attention %q, %q, %q scale 1.0 : (!q, !q, !q) -> (!q, !row, !row)
  %b, %bm, %bs = lap.attention %q, %q, %q scale 2.0 : (!q, !q, !q) -> (!q, !row, !row) mask {
  ^bb0(%batch: index, %head: index, %i: index, %j: index):
    %width = arith.constant 64 : index
    %end = arith.addi %j, %width : index
    %kept = arith.cmpi slt, %i, %end : index
    lap.yield %kept : i1
  }
  %c = lap.call 0 "aten.first"(%a, %b) : (!q, !q) -> tensor<4xf32>
  %e = tensor.empty() : !big
  %big = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%e : !big) {
  ^bb0(%out: f32):
    %zero = arith.constant 0 : index
    %x = tensor.extract %c[%zero] : tensor<4xf32>
    linalg.yield %x : f32
  } -> !big
  %s = lap.call 1 "aten.small"(%big) : (!big) -> tensor<4xf32>
  %r = lap.call 2 "aten.end"(%a, %b, %s) : (!q, !q, tensor<4xf32>) -> tensor<4xf32>
  return %r : tensor<4xf32>
}
