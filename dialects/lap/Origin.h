// Reads an op's location: the user's ops and the line that it came from.
#ifndef SHIPLAP_DIALECTS_LAP_ORIGIN_H
#define SHIPLAP_DIALECTS_LAP_ORIGIN_H

#include "mlir/IR/Location.h"

#include <string>

namespace shiplap::lap {

/// An identifier made of the names in `loc`, such as "add_layer_norm" for
/// "aten.add.Tensor" fused with "aten.layer_norm". Empty if it has none.
std::string getOriginName(mlir::Location loc);

/// "file:line", or empty.
std::string getOriginLine(mlir::Location loc);

/// The user's module, such as "layers.3.mlp", or "". It is the metadata of a
/// fused location. Of a kernel's several, this gives the last.
std::string getOriginModule(mlir::Location loc);

} // namespace shiplap::lap

#endif // SHIPLAP_DIALECTS_LAP_ORIGIN_H
