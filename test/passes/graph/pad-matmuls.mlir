// RUN: shiplap-opt %s -lap-pad-matmuls | FileCheck %s

!x = tensor<64x64xbf16>
!w = tensor<50257x64xbf16>
!t = tensor<64x50257xbf16>

// CHECK-LABEL: @a_weight_is_padded_once
// CHECK: %[[W:.*]] = lap.concat %arg1, {{.*}} -> tensor<50264x64xbf16>
// CHECK: %[[M:.*]] = lap.matmul {{.*}} -> tensor<64x50264xbf16>
// CHECK: lap.slice %[[M]] {{.*}} -> tensor<64x50257xbf16>
// CHECK: %[[G:.*]] = lap.concat %arg2
// CHECK: lap.matmul %[[G]], %[[W]]
func.func @a_weight_is_padded_once(%x: !x, %w: !w, %g: !t) -> (!t, !x) attributes {lap.target = #lap.target<"sm_90a">} {
  %t = lap.permute %w [1, 0] : !w -> !t
  %y = lap.matmul %x, %t : (!x, !t) -> !t
  %d = lap.matmul %g, %w : (!t, !w) -> !x
  return %y, %d : !t, !x
}

// CHECK-LABEL: @the_number_of_rows_may_be_odd
// CHECK-NEXT: lap.matmul %arg0, %arg1
func.func @the_number_of_rows_may_be_odd(%w: !w, %x: !x) -> !w attributes {lap.target = #lap.target<"sm_90a">} {
  %y = lap.matmul %w, %x : (!w, !x) -> !w
  return %y : !w
}

// CHECK-LABEL: @a_cpu_needs_no_padding
// CHECK-NEXT: lap.matmul %arg0, %arg1
func.func @a_cpu_needs_no_padding(%x: !x, %t: !t) -> !t {
  %y = lap.matmul %x, %t : (!x, !t) -> !t
  return %y : !t
}
