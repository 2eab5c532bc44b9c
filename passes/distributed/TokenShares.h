// Which tokens of a sequence each rank has, as `#lap.tokens` describes.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_TOKENSHARES_H
#define SHIPLAP_PASSES_DISTRIBUTED_TOKENSHARES_H

#include "dialects/lap/Splittable.h"
#include "passes/attention/Tables.h"

namespace shiplap {

class TokenShares {
public:
  /// The group's size is a constant. `block` may be 0, and `shifts` null.
  TokenShares(lap::GroupAttr group, Size length, int64_t block,
              lap::SizesAttr shifts = {})
      : group(group), length(std::move(length)), block(block), shifts(shifts) {}

  /// The same shares, as another rank sees them.
  TokenShares ofRank(int64_t rank) const;

  lap::GroupAttr getGroup() const { return group; }
  int64_t getRanks() const { return *group.getSize().getValue().getConstant(); }
  Size getRank() const { return group.getRank().getValue(); }
  const Size &getLength() const { return length; }
  int64_t getBlock() const { return block; }
  Size getBlocks() const { return length.ceilDiv(block); }
  /// The blocks before that chunk, if nothing is shifted.
  Size getBorder(const Size &chunk) const {
    return (getBlocks() * chunk).floorDiv(2 * getRanks());
  }

  /// One range or two, in rising order.
  lap::Axis getAxis(const Size &rank) const;
  lap::Axis getOwn() const { return getAxis(getRank()); }
  Size getOwnCount() const;
  int64_t getRangesOfRank() const { return block ? 2 : 1; }
  /// No rank has more tokens.
  Size getLargestShare() const;
  /// Whether no block of this size has tokens of two ranges.
  bool isAlignedTo(int64_t size) const;

  /// [ranks, ranges of a rank, 2]: the first position of each, and its count.
  mlir::Value buildTable(ScalarBuilder &builder) const;

private:
  lap::GroupAttr group;
  Size length;
  int64_t block;
  lap::SizesAttr shifts;
};

/// The dimension of a capture that is only read at the query's position.
inline std::optional<unsigned> findQueryDim(lap::AttentionOpInterface op,
                                            unsigned capture) {
  return lap::findCapturedDim(op, capture, /*index=*/2);
}

/// A declared group whose size is a constant, or else null after an error.
lap::GroupAttr findGroupOfSequence(mlir::Operation *op, llvm::StringRef name);

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_TOKENSHARES_H
