#include "passes/attention/BlockMaps.h"

#include "dialects/lap/Generics.h"
#include "passes/attention/Masks.h"
#include "passes/attention/Tables.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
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

/// Rows are summed before columns, so that the long pass reads in order.
static Counts countKept(ImplicitLocOpBuilder &builder,
                        lap::AttentionOpInterface op, const Sizes &extents,
                        const Reads &reads, ArrayRef<Value> conditions) {
  auto ifRead = [&](int dim, const Size &size) {
    return reads[dim] ? size : Size(1);
  };
  Sizes sizes = {ifRead(0, extents[0]), ifRead(1, extents[1]),
                 ifRead(2, extents[2].ceilDiv(kMapBlock)), ifRead(2, kMapBlock),
                 ifRead(3, extents[3])};
  Type i32 = builder.getI32Type();
  Value pairs = tabulate(
      builder, sizes, i32, {}, [&](ScalarBuilder &inner, ValueRange at) {
        Block &score = *Value(conditions.front()).getParentBlock();
        IRMapping mapping;
        mapping.map(score.getArguments().slice(kBatch, 4),
                    ValueRange{at[0], at[1],
                               locate(inner, at[2], at[3], extents[2]), at[4]});
        mapping.map(score.getArguments().drop_front(kCaptures),
                    op.getCaptures());
        Value kept = getInteger(inner, 1, inner.getI1Type());
        for (Value condition : conditions)
          kept = inner.createOrFold<arith::AndIOp>(
              recompute(inner, condition, mapping), kept);
        return arith::ExtUIOp::create(inner, i32, kept);
      });
  Value columns = reduce<arith::AddIOp>(builder, pairs, 3, 0);
  sizes[3] = ifRead(3, extents[3].ceilDiv(kMapBlock));
  sizes[4] = ifRead(3, kMapBlock);
  Value blocks = tabulate(
      builder, sizes, i32, {}, [&](ScalarBuilder &inner, ValueRange at) {
        return readElement(
            inner, columns,
            {at[0], at[1], at[2], locate(inner, at[3], at[4], extents[3])});
      });
  return {reduce<arith::AddIOp>(builder, blocks, 4, 0),
          (reads[2] ? kMapBlock : 1) * (reads[3] ? kMapBlock : 1)};
}

/// Whether the `tiles` region finds some pair of a block kept, and all.
static std::array<Value, 2> judgeBlock(ScalarBuilder &builder,
                                       lap::AttentionOpInterface op,
                                       const Sizes &extents, ValueRange at) {
  SmallVector<Value> arguments(at.take_front(2));
  for (int dim : {2, 3})
    for (int64_t offset : {int64_t{0}, kMapBlock - 1})
      arguments.push_back(
          locate(builder, at[dim], getSize(builder, offset), extents[dim]));
  llvm::append_range(arguments, op.getCaptures());
  Block &tiles = op.getTiles().front();
  IRMapping mapping;
  mapping.map(tiles.getArguments(), arguments);
  Operation *yield = tiles.getTerminator();
  return {recompute(builder, yield->getOperand(0), mapping),
          recompute(builder, yield->getOperand(1), mapping)};
}

Value shiplap::buildBlockMap(ImplicitLocOpBuilder &builder,
                             lap::AttentionOpInterface op,
                             ArrayRef<Value> others) {
  Sizes extents = lap::getSizes(op.getQuery());
  extents[3] = lap::getSizes(op.getKey())[2];
  // Apart, a mask of keys costs one pass over the keys.
  std::map<Reads, SmallVector<Value>> groups;
  for (Value condition : others)
    groups[{dependsOn(condition, kBatch), dependsOn(condition, kHead),
            dependsOn(condition, kQuery), dependsOn(condition, kKey)}]
        .push_back(condition);
  SmallVector<Counts> counts;
  Sizes sizes = {1, 1, extents[2].ceilDiv(kMapBlock),
                 extents[3].ceilDiv(kMapBlock)};
  for (const auto &[reads, conditions] : groups)
    counts.push_back(countKept(builder, op, extents, reads, conditions));
  for (int dim : {0, 1})
    if (!op.getTiles().getArgument(dim).use_empty() ||
        llvm::any_of(groups, [&](auto &group) { return group.first[dim]; }))
      sizes[dim] = extents[dim];

  Type i8 = builder.getI8Type(), i32 = builder.getI32Type();
  return tabulate(
      builder, sizes, i8, {}, [&](ScalarBuilder &inner, ValueRange at) {
        auto [some, all] = judgeBlock(inner, op, extents, at);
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
