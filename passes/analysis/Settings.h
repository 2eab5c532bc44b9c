// The function attributes that steer these passes.
#ifndef SHIPLAP_PASSES_ANALYSIS_SETTINGS_H
#define SHIPLAP_PASSES_ANALYSIS_SETTINGS_H

#include "dialects/lap/Lap.h"
#include "passes/analysis/CostModel.h"
#include "passes/analysis/Link.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringMap.h"

namespace shiplap {

/// What `lap.messages` says of the gradients.
struct MessagePlan {
  struct Placement {
    /// One bucket for each piece.
    llvm::SmallVector<unsigned, 1> buckets;
    unsigned position = 0;
  };

  explicit MessagePlan(lap::MessagesAttr messages);

  /// That of an operand of a gradients' start. Nothing if the plan cuts the
  /// gradient in another way.
  std::optional<unsigned> findBucket(mlir::Operation *start,
                                     unsigned operand) const;

  /// For each bucket: its parameters, and how many collectives that are no
  /// buckets start before it.
  llvm::SmallVector<mlir::ArrayAttr> buckets;
  llvm::SmallVector<unsigned> othersBefore;
  llvm::StringMap<Placement> placements;
};

struct ScheduleSettings {
  CostModel costs;
  /// That of the gradients' group.
  Link link;
  /// For how many seconds the link is busy when the function begins.
  double backlog = 0;
  int64_t cap = kNoCap;
  std::optional<MessagePlan> plan;

  /// The time for which the collective of `start` occupies the wire.
  double getSeconds(lap::StartOpInterface start) const;

  /// Also checks that the function is one block, and that a fixed plan covers
  /// its gradients. Fails with a diagnostic.
  static mlir::FailureOr<ScheduleSettings> read(mlir::func::FuncOp function);
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_SETTINGS_H
