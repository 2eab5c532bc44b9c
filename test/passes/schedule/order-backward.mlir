// RUN: shiplap-opt %s -lap-insert-gradient-sync -lap-order-backward | FileCheck %s

!act = tensor<1024x64xf32>
!w = tensor<64x64xf32>
!big = tensor<65536x64xf32>

// Written with the weight gradients last, as a naive backward would be.
// CHECK-LABEL: @weights_early
// CHECK-NEXT: "wgrad3"
// CHECK-NEXT: label = "w3"
// CHECK-NEXT: "dgrad3"
// CHECK-NEXT: "recompute"
// CHECK-NEXT: "wgrad2"
// CHECK-NEXT: label = "w2"
// CHECK-NEXT: "dgrad2"
// CHECK-NEXT: "wgrad1"
// CHECK-NEXT: label = "w1"
// CHECK-NEXT: "dgrad1"
// CHECK-COUNT-3: lap.wait
func.func @weights_early(%dy: !act, %x: !act) -> (!act, !w {lap.gradient = "w1"}, !w {lap.gradient = "w2"}, !w {lap.gradient = "w3"}) {
  // It needs nothing from the chain, so it waits until it is wanted.
  %h = lap.call 0 "recompute"(%x) {pure} : (!act) -> !act
  %d2 = lap.call 0 "dgrad3"(%dy) {pure} : (!act) -> !act
  %d1 = lap.call 0 "dgrad2"(%d2) {pure} : (!act) -> !act
  %dx = lap.call 0 "dgrad1"(%d1) {pure} : (!act) -> !act
  %w1 = lap.call 0 "wgrad1"(%d1, %x) {pure} : (!act, !act) -> !w
  %w2 = lap.call 0 "wgrad2"(%d2, %h) {pure} : (!act, !act) -> !w
  %w3 = lap.call 0 "wgrad3"(%dy, %x) {pure} : (!act, !act) -> !w
  return %dx, %w1, %w2, %w3 : !act, !w, !w, !w
}

// A partial result moves early only if it is smaller than what it frees.
// CHECK-LABEL: @memory
// CHECK-NEXT: "first"
// CHECK-NEXT: "shrinks"
// CHECK-NEXT: "second"
// CHECK-NEXT: "grows"
// CHECK-NEXT: "sum"
func.func @memory(%dy: !act) -> (!act, !w {lap.gradient = "tied"}) {
  %d2 = lap.call 0 "first"(%dy) {pure} : (!act) -> !act
  %large = lap.call 0 "grows"(%d2) {pure} : (!act) -> !big
  %d1 = lap.call 0 "second"(%d2) {pure} : (!act) -> !act
  %small = lap.call 0 "shrinks"(%d2) {pure} : (!act) -> !w
  %w = lap.call 0 "sum"(%large, %small, %d1) {pure} : (!big, !w, !act) -> !w
  return %d1, %w : !act, !w
}

// The embedding takes 17 ms to send, and the chain has ended by then. One weight
// gradient is enough to hide it.
// CHECK-LABEL: @held_back
// CHECK: "wgrad2"
// CHECK: "embedding"
// CHECK-NEXT: label = "embedding"
// CHECK-NEXT: "wgrad1"
func.func @held_back(%dy: !act, %saved: !big) -> (!big {lap.gradient = "embedding"}, !w {lap.gradient = "w1"}, !w {lap.gradient = "w2"}) {
  %d2 = lap.call 0 "dgrad3"(%dy) {pure} : (!act) -> !act
  %w2 = lap.call 0 "wgrad2"(%d2) {pure, lap.cost = 0.02} : (!act) -> !w
  %d1 = lap.call 0 "dgrad2"(%d2) {pure} : (!act) -> !act
  %w1 = lap.call 0 "wgrad1"(%d1) {pure, lap.cost = 0.02} : (!act) -> !w
  %d0 = lap.call 0 "dgrad1"(%d1) : (!act) -> !act
  %e = lap.call 0 "embedding"(%d0) {pure, lap.cost = 0.0} : (!act) -> !big
  return %e, %w1, %w2 : !big, !w, !w
}

// The same, but holding back would keep too much alive.
// CHECK-LABEL: @no_room_to_hold_back
// CHECK: "wgrad1"
// CHECK: "embedding"
func.func @no_room_to_hold_back(%dy: !act) -> (!big {lap.gradient = "embedding"}, !w {lap.gradient = "w1"}) {
  %d1 = lap.call 0 "dgrad2"(%dy) {pure} : (!act) -> !act
  %w1 = lap.call 0 "wgrad1"(%d1) {pure, lap.cost = 0.02} : (!act) -> !w
  %d0 = lap.call 0 "dgrad1"(%d1) : (!act) -> !act
  %e = lap.call 0 "embedding"(%d0) {pure, lap.cost = 0.0} : (!act) -> !big
  return %e, %w1 : !big, !w
}

// CHECK-LABEL: @beside_tensor_parallel
// CHECK-NEXT: "dgrad"
// CHECK-NEXT: on "model"
// CHECK-NEXT: "wgrad"
// CHECK-NEXT: on "shiplap.data"
func.func @beside_tensor_parallel(%dy: !act) -> (!act, !w {lap.gradient = "w"}) {
  %w = lap.call 0 "wgrad"(%dy) {pure} : (!act) -> !w
  %part = lap.call 0 "dgrad"(%dy) {pure} : (!act) -> !act
  %f = lap.all_reduce_start sum %part on "model" : (!act) -> !lap.future<!act>
  %dx = lap.wait %f : !lap.future<!act>
  return %dx, %w : !act, !w
}

// CHECK-LABEL: @recomputation_stays_out_of_the_forward_pass
// CHECK: "loss"
// CHECK: "recompute"
// CHECK-NEXT: "wgrad"
func.func @recomputation_stays_out_of_the_forward_pass(%x: !act) -> (!act, !w {lap.gradient = "w"}) {
  %h = lap.call 0 "layer"(%x) {pure} : (!act) -> !act
  %dy = lap.call 0 "loss"(%h) {pure} : (!act) -> !act
  %kept = lap.saved %h : !act
  %g = lap.call 0 "recompute"(%kept) {pure} : (!act) -> !act
  %w = lap.call 0 "wgrad"(%dy, %g) {pure} : (!act, !act) -> !w
  return %dy, %w : !act, !w
}
