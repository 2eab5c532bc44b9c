// How attention is split by batch.
#include "dialects/lap/Captures.h"
#include "dialects/lap/Splittable.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// What the dropout's hash adds to its seed for each batch, as Dropout.h has
/// it.
static constexpr uint64_t kSeedStepOfBatch = 0x9e3779b97f4a7c15 << 32;

/// One of a region's `index` arguments.
static Value getIndexArgument(Region &region, unsigned index) {
  return *(llvm::find_if(
               region.getArguments(),
               [](Value argument) { return argument.getType().isIndex(); }) +
           index);
}

static Value getCaptureArgument(AttentionOpInterface op, Region &region,
                                unsigned capture) {
  return region.getArguments().take_back(op.getCaptures().size())[capture];
}

std::optional<unsigned> lap::findCapturedDim(AttentionOpInterface op,
                                             unsigned capture, unsigned index) {
  std::optional<unsigned> found;
  for (Region &region : op->getRegions()) {
    if (region.empty() || getCaptureArgument(op, region, capture).use_empty())
      continue;
    std::optional<unsigned> dim = findIndexedDim(
        region, getCaptureArgument(op, region, capture),
        [&](Value own) { return own == getIndexArgument(region, index); });
    if (!dim || found.value_or(*dim) != *dim)
      return std::nullopt;
    found = dim;
  }
  return found;
}

static std::optional<Split> splitByBatch(AttentionOpInterface op,
                                         const Cut &batch) {
  // A seed can only move all the batches by the same number.
  if (op.getSeed() && (batch.outer != 1 || batch.getRanges().size() != 1))
    return std::nullopt;
  Split split{{}, {batch, batch, batch}, batch};
  unsigned count = op.getCaptures().size();
  unsigned first = countOperandsBeforeCaptures(op);
  split.reads.assign(first, batch);
  for (unsigned capture = 0; capture < count; ++capture) {
    std::optional<unsigned> dim = findCapturedDim(op, capture, 0);
    bool follows = dim && getSizes(op.getCaptures()[capture])[*dim] ==
                              getSizes(op.getQuery())[0];
    split.reads.push_back(follows ? Form(batch.along(*dim)) : Form());
  }
  if (Value map = op.getBlockMap()) {
    if (getSizes(map)[0] != 1 && getSizes(map)[0] != getSizes(op.getQuery())[0])
      return std::nullopt;
    split.reads.push_back(getSizes(map)[0] == 1 ? Form() : Form(batch));
  }
  if (op.getSeed())
    split.reads.emplace_back();
  if (auto backward = dyn_cast<AttentionBackwardOp>(*op))
    for (int64_t capture : backward.getLearned())
      split.results.push_back(split.reads[first + capture].cut
                                  ? split.reads[first + capture]
                                  : Form(Form::Term));
  return split;
}

/// The seed with which a part drops what the whole would.
static Value buildSeedOfPart(OpBuilder &builder, Value seed, const Cut &batch) {
  Location loc = seed.getLoc();
  return buildPointwise(
      builder, loc, seed.getType(), seed,
      [&](OpBuilder &inner, ValueRange old) {
        Type i64 = inner.getI64Type();
        Value first = arith::IndexCastOp::create(
            inner, loc, i64,
            buildSize(inner, loc, batch.getRanges()[0].begin * batch.inner));
        Value step = arith::ConstantIntOp::create(
            inner, loc, i64, static_cast<int64_t>(kSeedStepOfBatch));
        Value moved = arith::AddIOp::create(
            inner, loc, old[0], arith::MulIOp::create(inner, loc, first, step));
        if (getSizes(seed).empty())
          return moved;
        Value isSeed = arith::CmpIOp::create( // The rate follows it.
            inner, loc, arith::CmpIPredicate::eq,
            linalg::IndexOp::create(inner, loc, 0), buildSize(inner, loc, 0));
        return Value(
            arith::SelectOp::create(inner, loc, isSeed, moved, old[0]));
      });
}

/// Its code sees the batch's index in the whole, but reads parts at its own.
static void moveRegion(AttentionOpInterface part, Region &region,
                       const Split &split) {
  Value own = getIndexArgument(region, 0);
  auto uses = llvm::to_vector(llvm::make_pointer_range(own.getUses()));
  OpBuilder inner = OpBuilder::atBlockBegin(&region.front());
  if (!uses.empty()) {
    Value position = buildWholeIndex(inner, own.getLoc(), own, *split.loop);
    for (OpOperand *use : uses)
      use->set(position);
  }
  for (auto [number, capture] : llvm::enumerate(part.getCaptures())) {
    const Form &form =
        split.reads[part.getCaptures().getBeginOperandIndex() + number];
    Value argument = getCaptureArgument(part, region, number);
    argument.setType(capture.getType());
    if (form.cut)
      for (OpOperand &use : argument.getUses())
        use.getOwner()->setOperand(use.getOperandNumber() + 1 + form.cut->dim,
                                   own);
  }
}

namespace {
template <typename Op>
struct AttentionModel : Splittable::ExternalModel<AttentionModel<Op>, Op> {
  std::optional<Split> split(Operation *op, unsigned tensor,
                             const Cut &cut) const {
    auto attention = cast<AttentionOpInterface>(op);
    if (cut.outer * cut.extent * cut.inner != getSizes(attention.getQuery())[0])
      return std::nullopt;
    std::optional<Split> split = splitByBatch(attention, cut.along(0));
    size_t reads = op->getNumOperands();
    if (split && (tensor < reads ? split->reads[tensor]
                                 : split->results[tensor - reads]) == cut)
      return split;
    return std::nullopt;
  }

  Operation *buildPart(Operation *op, OpBuilder &builder, const Split &split,
                       ValueRange reads) const {
    SmallVector<Value> operands(reads);
    if (cast<Op>(op).getSeed())
      operands.back() = buildSeedOfPart(builder, operands.back(), *split.loop);
    auto part =
        cast<AttentionOpInterface>(cloneAsPart(builder, op, split, operands));
    for (Region &region : part->getRegions())
      if (!region.empty())
        moveRegion(part, region, split);
    return part;
  }
};
} // namespace

void lap::attachAttentionModels(MLIRContext &context) {
  AttentionOp::attachInterface<AttentionModel<AttentionOp>>(context);
  AttentionBackwardOp::attachInterface<AttentionModel<AttentionBackwardOp>>(
      context);
}
