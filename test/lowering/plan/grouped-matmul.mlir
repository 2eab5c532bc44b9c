// RUN: shiplap-compile %s --emit=plan | FileCheck %s --check-prefix=CPU
// RUN: shiplap-compile %s --target=sm_80 --emit=kernels | FileCheck %s --check-prefix=GPU

// Transposed weights are read where they lie.
// CPU-NOT: plan.launch
// CPU: plan.matmul %{{.*}}, %{{.*}} ends %{{.*}} writes
// GPU-NOT: plan.matmul
// GPU: plan.dispatch "grouped_matmul_k0_groups"
// GPU-NOT: plan.dispatch
func.func @f(%x: tensor<6x16xbf16>, %w: tensor<3x8x16xbf16>, %e: tensor<3xi32>)
    -> tensor<6x8xbf16> {
  %t = lap.permute %w [0, 2, 1] : tensor<3x8x16xbf16> -> tensor<3x16x8xbf16>
  %y = lap.grouped_matmul %x, %t ends %e
      : (tensor<6x16xbf16>, tensor<3x16x8xbf16>, tensor<3xi32>) -> tensor<6x8xbf16>
  return %y : tensor<6x8xbf16>
}
