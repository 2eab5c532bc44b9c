#include "passes/attention/InlineMasks.h"

#include "dialects/lap/Splittable.h"
#include "passes/attention/Regions.h"
#include "passes/attention/Tables.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// A mask that takes more ops is cheaper to read.
static constexpr int kMostInlinedOps = 64;

namespace {
class Inliner {
public:
  explicit Inliner(AttentionOpInterface op)
      : lengths{getSizes(op.getQuery())[2], getSizes(op.getKey())[2]} {}

  /// Whether two of its dimensions are the lengths.
  bool isDense(Value tensor) const {
    Sizes sizes = getSizes(tensor);
    for (const Size &length : lengths) {
      auto *found = llvm::find(sizes, length);
      if (found == sizes.end())
        return false;
      sizes.erase(found);
    }
    return true;
  }

  /// Collects the tensors that are left to read. `budget` counts ops down.
  bool findLeaves(Value tensor, SetVector<Value> &leaves, int &budget) const;
  /// `names` gives what stands for each leaf, if it is not the leaf itself.
  Value buildElement(ScalarBuilder &builder, Value tensor,
                     SmallVector<Value> place, const IRMapping &names) const;

private:
  std::array<Size, 2> lengths;
};
} // namespace

static Sizes withoutOnes(Value tensor) {
  return llvm::filter_to_vector<4>(getSizes(tensor),
                                   [](const Size &size) { return size != 1; });
}

bool Inliner::findLeaves(Value tensor, SetVector<Value> &leaves,
                         int &budget) const {
  if (!isDense(tensor)) {
    leaves.insert(tensor);
    return !isa<FloatType>(getElementTypeOrSelf(tensor));
  }
  Operation *op = tensor.getDefiningOp();
  auto generic = dyn_cast_if_present<linalg::GenericOp>(op);
  bool isPointwise = generic ? !generic.getNumReductionLoops()
                     : isa_and_present<ReshapeOp>(op)
                         ? withoutOnes(tensor) == withoutOnes(op->getOperand(0))
                         : isa_and_present<ViewOpInterface>(op);
  return isPointwise && --budget >= 0 &&
         llvm::all_of(getReads(op), [&](Value read) {
           return findLeaves(read, leaves, budget);
         });
}

/// From a place in a view, that in its source.
static SmallVector<Value> findInSource(ScalarBuilder &builder,
                                       ViewOpInterface view,
                                       SmallVector<Value> place) {
  Sizes sizes = getSizes(view.getSource());
  SmallVector<Value> source(sizes.size(), getSize(builder, 0));
  if (auto permute = dyn_cast<PermuteOp>(*view)) {
    for (auto [index, from] : llvm::zip(place, permute.getOrder()))
      source[from] = index;
    return source;
  }
  if (auto slice = dyn_cast<SliceOp>(*view)) {
    Value &index = place[slice.getDim()];
    index = Index(builder, index) * static_cast<int64_t>(slice.getStep()) +
            slice.getStart().getValue();
    return place;
  }
  if (isa<ReshapeOp>(view)) {
    SmallVector<Value> kept;
    for (auto [index, size] : llvm::zip(place, getSizes(view->getResult(0))))
      if (size != 1)
        kept.push_back(index);
    for (auto [index, size] : llvm::reverse(llvm::zip(source, sizes)))
      if (size != 1)
        index = kept.pop_back_val();
    return source;
  }
  for (auto [index, own, size] : llvm::zip(source, place, sizes))
    if (size != 1)
      index = own;
  return source;
}

Value Inliner::buildElement(ScalarBuilder &builder, Value tensor,
                            SmallVector<Value> place,
                            const IRMapping &names) const {
  if (!isDense(tensor))
    return tensor::ExtractOp::create(builder, names.lookupOrDefault(tensor),
                                     place);
  if (auto view = tensor.getDefiningOp<ViewOpInterface>())
    return buildElement(builder, view.getSource(),
                        findInSource(builder, view, place), names);
  auto generic = tensor.getDefiningOp<linalg::GenericOp>();
  SmallVector<AffineMap> maps = generic.getIndexingMapsArray();
  SmallVector<Value> loops(generic.getNumLoops());
  for (auto [dim, index] : llvm::enumerate(place))
    if (auto loop = dyn_cast<AffineDimExpr>(maps.back().getResult(dim)))
      loops[loop.getPosition()] = index;
  IRMapping mapping;
  for (auto [input, argument, map] :
       llvm::zip(generic.getInputs(), generic.getRegionInputArgs(), maps)) {
    auto own = llvm::map_to_vector(map.getResults(), [&](AffineExpr expr) {
      auto loop = dyn_cast<AffineDimExpr>(expr);
      return loop ? loops[loop.getPosition()] : getSize(builder, 0);
    });
    mapping.map(argument, buildElement(builder, input, own, names));
  }
  for (Operation &op : generic.getBody()->without_terminator()) {
    // Scalars from outside the body are constants and sizes.
    for (Value operand : op.getOperands())
      if (!mapping.contains(operand) && !isa<TensorType>(operand.getType()))
        builder.clone(*operand.getDefiningOp(), mapping);
    if (auto index = dyn_cast<linalg::IndexOp>(op))
      mapping.map(index.getResult(), loops[index.getDim()]);
    else if (auto extract = dyn_cast<tensor::ExtractOp>(op))
      mapping.map(
          extract.getResult(),
          buildElement(builder, extract.getTensor(),
                       llvm::map_to_vector(
                           extract.getIndices(),
                           [&](Value index) { return mapping.lookup(index); }),
                       names));
    else
      builder.clone(op, mapping);
  }
  Value result = generic.getBody()->getTerminator()->getOperand(0);
  return mapping.contains(result)
             ? mapping.lookup(result)
             : builder.clone(*result.getDefiningOp())->getResult(0);
}

/// `name` stands for the mask wherever scalar code extracts from it.
static void replaceReads(const Inliner &inliner, Value mask, Value name,
                         const IRMapping &names) {
  for (Operation *user : llvm::to_vector(name.getUsers()))
    if (auto extract = dyn_cast<tensor::ExtractOp>(user)) {
      ScalarBuilder builder(extract.getLoc(), extract);
      extract.replaceAllUsesWith(
          inliner.buildElement(builder, mask, extract.getIndices(), names));
      extract.erase();
    }
}

void shiplap::inlineMasks(Operation *function) {
  for (auto op : function->getRegion(0).getOps<AttentionOpInterface>()) {
    Inliner inliner(op);
    for (auto [number, mask] :
         llvm::enumerate(llvm::to_vector(op.getCaptures()))) {
      SetVector<Value> leaves;
      int budget = kMostInlinedOps;
      if (!inliner.isDense(mask) || !inliner.findLeaves(mask, leaves, budget))
        continue;
      for (Value leaf : leaves)
        appendCapture(op, leaf);
      for (Region &region : op->getRegions()) {
        if (region.empty())
          continue;
        auto captures =
            region.getArguments().take_back(op.getCaptures().size());
        IRMapping names;
        names.map(leaves, captures.take_back(leaves.size()));
        replaceReads(inliner, mask, captures[number], names);
      }
      for (Value view = mask; view && inliner.isDense(view);) {
        replaceReads(inliner, view, view, {});
        auto source = view.getDefiningOp<ViewOpInterface>();
        view = source ? source.getSource() : Value();
      }
    }
  }
}
