// The passes that place tensors in memory. Passes.td describes them.
#ifndef SHIPLAP_PASSES_LAYOUT_PASSES_H
#define SHIPLAP_PASSES_LAYOUT_PASSES_H

#include "passes/graph/Passes.h"

namespace shiplap {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/layout/Passes.h.inc"

} // namespace shiplap

#endif // SHIPLAP_PASSES_LAYOUT_PASSES_H
