// RUN: shiplap-opt %s -lap-insert-gradient-sync -lap-plan-buckets -split-input-file -verify-diagnostics

// expected-error @below {{lap.link must be #lap.link<...>}}
func.func @link_kind() attributes {lap.link = 3} { return }

// -----

// expected-error @below {{lap.link has no entry 'speed'}}
func.func @link_entry() attributes {lap.link = {speed = 1.0}} { return }

// -----

// expected-error @below {{'flops' of lap.machine must be a positive float}}
func.func @machine_value() attributes {lap.machine = {flops = 0.0}} { return }

// -----

// expected-error @below {{lap.bucket_cap must be a positive integer}}
func.func @cap() attributes {lap.bucket_cap = -1} { return }

// -----

// expected-error @below {{lap.buckets must be a list of lists of names}}
func.func @plan_kind() attributes {lap.buckets = ["a"]} { return }

// -----

// expected-error @below {{lap.messages repeats "a", so each of its pieces needs a bucket of its own}}
func.func @plan_repeats() attributes {lap.buckets = [["a"], ["a", "b"]]} { return }

// -----

// expected-error @below {{lap.messages has no place for "a"}}
func.func @plan_lacks(%g: tensor<4xf32>) -> (tensor<4xf32> {lap.gradient = "a"}) attributes {lap.buckets = [["b"]]} {
  return %g : tensor<4xf32>
}

// -----

// expected-error @below {{lap.messages wants "a" in 2 pieces}}
func.func @plan_unsplit(%g: tensor<4xf32>) -> (tensor<4xf32> {lap.gradient = "a"}) attributes {lap.buckets = [["a"], ["a"]]} {
  return %g : tensor<4xf32>
}

// -----

// expected-error @below {{in one bucket, but their element types differ}}
func.func @plan_mixes(%a: tensor<4xf32>, %b: tensor<4xf16>) -> (tensor<4xf32> {lap.gradient = "a"}, tensor<4xf16> {lap.gradient = "b"}) attributes {lap.buckets = [["a", "b"]]} {
  return %a, %b : tensor<4xf32>, tensor<4xf16>
}

// -----

!v = tensor<4xf32>
func.func @names(%g: !v) -> !v {
  // expected-error @below {{needs a name in lap.parameters for each operand}}
  %f = lap.all_reduce_start mean %g on "shiplap.data" {lap.parameters = []} : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  return %r : !v
}

// -----

!v = tensor<4xf32>
func.func @group(%g: !v) -> !v {
  // expected-error @below {{carries gradients, so it must be a mean on "shiplap.data"}}
  %f = lap.all_reduce_start sum %g on "model" {lap.parameters = ["a"]} : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  return %r : !v
}

// -----

!v = tensor<4xf32>
func.func @early_read(%g: !v) -> (!v {lap.gradient = "b"}) {
  %f = lap.all_reduce_start mean %g on "shiplap.data" {lap.parameters = ["a"]} : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  // expected-error @below {{reads a reduced gradient before the last gradient is computed}}
  %b = lap.call 0 "next"(%r) {pure} : (!v) -> !v
  return %b : !v
}
