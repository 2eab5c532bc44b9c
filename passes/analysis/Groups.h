// The groups of ranks that a function declares, and the order of its messages.
#ifndef SHIPLAP_PASSES_ANALYSIS_GROUPS_H
#define SHIPLAP_PASSES_ANALYSIS_GROUPS_H

#include "passes/analysis/GradientSync.h"

namespace shiplap {

inline constexpr llvm::StringLiteral kContextGroup = "shiplap.context";

/// Null if `lap.groups` does not have it.
inline lap::GroupAttr findGroup(mlir::Operation *function,
                                llvm::StringRef name) {
  if (auto groups = function->getAttrOfType<mlir::ArrayAttr>(lap::kGroupsAttr))
    for (auto group : groups.getAsRange<lap::GroupAttr>())
      if (group.getName() == name)
        return group;
  return {};
}

/// Whether `op` starts to exchange attention's keys or their gradients. A
/// kernel will wait for those, so buckets keep out of their way.
inline bool isKeyExchange(mlir::Operation *op) {
  auto start = llvm::dyn_cast_if_present<lap::AllToAllStartOp>(op);
  return start && start.getCounts();
}

/// How `lap.messages` lists a start.
inline mlir::Attribute getMessage(lap::StartOpInterface start) {
  if (isGradientStart(start))
    return start->getAttr(lap::kParametersAttr);
  return mlir::StringAttr::get(start.getContext(), start.getGroup());
}

/// Makes `lap.messages` list the function's collectives as they stand.
inline void recordMessages(mlir::func::FuncOp function) {
  mlir::Builder builder(function);
  auto messages =
      llvm::map_to_vector(function.getOps<lap::StartOpInterface>(), getMessage);
  function->setAttr(lap::kMessagesAttr, builder.getAttr<lap::MessagesAttr>(
                                            builder.getArrayAttr(messages)));
}

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_GROUPS_H
