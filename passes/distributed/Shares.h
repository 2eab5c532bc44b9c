// The collectives that move tensors whose dimension the ranks of a group share.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_SHARES_H
#define SHIPLAP_PASSES_DISTRIBUTED_SHARES_H

#include "dialects/lap/Cut.h"

#include <deque>

namespace shiplap {

/// A dimension is cut as `torch.chunk` cuts it: all shares are equal but the
/// last few. In a message they are padded to one size, and several tensors make
/// a matrix with a row for each rank.
class Shares {
public:
  explicit Shares(lap::GroupAttr group) : group(group) {}

  /// A tensor, or this rank's share of it.
  struct Member {
    mlir::Value tensor;
    /// The whole's.
    Sizes sizes;
    unsigned dim;
  };

  /// The parameters in a message, for its label.
  using Names = llvm::ArrayRef<mlir::Attribute>;

  lap::Cut getCut(mlir::Value whole, unsigned dim);

  /// Gives this rank's share of each sum. The wait and the views are built by
  /// `later`.
  llvm::SmallVector<mlir::Value>
  buildReduceScatter(mlir::OpBuilder &builder, mlir::OpBuilder &later,
                     llvm::ArrayRef<Member> wholes, lap::Reduction reduction,
                     Names names) const;
  llvm::SmallVector<mlir::Value> buildAllGather(mlir::OpBuilder &builder,
                                                llvm::ArrayRef<Member> shares,
                                                Names names) const;
  /// Only the rank `owner` gets the whole, and the others null. Ranks must be
  /// constants.
  mlir::Value buildGatherTo(mlir::OpBuilder &builder, const Member &share,
                            int64_t owner, Names names) const;
  mlir::Value buildBroadcast(mlir::OpBuilder &builder, mlir::Value tensor,
                             int64_t owner, Names names) const;

  Size getRanks() const { return group.getSize().getValue(); }
  Size getRank() const { return group.getRank().getValue(); }

private:
  Size getChunk(const Member &member) const {
    return member.sizes[member.dim].ceilDiv(getRanks());
  }
  /// The elements of one rank's padded share.
  Size getWidth(const Member &member) const;
  lap::Interval getOwn(const Size &extent) const;
  mlir::Value buildRow(mlir::OpBuilder &builder,
                       llvm::ArrayRef<Member> shares) const;
  llvm::SmallVector<mlir::Value>
  buildWholes(mlir::OpBuilder &builder, mlir::Value rows,
              llvm::ArrayRef<Member> shares) const;

  lap::GroupAttr group;
  std::deque<lap::Axis> axes;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_SHARES_H
