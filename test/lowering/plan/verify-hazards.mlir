// RUN: shiplap-opt %s -split-input-file -plan-verify-hazards -verify-diagnostics

func.func @another_slot_of_the_bucket_is_free() {
  %b = plan.buffer output <16> : <f32>
  %first = plan.view %b at <0> sizes <8> strides <1> : <f32>
  %second = plan.view %b at <8> sizes <8> strides <1> : <f32>
  %t = plan.start all_reduce "bucket" reads %first writes %first on "data"
  plan.call 0 "f" reads() writes(%second)
  plan.wait %t
  plan.call 0 "f" reads(%first) writes(%second)
  return
}

// -----

func.func @early_read() {
  %b = plan.buffer output <16> : <f32>
  %first = plan.view %b at <0> sizes <8> strides <1> : <f32>
  %across = plan.view %b at <7> sizes <2> strides <1> : <f32>
  // expected-note @+1 {{started here}}
  %t = plan.start all_reduce "bucket" reads %first writes %first on "data"
  // expected-error @+1 {{races with the collective 'bucket'}}
  plan.call 0 "f" reads(%across) writes()
  plan.wait %t
  return
}

// -----

func.func @write_during_send() {
  %b = plan.buffer temporary <8> : <f32>
  %v = plan.view %b at <0> sizes <8> strides <1> : <f32>
  // expected-note @+1 {{started here}}
  %t = plan.start send "out" reads %v on "stages"
  plan.call 0 "f" reads(%v) writes()
  // expected-error @+1 {{races with the collective 'out'}}
  plan.call 0 "f" reads() writes(%v)
  plan.wait %t
  return
}

// -----

func.func @write_to_input() {
  %b = plan.buffer input <8> : <f32>
  %v = plan.view %b at <0> sizes <8> strides <1> : <f32>
  // expected-error @+1 {{writes to an input}}
  plan.call 0 "f" reads() writes(%v)
  return
}

// -----

func.func @apart_only_at_the_typical_size() attributes {lap.symbols = array<i64: 4>} {
  %b = plan.buffer output <s0 + 16> : <f32>
  %first = plan.view %b at <0> sizes <s0> strides <1> : <f32>
  %second = plan.view %b at <8> sizes <8> strides <1> : <f32>
  // expected-note @+1 {{started here}}
  %t = plan.start all_reduce "bucket" reads %first writes %first on "data"
  // expected-error @+1 {{races with the collective 'bucket'}}
  plan.zero %second
  plan.wait %t
  return
}

// -----

func.func @apart_at_every_size_that_is_allowed() attributes {lap.symbols = array<i64: 4>} {
  plan.require <8 - s0> "too long"
  %b = plan.buffer output <2 * s0 + 16> : <f32>
  %first = plan.view %b at <0> sizes <s0> strides <1> : <f32>
  %second = plan.view %b at <8> sizes <8> strides <1> : <f32>
  %third = plan.view %b at <s0 + 16> sizes <s0> strides <1> : <f32>
  %t = plan.start all_reduce "bucket" reads %first writes %first on "data"
  plan.zero %second
  plan.zero %third
  plan.wait %t
  return
}
