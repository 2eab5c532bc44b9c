// Computes a tensor a range of rows at a time.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_ROWSLICER_H
#define SHIPLAP_PASSES_DISTRIBUTED_ROWSLICER_H

#include "dialects/lap/Generics.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/SetVector.h"

namespace shiplap {

class RowSlicer {
public:
  /// Finds the ops that serve `whole` alone and can compute a part of their
  /// result from parts of their operands. It changes nothing yet.
  explicit RowSlicer(mlir::Value whole);

  /// Those ops, each before its operands' producers.
  llvm::ArrayRef<mlir::Operation *> getSlicedOps() const {
    return sliced.getArrayRef();
  }
  mlir::Value buildRows(mlir::OpBuilder &builder, int64_t begin, int64_t count);
  /// Erases the sliced ops, once nothing uses the whole.
  void eraseWhole();

private:
  void collect(mlir::Value value, unsigned depth);
  mlir::Value build(mlir::OpBuilder &builder, mlir::Value value, unsigned dim,
                    const lap::Interval &range);
  mlir::Value buildScatter(mlir::OpBuilder &builder, mlir::Operation *op,
                           unsigned dim, const lap::Interval &range);

  mlir::Value whole;
  llvm::SetVector<mlir::Operation *> sliced;
  /// For each sliced scatter, its updates added to zeros, which all parts read.
  llvm::DenseMap<mlir::Operation *, mlir::Value> scattered;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_ROWSLICER_H
