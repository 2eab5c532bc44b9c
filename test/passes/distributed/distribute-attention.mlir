// RUN: shiplap-opt %s --split-input-file --verify-diagnostics -lap-distribute-attention | FileCheck %s
// RUN: shiplap-opt %s --split-input-file --verify-diagnostics --lap-schedule=latency=1e-6 | FileCheck %s --check-prefix=ORDER

// The own ranges run while the keys travel. Rank 1's queries cannot keep the last
// chunk, which is half of what it lacks. Rank 0 needs all of rank 1's keys.
// CHECK-LABEL: func @forward(
// CHECK: %[[KEYS:.*]] = lap.all_to_all_start %{{.*}} counts %{{.*}} on "c" {label = "keys", lap.skipped = 2.5{{.*}}e-01
// CHECK: lap.all_to_all_start {{.*}}label = "values"
// CHECK-COUNT-2: lap.attention {{.*}} (tensor<1x2x256x8xbf16>, tensor<1x1x128x8xbf16>, tensor<1x1x128x8xbf16>, tensor<6xi64>)
// CHECK: lap.wait %[[KEYS]]
// CHECK: lap.attention {{.*}} (tensor<1x2x256x8xbf16>, tensor<1x1x512x8xbf16>, tensor<1x1x512x8xbf16>, tensor<6xi64>)
// CHECK: math.exp {{.*}} : f32
// CHECK-NOT: lap.tokens
!q = tensor<1x2x256x8xbf16>
!k = tensor<1x1x256x8xbf16>
!rows = tensor<1x2x256xf32>
func.func @forward(%q: !q, %k: !k, %seed: tensor<i64>) -> !q
    attributes {lap.groups = [#lap.group<"c", size = <2>, rank = <1>>]} {
  %o, %m, %l = lap.attention %q, %k, %k scale 1.0 dropout 0.5 seed %seed
      {lap.tokens = #lap.tokens<"c", queries = <512>, keys = <512>, block = 64>}
      : (!q, !k, !k, tensor<i64>) -> (!q, !rows, !rows)
  mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index):
    %keep = arith.cmpi sge, %i, %j : index
    lap.yield %keep : i1
  }
  return %o : !q
}

// -----

// A bias by the key can leave far tiles with no weight. Each op learns that from
// the maxima of those before it.
// CHECK-LABEL: func @outweighed(
// CHECK: %{{.*}}, %[[FIRST:.*]], %{{.*}} = lap.attention
// CHECK-NOT: arith.cmpf
// CHECK: %{{.*}}, %[[SECOND:.*]], %{{.*}} = lap.attention {{.*}} captures(%[[FIRST]])
// CHECK: arith.cmpf olt
// CHECK: lap.attention {{.*}} captures(%[[FIRST]], %[[SECOND]])
// CHECK: %[[IS_LOW:.*]] = arith.cmpf olt, %[[SCORE:[^,]*]],
// CHECK: arith.select %[[IS_LOW]], %{{.*}}, %[[SCORE]]
!x = tensor<1x1x256x8xf32>
!rows = tensor<1x1x256xf32>
func.func @outweighed(%x: !x) -> !x
    attributes {lap.groups = [#lap.group<"c", size = <2>, rank = <1>>]} {
  %o, %m, %l = lap.attention %x, %x, %x scale 1.0
      {lap.tokens = #lap.tokens<"c", queries = <512>, keys = <512>, block = 64>}
      : (!x, !x, !x) -> (!x, !rows, !rows)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
    %key = arith.index_cast %j : index to i32
    %bias = arith.sitofp %key : i32 to f32
    %sum = arith.addf %s, %bias : f32
    lap.yield %sum : f32
  }
  return %o : !x
}

// -----

// Both gradients are ready at once. The small one fits only the gap beside
// the other ranks' keys. The large one would delay their gradients, so it leaves last.
// ORDER-LABEL: func @backward(
// ORDER: label = "keys"
// ORDER: label = "values"
// ORDER-NOT: lap.all_reduce_start
// ORDER: lap.attention_backward
// ORDER-NOT: lap.all_reduce_start
// ORDER: lap.wait
// ORDER: lap.wait
// ORDER: lap.all_reduce_start {{.*}}["small"]
// ORDER: lap.attention_backward {{.*}}tensor<1x1x4096x64xf32>
// ORDER: label = "gradients of keys"
// ORDER: label = "gradients of values"
// ORDER-NOT: lap.all_reduce_start
// ORDER: lap.attention_backward
// ORDER-NOT: lap.all_reduce_start
// ORDER: lap.wait
// ORDER: lap.all_reduce_start {{.*}}["large"]
!x = tensor<1x1x2048x64xf32>
!rows = tensor<1x1x2048xf32>
func.func @backward(%x: !x, %rows: !rows)
    -> (!x, !x, !x, tensor<8000000xf32> {lap.gradient = #lap.gradient<"small">},
        tensor<100000000xf32> {lap.gradient = #lap.gradient<"large">})
    attributes {lap.groups = [#lap.group<"c", size = <2>, rank = <0>>]} {
  %small, %large = lap.call 0 "gradients"() {lap.cost = 0.0} : () -> (tensor<8000000xf32>, tensor<100000000xf32>)
  %dq, %dk, %dv = lap.attention_backward %x, %x, %x forward(%x, %rows, %rows) grad(%x) scale 1.0
      {lap.tokens = #lap.tokens<"c", queries = <4096>, keys = <4096>, block = 64>}
      : (!x, !x, !x, !x, !rows, !rows, !x) -> (!x, !x, !x)
  return %dq, %dk, %dv, %small, %large : !x, !x, !x, tensor<8000000xf32>, tensor<100000000xf32>
}

// -----

// A gradient that takes long hides the fetch, so both own ranges can hide the
// return. The next layer's fetch stays behind that.
// ORDER-LABEL: func @two_layers(
// ORDER: label = "values"
// ORDER: lap.call 0 "slow"
// ORDER-NOT: lap.attention_backward
// ORDER: lap.wait
// ORDER: lap.attention_backward {{.*}}tensor<1x1x512x8xf32>
// ORDER: label = "gradients of values"
// ORDER-COUNT-2: lap.attention_backward
// ORDER: lap.wait
// ORDER: label = "keys"
!x = tensor<1x1x256x8xf32>
!rows = tensor<1x1x256xf32>
func.func @two_layers(%x: !x, %y: !x, %rows: !rows) -> (!x, !x, !x, !x, !x)
    attributes {lap.groups = [#lap.group<"c", size = <2>, rank = <0>>]} {
  %g = lap.call 0 "slow"(%x) {lap.cost = 1.0, pure} : (!x) -> !x
  %first:3 = lap.attention_backward %x, %x, %x forward(%x, %rows, %rows) grad(%g) scale 1.0
      {lap.tokens = #lap.tokens<"c", queries = <512>, keys = <512>, block = 64>}
      : (!x, !x, !x, !x, !rows, !rows, !x) -> (!x, !x, !x)
  %second:3 = lap.attention_backward %y, %y, %y forward(%y, %rows, %rows) grad(%first#1) scale 1.0
      {lap.tokens = #lap.tokens<"c", queries = <512>, keys = <512>, block = 64>}
      : (!x, !x, !x, !x, !rows, !rows, !x) -> (!x, !x, !x)
  return %first#0, %first#2, %second#0, %second#1, %second#2 : !x, !x, !x, !x, !x
}

// -----

!x = tensor<1x1x64x8xf32>
!rows = tensor<1x1x64xf32>
func.func @no_group(%x: !x) -> !x {
  // expected-error @below {{which lap.groups must list with a constant size}}
  %o, %m, %l = lap.attention %x, %x, %x scale 1.0 {lap.tokens = #lap.tokens<"c", queries = <128>>}
      : (!x, !x, !x) -> (!x, !rows, !rows)
  return %o : !x
}
