// RUN: shiplap-opt %s -split-input-file -lap-assign-layouts -lap-to-plan -plan-verify-messages -verify-diagnostics

!v = tensor<4xf32>
func.func @swapped(%x: !v) -> !v attributes {lap.messages = #lap.messages<[["a"], "model"]>} {
  // expected-error @below {{collective 0 is "model", but lap.messages has ["a"] there}}
  %f = lap.all_reduce_start sum %x on "model" : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  return %r : !v
}

// -----

!v = tensor<4xf32>
func.func @unlisted(%x: !v) -> !v attributes {lap.messages = #lap.messages<[]>} {
  // expected-error @below {{lap.messages ends before "model"}}
  %f = lap.all_reduce_start sum %x on "model" : (!v) -> !lap.future<!v>
  %r = lap.wait %f : !lap.future<!v>
  return %r : !v
}

// -----

// expected-error @below {{lap.messages has "model", which never starts}}
func.func @missing() attributes {lap.messages = #lap.messages<["model"]>} { return }
