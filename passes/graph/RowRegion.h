// The ops around a wide matmul's result that work on each row by itself.
#ifndef SHIPLAP_PASSES_GRAPH_ROWREGION_H
#define SHIPLAP_PASSES_GRAPH_ROWREGION_H

#include "dialects/lap/Splittable.h"

#include "llvm/ADT/SetVector.h"

namespace shiplap {

/// Whether the matmul is as wide as a language model's last, and large.
bool isWideMatmul(lap::MatmulOp op);

class RowRegion {
public:
  /// `rows` cuts the matmul's result.
  RowRegion(lap::MatmulOp matmul, const lap::Cut &rows);

  /// Nothing if the tensor has no rows, or sums over them.
  std::optional<lap::Cut> getCut(mlir::Value tensor) const;
  /// Whether the wide tensors are logits, and no hidden layer that a second
  /// matmul reads next.
  bool isHead() const;
  /// Whether all the wide tensors come from one matmul, as in a head's backward
  /// pass. A hidden layer's also reads its activations.
  bool hasOneSource() const;
  /// Gives the late members copies of the wide tensors that they read, and so
  /// makes two regions of one. The answer has the matmuls of the second.
  llvm::SmallVector<lap::MatmulOp> separateLateMembers();

  /// In the block's order.
  llvm::SetVector<mlir::Operation *> members;
  /// The members that follow from a wide matmul, which no other op reads as
  /// wide. The rest, such as a tensor of zeros, may have other readers.
  llvm::DenseSet<mlir::Operation *> derived;
  /// For the members, and the other ops that work on the rows.
  llvm::DenseMap<mlir::Operation *, lap::Split> splits;
  /// The ops before the last member that need some member's whole result.
  llvm::SmallVector<mlir::Operation *> followers;
  /// The members that can run only when all the rows are done.
  llvm::SetVector<mlir::Operation *> lateMembers;
  /// The first op that needs a wide tensor as a whole, if any does.
  mlir::Operation *obstacle = nullptr;

private:
  bool isWide(mlir::Value tensor, const lap::Cut &cut) const;
  void block(mlir::Operation *op);
  void add(mlir::Operation *op, const lap::Split &split, bool isDerived);
  void addReader(mlir::Operation *op, mlir::Value tensor);
  void addProducer(mlir::Operation *reader, mlir::Value tensor,
                   const lap::Cut &cut);
  void followNarrowOps();
  void complete();

  llvm::ArrayRef<int64_t> typical;
  int64_t width;
  /// The wide results of `derived`.
  llvm::SetVector<mlir::Value> wide;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_GRAPH_ROWREGION_H
