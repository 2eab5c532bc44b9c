// RUN: shiplap-opt %s -split-input-file -verify-diagnostics

func.func @unsized_operand(%x: tensor<?xf32>) {
  // expected-error @+1 {{with a #lap.sizes entry for each '?'}}
  %0 = lap.reshape %x : tensor<?xf32> -> tensor<2xf32>
  return
}

// -----

func.func @permute_repeats_a_dimension(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{order must name each of the 2 dimensions once}}
  %0 = lap.permute %x [0, 0] : tensor<2x3xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @permute_result_shape(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{result should have shape [3, 2], but has [2, 3]}}
  %0 = lap.permute %x [1, 0] : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @reshape_changes_count(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{changes the number of elements from 6 to s0}}
  %0 = lap.reshape %x : tensor<2x3xf32> -> tensor<?xf32, #lap.sizes<s0>>
  return
}

// -----

func.func @broadcast_of_a_size_above_one(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{cannot broadcast [2, 3] to [4, 3]}}
  %0 = lap.broadcast %x : tensor<2x3xf32> -> tensor<4x3xf32>
  return
}

// -----

func.func @slice_dimension(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{dimension 2 is out of range for rank 2}}
  %0 = lap.slice %x dim 2 from <0> step 1 : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @slice_step(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{step must be positive, but is 0}}
  %0 = lap.slice %x dim 1 from <0> step 0 : tensor<2x3xf32> -> tensor<2x3xf32>
  return
}

// -----

func.func @slice_past_the_end(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{takes positions 1 to 3 of a dimension of size 3}}
  %0 = lap.slice %x dim 1 from <1> step 2 : tensor<2x3xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @slice_before_the_start(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{takes positions -1 to 0}}
  %0 = lap.slice %x dim 1 from <-1> step 1 : tensor<2x3xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @concat_other_sizes(%x: tensor<2x3xf32>, %y: tensor<2x4xf32>) {
  // expected-error @+1 {{cannot join a part of shape [2, 4] into [4, 3]}}
  %0 = lap.concat %x, %y dim 0 : (tensor<2x3xf32>, tensor<2x4xf32>) -> tensor<4x3xf32>
  return
}

// -----

func.func @concat_total(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{result should have shape [4, 3]}}
  %0 = lap.concat %x, %x dim 0 : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<5x3xf32>
  return
}

// -----

func.func @matmul_of_integers(%x: tensor<2x2xi32>) {
  // expected-error @+1 {{needs floating-point elements, but has 'i32'}}
  %0 = lap.matmul %x, %x : (tensor<2x2xi32>, tensor<2x2xi32>) -> tensor<2x2xi32>
  return
}

// -----

func.func @matmul_rank(%x: tensor<2x3xf32>, %v: tensor<3xf32>) {
  // expected-error @+1 {{must both have rank 2 or both rank 3}}
  %0 = lap.matmul %x, %v : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @matmul_inner_size(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{cannot multiply [2, 3] by [2, 3]}}
  %0 = lap.matmul %x, %x : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @matmul_bias(%x: tensor<2x3xf32>, %w: tensor<3x3xf32>) {
  // expected-error @+1 {{bias should have shape [3], but has [2, 3]}}
  %0 = lap.matmul %x, %w bias %x : (tensor<2x3xf32>, tensor<3x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @scatter_dims(%b: tensor<9x3xf32>, %u: tensor<2x3xf32>, %i: tensor<2x3xi64>) {
  // expected-error @+1 {{dims needs an entry for each of the base's 2 dimensions}}
  %0 = lap.scatter %u into %b[%i] dims [-1] : (tensor<9x3xf32>, tensor<2x3xf32>, tensor<2x3xi64>) -> tensor<9x3xf32>
  return
}

// -----

func.func @scatter_index_count(%b: tensor<9x3xf32>, %u: tensor<2x3xf32>, %i: tensor<2x3xi64>) {
  // expected-error @+1 {{dims asks for 2 index tensors, but there are 1}}
  %0 = lap.scatter %u into %b[%i] dims [-1, -1] : (tensor<9x3xf32>, tensor<2x3xf32>, tensor<2x3xi64>) -> tensor<9x3xf32>
  return
}

// -----

func.func @scatter_updates_too_wide(%b: tensor<9x3xf32>, %u: tensor<2x4xf32>, %i: tensor<2x4xi64>) {
  // expected-error @+1 {{updates of shape [2, 4] do not fit in [9, 3]}}
  %0 = lap.scatter %u into %b[%i] dims [-1, 1] : (tensor<9x3xf32>, tensor<2x4xf32>, tensor<2x4xi64>) -> tensor<9x3xf32>
  return
}

// -----

func.func @scatter_index_shape(%b: tensor<9x3xf32>, %u: tensor<2x3xf32>, %i: tensor<2xi64>) {
  // expected-error @+1 {{indices must be integers of shape [2, 3]}}
  %0 = lap.scatter %u into %b[%i] dims [-1, 1] : (tensor<9x3xf32>, tensor<2x3xf32>, tensor<2xi64>) -> tensor<9x3xf32>
  return
}

// -----

func.func @fusion_yield(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{body must yield the types of the results}}
  %0 = lap.fusion(%x) domain <2, 3> reduced [] : (tensor<2x3xf32>) -> tensor<2xf32> {
  ^bb0(%a: tensor<2x3xf32>):
    lap.yield %a : tensor<2x3xf32>
  }
  return
}

// -----

func.func @fusion_arguments(%x: tensor<2x3xf32>) {
  // expected-error @+1 {{body must take the types of the operands}}
  lap.fusion(%x) domain <2, 3> reduced [] : (tensor<2x3xf32>) -> () {
    lap.yield
  }
  return
}

// -----

func.func @matmul_accumulates(%x: tensor<2x3xf32>, %w: tensor<3x3xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{accumulates onto a bias of the result's shape}}
  %0 = lap.matmul %x, %w bias %b {accumulate} : (tensor<2x3xf32>, tensor<3x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @matmul_divides(%x: tensor<2x3xf32>, %w: tensor<3x3xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{cannot have both a vector as its bias and a divisor}}
  %0 = lap.matmul %x, %w bias %b over <2> : (tensor<2x3xf32>, tensor<3x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @scaled_sum_shape(%x: tensor<2xf32>, %y: tensor<3xf32>) {
  // expected-error @+1 {{result should have shape [3], but has [2]}}
  %0 = lap.scaled_sum %x onto %y : (tensor<2xf32>, tensor<3xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @scaled_sum_elements(%x: tensor<2xi32>) {
  // expected-error @+1 {{needs floating-point elements}}
  %0 = lap.scaled_sum %x over <2> : (tensor<2xi32>) -> tensor<2xf32>
  return
}

// -----

func.func @f(%x: tensor<6x4xf32>, %w: tensor<3x4x8xf32>, %e: tensor<2xi32>) {
  // expected-error @below {{has 2 ends for 3 matrices}}
  %y = lap.grouped_matmul %x, %w ends %e
      : (tensor<6x4xf32>, tensor<3x4x8xf32>, tensor<2xi32>) -> tensor<6x8xf32>
  return
}

// -----

func.func @f(%x: tensor<4x6xf32>, %g: tensor<6x8xf32>, %e: tensor<3xi32>) {
  // expected-error @below {{result should have shape}}
  %y = lap.grouped_matmul %x, %g ends %e
      : (tensor<4x6xf32>, tensor<6x8xf32>, tensor<3xi32>) -> tensor<4x8xf32>
  return
}

// -----

func.func @f() {
  // expected-error @below {{result should have shape [1]}}
  %flag = lap.faulted : tensor<2xi32>
  return
}

// -----

func.func @f(%x: tensor<6x4xf32>) {
  // expected-error @below {{keeps 5 of 4 elements}}
  %v, %i = lap.sort %x dim 1 : tensor<6x4xf32> -> tensor<6x5xf32>, tensor<6x5xi64>
  return
}

// -----

func.func @f(%x: tensor<6x4xf32>) {
  // expected-error @below {{indices must be i64 of shape [6, 2]}}
  %v, %i = lap.sort %x dim 1 : tensor<6x4xf32> -> tensor<6x2xf32>, tensor<6x2xi32>
  return
}

// -----

func.func @f(%x: tensor<6x4xf32>) {
  // expected-error @below {{cannot total elements of 'f32' as 'f16'}}
  %y = lap.scan sum %x dim 1 : tensor<6x4xf32> -> tensor<6x4xf16>
  return
}

// -----

func.func @f(%x: tensor<6xi32>) {
  // expected-error @below {{needs floating-point elements for logsumexp}}
  %y = lap.scan logsumexp %x dim 0 : tensor<6xi32> -> tensor<6xi32>
  return
}
