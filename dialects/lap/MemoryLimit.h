// The most bytes that a run of a function may take. -lap-fit-memory meets it.
#ifndef SHIPLAP_DIALECTS_LAP_MEMORYLIMIT_H
#define SHIPLAP_DIALECTS_LAP_MEMORYLIMIT_H

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Operation.h"

namespace shiplap::lap {

inline constexpr llvm::StringLiteral kMemoryLimitAttr = "lap.memory_limit";

inline std::optional<int64_t> getMemoryLimit(mlir::Operation *function) {
  auto limit = function->getAttrOfType<mlir::IntegerAttr>(kMemoryLimitAttr);
  return limit ? limit.getValue().trySExtValue() : std::nullopt;
}

} // namespace shiplap::lap

#endif // SHIPLAP_DIALECTS_LAP_MEMORYLIMIT_H
