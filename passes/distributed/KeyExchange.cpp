#include "passes/distributed/KeyExchange.h"

#include "passes/attention/BlockMaps.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// So many of a rank's keys travel together, or not at all.
static constexpr int64_t kParcel = 64;

static Index lookUp(ScalarBuilder &builder, Value table, ValueRange place) {
  return {builder, readElement(builder, table, place)};
}

/// The first position and the count of one range in a table of them.
static std::pair<Index, Index> lookUpRange(ScalarBuilder &builder, Value table,
                                           Value rank, Value range) {
  return {lookUp(builder, table, {rank, range, getSize(builder, 0)}),
          lookUp(builder, table, {rank, range, getSize(builder, 1)})};
}

/// [rank, block of keys]: 1 if some query of that rank may keep one of them.
static Value buildWantedBlocks(ScalarBuilder &builder, const BlockGrid &grid,
                               const TokenShares &queries) {
  Value table = queries.buildTable(builder);
  Type i32 = builder.getI32Type();
  auto judge = [&](ScalarBuilder &inner, ValueRange at) {
    auto [begin, count] = lookUpRange(inner, table, at[0], at[3]);
    Index top = (begin / grid.height + at[4]) * grid.height;
    Index low = top.max(begin), end = (top + grid.height).min(begin + count);
    Index first = low.min(queries.getLength() - 1);
    Value keeps =
        grid.mayKeep(inner, at[1], at[2], first, (end - 1).max(first), at[5]);
    return arith::ExtUIOp::create(inner, i32,
                                  buildAnd(inner, low.isBelow(end), keeps));
  };
  Sizes sizes = {queries.getRanks(),
                 grid.extents[0],
                 grid.extents[1],
                 queries.getRangesOfRank(),
                 queries.getLargestShare().ceilDiv(grid.height) + 1,
                 grid.extents[2]};
  return reduce<arith::MaxSIOp>(
      builder, tabulate(builder, sizes, i32, {}, judge), 1, 0, /*count=*/4);
}

/// The position of a rank's key. Past its last, it gives some other position.
Index KeyExchange::locate(ScalarBuilder &inner, Index rank, Index local) const {
  auto [begin, count] = lookUpRange(inner, ranges, rank, getSize(inner, 0));
  Index position = begin + local;
  if (keys.getRangesOfRank() == 2) {
    Index second = lookUpRange(inner, ranges, rank, getSize(inner, 1)).first;
    position = position.orElse(local.isBelow(count), second + local - count);
  }
  return position.min(keys.getLength() - 1);
}

Index KeyExchange::getCount(ScalarBuilder &inner, Index rank) const {
  Index count(inner, getSize(inner, 0));
  for (int64_t range = 0; range < keys.getRangesOfRank(); ++range)
    count =
        count + lookUpRange(inner, ranges, rank, getSize(inner, range)).second;
  return count;
}

KeyExchange::KeyExchange(ScalarBuilder &builder, AttentionOpInterface op,
                         const TokenShares &queries, const TokenShares &keys)
    : builder(builder), keys(keys),
      parcels(keys.getLargestShare().ceilDiv(kParcel)),
      ranges(keys.buildTable(builder)) {
  BlockGrid grid(op, keys.getLength());
  Value blocks = buildWantedBlocks(builder, grid, queries);
  Type i32 = builder.getI32Type();
  Value each = tabulate(
      builder, {2, keys.getRanks(), parcels, kParcel}, i32, {},
      [&](ScalarBuilder &inner, ValueRange at) {
        Index other(inner, at[1]), own(inner, getSize(inner, keys.getRank()));
        Value isOurs = Index(inner, at[0]).is(kOurs);
        Index owner = own.orElse(isOurs, other);
        Index local = Index(inner, at[2]) * kParcel + at[3];
        Index isWanted = lookUp(inner, blocks,
                                {other.orElse(isOurs, own),
                                 locate(inner, owner, local) / grid.width});
        Value stays = buildOr(inner, other.is(own),
                              local.isAtLeast(getCount(inner, owner)));
        return Index(inner, getSize(inner, 0)).orElse(stays, isWanted).to(i32);
      });
  wanted = reduce<arith::MaxSIOp>(builder, each, 3, 0);

  // The sort is stable, so parcels stay in the order of their ranks.
  Sizes flat = {2, parcels * keys.getRanks()};
  auto findOrder = [&](Value source, bool descending) {
    return SortOp::create(builder, source.getType(),
                          getTensorType(flat, builder.getI64Type()), source,
                          /*dim=*/1, descending, /*is_unsigned=*/false)
        .getIndices();
  };
  contents = findOrder(buildReshape(builder, wanted, flat), true);
  places = findOrder(contents, false);
}

/// The row of a message that has one of a rank's keys, or -1.
Index KeyExchange::findRow(ScalarBuilder &inner, Side side, Index rank,
                           Index local) const {
  Value number = getSize(inner, side);
  Index parcel = local / kParcel;
  Index place = lookUp(inner, places, {number, rank * parcels + parcel});
  return (place * kParcel + local % kParcel)
      .orElse(lookUp(inner, wanted, {number, rank, parcel}).is(1), -1);
}

/// The rows of a message, if all the keys are wanted.
Size KeyExchange::getCapacity(Side side) const {
  Size each = side == kOurs ? keys.getOwnCount().ceilDiv(kParcel) : parcels;
  return each * (keys.getRanks() - 1) * kParcel;
}

/// A message is [row, B, heads, width].
Value KeyExchange::start(Value tensor, Side side, StringRef label) {
  Sizes sizes = getSizes(tensor);
  Type i64 = builder.getI64Type(), element = getElementTypeOrSelf(tensor);
  Value rows =
      tabulate(builder, {getCapacity(side)}, i64, {},
               [&](ScalarBuilder &inner, ValueRange at) {
                 Index row(inner, at[0]);
                 Index parcel = lookUp(inner, contents,
                                       {getSize(inner, side), row / kParcel});
                 Index local = parcel % parcels * kParcel + row % kParcel;
                 return (side == kOurs ? local.min(sizes[2] - 1)
                                       : locate(inner, parcel / parcels, local))
                     .to(i64);
               });
  Value message = tabulate(
      builder, {getCapacity(side), sizes[0], sizes[1], sizes[3]}, element, {},
      [&](ScalarBuilder &inner, ValueRange at) {
        return readElement(inner, tensor,
                           {at[1], at[2], lookUp(inner, rows, at[0]), at[3]});
      });
  Value totals = reduce<arith::AddIOp>(builder, wanted, 2, 0);
  Value counts = tabulate(builder, getSizes(totals), i64, {},
                          [&](ScalarBuilder &inner, ValueRange at) {
                            Index own = (Index(inner, at[0]) + side) % 2;
                            return (lookUp(inner, totals, {own, at[1]}) *
                                    (sizes[0] * sizes[1] * sizes[3] * kParcel))
                                .to(i64);
                          });
  Type received = withSize(message, 0, getCapacity(Side(1 - side)));
  return AllToAllStartOp::create(builder, builder.getType<FutureType>(received),
                                 message, counts, keys.getGroup().getName(),
                                 nullptr, nullptr,
                                 builder.getStringAttr(label));
}

Value KeyExchange::startFetch(Value own, StringRef label) {
  return start(own, kOurs, label);
}

Value KeyExchange::startReturn(Value gradient, StringRef label) {
  return start(gradient, kTheirs, label);
}

/// Scalar code: an element of a message, or zero if `row` is -1.
static Value readRow(ScalarBuilder &builder, Value message, Index row,
                     Value batch, Value head, Value column) {
  Value element =
      readElement(builder, message, {row.max(0), batch, head, column});
  return arith::SelectOp::create(
      builder, row.isAtLeast(0), element,
      arith::ConstantOp::create(builder,
                                builder.getZeroAttr(element.getType())));
}

Value KeyExchange::finishFetch(Value future) {
  Type i64 = builder.getI64Type();
  Value candidates = tabulate(
      builder, {keys.getRanks(), keys.getLength()}, i64, {},
      [&](ScalarBuilder &inner, ValueRange at) {
        Index rank(inner, at[0]), position(inner, at[1]);
        Index local(inner, getSize(inner, -1)),
            before(inner, getSize(inner, 0));
        for (int64_t range = 0; range < keys.getRangesOfRank(); ++range) {
          auto [begin, count] =
              lookUpRange(inner, ranges, rank, getSize(inner, range));
          local = (position - begin + before)
                      .orElse(buildAnd(inner, position.isAtLeast(begin),
                                       position.isBelow(begin + count)),
                              local);
          before = count;
        }
        return findRow(inner, kTheirs, rank, local.max(0))
            .orElse(local.isAtLeast(0), -1)
            .to(i64);
      });
  Value rows = reduce<arith::MaxSIOp>(builder, candidates, 0, -1);

  Value message = WaitOp::create(builder, future).getResult(0);
  Sizes sizes = getSizes(message);
  return tabulate(builder, {sizes[1], sizes[2], keys.getLength(), sizes[3]},
                  getElementTypeOrSelf(message), {},
                  [&](ScalarBuilder &inner, ValueRange at) {
                    return readRow(inner, message, lookUp(inner, rows, at[2]),
                                   at[0], at[1], at[3]);
                  });
}

Value KeyExchange::finishReturn(Value future, Value own) {
  Type i64 = builder.getI64Type(), element = getElementTypeOrSelf(own);
  Value rows = tabulate(
      builder, {keys.getRanks(), keys.getOwnCount()}, i64, {},
      [&](ScalarBuilder &inner, ValueRange at) {
        return findRow(inner, kOurs, {inner, at[0]}, {inner, at[1]}).to(i64);
      });
  Value message = WaitOp::create(builder, future).getResult(0);
  return tabulate(builder, getSizes(own), element, own,
                  [&](ScalarBuilder &inner, ValueRange at) {
                    SmallVector<Value> terms = {at[4]};
                    for (int64_t rank = 0; rank < keys.getRanks(); ++rank)
                      if (keys.getRank() != rank)
                        terms.push_back(readRow(
                            inner, message,
                            lookUp(inner, rows, {getSize(inner, rank), at[2]}),
                            at[0], at[1], at[3]));
                    return buildWideSum(inner, terms);
                  });
}
