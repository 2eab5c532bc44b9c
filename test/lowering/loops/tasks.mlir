// Real shapes give a CPU 256 tasks or more, so that 128 cores all have work.
// DEFINE: %{case} =
// DEFINE: %{plan} = shiplap-compile %t/%{case}.mlir --emit=kernels --target=cpu-avx512
// RUN: rm -rf %t && split-file %s %t

// One sequence of 4,096 tokens, with 32 heads that share 8 heads of keys.
// REDEFINE: %{case} = attention
// RUN: %{plan} | FileCheck %s --check-prefix=ATTENTION
// ATTENTION: plan.dispatch {{.*}}_forward{{.*}} grid <2048, 1, 1>
// ATTENTION: plan.dispatch {{.*}}_backward{{.*}} grid <256, 1, 1>

// REDEFINE: %{case} = embedding
// RUN: %{plan} | FileCheck %s --check-prefix=EMBEDDING
// EMBEDDING: plan.dispatch {{.*}} grid <256, 1, 1> {{.*}}"scatter"

// REDEFINE: %{case} = reductions
// RUN: %{plan} | FileCheck %s --check-prefix=REDUCTIONS
// REDUCTIONS: plan.dispatch {{.*}} grid <911, 1, 1> {{.*}}"row reduction"
// REDUCTIONS: plan.dispatch {{.*}} grid <256, 1, 1> {{.*}}"column reduction"
// REDUCTIONS: plan.dispatch {{.*}} grid <768, 1, 1> {{.*}}"row reduction"

//--- attention.mlir
!q = tensor<1x32x4096x128xbf16>
!k = tensor<1x8x4096x128xbf16>
!r = tensor<1x32x4096xf32>
func.func @f(%q: !q, %k: !k, %v: !k, %g: !q) -> (!q, !k, !k) {
  %o:3 = lap.attention %q, %k, %v scale 1.0 : (!q, !k, !k) -> (!q, !r, !r)
  %d:3 = lap.attention_backward %q, %k, %v forward(%o#0, %o#1, %o#2) grad(%g)
      scale 1.0 : (!q, !k, !k, !q, !r, !r, !q) -> (!q, !k, !k)
  return %d#0, %d#1, %d#2 : !q, !k, !k
}

//--- embedding.mlir
!table = tensor<50257x768xf32>
!rows = tensor<4096x768xf32>
!ids = tensor<4096x768xi64>
func.func @f(%table: !table, %rows: !rows, %tokens: tensor<4096x1xi64>) -> !table {
  %ids = lap.broadcast %tokens : tensor<4096x1xi64> -> !ids
  %y = lap.scatter %rows into %table[%ids] dims [-1, 1] {accumulate}
      : (!table, !rows, !ids) -> !table
  return %y : !table
}

//--- reductions.mlir
!x = tensor<16384x768xf32>
!rows = tensor<16384xf32>
!columns = tensor<768xf32>
func.func @f(%a: !x, %b: !x, %c: !x) -> (!rows, !columns, tensor<f32>) {
  %zero = arith.constant 0.0 : f32
  %e0 = tensor.empty() : !rows
  %z0 = linalg.fill ins(%zero : f32) outs(%e0 : !rows) -> !rows
  %rows = linalg.reduce { arith.addf } ins(%a : !x) outs(%z0 : !rows) dimensions = [1]
  %e1 = tensor.empty() : !columns
  %z1 = linalg.fill ins(%zero : f32) outs(%e1 : !columns) -> !columns
  %columns = linalg.reduce { arith.addf } ins(%b : !x) outs(%z1 : !columns) dimensions = [0]
  %e2 = tensor.empty() : tensor<f32>
  %z2 = linalg.fill ins(%zero : f32) outs(%e2 : tensor<f32>) -> tensor<f32>
  %all = linalg.reduce { arith.addf } ins(%c : !x) outs(%z2 : tensor<f32>) dimensions = [0, 1]
  return %rows, %columns, %all : !rows, !columns, tensor<f32>
}
