#include "dialects/lap/Generics.h"
#include "passes/attention/Masks.h"
#include "passes/attention/Passes.h"
#include "passes/attention/Ranges.h"
#include "passes/attention/Regions.h"
#include "passes/attention/Tiles.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

namespace shiplap {
#define GEN_PASS_DEF_SIMPLIFYATTENTION
#include "passes/attention/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using lap::AttentionOpInterface;

/// Turns the score `select(c, s, -inf)` into the score `s` and the mask `c`.
static bool moveConditionToMask(AttentionOpInterface op) {
  // A block marked full does not consult the mask.
  if (op.getScore().empty() || op.getBlockMap())
    return false;
  Block &score = op.getScore().front();
  auto select = getYielded(op.getScore()).getDefiningOp<arith::SelectOp>();
  if (!select)
    return false;
  bool keepsTrue = matchPattern(select.getFalseValue(), m_NegInfFloat());
  if (!keepsTrue && !matchPattern(select.getTrueValue(), m_NegInfFloat()))
    return false;
  SmallVector<Operation *> computation = getComputation(select.getCondition());
  for (Operation *step : computation) {
    // A score may fault on pairs that the mask drops; a mask may not.
    bool mayFault = isa<tensor::ExtractOp, arith::RemSIOp, arith::RemUIOp,
                        arith::FloorDivSIOp>(step) ||
                    !isSpeculatable(step);
    if (llvm::is_contained(step->getOperands(), score.getArgument(0)) ||
        (mayFault && !op.getMask().empty()))
      return false;
  }

  ImplicitLocOpBuilder builder(select.getLoc(), op.getContext());
  auto buildTrue = [&] { return arith::ConstantIntOp::create(builder, 1, 1); };
  if (op.getMask().empty()) {
    builder.setInsertionPointToEnd(addFunctionBlock(op, op.getMask(), 0, 4));
    lap::YieldOp::create(builder, ValueRange{buildTrue()});
  }
  Operation *yield = op.getMask().front().getTerminator();
  builder.setInsertionPoint(yield);
  IRMapping mapping;
  mapping.map(score.getArguments().drop_front(), op.getMask().getArguments());
  for (Operation *step : computation)
    builder.clone(*step, mapping);
  Value kept = mapping.lookup(select.getCondition());
  if (!keepsTrue)
    kept = arith::XOrIOp::create(builder, kept, buildTrue());
  yield->setOperand(0,
                    arith::AndIOp::create(builder, yield->getOperand(0), kept));
  score.getTerminator()->setOperand(0, keepsTrue ? select.getTrueValue()
                                                 : select.getFalseValue());
  clear(op.getTiles());
  return true;
}

static void dropTrivialRegions(AttentionOpInterface op) {
  Region &score = op.getScore(), &mask = op.getMask();
  if (!score.empty() && getYielded(score) == score.getArgument(0)) {
    clear(score);
    if (auto backward = dyn_cast<lap::AttentionBackwardOp>(*op))
      clear(backward.getDerivative());
  }
  if (!mask.empty() && matchPattern(getYielded(mask), m_One())) {
    clear(mask);
    clear(op.getTiles());
  }
}

static void addTiles(AttentionOpInterface op) {
  if (op.getMask().empty() || !op.getTiles().empty())
    return;
  deriveTiles(op);
  fold(op);
  Operation *yield = op.getTiles().front().getTerminator();
  if (matchPattern(yield->getOperand(0), m_One()) &&
      matchPattern(yield->getOperand(1), m_Zero()))
    return clear(op.getTiles());
  if (double share = estimateSkippedShare(op); share > 0)
    op->setAttr(lap::kSkippedAttr, Builder(op).getF64FloatAttr(share));
}

/// Replaces `op` by one that learns only the captures that are left, at their
/// new positions. The others have a gradient of zero.
static void relearn(lap::AttentionBackwardOp op, const BitVector &dropped) {
  OpBuilder builder(op);
  SmallVector<int64_t> learned;
  SmallVector<Value> results(op->getResults().take_front(3));
  for (auto [position, gradient] :
       llvm::zip(op.getLearned(), op.getCaptureGrads())) {
    if (dropped[position]) {
      gradient.replaceAllUsesWith(
          lap::buildPointwise(builder, op.getLoc(), gradient.getType(), {},
                              [&](OpBuilder &body, ValueRange) -> Value {
                                return arith::ConstantOp::create(
                                    body, op.getLoc(), body.getF32FloatAttr(0));
                              }));
      continue;
    }
    learned.push_back(position -
                      llvm::count_if(dropped.set_bits(), [&](int64_t other) {
                        return other < position;
                      }));
    results.push_back(gradient);
  }
  op.setLearned(learned);
  if (results.size() == op.getNumResults())
    return;
  OperationState state(op.getLoc(), op->getName(), op.getOperands(),
                       ValueRange(results).getTypes(),
                       op->getAttrDictionary().getValue());
  for (Region &region : op->getRegions())
    state.addRegion()->takeBody(region);
  Operation *replacement = builder.create(state);
  for (auto [from, to] : llvm::zip(results, replacement->getResults()))
    from.replaceAllUsesWith(to);
  op.erase();
}

/// This may replace `op`.
static void dropUnusedCaptures(AttentionOpInterface op) {
  unsigned count = op.getCaptures().size();
  BitVector unused(count, true);
  for (Region &region : op->getRegions())
    for (auto [position, argument] :
         llvm::enumerate(region.getArguments().take_back(count)))
      if (!argument.use_empty())
        unused.reset(position);
  auto backward = dyn_cast<lap::AttentionBackwardOp>(*op);
  for (unsigned position = count; position-- > 0;) {
    if (!unused[position])
      continue;
    for (Region &region : op->getRegions())
      if (!region.empty())
        region.eraseArgument(region.getNumArguments() -
                             op.getCaptures().size() + position);
    getCapturesMutable(op).erase(position);
  }
  if (backward && unused.any())
    relearn(backward, unused);
}

void shiplap::simplifyAttention(Operation *function) {
  for (AttentionOpInterface op : llvm::make_early_inc_range(
           function->getRegion(0).getOps<AttentionOpInterface>())) {
    fold(op);
    while (moveConditionToMask(op))
      fold(op);
    dropTrivialRegions(op);
    addTiles(op);
    for (Region &region : op->getRegions())
      if (&region != &op.getTiles())
        narrowIntegers(op, region);
    cleanUpRegions(op);
    dropUnusedCaptures(op);
  }
}

namespace {
struct SimplifyAttention
    : shiplap::impl::SimplifyAttentionBase<SimplifyAttention> {
  void runOnOperation() override { simplifyAttention(getOperation()); }
};
} // namespace
