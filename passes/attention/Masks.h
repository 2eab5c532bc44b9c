// Finds the masks that a score function applies by itself.
#ifndef SHIPLAP_PASSES_ATTENTION_MASKS_H
#define SHIPLAP_PASSES_ATTENTION_MASKS_H

#include "dialects/lap/Lap.h"

#include "mlir/IR/IRMapping.h"

namespace shiplap {

/// The arguments of a score region. The captures follow.
enum ScoreArgument : unsigned {
  kScore,
  kBatch,
  kHead,
  kQuery,
  kKey,
  kCaptures
};

struct Masks {
  /// Values of the score region. A pair is kept if all are true.
  llvm::SmallVector<mlir::Value> conditions;
  /// For some values of that region, a simpler one that equals it at kept
  /// pairs.
  llvm::DenseMap<mlir::Value, mlir::Value> whenKept;
  /// A pair that is not kept has no weight in a row with a score above this.
  float threshold;
};

/// `added` has the captures that may hold a mask's large negative numbers. It
/// adds ops to `score`, which nothing there uses.
Masks findMasks(mlir::Block &score, llvm::ArrayRef<int64_t> added);

/// Makes a `select` of two constants of whatever is computed from one boolean
/// and constants alone, such as `(1 - float(c)) * -1e9`.
void foldIntoSelects(mlir::Block &score);

/// The ops that `value` is computed by, in order.
llvm::SmallVector<mlir::Operation *> getComputation(mlir::Value value);

bool dependsOn(mlir::Value value, ScoreArgument argument);

/// Computes `value` again, from what `mapping` gives for the arguments of its
/// block. A value in `shortcuts` stands for the one that it has there.
mlir::Value
recompute(mlir::OpBuilder &builder, mlir::Value value, mlir::IRMapping &mapping,
          const llvm::DenseMap<mlir::Value, mlir::Value> &shortcuts =
              llvm::DenseMap<mlir::Value, mlir::Value>());

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_MASKS_H
