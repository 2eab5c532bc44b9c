// Computes only some of the results of a lap.fusion.
#ifndef SHIPLAP_PASSES_MEMORY_FUSIONPARTS_H
#define SHIPLAP_PASSES_MEMORY_FUSIONPARTS_H

#include "dialects/lap/Lap.h"

#include "llvm/ADT/SetVector.h"

namespace shiplap {

/// The ops of a fusion's body that some of its results need.
class FusionPart {
public:
  /// With `readsResults` it reads the fusion's other results from memory, as a
  /// norm can read the sum that was made beside it. Otherwise it computes them.
  FusionPart(lap::FusionOp fusion, llvm::ArrayRef<mlir::Value> results,
             bool readsResults);

  /// The operands and the other results of the fusion that it reads.
  llvm::SmallVector<mlir::Value> getReads() const;
  /// Builds it as fusions, with `reads` in the places of those, and gives its
  /// results.
  llvm::SmallVector<mlir::Value> build(mlir::OpBuilder &builder,
                                       mlir::ValueRange reads) const;

private:
  lap::FusionOp fusion;
  /// These are all of the body.
  llvm::SmallVector<mlir::Value> yielded;
  llvm::SetVector<mlir::Value> inputs;
  llvm::DenseSet<mlir::Operation *> members;
};

/// The value that the fusion's body yields for one of its results.
mlir::Value getYielded(mlir::Value result);

} // namespace shiplap

#endif // SHIPLAP_PASSES_MEMORY_FUSIONPARTS_H
