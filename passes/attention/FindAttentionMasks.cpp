#include "dialects/lap/Generics.h"
#include "passes/attention/BlockMaps.h"
#include "passes/attention/Masks.h"
#include "passes/attention/Passes.h"
#include "passes/attention/Ranges.h"
#include "passes/attention/Regions.h"
#include "passes/attention/Tiles.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

#include <cmath>

namespace shiplap {
#define GEN_PASS_DEF_FINDATTENTIONMASKS
#include "passes/attention/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using lap::AttentionOpInterface;

/// No score that a matmul gives is taken to be below this.
static constexpr float kLeastScore = -5e7;

/// Moves the constant factors of the old score into the op's scale.
static void foldScale(AttentionOpInterface op) {
  Value score = op.getScore().getArgument(kScore);
  while (score.hasOneUse()) {
    Operation *user = *score.user_begin();
    FloatAttr number;
    if (!isa<arith::MulFOp, arith::DivFOp>(user) ||
        !matchPattern(user->getOperand(1), m_Constant(&number)))
      return;
    double factor = number.getValueAsDouble();
    double scale = op.getScaleAttr().getValueAsDouble() *
                   (isa<arith::MulFOp>(user) ? factor : 1 / factor);
    if (!std::isnormal(static_cast<float>(scale)))
      return;
    op->setAttr("scale", Builder(op).getF64FloatAttr(scale));
    user->getResult(0).replaceAllUsesWith(score);
    user->erase();
  }
}

/// Makes `op`'s mask all of these conditions of `score`. With `onDiagonal`,
/// each key is taken to be its query.
static void setMask(AttentionOpInterface op, Block &score,
                    ArrayRef<Value> conditions, bool onDiagonal = false) {
  clear(op.getMask());
  Block *mask = addFunctionBlock(op, op.getMask(), 0, 4);
  auto builder = ImplicitLocOpBuilder::atBlockEnd(op.getLoc(), mask);
  IRMapping mapping;
  mapping.map(score.getArguments().drop_front(), mask->getArguments());
  if (onDiagonal)
    mapping.map(score.getArgument(kKey), mask->getArgument(kQuery - kBatch));
  Value kept = arith::ConstantIntOp::create(builder, 1, 1);
  for (Value condition : conditions)
    kept = builder.createOrFold<arith::AndIOp>(
        recompute(builder, condition, mapping), kept);
  lap::YieldOp::create(builder, kept);
}

/// Captures `rows`, and gives a function that builds, before the end of one of
/// the op's regions, whether its query is among them.
static auto captureRows(AttentionOpInterface op, const RowRange &rows) {
  appendCapture(op, rows.first);
  appendCapture(op, rows.last);
  return [op](Region &region) mutable {
    ImplicitLocOpBuilder builder(op.getLoc(), region.front().getTerminator());
    ValueRange all = region.getArguments();
    ValueRange place = all.drop_back(op.getCaptures().size()).take_back(4);
    return RowRange{all[all.size() - 2], all.back()}.meets(
        builder, place[0], place[1], place[2], place[2]);
  };
}

static void setBlockMap(AttentionOpInterface op, Value map) {
  auto backward = dyn_cast<lap::AttentionBackwardOp>(*op);
  (backward ? backward.getBlockMapMutable()
            : cast<lap::AttentionOp>(*op).getBlockMapMutable())
      .assign(map);
  op->setAttr("block_size",
              Builder(op).getDenseI64ArrayAttr({kMapBlock, kMapBlock}));
}

/// Gives `op` the mask of these conditions of `score`, and a block map unless
/// the `tiles` region can judge them all.
static void addMask(AttentionOpInterface op, Block &score,
                    ArrayRef<Value> conditions,
                    function_ref<bool(Value)> suitsTiles) {
  ImplicitLocOpBuilder builder(op.getLoc(), op);
  SmallVector<Value> positional, others;
  for (Value condition : conditions)
    (suitsTiles(condition) ? positional : others).push_back(condition);
  if (!others.empty()) {
    setMask(op, score, positional);
    deriveTiles(op);
    fold(op);
    setBlockMap(op, buildBlockMap(builder, op, others));
    clear(op.getTiles());
  }
  setMask(op, score, conditions);
  fold(op);
  if (double share = estimateSkippedShare(op); share > 0)
    op->setAttr(lap::kSkippedAttr, builder.getF64FloatAttr(share));
}

/// For an op that has its mask already.
static void findBlocks(AttentionOpInterface op) {
  fold(op);
  Region copy;
  IRMapping copies;
  op.getMask().cloneInto(&copy, copies);
  copy.insertArgument(kScore, Builder(op).getF32Type(), op.getLoc());
  SmallVector<Value> conditions, left = {getYielded(copy)};
  while (!left.empty()) {
    Value condition = left.pop_back_val();
    if (auto both = condition.getDefiningOp<arith::AndIOp>())
      left.append({both.getRhs(), both.getLhs()});
    else
      conditions.push_back(condition);
  }
  auto suitsTiles = [](Value condition) {
    return llvm::all_of(getComputation(condition), [](Operation *step) {
      return hasTightBounds(step) || !(dependsOn(step->getResult(0), kQuery) ||
                                       dependsOn(step->getResult(0), kKey));
    });
  };
  if (!llvm::all_of(conditions, suitsTiles))
    addMask(op, copy.front(), conditions, suitsTiles);
}

namespace {

class Rewriter {
public:
  explicit Rewriter(AttentionOpInterface op)
      : op(op), builder(op.getLoc(), op) {}

  void run(ArrayRef<int64_t> added) {
    // Each step may give the other more to do.
    for (int round = 0; round < 2; ++round) {
      fold(op);
      foldIntoSelects(op.getScore().front());
    }
    fold(op);
    foldScale(op);
    IRMapping copies;
    op.getScore().cloneInto(&original, copies);
    masks = findMasks(original.front(), added);
    if (masks.conditions.empty())
      return;
    auto forward = dyn_cast<lap::AttentionOp>(*op);
    Operation *unmasked = forward ? forward->clone() : nullptr;
    setScoreOfKeptPairs();
    bool mayHaveLowRows = !keepsDiagonal();
    addMask(op, original.front(), masks.conditions, followsFromPositions);
    if (!forward && mayHaveLowRows)
      keepLowRows(cast<lap::AttentionBackwardOp>(*op));
    if (forward && mayHaveLowRows && std::isfinite(masks.threshold))
      redoLowRows(forward, cast<lap::AttentionOp>(unmasked));
    else if (forward)
      unmasked->destroy();
  }

private:
  /// From the arguments of the old score region to those of the new.
  IRMapping mapArguments() {
    IRMapping mapping;
    mapping.map(original.getArguments(), op.getScore().getArguments());
    return mapping;
  }

  void setScoreOfKeptPairs() {
    Operation *yield = op.getScore().front().getTerminator();
    OpBuilder inner(yield);
    IRMapping mapping = mapArguments();
    yield->setOperand(
        0, recompute(inner, getYielded(original), mapping, masks.whenKept));
    fold(op);
  }

  /// Whether every query keeps its own key, with a score above the threshold.
  bool keepsDiagonal() {
    Size spare =
        lap::getSizes(op.getKey())[2] - lap::getSizes(op.getQuery())[2];
    auto mayLower = [](Operation &step) {
      FloatAttr number;
      return isa<tensor::ExtractOp>(step)
                 ? dependsOn(step.getResult(0), kQuery) ||
                       dependsOn(step.getResult(0), kKey)
                 : matchPattern(&step, m_Constant(&number)) &&
                       std::abs(number.getValueAsDouble()) > 1e3;
    };
    if (!spare.isNonNegative() || masks.threshold > kLeastScore ||
        llvm::any_of(op.getScore().front(), mayLower))
      return false;
    setMask(op, original.front(), masks.conditions, /*onDiagonal=*/true);
    fold(op);
    fold(op);
    return matchPattern(getYielded(op.getMask()), m_One());
  }

  /// A second op computes them with every key. Mostly there are none, and it
  /// skips every tile.
  void redoLowRows(lap::AttentionOp first, lap::AttentionOp second) {
    builder.setInsertionPointAfter(first);
    SmallVector<SmallVector<OpOperand *>> uses;
    for (Value result : first.getResults())
      uses.emplace_back(llvm::make_pointer_range(result.getUses()));
    RowRange rows = buildLowRows(builder, first.getRowMax(), masks.threshold);
    builder.insert(second);
    setMask(second, original.front(), {});
    Value isLow = captureRows(second, rows)(second.getMask());
    second.getMask().front().getTerminator()->setOperand(0, isLow);
    second->setAttr(lap::kSkippedAttr, builder.getF64FloatAttr(1));

    for (auto [usual, low, readers] :
         llvm::zip(first.getResults(), second.getResults(), uses)) {
      Value merged = lap::buildPointwise(
          builder, op.getLoc(), usual.getType(), {usual, low},
          [&](OpBuilder &outer, ValueRange elements) -> Value {
            ImplicitLocOpBuilder inner(op.getLoc(), outer);
            auto at = [&](int dim) {
              return linalg::IndexOp::create(inner, dim);
            };
            Value query = at(2);
            return arith::SelectOp::create(
                inner, rows.meets(inner, at(0), at(1), query, query),
                elements[1], elements[0]);
          });
      for (OpOperand *use : readers)
        use->set(merged);
    }
  }

  /// They keep every key, and get the score function as it was written.
  void keepLowRows(lap::AttentionBackwardOp backward) {
    RowRange rows =
        buildLowRows(builder, backward.getRowMax(), masks.threshold);
    if (op.getBlockMap())
      setBlockMap(op, buildMapWithRows(builder, op.getBlockMap(), rows));
    auto buildIsLow = captureRows(op, rows);

    Operation *yield = op.getMask().front().getTerminator();
    Value isLow = buildIsLow(op.getMask());
    builder.setInsertionPoint(yield);
    yield->setOperand(
        0, arith::OrIOp::create(builder, yield->getOperand(0), isLow));

    yield = op.getScore().front().getTerminator();
    isLow = buildIsLow(op.getScore());
    builder.setInsertionPoint(yield);
    // Other rows need no mask. They read that of row 0, which stays in cache.
    IRMapping ofMasks = mapArguments(), mapping = mapArguments();
    ofMasks.map(original.getArgument(kQuery),
                arith::SelectOp::create(
                    builder, isLow, op.getScore().getArgument(kQuery),
                    arith::ConstantIndexOp::create(builder, 0)));
    for (auto select : original.getOps<arith::SelectOp>())
      if (masks.whenKept.contains(select))
        mapping.map(select.getCondition(),
                    recompute(builder, select.getCondition(), ofMasks));
    Value asWritten = recompute(builder, getYielded(original), mapping);
    yield->setOperand(0, arith::SelectOp::create(builder, isLow, asWritten,
                                                 yield->getOperand(0)));
  }

  AttentionOpInterface op;
  ImplicitLocOpBuilder builder;
  /// The score region as it was written, to which `masks` refers.
  Region original;
  Masks masks;
};

struct FindAttentionMasks
    : shiplap::impl::FindAttentionMasksBase<FindAttentionMasks> {
  void runOnOperation() override { findAttentionMasks(getOperation()); }
};

} // namespace

void shiplap::findAttentionMasks(Operation *function) {
  for (AttentionOpInterface op :
       llvm::to_vector(function->getRegion(0).getOps<AttentionOpInterface>())) {
    auto added =
        cast_if_present<DenseI64ArrayAttr>(op->removeAttr(lap::kFindMasksAttr));
    auto backward = dyn_cast<lap::AttentionBackwardOp>(*op);
    if (!added || op.getBlockMap() || !op.getTiles().empty())
      continue;
    if (!op.getMask().empty())
      findBlocks(op);
    else if (!op.getScore().empty() &&
             (!backward || backward.getDerivative().empty()))
      Rewriter(op).run(added);
  }
}
