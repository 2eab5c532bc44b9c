// The all-reduces that carry gradients: how to build and to recognise them.
#ifndef SHIPLAP_PASSES_ANALYSIS_GRADIENTSYNC_H
#define SHIPLAP_PASSES_ANALYSIS_GRADIENTSYNC_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace shiplap {

inline constexpr llvm::StringLiteral kGradientGroup = "shiplap.data";

inline bool isGradientStart(mlir::Operation *op) {
  return llvm::isa<lap::AllReduceStartOp>(op) &&
         op->hasAttr(lap::kParametersAttr);
}

/// Of gradients, or of the parameters that they have updated.
inline bool isOnGradientGroup(mlir::Operation *op) {
  auto start = llvm::dyn_cast<lap::StartOpInterface>(op);
  return start && start.getGroup() == kGradientGroup;
}

/// In the order of the block.
inline llvm::SmallVector<lap::AllReduceStartOp>
getGradientStarts(mlir::func::FuncOp function) {
  return llvm::filter_to_vector(function.getOps<lap::AllReduceStartOp>(),
                                isGradientStart);
}

inline mlir::StringAttr getParameter(mlir::Operation *start,
                                     unsigned operand = 0) {
  return llvm::cast<mlir::StringAttr>(
      start->getAttrOfType<mlir::ArrayAttr>(lap::kParametersAttr)[operand]);
}

inline lap::WaitOp getWait(mlir::Operation *start) {
  return llvm::cast<lap::WaitOp>(*start->user_begin());
}

/// The name of a bucket of whole gradients.
inline std::string getBucketLabel(llvm::StringRef first, size_t count) {
  return first.str() +
         (count > 1 ? " and " + std::to_string(count - 1) + " more" : "");
}

/// The caller adds the wait.
inline lap::AllReduceStartOp
buildGradientStart(mlir::OpBuilder &builder, mlir::Location loc,
                   mlir::ValueRange gradients,
                   llvm::ArrayRef<mlir::Attribute> parameters,
                   lap::Reduction reduction, const llvm::Twine &label) {
  auto future = builder.getType<lap::FutureType>(
      llvm::to_vector_of<mlir::Type>(gradients.getTypes()));
  auto start = lap::AllReduceStartOp::create(builder, loc, future, gradients,
                                             reduction, kGradientGroup,
                                             builder.getStringAttr(label));
  start->setAttr(lap::kParametersAttr, builder.getArrayAttr(parameters));
  return start;
}

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_GRADIENTSYNC_H
