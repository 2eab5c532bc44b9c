#include "passes/attention/BlockMaps.h"

#include "dialects/lap/Generics.h"
#include "passes/attention/Masks.h"
#include "passes/attention/Tables.h"
#include "passes/attention/Tiles.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

#include <map>

using namespace mlir;
using namespace shiplap;
using Test = arith::CmpIPredicate;

bool shiplap::followsFromPositions(Value condition) {
  return llvm::all_of(getComputation(condition), [](Operation *op) {
    Value result = op->getResult(0);
    return (!isa<tensor::ExtractOp>(op) && result.getType().isIntOrIndex()) ||
           !(dependsOn(result, kQuery) || dependsOn(result, kKey));
  });
}

/// A position in a block. The last one of the sequence fills its block.
static Value locate(ScalarBuilder &builder, Value block, Value offset,
                    const Size &length) {
  Value first =
      arith::MulIOp::create(builder, block, getSize(builder, kMapBlock));
  return arith::MinSIOp::create(builder,
                                arith::AddIOp::create(builder, first, offset),
                                getSize(builder, length - 1));
}

namespace {
/// Which of b, h, q and k some conditions read.
using Reads = std::array<bool, 4>;

struct Counts {
  /// The kept pairs of each block, and how many it has.
  Value kept;
  int64_t all;
};
} // namespace

static Reads getReads(Value value) {
  return {dependsOn(value, kBatch), dependsOn(value, kHead),
          dependsOn(value, kQuery), dependsOn(value, kKey)};
}

static bool readsBothSides(Value value) {
  return dependsOn(value, kQuery) && dependsOn(value, kKey);
}

/// From the arguments of the block of `value` to a pair's b, h, q and k.
static IRMapping mapPair(lap::AttentionOpInterface op, Value value,
                         ValueRange pair) {
  ValueRange arguments = value.getParentBlock()->getArguments();
  IRMapping mapping;
  mapping.map(arguments.slice(kBatch, pair.size()), pair);
  mapping.map(arguments.drop_front(kCaptures), op.getCaptures());
  return mapping;
}

/// A value at each pair, as [B, H, rows, columns, query, key] of blocks. Those
/// that it does not read have size 1.
static Value
tabulateBlocks(ImplicitLocOpBuilder &builder, const Sizes &extents,
               const Reads &reads, Type type,
               function_ref<Value(ScalarBuilder &, ValueRange)> body) {
  Sizes sizes = {extents[0],
                 extents[1],
                 extents[2].ceilDiv(kMapBlock),
                 extents[3].ceilDiv(kMapBlock),
                 kMapBlock,
                 kMapBlock};
  for (auto [size, dim] : llvm::zip_equal(sizes, std::array{0, 1, 2, 3, 2, 3}))
    size = reads[dim] ? size : 1;
  return tabulate(
      builder, sizes, type, {}, [&](ScalarBuilder &inner, ValueRange at) {
        return body(inner,
                    {at[0], at[1], locate(inner, at[2], at[4], extents[2]),
                     locate(inner, at[3], at[5], extents[3])});
      });
}

/// Where a condition is made of values that each read the query or the key
/// alone, as `document[q] == document[k]` is: those values. Their extremes in
/// each block bound the condition, with no look at any pair.
static std::optional<SetVector<Value>> findSides(Value condition) {
  SetVector<Value> sides;
  for (Operation *op : getComputation(condition)) {
    if (!readsBothSides(op->getResult(0)))
      continue;
    if (!hasTightBounds(op))
      return std::nullopt;
    for (Value operand : op->getOperands())
      if (dependsOn(operand, kQuery) != dependsOn(operand, kKey))
        sides.insert(operand);
  }
  return sides.empty() ? std::nullopt : std::optional(sides);
}

/// Two tables of i64, with an element for each block.
static TileBounds findExtremes(ImplicitLocOpBuilder &builder,
                               lap::AttentionOpInterface op,
                               const Sizes &extents, Value side) {
  Type i64 = builder.getI64Type();
  Value all = tabulateBlocks(
      builder, extents, getReads(side), i64,
      [&](ScalarBuilder &inner, ValueRange pair) -> Value {
        IRMapping mapping = mapPair(op, side, pair);
        Value value = recompute(inner, side, mapping);
        if (value.getType().isIndex())
          return Index(inner, value).to(i64);
        return convertScalarToDtype(inner, inner.getLoc(), value, i64,
                                    value.getType().isInteger(1));
      });
  return {reduce<arith::MinSIOp>(builder, all, 4, INT64_MAX, 2),
          reduce<arith::MaxSIOp>(builder, all, 4, INT64_MIN, 2)};
}

/// Whether it reads a tensor with one index for the query and one for the key.
static bool readsMatrix(Value condition) {
  return llvm::any_of(getComputation(condition), [](Operation *op) {
    auto extract = dyn_cast<tensor::ExtractOp>(op);
    return extract && readsBothSides(extract) &&
           llvm::none_of(extract.getIndices(), readsBothSides);
  });
}

/// A matrix is summed by rows first, so that the long pass reads in order.
static Counts countKept(ImplicitLocOpBuilder &builder,
                        lap::AttentionOpInterface op, const Sizes &extents,
                        const Reads &reads, ArrayRef<Value> conditions) {
  auto ifRead = [&](int dim, const Size &size) {
    return reads[dim] ? size : Size(1);
  };
  Type i32 = builder.getI32Type();
  auto isKept = [&](ScalarBuilder &inner, ValueRange pair) -> Value {
    IRMapping mapping = mapPair(op, conditions.front(), pair);
    Value kept = getInteger(inner, 1, inner.getI1Type());
    for (Value condition : conditions)
      kept = buildAnd(inner, recompute(inner, condition, mapping), kept);
    return arith::ExtUIOp::create(inner, i32, kept);
  };
  int64_t all = (reads[2] ? kMapBlock : 1) * (reads[3] ? kMapBlock : 1);
  if (llvm::none_of(conditions, readsMatrix))
    return {reduce<arith::AddIOp>(
                builder, tabulateBlocks(builder, extents, reads, i32, isKept),
                4, 0, 2),
            all};

  Sizes sizes = {ifRead(0, extents[0]), ifRead(1, extents[1]),
                 extents[2].ceilDiv(kMapBlock), kMapBlock, extents[3]};
  Value pairs = tabulate(
      builder, sizes, i32, {}, [&](ScalarBuilder &inner, ValueRange at) {
        return isKept(inner, {at[0], at[1],
                              locate(inner, at[2], at[3], extents[2]), at[4]});
      });
  Value columns = reduce<arith::AddIOp>(builder, pairs, 3, 0);
  sizes[3] = extents[3].ceilDiv(kMapBlock);
  sizes[4] = kMapBlock;
  Value blocks = tabulate(
      builder, sizes, i32, {}, [&](ScalarBuilder &inner, ValueRange at) {
        return readElement(
            inner, columns,
            {at[0], at[1], at[2], locate(inner, at[3], at[4], extents[3])});
      });
  return {reduce<arith::AddIOp>(builder, blocks, 4, 0), all};
}

/// Whether the `tiles` region finds some pair of a tile kept, and all. `tile`
/// has its arguments before the captures.
static std::array<Value, 2> judgeTile(ScalarBuilder &builder,
                                      lap::AttentionOpInterface op,
                                      ValueRange tile) {
  Block &tiles = op.getTiles().front();
  IRMapping mapping;
  mapping.map(tiles.getArguments(), tile);
  mapping.map(tiles.getArguments().drop_front(tile.size()), op.getCaptures());
  Operation *yield = tiles.getTerminator();
  return {recompute(builder, yield->getOperand(0), mapping),
          recompute(builder, yield->getOperand(1), mapping)};
}

static std::array<Value, 2> judgeBlock(ScalarBuilder &builder,
                                       lap::AttentionOpInterface op,
                                       const Sizes &extents, ValueRange at) {
  SmallVector<Value> arguments(at.take_front(2));
  for (int dim : {2, 3})
    for (int64_t offset : {int64_t{0}, kMapBlock - 1})
      arguments.push_back(
          locate(builder, at[dim], getSize(builder, offset), extents[dim]));
  return judgeTile(builder, op, arguments);
}

Value shiplap::buildBlockMap(ImplicitLocOpBuilder &builder,
                             lap::AttentionOpInterface op,
                             ArrayRef<Value> others) {
  Sizes extents = lap::getSizes(op.getQuery());
  extents[3] = lap::getSizes(op.getKey())[2];
  // Apart, a mask of keys costs one pass over the keys.
  std::map<Reads, SmallVector<Value>> groups;
  SmallVector<Value> bounded;
  llvm::MapVector<Value, TileBounds> extremes;
  for (Value condition : others) {
    std::optional<SetVector<Value>> sides = findSides(condition);
    if (!sides) {
      groups[getReads(condition)].push_back(condition);
      continue;
    }
    bounded.push_back(condition);
    for (Value side : *sides)
      if (!extremes.contains(side))
        extremes[side] = findExtremes(builder, op, extents, side);
  }
  SmallVector<Counts> counts;
  Sizes sizes = {1, 1, extents[2].ceilDiv(kMapBlock),
                 extents[3].ceilDiv(kMapBlock)};
  for (const auto &[reads, conditions] : groups)
    counts.push_back(countKept(builder, op, extents, reads, conditions));
  for (int dim : {0, 1})
    if (!op.getTiles().getArgument(dim).use_empty() ||
        llvm::any_of(others, [&](Value other) { return getReads(other)[dim]; }))
      sizes[dim] = extents[dim];

  Type i8 = builder.getI8Type(), i32 = builder.getI32Type();
  return tabulate(
      builder, sizes, i8, {}, [&](ScalarBuilder &inner, ValueRange at) {
        auto [some, all] = judgeBlock(inner, op, extents, at);
        SmallVector<std::pair<Value, TileBounds>> varying;
        for (auto [side, tables] : extremes) {
          auto read = [&, type = side.getType()](Value table) -> Value {
            Value extreme = readElement(inner, table, at);
            return type.isInteger(1)
                       ? arith::TruncIOp::create(inner, type, extreme)
                       : extreme;
          };
          varying.push_back({side, {read(tables.low), read(tables.high)}});
        }
        for (Value condition : bounded) {
          TileBounds kept =
              buildBounds(inner, condition,
                          mapPair(op, condition, at.take_front(2)), varying);
          some = buildAnd(inner, some, kept.high);
          all = buildAnd(inner, all, kept.low);
        }
        for (const Counts &group : counts) {
          Value kept = readElement(inner, group.kept, at);
          auto compare = [&](Test test, int64_t count) {
            return arith::CmpIOp::create(inner, test, kept,
                                         getInteger(inner, count, i32));
          };
          some = arith::AndIOp::create(inner, some, compare(Test::ne, 0));
          all = arith::AndIOp::create(inner, all, compare(Test::eq, group.all));
        }
        return arith::AddIOp::create(inner,
                                     arith::ExtUIOp::create(inner, i8, some),
                                     arith::ExtUIOp::create(inner, i8, all));
      });
}

BlockGrid::BlockGrid(lap::AttentionOpInterface op, Size keys)
    : op(op), keys(std::move(keys)) {
  Value map = op.getBlockMap();
  if (map) {
    height = op.getBlockSize()->front();
    width = op.getBlockSize()->back();
  }
  for (unsigned dim : {0, 1}) {
    bool isRead =
        (map && lap::getSizes(map)[dim] != 1) ||
        (!op.getTiles().empty() && !op.getTiles().getArgument(dim).use_empty());
    extents.push_back(isRead ? lap::getSizes(op.getQuery())[dim] : Size(1));
  }
  extents.push_back(this->keys.ceilDiv(width));
}

Value BlockGrid::mayKeep(ScalarBuilder &builder, Value batch, Value head,
                         Value firstQuery, Value lastQuery,
                         Value column) const {
  lap::AttentionOpInterface attention = op;
  Value some = getInteger(builder, 1, builder.getI1Type());
  if (!attention.getTiles().empty()) {
    Index left = Index(builder, column) * width;
    some = judgeTile(builder, attention,
                     {batch, head, firstQuery, lastQuery, left,
                      (left + width).min(keys) - 1})[0];
  }
  if (!attention.getBlockMap())
    return some;
  Index mark(
      builder,
      readElement(builder, attention.getBlockMap(),
                  {batch, head, Index(builder, firstQuery) / height, column}));
  return buildOr(builder, mark.is(2), buildAnd(builder, mark.is(1), some));
}

Value RowRange::meets(ScalarBuilder &builder, Value batch, Value head,
                      Value low, Value high) const {
  auto compare = [&](Test test, Value query, Value bounds) {
    return arith::CmpIOp::create(
        builder, test,
        arith::IndexCastOp::create(builder, builder.getI32Type(), query),
        tensor::ExtractOp::create(builder, bounds, ValueRange{batch, head}));
  };
  return arith::AndIOp::create(builder, compare(Test::sge, high, first),
                               compare(Test::sle, low, last));
}

RowRange shiplap::buildLowRows(ImplicitLocOpBuilder &builder, Value rowMax,
                               float threshold) {
  Type i32 = builder.getI32Type();
  auto listRows = [&](int64_t otherwise) {
    return tabulate(builder, lap::getSizes(rowMax), i32, rowMax,
                    [&](ScalarBuilder &inner, ValueRange at) {
                      Value isLow = arith::CmpFOp::create(
                          inner, arith::CmpFPredicate::ULE, at[3],
                          arith::ConstantOp::create(
                              inner, inner.getF32FloatAttr(threshold)));
                      return arith::SelectOp::create(
                          inner, isLow,
                          arith::IndexCastOp::create(inner, i32, at[2]),
                          getInteger(inner, otherwise, i32));
                    });
  };
  return {reduce<arith::MinSIOp>(builder, listRows(INT32_MAX), 2, INT32_MAX),
          reduce<arith::MaxSIOp>(builder, listRows(INT32_MIN), 2, INT32_MIN)};
}

Value shiplap::buildMapWithRows(ImplicitLocOpBuilder &builder, Value map,
                                const RowRange &rows) {
  Sizes sizes = lap::getSizes(rows.first);
  llvm::append_range(sizes, llvm::drop_begin(lap::getSizes(map), 2));
  Type i8 = builder.getI8Type();
  return tabulate(
      builder, sizes, i8, {}, [&](ScalarBuilder &inner, ValueRange at) {
        Value low =
            arith::MulIOp::create(inner, at[2], getSize(inner, kMapBlock));
        Value high =
            arith::AddIOp::create(inner, low, getSize(inner, kMapBlock - 1));
        Value meets = rows.meets(inner, at[0], at[1], low, high);
        return arith::MaxSIOp::create(inner, readElement(inner, map, at),
                                      arith::ExtUIOp::create(inner, i8, meets));
      });
}
