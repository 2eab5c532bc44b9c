// RUN: shiplap-opt %s --split-input-file --verify-diagnostics -lap-split-sequence | FileCheck %s

// Rank 1 of 2 has the middle 256 tokens. The projection is computed for those
// alone, and the sum over the tokens gets an all-reduce.
// CHECK-LABEL: func @sum(
// CHECK-SAME: tensor<512x8xf32>
// CHECK-NOT: lap.context
// CHECK: lap.slice %arg0 dim 0 from <128> step 1 {{.*}} -> tensor<128x8xf32>
// CHECK: lap.slice %arg0 dim 0 from <256> step 1 {{.*}} -> tensor<128x8xf32>
// CHECK: lap.matmul {{.*}} -> tensor<256x8xf32>
// CHECK: lap.attention
// CHECK-SAME: #lap.tokens<"c", queries = <512>, keys = <512>, block = 64>
// CHECK-SAME: (tensor<1x1x256x8xf32>, tensor<1x1x256x8xf32>, tensor<1x1x256x8xf32>)
// CHECK: %[[TERM:.*]] = lap.matmul
// CHECK: lap.all_reduce_start sum %[[TERM]] on "c"
!heads = tensor<1x1x512x8xf32>
!rows = tensor<1x1x512xf32>
func.func @sum(%x: tensor<512x8xf32>, %w: tensor<8x8xf32>) -> tensor<8x8xf32>
    attributes {lap.context = "c", lap.groups = [#lap.group<"c", size = <2>, rank = <1>>]} {
  %y = lap.matmul %x, %w : (tensor<512x8xf32>, tensor<8x8xf32>) -> tensor<512x8xf32>
  %q = lap.reshape %y : tensor<512x8xf32> -> !heads
  %o, %m, %l = lap.attention %q, %q, %q scale 1.0 : (!heads, !heads, !heads) -> (!heads, !rows, !rows)
  %z = lap.reshape %o : !heads -> tensor<512x8xf32>
  %t = lap.permute %x [1, 0] : tensor<512x8xf32> -> tensor<8x512xf32>
  %s = lap.matmul %t, %z : (tensor<8x512xf32>, tensor<512x8xf32>) -> tensor<8x8xf32>
  return %s : tensor<8x8xf32>
}

// -----

// A gradient's own all-reduce adds the terms up, and divides by the groups. Keys
// that no rank shares stay whole, and the seed is the first rank's.
// CHECK-LABEL: func @gradient(
// CHECK: lap.broadcast_start %arg2 from 0 on "c"
// CHECK: #lap.tokens<"c", queries = <512>, block = 64>
// CHECK-NOT: on "c"
// CHECK: %[[MEAN:.*]] = lap.scaled_sum {{.*}} over <3>
// CHECK: lap.all_reduce_start sum %[[MEAN]] on "shiplap.data"
// CHECK-NOT: on "c"
!heads = tensor<1x1x512x8xf32>
!keys = tensor<1x1x77x8xf32>
!rows = tensor<1x1x512xf32>
!w = tensor<8x8xf32>
func.func @gradient(%q: !heads, %k: !keys, %seed: tensor<i64> {lap.drawn}) -> !w
    attributes {lap.context = "c", lap.groups = [#lap.group<"c", size = <2>, rank = <0>>]} {
  %o, %m, %l = lap.attention %q, %k, %k scale 1.0 dropout 0.5 seed %seed
      : (!heads, !keys, !keys, tensor<i64>) -> (!heads, !rows, !rows)
  %z = lap.reshape %o : !heads -> tensor<512x8xf32>
  %t = lap.permute %z [1, 0] : tensor<512x8xf32> -> tensor<8x512xf32>
  %g = lap.matmul %t, %z : (tensor<8x512xf32>, tensor<512x8xf32>) -> !w
  %mean = lap.scaled_sum %g over <6> : (!w) -> !w
  %f = lap.all_reduce_start sum %mean on "shiplap.data" {lap.parameters = ["w"]} : (!w) -> !lap.future<!w>
  %all = lap.wait %f : !lap.future<!w>
  return %all : !w
}

// -----

// CHECK-LABEL: func @mixes(
// CHECK: lap.all_to_all_start {{.*}} output_splits = #lap.sizes<172, 128>
// CHECK: lap.scan sum {{.*}} : tensor<1x1x300x8xf32>
!heads = tensor<1x1x300x8xf32>
!rows = tensor<1x1x300xf32>
func.func @mixes(%q: !heads) -> !heads
    attributes {lap.context = "c", lap.groups = [#lap.group<"c", size = <2>, rank = <0>>]} {
  %o, %m, %l = lap.attention %q, %q, %q scale 1.0 : (!heads, !heads, !heads) -> (!heads, !rows, !rows)
  // expected-warning @below {{mixes tokens}}
  %s = lap.scan sum %o dim 2 : !heads -> !heads
  return %s : !heads
}

// -----

// The mask is computed from the documents where it is read.
// CHECK-LABEL: func @dense_mask(
// CHECK-NOT: xi1>
// CHECK: lap.attention {{.*}} captures(%arg1)
// CHECK-NOT: xi1>
!heads = tensor<1x1x512x8xf32>
!rows = tensor<1x1x512xf32>
!mask = tensor<512x512xi1>
func.func @dense_mask(%q: !heads, %documents: tensor<512xi32>) -> !heads
    attributes {lap.context = "c", lap.groups = [#lap.group<"c", size = <2>, rank = <0>>]} {
  %empty = tensor.empty() : !mask
  %same = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%documents, %documents : tensor<512xi32>, tensor<512xi32>) outs(%empty : !mask) {
  ^bb0(%a: i32, %b: i32, %out: i1):
    %equal = arith.cmpi eq, %a, %b : i32
    linalg.yield %equal : i1
  } -> !mask
  %o, %m, %l = lap.attention %q, %q, %q scale 1.0 captures(%same)
      : (!heads, !heads, !heads, !mask) -> (!heads, !rows, !rows)
  mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index, %table: !mask):
    %keep = tensor.extract %table[%i, %j] : !mask
    lap.yield %keep : i1
  }
  return %o : !heads
}

// -----

// expected-error @below {{which lap.groups must list with a constant size}}
func.func @no_group(%x: tensor<4xf32>) -> tensor<4xf32> attributes {lap.context = "c"} {
  return %x : tensor<4xf32>
}

// -----

// CHECK-LABEL: func @plans(
// CHECK-SAME: %arg0: tensor<1x1x4x4xi8>) -> tensor<2xi64>
// CHECK-SAME: lap.stage = {arguments = array<i64: 1>, block = 128 : i64}
// CHECK-NOT: lap.attention
!heads = tensor<1x1x512x8xf32>
!rows = tensor<1x1x512xf32>
func.func @plans(%q: !heads, %map: tensor<1x1x4x4xi8>) -> !heads
    attributes {lap.context = "c", lap.balance = 0, lap.groups = [#lap.group<"c", size = <2>, rank = <0>>]} {
  %o, %m, %l = lap.attention %q, %q, %q scale 1.0 blocks %map of [128, 128]
      : (!heads, !heads, !heads, tensor<1x1x4x4xi8>) -> (!heads, !rows, !rows)
  return %o : !heads
}

// -----

// CHECK-LABEL: func @follows(
// CHECK-SAME: lap.stage = {shifts = 2 : i64}, lap.symbols = array<i64: 0, 0>
// CHECK: #lap.tokens<"c", queries = <512>, keys = <512>, block = 128, shifts = <s0 - s1>>
!heads = tensor<1x1x512x8xf32>
!rows = tensor<1x1x512xf32>
func.func @follows(%q: !heads) -> !heads
    attributes {lap.context = "c", lap.balance = 128, lap.groups = [#lap.group<"c", size = <2>, rank = <0>>]} {
  %o, %m, %l = lap.attention %q, %q, %q scale 1.0 : (!heads, !heads, !heads) -> (!heads, !rows, !rows)
  return %o : !heads
}
