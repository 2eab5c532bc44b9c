// The function attributes that steer these passes.
#ifndef SHIPLAP_PASSES_ANALYSIS_SETTINGS_H
#define SHIPLAP_PASSES_ANALYSIS_SETTINGS_H

#include "passes/analysis/CostModel.h"
#include "passes/analysis/Link.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringMap.h"

namespace shiplap {

/// Where a fixed plan puts one gradient.
struct Placement {
  /// One bucket for each piece.
  llvm::SmallVector<unsigned, 1> buckets;
  unsigned position = 0;
};

struct ScheduleSettings {
  CostModel costs;
  Link link;
  /// For how many seconds the link is busy when the function begins.
  double backlog = 0;
  int64_t cap = kNoCap;
  std::optional<llvm::StringMap<Placement>> plan;

  /// Also checks that the function is one block, and that a fixed plan covers
  /// its gradients. Fails with a diagnostic.
  static mlir::FailureOr<ScheduleSettings> read(mlir::func::FuncOp function);
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_SETTINGS_H
