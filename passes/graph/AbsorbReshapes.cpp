// Splits the loops of generics until no reshape stands between two of them.
#include "dialects/lap/Generics.h"
#include "passes/analysis/Strides.h"
#include "passes/graph/Passes.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_ABSORBRESHAPES
#include "passes/graph/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

static constexpr size_t kMaxLoops = 8;

/// For each dimension or loop, the sizes of those that take its place.
using Splits = SmallVector<Sizes>;

static Splits leaveWhole(ArrayRef<Size> sizes) {
  return llvm::map_to_vector(sizes,
                             [](const Size &size) { return Sizes{size}; });
}

/// How many of the first dimensions of each shape hold equally many elements.
static std::pair<size_t, size_t> matchFront(ArrayRef<Size> lhs,
                                            ArrayRef<Size> rhs) {
  for (size_t left = 1; left <= lhs.size(); ++left)
    for (size_t right = 0; right <= rhs.size(); ++right)
      if (product(lhs.take_front(left)) == product(rhs.take_front(right)))
        return {left, right};
  return {lhs.size(), rhs.size()};
}

/// Splits the dimensions of `coarse` that are several whole ones of `fine`.
static Splits findSplits(ArrayRef<Size> coarse, Sizes fine) {
  Splits splits = leaveWhole(coarse);
  llvm::erase(fine, 1);
  if (product(fine) == 0)
    return splits;
  ArrayRef<Size> rest = fine;
  for (size_t dim = 0; dim < coarse.size();) {
    auto [left, right] = matchFront(coarse.drop_front(dim), rest);
    if (left == 1 && right > 1)
      splits[dim] = Sizes(rest.take_front(right));
    dim += left;
    rest = rest.drop_front(right);
  }
  return splits;
}

/// The position along a loop, from those along the loops that replace it.
static Value joinPositions(OpBuilder &builder, Location loc, unsigned first,
                           ArrayRef<Size> sizes) {
  Value position = linalg::IndexOp::create(builder, loc, first);
  for (const Size &size : sizes.drop_front()) {
    Value scale = SizeOp::create(builder, loc, builder.getIndexType(),
                                 builder.getAttr<SizeAttr>(size));
    Value outer = arith::MulIOp::create(builder, loc, position, scale);
    position = arith::AddIOp::create(
        builder, loc, outer, linalg::IndexOp::create(builder, loc, ++first));
  }
  return position;
}

/// Replaces `op` with a generic over the split loops, between reshapes.
static GenericOp splitLoops(GenericOp op, const Splits &splits) {
  IRRewriter rewriter(op);
  Location loc = op.getLoc();
  SmallVector<unsigned> firsts;
  SmallVector<utils::IteratorType> kinds;
  for (auto [sizes, kind] : llvm::zip(splits, op.getIteratorTypesArray())) {
    firsts.push_back(kinds.size());
    kinds.append(sizes.size(), kind);
  }
  SmallVector<Value> inputs;
  SmallVector<AffineMap> maps;
  Type type;
  for (OpOperand &operand : op->getOpOperands()) {
    Sizes sizes;
    SmallVector<AffineExpr> exprs;
    for (AffineExpr expr : op.getMatchingIndexingMap(&operand).getResults()) {
      auto loop = dyn_cast<AffineDimExpr>(expr);
      for (auto [i, size] :
           llvm::enumerate(loop ? splits[loop.getPosition()] : Sizes{1})) {
        sizes.push_back(size);
        exprs.push_back(
            loop ? rewriter.getAffineDimExpr(firsts[loop.getPosition()] + i)
                 : expr);
      }
    }
    maps.push_back(AffineMap::get(kinds.size(), 0, exprs, op.getContext()));
    type = getTensorType(sizes, getElementTypeOrSelf(operand.get()));
    if (op.isDpsInput(&operand))
      inputs.push_back(
          rewriter.createOrFold<ReshapeOp>(loc, type, operand.get()));
  }

  auto body = [&](OpBuilder &inner, Location, ValueRange elements) {
    IRMapping mapping;
    mapping.map(op.getBody()->getArguments(), elements);
    for (Operation &scalar : *op.getBody()) {
      if (auto index = dyn_cast<linalg::IndexOp>(scalar))
        mapping.map(index.getResult(),
                    joinPositions(inner, loc, firsts[index.getDim()],
                                  splits[index.getDim()]));
      else
        inner.clone(scalar, mapping);
    }
  };
  auto split =
      GenericOp::create(rewriter, loc, type, inputs,
                        buildOuts(rewriter, op, type), maps, kinds, body);
  split->setDiscardableAttrs(op->getDiscardableAttrDictionary());
  split->removeAttr(linalg::LinalgDialect::kMemoizedIndexingMapsAttrName);
  Value whole =
      ReshapeOp::create(rewriter, loc, op.getType(0), split.getResult(0));
  rewriter.replaceOp(op, whole);
  for (Operation *user : llvm::to_vector(whole.getUsers()))
    if (isa<ReshapeOp>(user))
      foldView(rewriter, user);
  if (whole.use_empty())
    rewriter.eraseOp(whole.getDefiningOp());
  return split;
}

/// Splits the loops that walk `operand` as its shape `fine` has them. Gives the
/// new op, or null if nothing changes.
static GenericOp follow(GenericOp op, OpOperand &operand, const Sizes &fine) {
  Splits loops = leaveWhole(getLoopSizes(op));
  for (auto [expr, sizes] :
       llvm::zip(op.getMatchingIndexingMap(&operand).getResults(),
                 findSplits(getSizes(operand.get()), fine)))
    if (sizes.size() > 1)
      loops[cast<AffineDimExpr>(expr).getPosition()] = sizes;
  size_t count = 0;
  for (const Sizes &sizes : loops)
    count += sizes.size();
  return count > loops.size() && count <= kMaxLoops ? splitLoops(op, loops)
                                                    : nullptr;
}

/// A reader of merged dimensions takes them apart again. Memory that a matmul
/// or the caller gives is dense, so merging it costs nothing.
static GenericOp followInputs(GenericOp op) {
  for (OpOperand *input : op.getDpsInputOperands()) {
    auto reshape = input->get().getDefiningOp<ReshapeOp>();
    if (!reshape ||
        !isa_and_present<GenericOp, ViewOpInterface>(
            reshape.getSource().getDefiningOp()) ||
        product(getSizes(reshape)) != product(getLoopSizes(op)))
      continue;
    if (GenericOp split = follow(op, *input, getSizes(reshape.getSource())))
      return split;
  }
  return nullptr;
}

/// A pointwise op that is only read with more dimensions computes it so.
static GenericOp followReader(GenericOp op) {
  ReshapeOp reader;
  for (Operation *user : op->getUsers()) {
    if (user->use_empty() && isa<ReshapeOp>(user))
      continue;
    auto reshape = dyn_cast<ReshapeOp>(user);
    if (!reshape || (reader && reshape.getType() != reader.getType()))
      return nullptr;
    reader = reshape;
  }
  if (!reader || op.getNumReductionLoops() || !isReadByGeneric(op.getResult(0)))
    return nullptr;
  return follow(op, *op.getDpsInitOperand(0), getSizes(reader));
}

namespace {
struct AbsorbReshapes : shiplap::impl::AbsorbReshapesBase<AbsorbReshapes> {
  void runOnOperation() override {
    if (failed(normaliseInput(getOperation())))
      return signalPassFailure();
    Block &block = getOperation().front();
    auto exhaust = [](Operation *op, GenericOp (*rewrite)(GenericOp)) {
      for (auto next = dyn_cast<GenericOp>(op); next; next = rewrite(next))
        op = next;
      return op;
    };
    for (Operation *op = &block.front(); op; op = op->getNextNode())
      op = exhaust(op, followInputs);
    eraseDeadOps(block);
    for (Operation *op = &block.back(); op; op = op->getPrevNode())
      op = exhaust(op, followReader);
    eraseDeadOps(block);
  }
};
} // namespace
