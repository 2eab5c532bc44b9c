#include "passes/distributed/Shares.h"

#include "passes/analysis/GradientSync.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

Interval Shares::getOwn(const Size &extent) const {
  Size chunk = extent.ceilDiv(getRanks()),
       begin = (getRank() * chunk).min(extent);
  return {begin, chunk.min(extent - begin)};
}

Cut Shares::getCut(Value whole, unsigned dim) {
  Size extent = getSizes(whole)[dim];
  auto known = llvm::find_if(
      axes, [&](const Axis &axis) { return axis.extent == extent; });
  if (known != axes.end())
    return {*known, dim};
  axes.push_back({extent, {getOwn(extent)}});
  return {axes.back(), dim};
}

static Sizes replaceSize(const Shares::Member &member, const Size &size) {
  Sizes sizes = member.sizes;
  sizes[member.dim] = size;
  return sizes;
}

Size Shares::getWidth(const Member &member) const {
  return product(replaceSize(member, getChunk(member)));
}

static Value buildPadded(OpBuilder &builder, const Shares::Member &member,
                         const Size &size) {
  Value tensor = member.tensor;
  Size missing = size - getSizes(tensor)[member.dim];
  if (missing == 0)
    return tensor;
  Value zeros = buildZeros(builder, tensor.getLoc(),
                           withSize(tensor, member.dim, missing));
  return buildConcat(builder, tensor.getLoc(), {tensor, zeros}, member.dim);
}

/// Swaps the first two of the three factors of `tensor`.
static Value buildSwapped(OpBuilder &builder, Value tensor, const Size &first,
                          const Size &second, const Size &third) {
  if (first == 1 || second == 1)
    return tensor;
  return PermuteOp::create(
      builder, tensor.getLoc(),
      getTensorType({second, first, third}, getElementTypeOrSelf(tensor)),
      buildReshape(builder, tensor, {first, second, third}),
      ArrayRef<int64_t>{1, 0, 2});
}

static Size countOuter(const Shares::Member &member) {
  return product(ArrayRef(member.sizes).take_front(member.dim));
}

static Size countInner(const Shares::Member &member) {
  return product(ArrayRef(member.sizes).drop_front(member.dim + 1));
}

static FutureType getFlatFuture(Value like, const Size &count) {
  return FutureType::get(
      like.getContext(),
      Type(getTensorType(count, getElementTypeOrSelf(like))));
}

/// Names a start, and gives what its wait does.
static Value buildWait(OpBuilder &builder, Operation *start, StringRef verb,
                       Shares::Names names) {
  if (!names.empty()) {
    start->setAttr(
        "label",
        builder.getStringAttr(
            verb + getBucketLabel(cast<StringAttr>(names[0]), names.size())));
    start->setAttr(kParametersAttr, builder.getArrayAttr(names));
  }
  return WaitOp::create(builder, start->getLoc(), start->getResult(0))
      .getResult(0);
}

SmallVector<Value> Shares::buildReduceScatter(OpBuilder &builder,
                                              OpBuilder &later,
                                              ArrayRef<Member> wholes,
                                              Reduction reduction,
                                              Names names) const {
  SmallVector<Value> columns, shares;
  Size width;
  for (const Member &whole : wholes) {
    Value padded = buildPadded(builder, whole, getRanks() * getChunk(whole));
    Value byRank = buildSwapped(builder, padded, countOuter(whole), getRanks(),
                                getChunk(whole) * countInner(whole));
    columns.push_back(
        buildReshape(builder, byRank, {getRanks(), getWidth(whole)}));
    width += getWidth(whole);
  }
  Location loc = columns[0].getLoc();
  Value flat = buildReshape(builder, buildConcat(builder, loc, columns, 1),
                            getRanks() * width);
  auto start =
      ReduceScatterStartOp::create(builder, loc, getFlatFuture(flat, width),
                                   flat, reduction, group.getName());
  Value row = buildWait(later, start, "", names);
  Size begin;
  for (const Member &whole : wholes) {
    Value chunk =
        buildReshape(later, buildSlice(later, row, 0, {begin, getWidth(whole)}),
                     replaceSize(whole, getChunk(whole)));
    shares.push_back(buildSlice(later, chunk, whole.dim,
                                {0, getOwn(whole.sizes[whole.dim]).count}));
    begin += getWidth(whole);
  }
  return shares;
}

Value Shares::buildRow(OpBuilder &builder, ArrayRef<Member> shares) const {
  SmallVector<Value> columns;
  for (const Member &share : shares)
    columns.push_back(buildReshape(builder,
                                   buildPadded(builder, share, getChunk(share)),
                                   getWidth(share)));
  return buildConcat(builder, columns[0].getLoc(), columns, 0);
}

SmallVector<Value> Shares::buildWholes(OpBuilder &builder, Value rows,
                                       ArrayRef<Member> shares) const {
  Size width, begin;
  for (const Member &share : shares)
    width += getWidth(share);
  Value matrix = buildReshape(builder, rows, {getRanks(), width});
  SmallVector<Value> wholes;
  for (const Member &share : shares) {
    Value columns = buildSlice(builder, matrix, 1, {begin, getWidth(share)});
    Value inOrder =
        buildSwapped(builder, columns, getRanks(), countOuter(share),
                     getChunk(share) * countInner(share));
    Value padded = buildReshape(
        builder, inOrder, replaceSize(share, getRanks() * getChunk(share)));
    wholes.push_back(
        buildSlice(builder, padded, share.dim, {0, share.sizes[share.dim]}));
    begin += getWidth(share);
  }
  return wholes;
}

SmallVector<Value> Shares::buildAllGather(OpBuilder &builder,
                                          ArrayRef<Member> shares,
                                          Names names) const {
  Value row = buildRow(builder, shares);
  auto start = AllGatherStartOp::create(
      builder, row.getLoc(), getFlatFuture(row, getRanks() * getSizes(row)[0]),
      row, group.getName());
  return buildWholes(builder, buildWait(builder, start, "gather ", names),
                     shares);
}

Value Shares::buildGatherTo(OpBuilder &builder, const Member &share,
                            int64_t owner, Names names) const {
  Value row = buildRow(builder, share);
  bool isOwner = getRank() == owner;
  Sizes sent(*getRanks().getConstant()),
      received(sent.size(), isOwner ? getWidth(share) : 0);
  sent[owner] = getWidth(share);
  auto start = AllToAllStartOp::create(
      builder, row.getLoc(), getFlatFuture(row, getRanks() * received[0]), row,
      /*counts=*/nullptr, group.getName(), builder.getAttr<SizesAttr>(sent),
      builder.getAttr<SizesAttr>(received), /*label=*/nullptr);
  Value rows = buildWait(builder, start, "collect ", names);
  return isOwner ? buildWholes(builder, rows, share)[0] : Value();
}

Value Shares::buildBroadcast(OpBuilder &builder, Value tensor, int64_t owner,
                             Names names) const {
  auto start = BroadcastStartOp::create(
      builder, tensor.getLoc(), builder.getType<FutureType>(tensor.getType()),
      tensor, builder.getI32IntegerAttr(static_cast<int32_t>(owner)),
      group.getName());
  return buildWait(builder, start, "gather ", names);
}
