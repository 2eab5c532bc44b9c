// Brings stored IR up to date, so that no pass knows an older spelling.
#ifndef SHIPLAP_DIALECTS_LAP_UPGRADE_H
#define SHIPLAP_DIALECTS_LAP_UPGRADE_H

#include "mlir/IR/Operation.h"

namespace shiplap::lap {

/// Takes IR of any format version, parsed but not verified. It rewrites what
/// has changed since, and then verifies the IR.
mlir::LogicalResult upgrade(mlir::Operation *root);

} // namespace shiplap::lap

#endif // SHIPLAP_DIALECTS_LAP_UPGRADE_H
