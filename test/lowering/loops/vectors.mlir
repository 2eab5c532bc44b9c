// Each kind of loop kernel moves whole vectors, for any size.
// DEFINE: %{case} =
// DEFINE: %{kernels} = shiplap-compile %t/%{case}.mlir --emit=kernels
// RUN: rm -rf %t && split-file %s %t

// REDEFINE: %{case} = pointwise
// RUN: %{kernels} --target=cpu-avx2 | FileCheck %s --check-prefix=POINTWISE -DN=8
// RUN: %{kernels} --target=cpu-avx512 | FileCheck %s --check-prefix=POINTWISE -DN=16
// POINTWISE: scf.for
// POINTWISE: llvm.load {{.*}} -> vector<[[N]]xf32>
// POINTWISE: math.exp {{.*}} : vector<[[N]]xf32>
// POINTWISE: llvm.store {{.*}} : vector<[[N]]xf32>
// POINTWISE: llvm.intr.prefetch
// POINTWISE: masked.load
// POINTWISE: llvm.intr.prefetch
// POINTWISE: masked.store
// RUN: shiplap-compile %t/pointwise.mlir --emit=llvm --target=cpu-avx2 | FileCheck %s --check-prefix=LLVM
// LLVM: load <8 x float>
// LLVM-NOT: call {{.*}}@expf
// LLVM: @llvm.fma.v8f32

// REDEFINE: %{case} = rows
// RUN: %{kernels} --target=cpu-avx2 | FileCheck %s --check-prefix=ROWS
// ROWS: scf.for {{.*}} iter_args({{.*}}vector<32xf32>
// ROWS: llvm.load {{.*}} -> vector<32xf32>
// ROWS: arith.addf {{.*}} : vector<32xf32>
// RUN: shiplap-compile %t/rows.mlir --emit=llvm --target=sm_80 | FileCheck %s --check-prefix=WARP
// WARP: load <4 x float>
// WARP: shfl.sync.bfly

// REDEFINE: %{case} = columns
// RUN: %{kernels} --target=cpu-avx2 | FileCheck %s --check-prefix=COLUMNS --implicit-check-not=gather
// COLUMNS: llvm.load {{.*}} -> vector<8xf32>
// COLUMNS: llvm.store {{.*}} : vector<8xf32>

//--- pointwise.mlir
!x = tensor<?xf32, #lap.sizes<s0>>
func.func @f(%x: !x) -> !x attributes {lap.symbols = array<i64: 4096>} {
  %y = linalg.exp ins(%x : !x) outs(%x : !x) -> !x
  return %y : !x
}

//--- rows.mlir
!x = tensor<?x512xf32, #lap.sizes<s0>>
!y = tensor<?xf32, #lap.sizes<s0>>
func.func @f(%x: !x) -> !y attributes {lap.symbols = array<i64: 4096>} {
  %n = lap.size <s0>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty(%n) : !y
  %start = linalg.fill ins(%zero : f32) outs(%empty : !y) -> !y
  %y = linalg.reduce { arith.addf } ins(%x : !x) outs(%start : !y) dimensions = [1]
  return %y : !y
}

//--- columns.mlir
!x = tensor<?x512xf32, #lap.sizes<s0>>
!y = tensor<512xf32>
func.func @f(%x: !x) -> !y attributes {lap.symbols = array<i64: 4096>} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !y
  %start = linalg.fill ins(%zero : f32) outs(%empty : !y) -> !y
  %y = linalg.reduce { arith.addf } ins(%x : !x) outs(%start : !y) dimensions = [0]
  return %y : !y
}
