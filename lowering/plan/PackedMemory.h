// The memory of a run, as the runtime will pack it at the typical sizes.
#ifndef SHIPLAP_LOWERING_PLAN_PACKEDMEMORY_H
#define SHIPLAP_LOWERING_PLAN_PACKEDMEMORY_H

#include "dialects/plan/Plan.h"

#include "llvm/Support/JSON.h"

namespace shiplap {

/// In bytes. A donated input counts as if it were not.
struct PackedMemory {
  explicit PackedMemory(mlir::func::FuncOp plan);

  int64_t getTotal() const;
  /// The report's "memory".
  llvm::json::Object describe() const;

  /// For each input of the module.
  std::vector<int64_t> inputs;
  int64_t outputs = 0, workspace = 0;
  /// The most that one call returns, which its caller holds until it is copied.
  int64_t calls = 0;
  /// When the workspace is fullest: the buffers that travel as gradients, and
  /// the others by the module that has made them.
  int64_t gradients = 0;
  std::map<std::string, int64_t> activations;
};

} // namespace shiplap

#endif // SHIPLAP_LOWERING_PLAN_PACKEDMEMORY_H
