#include "passes/distributed/TokenJoins.h"

#include "dialects/lap/Origin.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

static Value buildSumOfRanks(ScalarBuilder &builder, Value term,
                             GroupAttr group) {
  Type type = term.getType();
  bool widens =
      isa<FloatType>(getElementTypeOrSelf(type)) && getElementBytes(type) < 4;
  if (widens)
    term = ScaledSumOp::create(
        builder, getTensorType(getSizes(type), builder.getF32Type()), term,
        nullptr, nullptr);
  Value future = AllReduceStartOp::create(
      builder, builder.getType<FutureType>(term.getType()), term,
      Reduction::Sum, group.getName(),
      builder.getStringAttr(getOriginName(term.getLoc())));
  Value sum = WaitOp::create(builder, future).getResult(0);
  return widens ? ScaledSumOp::create(builder, type, sum, nullptr, nullptr)
                : sum;
}

/// `tensor` is [a, b, c].
static Value swapFirstTwo(ScalarBuilder &builder, Value tensor) {
  Sizes sizes = getSizes(tensor);
  std::swap(sizes[0], sizes[1]);
  return PermuteOp::create(builder,
                           getTensorType(sizes, getElementTypeOrSelf(tensor)),
                           tensor, ArrayRef<int64_t>{1, 0, 2});
}

/// Shares differ in length, which an all-to-all allows and an all-gather does
/// not.
static Value buildGatherOfRanks(ScalarBuilder &builder, const Join &join,
                                const TokenShares &shares) {
  Cut cut = *join.form.cut;
  Sizes sizes = getSizes(join.getWhole());
  Size before = product(ArrayRef(sizes).take_front(cut.dim)) * cut.outer;
  Size after = product(ArrayRef(sizes).drop_front(cut.dim + 1)) * cut.inner;
  Size count = cut.getCount();
  int64_t ranks = shares.getRanks();
  Value own = swapFirstTwo(
      builder, buildReshape(builder, join.getOwn(), {before, count, after}));
  own = buildReshape(builder, own, {1, count, before, after});
  Value copies = BroadcastOp::create(builder, withSize(own, 0, ranks), own);
  copies = buildReshape(builder, copies, {count * ranks, before, after});

  Sizes received;
  Size total;
  SmallVector<Interval> chunks(2 * ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    Axis axis = shares.getAxis(rank);
    cut.axis = &axis;
    received.push_back(cut.getCount());
    for (auto [chunk, range] :
         llvm::zip(std::array{rank, 2 * ranks - 1 - rank}, cut.getRanges())) {
      chunks[chunk] = {total, range.count};
      total += range.count;
    }
  }
  Value future = AllToAllStartOp::create(
      builder, builder.getType<FutureType>(withSize(copies, 0, total)), copies,
      /*counts=*/nullptr, shares.getGroup().getName(),
      builder.getAttr<SizesAttr>(Sizes(ranks, count)),
      builder.getAttr<SizesAttr>(received),
      builder.getStringAttr(getOriginName(own.getLoc())));
  Value all = WaitOp::create(builder, future).getResult(0);
  auto parts = llvm::map_to_vector(chunks, [&](const Interval &chunk) {
    return buildSlice(builder, all, 0, chunk);
  });
  // The slice only spells the length as the whole does.
  all = buildSlice(builder, buildConcat(builder, all.getLoc(), parts, 0), 0,
                   {0, cut.extent});
  return buildReshape(builder, swapFirstTwo(builder, all), sizes);
}

void shiplap::joinTokens(const Join &join, GroupAttr group, int64_t block,
                         SizesAttr shifts) {
  ScalarBuilder builder(join.getOwn().getLoc(), join.placeholder);
  const std::optional<Cut> &cut = join.form.cut;
  join.getWhole().replaceAllUsesWith(
      cut ? buildGatherOfRanks(builder, join,
                               {group, cut->axis->extent, block, shifts})
          : buildSumOfRanks(builder, join.getOwn(), group));
  join.placeholder->erase();
}

void shiplap::takeFromFirstRank(Value tensor, GroupAttr group) {
  if (tensor.use_empty())
    return;
  ScalarBuilder builder(tensor.getLoc(), tensor.getContext());
  builder.setInsertionPointAfterValue(tensor);
  auto start = BroadcastStartOp::create(
      builder, builder.getType<FutureType>(tensor.getType()), tensor,
      /*peer=*/0U, group.getName().getValue());
  tensor.replaceAllUsesExcept(WaitOp::create(builder, start).getResult(0),
                              start);
}
