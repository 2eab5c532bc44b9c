// RUN: shiplap-opt %s -lap-simplify-attention -lap-insert-gradient-sync -lap-plan-buckets -lap-mark-overlap | FileCheck %s

// Each gradient is 1024 bytes, and takes a second to compute.
!v = tensor<256xf32>

// CHECK-LABEL: @low_latency
// CHECK-SAME: lap.modelled = {compute = 3000000000 : i64, finish = 4000000000 : i64}
// CHECK: lap.parameters = ["a"]
// CHECK: lap.parameters = ["b"]
// CHECK: lap.parameters = ["c"]
func.func @low_latency(%dy: !v) -> (!v {lap.gradient = "a"}, !v {lap.gradient = "b"}, !v {lap.gradient = "c"})
    attributes {lap.link = {latency = 0.0, bandwidth = 1024.0}} {
  %a = lap.call 0 "a"(%dy) {pure, lap.cost = 1.0} : (!v) -> !v
  %b = lap.call 0 "b"(%a) {pure, lap.cost = 1.0} : (!v) -> !v
  %c = lap.call 0 "c"(%b) {pure, lap.cost = 1.0} : (!v) -> !v
  return %a, %b, %c : !v, !v, !v
}

// CHECK-LABEL: @high_latency
// CHECK: lap.call 0 "c"
// CHECK-NEXT: %[[F:.*]] = lap.all_reduce_start {{.*}} {label = "a and 2 more", lap.parameters = ["a", "b", "c"]
// CHECK-NEXT: %[[R:.*]]:3 = lap.wait %[[F]]
// CHECK-NEXT: return %[[R]]#0, %[[R]]#1, %[[R]]#2
func.func @high_latency(%dy: !v) -> (!v {lap.gradient = "a"}, !v {lap.gradient = "b"}, !v {lap.gradient = "c"})
    attributes {lap.link = {latency = 5.0, bandwidth = 1024.0}} {
  %a = lap.call 0 "a"(%dy) {pure, lap.cost = 1.0} : (!v) -> !v
  %b = lap.call 0 "b"(%a) {pure, lap.cost = 1.0} : (!v) -> !v
  %c = lap.call 0 "c"(%b) {pure, lap.cost = 1.0} : (!v) -> !v
  return %a, %b, %c : !v, !v, !v
}

// Only the last bucket is exposed, so it should be small.
// CHECK-LABEL: @fast_link
// CHECK: lap.parameters = ["a", "b"]
// CHECK: lap.parameters = ["c"]
func.func @fast_link(%dy: !v) -> (!v {lap.gradient = "a"}, !v {lap.gradient = "b"}, !v {lap.gradient = "c"})
    attributes {lap.link = {latency = 0.01, bandwidth = 1.0e5}} {
  %a = lap.call 0 "a"(%dy) {pure, lap.cost = 1.0} : (!v) -> !v
  %b = lap.call 0 "b"(%a) {pure, lap.cost = 1.0} : (!v) -> !v
  %c = lap.call 0 "c"(%b) {pure, lap.cost = 1.0} : (!v) -> !v
  return %a, %b, %c : !v, !v, !v
}

// CHECK-LABEL: @capped
// CHECK: lap.parameters = ["a"]
// CHECK: lap.parameters = ["b", "c"]
func.func @capped(%dy: !v) -> (!v {lap.gradient = "a"}, !v {lap.gradient = "b"}, !v {lap.gradient = "c"})
    attributes {lap.link = {latency = 5.0, bandwidth = 1024.0}, lap.bucket_cap = 2048} {
  %a = lap.call 0 "a"(%dy) {pure, lap.cost = 1.0} : (!v) -> !v
  %b = lap.call 0 "b"(%a) {pure, lap.cost = 1.0} : (!v) -> !v
  %c = lap.call 0 "c"(%b) {pure, lap.cost = 1.0} : (!v) -> !v
  return %a, %b, %c : !v, !v, !v
}

// The plan's order holds, though b is ready before the first bucket is.
// CHECK-LABEL: @fixed
// CHECK: lap.call 0 "c"
// CHECK-NEXT: lap.parameters = ["c", "a"]
// CHECK-NEXT: lap.parameters = ["b"]
// CHECK-NEXT: %[[CA:.*]]:2 = lap.wait
// CHECK-NEXT: %[[B:.*]] = lap.wait
// CHECK-NEXT: return %[[CA]]#1, %[[B]], %[[CA]]#0
func.func @fixed(%dy: !v) -> (!v {lap.gradient = "a"}, !v {lap.gradient = "b"}, !v {lap.gradient = "c"})
    attributes {lap.buckets = [["c", "elsewhere", "a"], ["absent"], ["b"]]} {
  %a = lap.call 0 "a"(%dy) {pure, lap.cost = 1.0} : (!v) -> !v
  %b = lap.call 0 "b"(%a) {pure, lap.cost = 1.0} : (!v) -> !v
  %c = lap.call 0 "c"(%b) {pure, lap.cost = 1.0} : (!v) -> !v
  return %a, %b, %c : !v, !v, !v
}

// CHECK-LABEL: @element_types
// CHECK: lap.parameters = ["half"]
// CHECK: lap.parameters = ["a", "b"]
func.func @element_types(%dy: !v) -> (!v {lap.gradient = "a"}, tensor<4xbf16> {lap.gradient = "half"}, !v {lap.gradient = "b"})
    attributes {lap.link = {latency = 5.0}} {
  %a = lap.call 0 "a"(%dy) {pure} : (!v) -> !v
  %half = lap.call 0 "half"(%a) {pure} : (!v) -> tensor<4xbf16>
  %b = lap.call 0 "b"(%a) {pure} : (!v) -> !v
  return %a, %half, %b : !v, tensor<4xbf16>, !v
}

!qkv = tensor<1x1x256x60xf32>
!rows = tensor<1x1x256xf32>

// 256 x 256 scores, five products of width 60, at 0.85 GFLOP/s.
// CHECK-LABEL: @full_attention
// CHECK-SAME: compute = 4626070{{.}} :
func.func @full_attention(%q: !qkv, %rows: !rows, %a: !v) -> (!v {lap.gradient = "a"}, !qkv {lap.gradient = "q"})
    attributes {lap.machine = {flops = 1.0e9, launch = 0.0}} {
  %dq, %dk, %dv = lap.attention_backward %q, %q, %q forward(%q, %rows, %rows) grad(%q) scale 1.0
      : (!qkv, !qkv, !qkv, !qkv, !rows, !rows, !qkv) -> (!qkv, !qkv, !qkv)
  return %a, %dq : !v, !qkv
}

// Each pair's tanh and sum cost 37 additions. The query's own tanh is free.
// CHECK-LABEL: @score_function
// CHECK-SAME: compute = 511103{{..}} :
func.func @score_function(%q: !qkv, %rows: !rows, %a: !v) -> (!v {lap.gradient = "a"}, !qkv {lap.gradient = "q"})
    attributes {lap.machine = {flops = 1.0e9, launch = 0.0}} {
  %dq, %dk, %dv = lap.attention_backward %q, %q, %q forward(%q, %rows, %rows) grad(%q) scale 1.0
      : (!qkv, !qkv, !qkv, !qkv, !rows, !rows, !qkv) -> (!qkv, !qkv, !qkv)
  score {
  ^bb0(%s: f32, %b: index, %h: index, %i: index, %j: index):
    %whole = arith.index_cast %i : index to i32
    %row = arith.sitofp %whole : i32 to f32
    %bias = math.tanh %row : f32
    %capped = math.tanh %s : f32
    %new = arith.addf %capped, %bias : f32
    lap.yield %new : f32
  }
  return %a, %dq : !v, !qkv
}

// The mask leaves 10 of the 16 tiles.
// CHECK-LABEL: @causal_attention
// CHECK-SAME: compute = 2891294{{.}} :
func.func @causal_attention(%q: !qkv, %rows: !rows, %a: !v) -> (!v {lap.gradient = "a"}, !qkv {lap.gradient = "q"})
    attributes {lap.machine = {flops = 1.0e9, launch = 0.0}} {
  %dq, %dk, %dv = lap.attention_backward %q, %q, %q forward(%q, %rows, %rows) grad(%q) scale 1.0
      : (!qkv, !qkv, !qkv, !qkv, !rows, !rows, !qkv) -> (!qkv, !qkv, !qkv)
  mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index):
    %keep = arith.cmpi sge, %i, %j : index
    lap.yield %keep : i1
  }
  return %a, %dq : !v, !qkv
}
