#include "dialects/lap/Generics.h"
#include "passes/analysis/Strides.h"
#include "passes/graph/Passes.h"
#include "passes/graph/TrustedInput.h"

#include "mlir/IR/Dominance.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Transforms/CSE.h"

namespace shiplap {
#define GEN_PASS_DEF_SIMPLIFY
#include "passes/graph/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

// Upstream's canonicaliser is not used: its linalg patterns rebuild tensor
// types without regard to the sizes in their encodings.

/// Replaces the uses of `tensor` as data, rather than as `outs`, with a generic
/// that fills it with the scalar that `element` builds.
static void replaceWithUniform(OpBuilder &builder, Value tensor,
                               function_ref<Value(OpBuilder &)> element) {
  auto readsData = [](OpOperand &use) {
    auto user = dyn_cast<linalg::LinalgOp>(use.getOwner());
    return !user || !user.isDpsInit(&use);
  };
  if (llvm::none_of(tensor.getUses(), readsData))
    return;
  Value uniform = buildPointwise(
      builder, tensor.getLoc(), tensor.getType(), {},
      [&](OpBuilder &inner, ValueRange) { return element(inner); });
  tensor.replaceUsesWithIf(uniform, readsData);
}

/// Rebuilds `op` as a generic whose inputs are all tensors, with no reduction
/// unless something is reduced, and with fresh `outs` if it is pointwise.
static void normalise(RewriterBase &rewriter, linalg::LinalgOp op) {
  Sizes sizes = getLoopSizes(op);
  SmallVector<utils::IteratorType> loops = op.getIteratorTypesArray();
  bool reduces = false;
  for (auto [kind, size] : llvm::zip(loops, sizes))
    reduces |= kind == utils::IteratorType::reduction && size != 1;
  OpOperand *init = op.getDpsInitOperand(0);
  bool readsInit = !reduces && op.payloadUsesValueFromOperand(init);
  bool isNormal = reduces || (!op.getNumReductionLoops() && !readsInit &&
                              init->get().getDefiningOp<tensor::EmptyOp>());
  if (isNormal && isa<GenericOp>(op) &&
      llvm::all_of(op->getOperandTypes(), llvm::IsaPred<TensorType>))
    return;

  SmallVector<AffineExpr> renumbered;
  SmallVector<utils::IteratorType> keptLoops;
  for (utils::IteratorType kind : loops) {
    bool kept = reduces || kind == utils::IteratorType::parallel;
    renumbered.push_back(kept ? rewriter.getAffineDimExpr(keptLoops.size())
                              : rewriter.getAffineConstantExpr(0));
    if (kept)
      keptLoops.push_back(kind);
  }
  SmallVector<OpOperand *> operands = op.getDpsInputOperands();
  if (readsInit)
    operands.push_back(init);
  IRMapping mapping;
  llvm::erase_if(operands, [&](OpOperand *operand) {
    bool isScalar = !isa<TensorType>(operand->get().getType());
    if (isScalar)
      mapping.map(op.getMatchingBlockArgument(operand), operand->get());
    return isScalar;
  });
  SmallVector<Value> inputs = llvm::map_to_vector(
      operands, [](OpOperand *operand) { return operand->get(); });
  if (!readsInit)
    operands.push_back(init);
  SmallVector<AffineMap> maps;
  for (OpOperand *operand : operands)
    maps.push_back(op.getMatchingIndexingMap(operand).replaceDimsAndSymbols(
        renumbered, {}, keptLoops.size(), 0));
  if (readsInit)
    maps.push_back(maps.back());

  Location loc = op.getLoc();
  Type type = init->get().getType();
  auto body = [&](OpBuilder &inner, Location, ValueRange elements) {
    for (auto [operand, element] : llvm::zip(operands, elements))
      if (Value argument = op.getMatchingBlockArgument(operand))
        mapping.map(argument, element);
    for (Operation &scalar : *op.getBlock()) {
      auto index = dyn_cast<linalg::IndexOp>(scalar);
      if (!index)
        inner.clone(scalar, mapping);
      else if (auto dim = dyn_cast<AffineDimExpr>(renumbered[index.getDim()]))
        mapping.map(index.getResult(),
                    linalg::IndexOp::create(inner, loc, dim.getPosition()));
      else
        mapping.map(index.getResult(),
                    arith::ConstantIndexOp::create(inner, loc, 0));
    }
  };
  Value outs = reduces ? init->get() : buildEmpty(rewriter, loc, type);
  rewriter.replaceOpWithNewOp<GenericOp>(op, type, inputs, outs, maps,
                                         keptLoops, body);
}

void shiplap::foldView(RewriterBase &rewriter, Operation *view) {
  SmallVector<OpFoldResult> folded;
  while (succeeded(view->fold(folded)))
    if (!folded.empty())
      return rewriter.replaceOp(view, cast<Value>(folded.front()));
}

/// The value that a pointwise generic with identity maps yields, or null.
static Value getElementwiseResult(GenericOp op) {
  if (!op || op.getNumReductionLoops() ||
      !llvm::all_of(op.getIndexingMapsArray(),
                    [](AffineMap map) { return map.isIdentity(); }))
    return {};
  return op.getBody()->getTerminator()->getOperand(0);
}

static bool isZeros(Value tensor) {
  while (auto view = tensor.getDefiningOp<ViewOpInterface>())
    tensor = view.getSource();
  Value element = getElementwiseResult(tensor.getDefiningOp<GenericOp>());
  return element && matchPattern(element, m_AnyZeroFloat());
}

/// x + scatter(zeros) is scatter(x), which spares two passes over a table.
static void foldSumIntoScatter(RewriterBase &rewriter, GenericOp op) {
  Value element = getElementwiseResult(op);
  auto sum = element ? element.getDefiningOp<arith::AddFOp>() : nullptr;
  if (!sum || op.getInputs().size() != 2 ||
      !llvm::all_of(op.getRegionInputArgs(), [&](Value argument) {
        return llvm::is_contained(sum->getOperands(), argument);
      }))
    return;
  for (int side : {0, 1}) {
    auto scatter = op.getInputs()[side].getDefiningOp<ScatterOp>();
    // In low precision, small updates would vanish against a large base.
    if (!scatter || !scatter.getAccumulate() || !scatter->hasOneUse() ||
        getElementBytes(scatter.getType()) < 4 || !isZeros(scatter.getBase()))
      continue;
    auto merged = cast<ScatterOp>(rewriter.clone(*scatter));
    merged.getBaseMutable().assign(op.getInputs()[1 - side]);
    return rewriter.replaceOp(op, merged);
  }
}

/// Under autocast, a weight's gradient is a 16-bit product that is widened.
/// Where the cast could not fuse with a reader, the matmul writes f32 itself.
static void foldWideningIntoMatmul(RewriterBase &rewriter, GenericOp op) {
  Value narrow = getWidened(op), wide = op.getResult(0);
  if (!narrow || !getElementTypeOrSelf(wide).isF32() || isReadByGeneric(wide))
    return;
  SmallVector<Value> chain = {narrow};
  while (isa_and_present<PermuteOp, ReshapeOp>(chain.back().getDefiningOp()))
    chain.push_back(chain.back().getDefiningOp()->getOperand(0));
  auto matmul = chain.back().getDefiningOp<MatmulOp>();
  if (!matmul || matmul.getBias() ||
      !llvm::all_of(chain, std::mem_fn(&Value::hasOneUse)))
    return;
  for (Value value : chain)
    value.setType(getTensorType(getSizes(value), rewriter.getF32Type()));
  rewriter.replaceOp(op, narrow);
}

void shiplap::eraseDeadOps(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (isOpTriviallyDead(&op))
      op.erase();
}

static void forEachOp(func::FuncOp function, RewriterBase &rewriter,
                      function_ref<void(Operation *)> rewrite) {
  for (Operation &op : llvm::make_early_inc_range(function.front())) {
    rewriter.setInsertionPoint(&op);
    rewrite(&op);
  }
  eraseDeadOps(function.front());
}

LogicalResult shiplap::normaliseInput(func::FuncOp function) {
  if (!TrustedInput::isActive() && failed(verifyInput(function)))
    return failure();
  IRRewriter rewriter(function.getContext());
  // Layouts do not survive a change to the function.
  function->removeAttr(kBuffersAttr);
  forEachOp(function, rewriter, [&](Operation *op) {
    op->removeAttr(kLayoutsAttr);
    auto linalgOp = dyn_cast<linalg::LinalgOp>(op);
    if (linalgOp && !isa<linalg::FillOp>(op))
      normalise(rewriter, linalgOp);
    else if (isa<ViewOpInterface>(op))
      foldView(rewriter, op);
  });
  forEachOp(function, rewriter, [&](Operation *op) {
    auto replaceWithConstant = [&](TypedAttr element) {
      replaceWithUniform(rewriter, op->getResult(0), [&](OpBuilder &inner) {
        return arith::ConstantOp::create(inner, op->getLoc(), element);
      });
    };
    SplatElementsAttr splat;
    if (auto fill = dyn_cast<linalg::FillOp>(op))
      replaceWithUniform(rewriter, op->getResult(0),
                         [&](OpBuilder &) { return fill.getInputs()[0]; });
    else if (auto empty = dyn_cast<tensor::EmptyOp>(op))
      replaceWithConstant(
          rewriter.getZeroAttr(empty.getType().getElementType()));
    else if (matchPattern(op, m_Constant(&splat)))
      replaceWithConstant(splat.getSplatValue<TypedAttr>());
  });
  return success();
}

static void simplify(func::FuncOp function) {
  IRRewriter rewriter(function.getContext());
  DominanceInfo dominance(function);
  eliminateCommonSubExpressions(rewriter, dominance, function);
  forEachOp(function, rewriter, [&](Operation *op) {
    if (auto generic = dyn_cast<GenericOp>(op))
      foldSumIntoScatter(rewriter, generic);
  });
  forEachOp(function, rewriter, [&](Operation *op) {
    if (auto generic = dyn_cast<GenericOp>(op))
      foldWideningIntoMatmul(rewriter, generic);
  });
}

namespace {
struct Simplify : shiplap::impl::SimplifyBase<Simplify> {
  void runOnOperation() override {
    if (failed(normaliseInput(getOperation())))
      return signalPassFailure();
    simplify(getOperation());
  }
};
} // namespace
