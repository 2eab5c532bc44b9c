#include "passes/distributed/Balance.h"

#include "passes/analysis/Groups.h"
#include "passes/attention/BlockMaps.h"
#include "passes/distributed/Stages.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// Work within this share of a rank's counts as equal. Borders then move as
/// little as they can, since other borders take another binding.
static constexpr int64_t kToleranceParts = 50;
/// More than a sequence has blocks.
static constexpr int64_t kMostBlocks = 1 << 22;

SizesAttr shiplap::declareShifts(func::FuncOp function, int64_t ranks) {
  SmallVector<int64_t> typical(getTypicalSymbols(function));
  Sizes shifts;
  for (int64_t border = 1; border < ranks; ++border) {
    shifts.push_back(Size::symbol(typical.size()) -
                     Size::symbol(typical.size() + 1));
    typical.append(2, 0);
  }
  Builder builder(function);
  function->setAttr(kSymbolsAttr, builder.getDenseI64ArrayAttr(typical));
  noteStage(function, "shifts", builder.getI64IntegerAttr(2 * (ranks - 1)));
  return builder.getAttr<SizesAttr>(shifts);
}

/// The tensors that all ranks can compute alike before the step, with little
/// work.
static DenseSet<Value> findEarlyTensors(func::FuncOp function) {
  DenseSet<Value> early;
  for (BlockArgument argument : function.getArguments())
    if (!function.getArgAttr(argument.getArgNumber(), kDrawnAttr))
      early.insert(argument);
  for (Operation &op : function.front())
    if (isMemoryEffectFree(&op) &&
        !isa<MatmulOp, GroupedMatmulOp, AttentionOpInterface, CallOp>(op) &&
        llvm::all_of(getReads(&op),
                     [&](Value read) { return early.contains(read); }))
      early.insert_range(op.getResults());
  return early;
}

static bool hasEarlyTiles(AttentionOp op, const DenseSet<Value> &early) {
  for (auto [capture, argument] : llvm::zip(
           op.getCaptures(),
           op.getTiles().getArguments().take_back(op.getCaptures().size())))
    if (!argument.use_empty() && !early.contains(capture))
      return false;
  return !op.getBlockMap() || early.contains(op.getBlockMap());
}

/// For each block of queries, the keys that its first row may keep, over all
/// batches and heads.
static Value countWork(ScalarBuilder &builder, AttentionOpInterface op,
                       const TokenShares &shares) {
  BlockGrid grid(op, getSizes(op.getKey())[2]);
  Sizes query = getSizes(op.getQuery());
  Size weight = grid.width;
  for (unsigned dim : {0, 1})
    weight *= grid.extents[dim] == query[dim] ? Size(1) : query[dim];
  Type i64 = builder.getI64Type();
  Value kept = tabulate(
      builder,
      {shares.getBlocks(), grid.extents[0], grid.extents[1], grid.extents[2]},
      i64, {}, [&](ScalarBuilder &inner, ValueRange at) {
        Index row = Index(inner, at[0]) * shares.getBlock();
        return Index(inner, getSize(inner, weight))
            .orElse(grid.mayKeep(inner, at[1], at[2], row, row, at[3]), 0)
            .to(i64);
      });
  return reduce<arith::AddIOp>(builder, kept, 1, 0, /*count=*/3);
}

/// From the outermost rank inwards, each border goes where the ranks outside it
/// have their share. `totals` has the work up to and including each block.
static Value buildShifts(ScalarBuilder &builder, Value totals,
                         const TokenShares &shares) {
  Type i64 = builder.getI64Type();
  int64_t ranks = shares.getRanks();
  Size blocks = shares.getBlocks();
  SmallVector<Value> symbols;
  // A candidate is the blocks before the border, plus multiples of kMostBlocks
  // that rank it.
  Value best;
  auto readShift = [&](ScalarBuilder &inner, int64_t border) {
    return Index(inner, readElement(inner, best, {})) % kMostBlocks -
           shares.getBorder(border);
  };
  for (int64_t border = 1; border < ranks; ++border) {
    auto judge = [&](ScalarBuilder &inner, ValueRange at) {
      auto getWorkBefore = [&](Index end) {
        return Index(inner,
                     readElement(inner, totals,
                                 Value((end - 1).max(0).min(blocks - 1))))
            .orElse(end.isAtLeast(1), 0);
      };
      Index zero(inner, getSize(inner, 0)), head(inner, at[0]);
      Index shift = head - shares.getBorder(border);
      Index tail = shift + shares.getBorder(2 * ranks - border);
      Index last = best ? readShift(inner, border - 1) : zero;
      // The first rank keeps the last block, which may not be whole.
      Size end = best ? shares.getBorder(2 * ranks - border + 1) : blocks - 1;
      Value fits =
          buildAnd(inner, head.isAtLeast(last + shares.getBorder(border - 1)),
                   (last + end).isAtLeast(tail));
      Index total = getWorkBefore(zero + blocks);
      Index error =
          (getWorkBefore(head) + total - getWorkBefore(tail)) * ranks -
          total * border;
      Index rank = error.max(zero - error) * kToleranceParts / total.max(1);
      return ((rank * kMostBlocks + shift.max(zero - shift)) * kMostBlocks +
              head)
          .orElse(fits, INT64_MAX)
          .to(i64);
    };
    best = reduce<arith::MinSIOp>(
        builder, tabulate(builder, {blocks}, i64, {}, judge), 0, INT64_MAX);
    symbols.push_back(tabulate(
        builder, {2}, i64, {}, [&](ScalarBuilder &inner, ValueRange at) {
          return (readShift(inner, border) * (Index(inner, at[0]) * -2 + 1))
              .max(0)
              .to(i64);
        }));
  }
  return buildConcat(builder, builder.getLoc(), symbols, 0);
}

void shiplap::planShifts(func::FuncOp function, const TokenShares *shares) {
  DenseSet<Value> early = findEarlyTensors(function);
  auto ops = llvm::filter_to_vector(
      function.getOps<AttentionOp>(), [&](AttentionOp op) {
        return shares && getSizes(op.getQuery())[2] == shares->getLength() &&
               hasEarlyTiles(op, early);
      });
  BitVector kept(function.getNumResults());
  if (llvm::any_of(ops, [](AttentionOp op) { return op.getBlockMap(); })) {
    ScalarBuilder builder(function.getLoc(), function.front().getTerminator());
    Type i64 = builder.getI64Type();
    Value work;
    for (AttentionOp op : ops) {
      Value own = countWork(builder, op, *shares);
      work = !work
                 ? own
                 : tabulate(builder, getSizes(own), i64, {work, own},
                            [](ScalarBuilder &inner, ValueRange at) {
                              return arith::AddIOp::create(inner, at[1], at[2]);
                            });
    }
    Value totals =
        ScanOp::create(builder, work.getType(), ScanKind::Sum, work, /*dim=*/0);
    appendResult(function, buildShifts(builder, totals, *shares), nullptr);
    kept.push_back(true);
    noteStage(function, "block", builder.getI64IntegerAttr(shares->getBlock()));
  }
  for (StringRef name : {kMessagesAttr, kGathersAttr})
    function->removeAttr(name);
  keepOnly(function, kept);
}
