#include "passes/distributed/AttentionPiece.h"

#include "passes/attention/Masks.h"
#include "passes/attention/Regions.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// A position and an offset up to this add up within 32 bits.
static constexpr int64_t kLongestSequence = int64_t{1} << 29;
/// A score this far below its row's maximum has no weight in f32.
static constexpr float kWeightless = 88;

namespace {
class PieceBuilder {
public:
  PieceBuilder(ScalarBuilder &builder, AttentionOpInterface whole,
               const TokenShares &queries, const PieceKeys &keys)
      : builder(builder), whole(whole), queries(queries), keys(keys),
        axis(queries.getOwn()), gapAt(axis.own[0].count),
        gap(axis.own.size() == 1
                ? Size()
                : axis.own[1].begin - axis.own[0].begin - gapAt) {}

  Operation *build();

private:
  Index placeQuery(ScalarBuilder &inner, Value local) const;
  Index placeKey(ScalarBuilder &inner, Value local) const;
  Value isOthers(ScalarBuilder &inner, Index first, Index last) const;
  Value buildSeed();
  Value buildMap();
  void completeMask(AttentionOpInterface piece, bool readsMap);
  void moveRegion(Region &region, ArrayRef<std::optional<unsigned>> ownDims);

  ScalarBuilder &builder;
  AttentionOpInterface whole;
  const TokenShares &queries;
  const PieceKeys &keys;
  Axis axis;
  /// Before this query, so many positions are skipped.
  Size gapAt, gap;
};
} // namespace

/// Known bounds keep the regions' arithmetic in 32 bits, and spare checks.
static Index getBounded(ScalarBuilder &builder, const Size &position) {
  return Index(builder, getSize(builder, position))
      .max(0)
      .min(kLongestSequence);
}

Index PieceBuilder::placeQuery(ScalarBuilder &inner, Value local) const {
  Size first = axis.own[0].begin;
  return getBounded(inner, first)
             .orElse(Index(inner, local).isBelow(gapAt),
                     getBounded(inner, first + gap)) +
         local;
}

Index PieceBuilder::placeKey(ScalarBuilder &inner, Value local) const {
  return getBounded(inner, keys.begin) + local;
}

/// Whether other ranks have all the keys from `first` to `last`.
Value PieceBuilder::isOthers(ScalarBuilder &inner, Index first,
                             Index last) const {
  Value holds = getInteger(inner, 1, inner.getI1Type());
  for (const Interval &range : keys.shares->getOwn().own)
    holds = buildAnd(
        inner, holds,
        buildOr(inner, last.isBelow(getBounded(inner, range.begin)),
                first.isAtLeast(getBounded(inner, range.begin + range.count))));
  return holds;
}

Value PieceBuilder::buildSeed() {
  Value seed = whole.getSeed();
  Type i64 = builder.getI64Type();
  FloatAttr rate = whole.getDropoutAttr();
  return tabulate(
      builder, {6}, i64, {}, [&](ScalarBuilder &inner, ValueRange at) {
        auto readWord = [&](int64_t word) {
          return rate ? readElement(inner, seed, {})
                      : readElement(inner, seed, getSize(inner, word));
        };
        SmallVector<Value> words = {
            readWord(0),
            rate ? getInteger(
                       inner,
                       std::min<int64_t>(static_cast<int64_t>(
                                             rate.getValueAsDouble() * 0x1p32),
                                         UINT32_MAX),
                       i64)
                 : readWord(1)};
        for (const Size &place : {keys.begin, axis.own[0].begin, gapAt, gap})
          words.push_back(Index(inner, getSize(inner, place)).to(i64));
        Value chosen = words[0];
        for (auto [number, word] : llvm::drop_begin(llvm::enumerate(words)))
          chosen = arith::SelectOp::create(
              inner, Index(inner, at[0]).is(static_cast<int64_t>(number)), word,
              chosen);
        return chosen;
      });
}

/// A block that lies over old blocks of several marks is left to the mask.
Value PieceBuilder::buildMap() {
  Value map = whole.getBlockMap();
  int64_t height = whole.getBlockSize()->front(),
          width = whole.getBlockSize()->back();
  Size rows = queries.getOwnCount(), columns = getSizes(keys.key)[2];
  Sizes sizes = getSizes(map);
  sizes[2] = rows.ceilDiv(height);
  sizes[3] = columns.ceilDiv(width);
  Type i8 = builder.getI8Type();
  return tabulate(
      builder, sizes, i8, {}, [&](ScalarBuilder &inner, ValueRange at) {
        Index top = Index(inner, at[2]) * height,
              bottom = (top + height).min(rows) - 1;
        Index left = Index(inner, at[3]) * width,
              right = (left + width).min(columns) - 1;
        Index least(inner, getSize(inner, 2)), most(inner, getSize(inner, 0));
        for (Index row : {top, top.max(gapAt - 1).min(bottom),
                          top.max(gapAt).min(bottom), bottom})
          for (Index column : {left, right}) {
            Index mark(inner, readElement(inner, map,
                                          {at[0], at[1],
                                           placeQuery(inner, row) / height,
                                           placeKey(inner, column) / width}));
            least = least.min(mark);
            most = most.max(mark);
          }
        Index mark = most.orElse(least.is(most), 1);
        if (keys.skipsOwn) {
          mark = mark.orElse(isOthers(inner, left, right), mark.min(1));
          for (const Interval &range : keys.shares->getOwn().own)
            mark =
                mark.orElse(buildOr(inner, left.isBelow(range.begin),
                                    right.isAtLeast(range.begin + range.count)),
                            0);
        }
        return mark.to(i8);
      });
}

/// Adds to the mask, by the positions of the whole, what the piece's block map
/// cannot say.
void PieceBuilder::completeMask(AttentionOpInterface piece, bool readsMap) {
  Region &mask = piece.getMask();
  if (mask.empty()) {
    auto inner = ScalarBuilder::atBlockEnd(piece.getLoc(),
                                           addFunctionBlock(piece, mask, 0, 4));
    YieldOp::create(inner, getInteger(inner, 1, inner.getI1Type()));
  }
  Operation *yield = mask.front().getTerminator();
  ScalarBuilder inner(piece.getLoc(), yield);
  Value keeps = yield->getOperand(0);
  Index query(inner, mask.getArgument(2)), key(inner, mask.getArgument(3));
  if (readsMap) {
    appendCapture(piece, whole.getBlockMap());
    ArrayRef<int64_t> block = *whole.getBlockSize();
    Index mark(inner, readElement(inner, mask.getArguments().back(),
                                  {mask.getArgument(0), mask.getArgument(1),
                                   query / block[0], key / block[1]}));
    keeps = buildOr(inner, mark.is(2), buildAnd(inner, mark.is(1), keeps));
  }
  yield->setOperand(0, keys.skipsOwn
                           ? buildAnd(inner, keeps, isOthers(inner, key, key))
                           : keeps);
}

/// `ownDims` has the query's dimension of each capture that is this rank's
/// share.
void PieceBuilder::moveRegion(Region &region,
                              ArrayRef<std::optional<unsigned>> ownDims) {
  auto indices =
      llvm::filter_to_vector(region.getArguments(), [](Value argument) {
        return argument.getType().isIndex();
      });
  Value query = indices[2], key = indices[3];
  auto inner = ScalarBuilder::atBlockBegin(whole.getLoc(), &region.front());
  for (Value local : {query, key}) {
    auto uses = llvm::to_vector(llvm::make_pointer_range(local.getUses()));
    Value position =
        local == query ? placeQuery(inner, local) : placeKey(inner, local);
    for (OpOperand *use : uses)
      use->set(position);
  }
  for (auto [capture, dim] : llvm::zip(
           region.getArguments().drop_front(indices[3].getArgNumber() + 1),
           ownDims))
    if (dim)
      for (OpOperand &use : capture.getUses())
        use.getOwner()->setOperand(use.getOperandNumber() + 1 + *dim, query);
}

Operation *PieceBuilder::build() {
  Value seed = whole.getSeed() ? buildSeed() : nullptr;
  Value map = whole.getBlockMap() ? buildMap() : nullptr;
  auto piece = cast<AttentionOpInterface>(builder.clone(*whole));
  for (StringRef name :
       {kTokensAttr, kCallAttr, kCostAttr, StringLiteral("dropout")})
    piece->removeAttr(name);
  piece->setOperands(1, 2, {keys.key, keys.value});
  if (isa<AttentionBackwardOp>(piece)) {
    piece->getResult(1).setType(keys.key.getType());
    piece->getResult(2).setType(keys.value.getType());
  }
  unsigned last = piece->getNumOperands();
  for (Value option : {seed, map})
    if (option)
      piece->setOperand(--last, option);

  bool isExact = !map || (queries.isAlignedTo(whole.getBlockSize()->front()) &&
                          (!keys.shares || keys.shares->isAlignedTo(
                                               whole.getBlockSize()->back())));
  // -lap-simplify-attention derives it again, from the new mask.
  clear(piece.getTiles());
  if (!isExact || keys.skipsOwn)
    completeMask(piece, /*readsMap=*/!isExact);
  SmallVector<std::optional<unsigned>> ownDims;
  for (auto [number, capture] : llvm::enumerate(whole.getCaptures())) {
    std::optional<unsigned> dim = findQueryDim(whole, number);
    ownDims.push_back(dim && getSizes(capture)[*dim] ==
                                  getSizes(whole.getQuery())[2]
                          ? dim
                          : std::nullopt);
  }
  for (Region &region : piece->getRegions())
    if (!region.empty())
      moveRegion(region, ownDims);
  return piece;
}

Operation *shiplap::buildAttentionPiece(ScalarBuilder &builder,
                                        AttentionOpInterface op,
                                        const TokenShares &queries,
                                        const PieceKeys &keys) {
  return PieceBuilder(builder, op, queries, keys).build();
}

void shiplap::dropOutweighedPairs(AttentionOp piece,
                                  ArrayRef<Operation *> earlier) {
  // Only a CPU's kernels skip such tiles, and only a bias by the key makes them
  // common. The new score would also hide masks that are yet to be found.
  Region &score = piece.getScore();
  if (!getTargetName(piece->getParentOp()).starts_with("cpu") ||
      score.empty() || !dependsOn(getYielded(score), kKey) ||
      piece->hasAttr(kFindMasksAttr))
    return;
  Operation *yield = score.front().getTerminator();
  ScalarBuilder inner(piece.getLoc(), yield);
  auto number = [&](float value) -> Value {
    return arith::ConstantOp::create(inner, inner.getF32FloatAttr(value));
  };
  Value most;
  for (Operation *other : earlier) {
    appendCapture(piece, cast<AttentionOp>(other).getRowMax());
    Value own = readElement(inner, score.getArguments().back(),
                            score.getArguments().slice(kBatch, 3));
    most = most ? arith::MaximumFOp::create(inner, most, own) : own;
  }
  Value isWeightless = arith::CmpFOp::create(
      inner, arith::CmpFPredicate::OLT, getYielded(score),
      arith::SubFOp::create(inner, most, number(kWeightless)));
  yield->setOperand(0, arith::SelectOp::create(inner, isWeightless,
                                               number(-INFINITY),
                                               getYielded(score)));
}
