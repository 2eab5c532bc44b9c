// RUN: shiplap-opt %s -split-input-file -lap-verify-input -verify-diagnostics | FileCheck %s

// CHECK: lap.gradient = #lap.gradient<"a">
// CHECK-SAME: lap.gradient = #lap.gradient<"b", sum>
// CHECK-SAME: lap.groups = [#lap.group<"model", size = <2>, rank = <s0>, link = <latency = 0.000000e+00 : f64>>]
// CHECK-SAME: lap.link = #lap.link<bandwidth = 1.000000e+09 : f64>
// CHECK-SAME: lap.machine = #lap.machine<launch = 0.000000e+00 : f64>
// CHECK-SAME: lap.messages = #lap.messages<{{\[\[}}"a"], ["b"]]>
// CHECK-SAME: lap.requires = [#lap.requirement<<s0 - 2>, "two rows">]
// CHECK-SAME: lap.target = #lap.target<"sm_90a">
func.func @every_setting(%g: tensor<4xf32>)
    -> (tensor<4xf32> {lap.gradient = #lap.gradient<"a", mean>},
        tensor<4xf32> {lap.gradient = #lap.gradient<"b", sum>})
    attributes {lap.symbols = array<i64: 4>, lap.target = #lap.target<"sm_90a">,
                lap.link = #lap.link<bandwidth = 1.0e9>, lap.machine = #lap.machine<launch = 0.0>,
                lap.buckets = #lap.buckets<[["a"], ["b"]]>,
                lap.groups = [#lap.group<"model", size = <2>, rank = <s0>, link = <latency = 0.0>>],
                lap.requires = [#lap.requirement<<s0 - 2>, "two rows">]} {
  return %g, %g : tensor<4xf32>, tensor<4xf32>
}

// -----

// expected-error @below {{result 0: unknown attribute 'lap.gradeint'; the nearest is 'lap.gradient'}}
func.func @misspelt_on_a_result(%g: tensor<4xf32>) -> (tensor<4xf32> {lap.gradeint = "a"}) {
  return %g : tensor<4xf32>
}

// -----

func.func @misspelt_on_an_argument(
    // expected-error @below {{argument 0: unknown attribute 'lap.donate'}}
    %g: tensor<4xf32> {lap.donate}) {
  return
}

// -----

// expected-error @below {{unknown attribute 'lap.bucketcap'; the nearest is 'lap.bucket_cap'}}
func.func @misspelt_on_a_function() attributes {lap.bucketcap = 1} { return }

// -----

func.func @misspelt_on_an_op() {
  // expected-error @below {{unknown attribute 'lap.costs'}}
  %0 = arith.constant {lap.costs = 1.0} 1.0 : f32
  return
}

// -----

// expected-error @below {{lap.gradient belongs on a result}}
func.func @misplaced(%g: tensor<4xf32> {lap.gradient = "a"}) { return }

// -----

// expected-error @below {{lap.link belongs on a function}}
module attributes {lap.link = #lap.link<>} {}

// -----

// expected-error @below {{lap.target must be #lap.target<...>}}
func.func @target_kind() attributes {lap.target = "sm_80"} { return }

// -----

// expected-error @below {{unknown target 'sm_70'}}
func.func @target_name() attributes {lap.target = #lap.target<"sm_70">} { return }

// -----

// expected-error @below {{'bandwidth' of lap.link must be a positive float}}
func.func @link_value() attributes {lap.link = #lap.link<bandwidth = 0.0>} { return }

// -----

// expected-error @below {{a gradient's reduction is a mean or a sum}}
func.func private @reduction() -> (tensor<4xf32> {lap.gradient = #lap.gradient<"a", max>})

// -----

func.func @one_name_twice(%a: tensor<4xf32> {lap.name = "x"},
    // expected-error @below {{two arguments have the name "x"}}
    %b: tensor<4xf32> {lap.name = "x"}) {
  return
}

// -----

// expected-error @below {{argument 0 is a shared buffer, so it has no offset}}
func.func @storage_offset(%a: tensor<4xf32> {lap.storage = array<i64: 0, 4>}) { return }
