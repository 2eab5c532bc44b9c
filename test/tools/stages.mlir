// RUN: shiplap-compile %s --emit=scheduled -o %t.scheduled && FileCheck %s --check-prefix=SCHEDULED < %t.scheduled
// SCHEDULED: lap.fusion
// SCHEDULED: lap.all_reduce_start
// RUN: shiplap-compile %s --emit=layouts -o %t.layouts && FileCheck %s --check-prefix=LAYOUTS < %t.layouts
// LAYOUTS: lap.buffers = [#lap.buffer<<16> x f32>
// LAYOUTS: lap.layouts = [#lap.layout<
// RUN: shiplap-compile %s --emit=plan | FileCheck %s --check-prefix=PLAN
// RUN: shiplap-opt %t.layouts -lap-to-plan | FileCheck %s --check-prefix=PLAN
// PLAN: plan.launch
// PLAN: plan.start all_reduce "w"
// RUN: shiplap-compile %s --emit=kernels | shiplap-opt -plan-verify-hazards | FileCheck %s --check-prefix=KERNELS
// RUN: shiplap-opt %s -lap-compile | FileCheck %s --check-prefix=KERNELS
// KERNELS: plan.dispatch "[[NAME:[a-z_0-9]+]]"
// KERNELS: llvm.func ptx_kernelcc @[[NAME]]
// RUN: shiplap-compile %s --emit=llvm | FileCheck %s --check-prefix=GPU
// GPU: define ptx_kernel void
// RUN: shiplap-compile %s --emit=llvm --target=cpu-avx2 | FileCheck %s --check-prefix=CPU
// CPU: target triple = "x86_64

// The text of a stage that is still lap IR gives the same code.
// RUN: shiplap-compile %s -o %t.slap --emit-code=%t.ptx
// RUN: shiplap-compile %t.layouts -o %t.slap --emit-code=%t.again && cmp %t.ptx %t.again

// RUN: shiplap-opt %s -lap-schedule="latency=2 bandwidth=1e3 bucket-cap=99 target=cpu" | FileCheck %s --check-prefix=OPTIONS
// OPTIONS: lap.bucket_cap = 99 : i64, lap.link = #lap.link<latency = 2.000000e+00 : f64, bandwidth = 1.000000e+03 : f64>
// OPTIONS-SAME: lap.target = #lap.target<"cpu">
// RUN: not shiplap-opt %s -lap-schedule="bandwidth=fast" 2>&1 | FileCheck %s --check-prefix=NUMBER
// NUMBER: 'bandwidth' of lap.link must be a positive float
// RUN: not shiplap-compile %s --emit=ptx 2>&1 | FileCheck %s --check-prefix=STAGE
// STAGE: unknown stage 'ptx': expected scheduled, layouts, plan, kernels or llvm
// RUN: sed 's/#lap.layout<1 /#lap.layout<7 /' %t.layouts | not shiplap-opt -lap-to-plan 2>&1 | FileCheck %s --check-prefix=EDITED
// EDITED: the layout does not suit this tensor

!x = tensor<16xf32>
func.func @f(%x: !x) -> (!x {lap.gradient = #lap.gradient<"w">})
    attributes {lap.target = #lap.target<"sm_80">} {
  %y = linalg.exp ins(%x : !x) outs(%x : !x) -> !x
  return %y : !x
}
