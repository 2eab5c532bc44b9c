// How generics, views, matmuls, scatters and calls are split.
#include "dialects/lap/Splittable.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

#include "dialects/lap/Splittable.cpp.inc"

SmallVector<Value> lap::getReads(Operation *op) {
  auto linalgOp = dyn_cast<linalg::LinalgOp>(op);
  if (!linalgOp)
    return isa<tensor::EmptyOp>(op) ? SmallVector<Value>()
                                    : SmallVector<Value>(op->getOperands());
  if (!isa<GenericOp>(op))
    return {};
  llvm::SmallSetVector<Value, 2> extracted;
  for (auto extract : linalgOp.getBlock()->getOps<tensor::ExtractOp>())
    extracted.insert(extract.getTensor());
  SmallVector<Value> reads = linalgOp.getDpsInputs();
  llvm::append_range(reads, extracted);
  return reads;
}

void lap::setReads(Operation *op, ValueRange reads) {
  SmallVector<Value> old = getReads(op);
  auto generic = dyn_cast<GenericOp>(op);
  size_t operands = generic ? generic.getNumDpsInputs() : old.size();
  for (size_t i = 0; i < operands; ++i)
    op->setOperand(i, reads[i]);
  if (!generic)
    return;
  for (auto extract : generic.getBody()->getOps<tensor::ExtractOp>())
    extract.getTensorMutable().assign(
        reads[std::find(old.begin() + operands, old.end(),
                        extract.getTensor()) -
              old.begin()]);
}

Operation *lap::cloneAsPart(OpBuilder &builder, Operation *op,
                            const Split &split, ValueRange reads) {
  Operation *part = builder.clone(*op);
  setReads(part, reads);
  part->removeAttr(kCostAttr);
  for (auto [result, form] : llvm::zip_equal(part->getResults(), split.results))
    if (form.cut)
      result.setType(form.cut->getPartType(result));
  return part;
}

Value lap::skipIntegerCasts(Value value) {
  auto isCast = [](Operation *op) {
    return isa_and_present<arith::IndexCastOp, arith::IndexCastUIOp,
                           arith::ExtSIOp, arith::ExtUIOp, arith::TruncIOp>(
               op) &&
           (op->getResult(0).getType().isIndex() ||
            op->getResult(0).getType().getIntOrFloatBitWidth() >= 32);
  };
  while (isCast(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

std::optional<unsigned> lap::findIndexedDim(Region &region, Value tensor,
                                            function_ref<bool(Value)> isIndex) {
  for (unsigned dim = 0; dim < getSizes(tensor).size(); ++dim) {
    WalkResult walk = region.walk([&](Operation *op) {
      auto read = llvm::find(op->getOperands(), tensor);
      // A `lap.accumulate` has its indices after the tensor too.
      return read == op->operand_end() ||
                     isIndex(skipIntegerCasts(*(read + 1 + dim)))
                 ? WalkResult::advance()
                 : WalkResult::interrupt();
    });
    if (!walk.wasInterrupted())
      return dim;
  }
  return std::nullopt;
}

std::optional<Split> lap::splitRead(Operation *op, unsigned read,
                                    const Cut &cut) {
  auto splittable = dyn_cast<Splittable>(op);
  return splittable ? splittable.split(read, cut) : std::nullopt;
}

std::optional<Split> lap::splitResult(OpResult result, const Cut &cut) {
  Operation *op = result.getOwner();
  return splitRead(op, getReads(op).size() + result.getResultNumber(), cut);
}

/// In the place of a dimension: the tensor is read whole, or is a term.
static constexpr int kWhole = -1, kTerm = -2;

/// Each row of `ways` has an entry for each tensor of the op. This takes the
/// row that agrees with the cut.
static std::optional<Split> chooseWay(ArrayRef<SmallVector<int>> ways,
                                      size_t results, unsigned tensor,
                                      const Cut &cut) {
  for (ArrayRef<int> dims : ways) {
    if (dims[tensor] != static_cast<int>(cut.dim))
      continue;
    Split split;
    for (auto [index, dim] : llvm::enumerate(dims))
      (index + results < dims.size()
           ? static_cast<SmallVectorImpl<Form> &>(split.reads)
           : split.results)
          .push_back(dim == kWhole  ? Form()
                     : dim == kTerm ? Form(Form::Term)
                                    : Form(cut.along(dim)));
    return split;
  }
  return std::nullopt;
}

/// For an op whose tensors all have the cut in the same place.
static Split splitAlike(Operation *op, const Cut &cut) {
  return {SmallVector<Form, 3>(op->getNumOperands(), cut), {cut}};
}

static std::optional<Split> splitOp(SavedOp op, unsigned, const Cut &cut) {
  return splitAlike(op, cut);
}

static std::optional<Split> splitOp(ScaledSumOp op, unsigned, const Cut &cut) {
  return splitAlike(op, cut);
}

static std::optional<Split> splitOp(PermuteOp op, unsigned tensor,
                                    const Cut &cut) {
  SmallVector<SmallVector<int>> ways;
  for (auto [to, from] : llvm::enumerate(op.getOrder()))
    ways.push_back({static_cast<int>(from), static_cast<int>(to)});
  return chooseWay(ways, 1, tensor, cut);
}

static std::optional<Split> splitOp(BroadcastOp op, unsigned tensor,
                                    const Cut &cut) {
  if (getSizes(op.getSource())[cut.dim] == getSizes(op)[cut.dim])
    return splitAlike(op, cut);
  if (tensor == 0)
    return std::nullopt;
  return Split{{Form()}, {cut}};
}

/// The same cut of the same elements, in another shape.
static std::optional<Cut> reshapeCut(const Cut &cut, ArrayRef<Size> from,
                                     ArrayRef<Size> to) {
  // The other sizes then have equal products, even where no algebra shows it.
  if (from.take_front(cut.dim + 1) == to.take_front(cut.dim + 1))
    return cut;
  Size before = product(from.take_front(cut.dim)) * cut.outer;
  Size after = product(from.drop_front(cut.dim + 1)) * cut.inner;
  for (auto [dim, size] : llvm::enumerate(to)) {
    std::optional<Size> outer =
        before.divideExactly(product(to.take_front(dim)));
    std::optional<Size> inner =
        after.divideExactly(product(to.drop_front(dim + 1)));
    if (!outer || !inner || *outer * cut.extent * *inner != size)
      continue;
    Cut reshaped = cut.along(dim);
    reshaped.outer = *outer;
    reshaped.inner = *inner;
    return reshaped;
  }
  return std::nullopt;
}

static std::optional<Split> splitOp(ReshapeOp op, unsigned tensor,
                                    const Cut &cut) {
  Sizes sizes[] = {getSizes(op.getSource()), getSizes(op)};
  std::optional<Cut> other = reshapeCut(cut, sizes[tensor], sizes[1 - tensor]);
  if (!other)
    return std::nullopt;
  return tensor ? Split{{*other}, {cut}} : Split{{cut}, {*other}};
}

/// The cut of a range of the cut dimension: whole runs of it, or a part of its
/// only run.
static std::optional<Cut> sliceCut(const Cut &cut, const Interval &range) {
  Size unit = cut.outer == 1 ? cut.inner : cut.extent * cut.inner;
  std::optional<Size> begin = range.begin.divideExactly(unit),
                      count = range.count.divideExactly(unit);
  if (!begin || !count)
    return std::nullopt;
  if (cut.outer == 1)
    return cut.narrow(*begin, *count);
  Cut sliced = cut;
  sliced.outer = *count;
  return sliced;
}

static std::optional<Split> splitOp(SliceOp op, unsigned tensor,
                                    const Cut &cut) {
  if (op.getDim() != cut.dim)
    return splitAlike(op, cut);
  std::optional<Cut> sliced =
      sliceCut(cut, {op.getStart().getValue(), getSizes(op)[cut.dim]});
  if (tensor != 0 || op.getStep() != 1 || !sliced)
    return std::nullopt;
  return Split{{cut}, {*sliced}};
}

static std::optional<Split> splitOp(ConcatOp op, unsigned tensor,
                                    const Cut &cut) {
  if (op.getDim() != cut.dim)
    return splitAlike(op, cut);
  SmallVector<Interval> ranges;
  Size total;
  for (Value part : op.getParts()) {
    ranges.push_back({total, getSizes(part)[cut.dim]});
    total += ranges.back().count;
  }
  Cut joined = cut;
  if (tensor < ranges.size()) {
    // Either the others fill up the axis, or they are more runs of it.
    if (cut.outer == 1 && ranges[tensor].begin == cut.offset * cut.inner &&
        total == cut.axis->extent * cut.inner)
      joined = cut.narrow(Size() - cut.offset, cut.axis->extent);
    else if (auto runs = total.divideExactly(cut.extent * cut.inner))
      joined.outer = *runs;
    else
      return std::nullopt;
  }
  Split split{{}, {joined}};
  for (const Interval &range : ranges) {
    std::optional<Cut> own = sliceCut(joined, range);
    if (!own)
      return std::nullopt;
    split.reads.push_back(*own);
  }
  return split;
}

static std::optional<Split> splitOp(MatmulOp op, unsigned tensor,
                                    const Cut &cut) {
  int row = static_cast<int>(op.getType().getRank()) - 2, column = row + 1;
  bool isFull = op.getAccumulate();
  SmallVector<SmallVector<int>> ways = {
      {row, kWhole, isFull ? row : kWhole, row},
      {kWhole, column, isFull ? column : 0, column},
      {column, row, kTerm, kTerm}};
  if (row)
    ways.push_back({0, 0, isFull ? 0 : kWhole, 0});
  if (!op.getBias())
    for (SmallVector<int> &way : ways)
      way.erase(way.begin() + 2);
  return chooseWay(ways, 1, tensor, cut);
}

static std::optional<Split> splitOp(ScatterOp op, unsigned tensor,
                                    const Cut &cut) {
  Sizes base = getSizes(op.getBase()), updates = getSizes(op.getUpdates());
  SmallVector<SmallVector<int>> ways;
  for (int dim = 0; dim < std::ssize(updates); ++dim) {
    int places = static_cast<int>(llvm::count(op.getDims(), dim));
    int own = places ? static_cast<int>(llvm::find(op.getDims(), dim) -
                                        op.getDims().begin())
                     : kTerm;
    if (places ? places > 1 || base[own] != updates[dim] : !op.getAccumulate())
      continue;
    ways.emplace_back(op->getNumOperands() + 1, dim);
    ways.back().front() = ways.back().back() = own;
  }
  return chooseWay(ways, 1, tensor, cut);
}

static std::optional<Split> splitOp(SortOp op, unsigned, const Cut &cut) {
  if (cut.dim == op.getDim())
    return std::nullopt;
  return Split{{cut}, {cut, cut}};
}

static std::optional<Split> splitOp(ScanOp op, unsigned, const Cut &cut) {
  if (cut.dim == op.getDim())
    return std::nullopt;
  return splitAlike(op, cut);
}

static std::optional<Split> splitOp(CallOp op, unsigned tensor,
                                    const Cut &cut) {
  if (!op.getRows() || !op.getPure())
    return std::nullopt;
  SmallVector<int> dims(*op.getRows());
  for (int &dim : llvm::drop_begin(dims, op.getNumOperands()))
    dim = dim < 0 ? kTerm : dim;
  return chooseWay({dims}, op.getNumResults(), tensor, cut);
}

static bool isLoopIndex(Value value, unsigned loop) {
  auto index = value.getDefiningOp<linalg::IndexOp>();
  return index && index.getDim() == loop;
}

/// How the results of a reduction's parts combine. Nothing if they do not.
static std::optional<Form> getReducedForm(GenericOp op) {
  Operation *combiner = *op.getRegionOutputArgs()[0].user_begin();
  Value initial = op.getOutputs()[0].getDefiningOp()->getOperand(0);
  if (isa<arith::MulFOp, arith::MulIOp>(combiner))
    return std::nullopt;
  if (!isa<arith::AddFOp, arith::AddIOp>(combiner))
    return Form(Form::Extreme);
  if (matchPattern(initial, m_AnyZeroFloat()) ||
      matchPattern(initial, m_Zero()))
    return Form(Form::Term);
  return std::nullopt;
}

static std::optional<Split> splitLoop(GenericOp op, const Cut &loop) {
  AffineExpr position = getAffineDimExpr(loop.dim, op.getContext());
  Split split{{}, {}, loop};
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  for (AffineMap map : llvm::drop_end(maps)) {
    if (llvm::count(map.getResults(), position) > 1)
      return std::nullopt;
    std::optional<unsigned> dim = map.getResultPosition(position);
    split.reads.push_back(dim ? Form(loop.along(*dim)) : Form());
  }
  SmallVector<Value> reads = getReads(op);
  for (Value tensor : llvm::drop_begin(reads, op.getNumDpsInputs())) {
    std::optional<unsigned> dim =
        findIndexedDim(op.getRegion(), tensor, [&](Value index) {
          return isLoopIndex(index, loop.dim);
        });
    bool follows = dim && getSizes(tensor)[*dim] == getLoopSizes(op)[loop.dim];
    split.reads.push_back(follows ? Form(loop.along(*dim)) : Form());
  }
  std::optional<unsigned> dim = maps.back().getResultPosition(position);
  std::optional<Form> result =
      dim ? Form(loop.along(*dim)) : getReducedForm(op);
  if (!result)
    return std::nullopt;
  split.results.push_back(*result);
  return split;
}

static std::optional<Split> splitOp(GenericOp op, unsigned tensor,
                                    const Cut &cut) {
  for (auto [loop, size] : llvm::enumerate(getLoopSizes(op))) {
    if (size != cut.outer * cut.extent * cut.inner)
      continue;
    std::optional<Split> split = splitLoop(op, cut.along(loop));
    if (split && (tensor < split->reads.size() ? split->reads[tensor]
                                               : split->results[0]) == cut)
      return split;
  }
  return std::nullopt;
}

static Operation *buildOp(Operation *op, OpBuilder &builder, const Split &split,
                          ValueRange reads) {
  return cloneAsPart(builder, op, split, reads);
}

static Operation *buildOp(SliceOp op, OpBuilder &builder, const Split &split,
                          ValueRange reads) {
  auto part = cast<SliceOp>(cloneAsPart(builder, op, split, reads));
  if (const std::optional<Cut> &cut = split.reads[0].cut;
      cut && cut->dim == op.getDim()) {
    Cut skipped = *sliceCut(*cut, {0, op.getStart().getValue()});
    part.setStartAttr(builder.getAttr<SizeAttr>(
        skipped.outer * skipped.getCount() * skipped.inner));
  }
  return part;
}

static Operation *buildOp(GenericOp op, OpBuilder &builder, const Split &split,
                          ValueRange reads) {
  const std::optional<Cut> &kept = split.results[0].cut;
  Value whole = op.getResult(0);
  Value outs =
      buildOuts(builder, op, kept ? kept->getPartType(whole) : whole.getType());
  auto part = cast<GenericOp>(cloneAsPart(builder, op, split, reads));
  part.getDpsInitOperand(0)->set(outs);
  if (!split.loop)
    return part;

  // Scalar code sees positions in the whole, but extracts from parts at their
  // own.
  Block *body = part.getBody();
  SmallVector<OpOperand *> local;
  for (auto [old, extract] :
       llvm::zip(op.getBody()->getOps<tensor::ExtractOp>(),
                 body->getOps<tensor::ExtractOp>()))
    if (old.getTensor() != extract.getTensor())
      for (auto [read, form] : llvm::drop_begin(
               llvm::zip(getReads(op), split.reads), op.getNumDpsInputs()))
        if (read == old.getTensor() && form.cut)
          local.push_back(&extract.getIndicesMutable()[form.cut->dim]);
  auto indices = llvm::filter_to_vector(
      body->getOps<linalg::IndexOp>(),
      [&](linalg::IndexOp index) { return index.getDim() == split.loop->dim; });
  if (indices.empty())
    return part;
  OpBuilder inner = OpBuilder::atBlockBegin(body);
  Value own = linalg::IndexOp::create(inner, op.getLoc(), split.loop->dim);
  Value position = buildWholeIndex(inner, op.getLoc(), own, *split.loop);
  for (linalg::IndexOp index : indices)
    index.getResult().replaceAllUsesWith(position);
  for (OpOperand *index : local)
    index->set(own);
  for (Operation &scalar : llvm::make_early_inc_range(llvm::reverse(*body)))
    if (isOpTriviallyDead(&scalar) && !isa<tensor::ExtractOp>(scalar))
      scalar.erase();
  return part;
}

namespace {
template <typename Op>
struct Model : Splittable::ExternalModel<Model<Op>, Op> {
  std::optional<Split> split(Operation *op, unsigned tensor,
                             const Cut &cut) const {
    return splitOp(cast<Op>(op), tensor, cut);
  }
  Operation *buildPart(Operation *op, OpBuilder &builder, const Split &split,
                       ValueRange reads) const {
    return buildOp(cast<Op>(op), builder, split, reads);
  }
};
} // namespace

template <typename... Ops>
static void attachModels(MLIRContext &context) {
  (Ops::template attachInterface<Model<Ops>>(context), ...);
}

void lap::registerSplittableModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, LapDialect *) {
    attachModels<SavedOp, ScaledSumOp, PermuteOp, BroadcastOp, ReshapeOp,
                 SliceOp, ConcatOp, MatmulOp, ScatterOp, SortOp, ScanOp,
                 CallOp>(*context);
    attachAttentionModels(*context);
  });
  registry.addExtension(+[](MLIRContext *context, linalg::LinalgDialect *) {
    attachModels<GenericOp>(*context);
  });
}
