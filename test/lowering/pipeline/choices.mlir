// RUN: shiplap-compile %s --target sm_90a --emit=kernels | FileCheck %s --check-prefix=OWN
// RUN: shiplap-compile %s --target sm_90a --emit=kernels --kernel='0=#lap.kernel<"wgmma", stages = 2>' | FileCheck %s --check-prefix=WGMMA
// RUN: shiplap-compile %s --target sm_90a --emit=kernels --kernel='0=#lap.kernel<"call", method = 1>' | FileCheck %s --check-prefix=CALL
// RUN: shiplap-compile %s --target sm_89 -o %t --report - | FileCheck %s --check-prefix=REPORT
// RUN: not shiplap-compile %s --target sm_80 -o %t --kernel='0=#lap.kernel<"wgmma">' 2>&1 | FileCheck %s --check-prefix=FAMILY
// RUN: not shiplap-compile %s --target sm_80 -o %t --kernel='0=#lap.kernel<"mma.sync", warp = 2>' 2>&1 | FileCheck %s --check-prefix=SETTING
// RUN: shiplap-compile %s --target cpu -o %t

// OWN: plan.dispatch {{.*}} grid <8 * s0, 1, 1> {{.*}} threads = 64 : i32, variant = "fused, mma.sync"
// WGMMA: plan.dispatch {{.*}} persistent{{.*}} variant = "fused, wgmma"
// CALL-NOT: plan.dispatch
// CALL: plan.call 4 "attention"
// CALL-NOT: plan.dispatch
// REPORT: "candidates": [
// REPORT-NEXT: "#lap.kernel<\"mma.sync\">",
// REPORT: "program": "func.func @trial({{.*}}tensor<?x2x?x64xbf16, #lap.sizes<s0, s1>>
// REPORT: "symbols": [
// REPORT-NEXT: "s0",
// REPORT-NEXT: "256"
// FAMILY: has no kernel #lap.kernel<"wgmma"> for these types and strides on sm_80
// SETTING: no kernel has the setting "warp"

!qkv = tensor<?x2x256x64xbf16, #lap.sizes<s0>>
!rows = tensor<?x2x256xf32, #lap.sizes<s0>>
func.func @attend(%q: !qkv, %k: !qkv, %v: !qkv) -> !qkv attributes {lap.symbols = array<i64: 4>} {
  %out, %max, %log = lap.attention %q, %k, %v scale 0.125
      {lap.kernel = #lap.kernel<"mma.sync", warps = 2>, lap.call = 3}
      : (!qkv, !qkv, !qkv) -> (!qkv, !rows, !rows)
  return %out : !qkv
}
