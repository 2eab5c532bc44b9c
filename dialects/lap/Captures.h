// Where an attention op has the tensors that its regions read.
#ifndef SHIPLAP_DIALECTS_LAP_CAPTURES_H
#define SHIPLAP_DIALECTS_LAP_CAPTURES_H

#include "dialects/lap/Lap.h"

namespace shiplap::lap {

/// Unlike `getBeginOperandIndex`, it also serves an op that has no captures.
inline unsigned countOperandsBeforeCaptures(AttentionOpInterface op) {
  return op.getCaptures().getBase() - op->getOperands().getBase();
}

} // namespace shiplap::lap

#endif // SHIPLAP_DIALECTS_LAP_CAPTURES_H
