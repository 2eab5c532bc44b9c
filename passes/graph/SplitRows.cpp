// Computes a very wide matmul, and all that reads it, some rows at a time.
#include "dialects/lap/Generics.h"
#include "passes/graph/Passes.h"
#include "passes/graph/RowRegion.h"

#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_SPLITROWS
#include "passes/graph/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

static constexpr int64_t kMostChunks = 16, kRowStep = 64;
/// Each chunk passes over the weights and their gradient. With this many rows,
/// that takes less time than the arithmetic.
static constexpr int64_t kCpuRows = 512, kGpuRows = 2048;

namespace {
class Splitter {
public:
  explicit Splitter(const RowRegion &region)
      : region(region), rewriter(region.members.back()) {}

  /// Builds the members for the rows that the region's axis has at present.
  void addChunk();
  /// Puts the chunks in the place of the members.
  void finish();

private:
  SmallVector<Value> getPartsRead(Operation *op);
  Operation *buildRows(Operation *op);
  Value buildSum(Operation *op);
  Value buildWhole(Value whole);

  const RowRegion &region;
  IRRewriter rewriter;
  /// What the chunks so far have made of each member's result.
  DenseMap<Value, SmallVector<Value>> parts;
};
} // namespace

SmallVector<Value> Splitter::getPartsRead(Operation *op) {
  SmallVector<Value> reads = getReads(op);
  for (auto [read, form] : llvm::zip(reads, region.splits.at(op).reads))
    if (form.cut)
      read = region.members.contains(read.getDefiningOp())
                 ? parts[read].back()
                 : buildSlice(rewriter, read, *form.cut);
  return reads;
}

Operation *Splitter::buildRows(Operation *op) {
  return cast<Splittable>(op).buildPart(rewriter, region.splits.at(op),
                                        getPartsRead(op));
}

/// The sum over this chunk and those before it, in at least 32 bits, or their
/// maximum or the like.
Value Splitter::buildSum(Operation *op) {
  Value whole = op->getResult(0);
  Value earlier = parts[whole].empty() ? Value() : parts[whole].back();
  Location loc = op->getLoc();
  auto matmul = dyn_cast<MatmulOp>(op);
  if (!matmul) {
    Value own = buildRows(op)->getResult(0);
    auto add = [&](OpBuilder &inner, ValueRange terms) {
      Value total = cast<linalg::GenericOp>(op).getRegionOutputArgs()[0];
      Operation *combiner = inner.clone(**total.user_begin());
      combiner->setOperands(terms.take_front(2));
      return combiner->getResult(0);
    };
    return earlier ? buildPointwise(rewriter, loc, own.getType(),
                                    {earlier, own}, add)
                   : own;
  }
  Type type = getElementBytes(whole.getType()) < 4
                  ? getTensorType(getSizes(whole), rewriter.getF32Type())
                  : whole.getType();
  SmallVector<Value> reads = getPartsRead(op);
  return MatmulOp::create(rewriter, loc, type, reads[0], reads[1], earlier,
                          matmul.getAllowTf32(), /*accumulate=*/bool(earlier),
                          /*divisor=*/nullptr);
}

void Splitter::addChunk() {
  for (Operation *op : region.members) {
    if (!region.getCut(op->getResult(0))) {
      Value sum = buildSum(op);
      parts[op->getResult(0)].push_back(sum);
      continue;
    }
    for (auto [whole, part] :
         llvm::zip(op->getResults(), buildRows(op)->getResults()))
      parts[whole].push_back(part);
  }
}

/// The whole, from the parts of consecutive chunks.
static Value buildJoin(OpBuilder &builder, ArrayRef<Value> parts, Value whole,
                       const Cut &cut) {
  // No algebra shows that the chunks of a slice add up to it.
  auto join = [&](ArrayRef<Value> pieces, unsigned dim) {
    Value joined = buildConcat(builder, whole.getLoc(), pieces, dim);
    Size size = cut.extent * cut.inner;
    return getSizes(joined)[dim] == size
               ? joined
               : buildSlice(builder, joined, dim, {0, size});
  };
  if (cut.outer == 1)
    return join(parts, cut.dim);
  SmallVector<Value> runs;
  for (Value part : parts) {
    Sizes sizes = getSizes(part);
    sizes[cut.dim] = *sizes[cut.dim].divideExactly(cut.outer);
    sizes.insert(sizes.begin() + cut.dim, cut.outer);
    runs.push_back(buildReshape(builder, part, sizes));
  }
  return buildReshape(builder, join(runs, cut.dim + 1), getSizes(whole));
}

Value Splitter::buildWhole(Value whole) {
  if (std::optional<Cut> cut = region.getCut(whole))
    return buildJoin(rewriter, parts[whole], whole, *cut);
  Value sum = parts[whole].back();
  auto narrow = [&](OpBuilder &inner, ValueRange elements) {
    return arith::TruncFOp::create(inner, whole.getLoc(),
                                   getElementTypeOrSelf(whole), elements[0]);
  };
  return sum.getType() == whole.getType()
             ? sum
             : buildPointwise(rewriter, whole.getLoc(), whole.getType(), sum,
                              narrow);
}

void Splitter::finish() {
  Operation *last = region.members.back();
  for (Operation *op : llvm::reverse(region.followers))
    op->moveAfter(last);
  rewriter.setInsertionPointAfter(last);
  for (Operation *op : llvm::reverse(region.members)) {
    if (region.derived.contains(op))
      for (Value whole : op->getResults())
        if (!whole.use_empty())
          rewriter.replaceAllUsesWith(whole, buildWhole(whole));
    if (op->use_empty())
      op->erase();
  }
}

/// With a symbolic size, the last chunks may be empty.
static SmallVector<Interval> findChunks(const Cut &rows, int64_t leastRows) {
  Size others = rows.outer * rows.inner, extent = rows.extent;
  int64_t unit = others == 1 ? kRowStep : 1;
  Size step = (extent.ceilDiv(kMostChunks * unit) * unit)
                  .max(Size(leastRows).ceilDiv(others.max(1)));
  SmallVector<Interval> chunks;
  for (Size begin; begin != extent;) {
    int64_t count = std::ssize(chunks) + 1;
    Size end = count == kMostChunks ? extent : (step * count).min(extent);
    chunks.push_back({begin, end - begin});
    begin = end;
  }
  return chunks;
}

/// The rows may be several dimensions of a reshape, as a batch and its tokens
/// are. Then a chunk takes some of the longest, and all of the others.
static std::optional<Cut> cutAsReshaped(MatmulOp matmul, Operation *obstacle,
                                        Axis &axis) {
  auto reshape = dyn_cast_if_present<ReshapeOp>(obstacle);
  Sizes sizes = reshape ? getSizes(reshape) : Sizes();
  if (sizes.size() < 3)
    return std::nullopt;
  ArrayRef<Size> rows = ArrayRef(sizes).drop_back();
  if (product(rows) != getSizes(matmul)[0])
    return std::nullopt;
  ArrayRef<int64_t> typical = getTypicalSymbols(matmul);
  size_t longest = 0;
  for (auto [dim, size] : llvm::enumerate(rows))
    if (size.evaluate(typical) >= rows[longest].evaluate(typical))
      longest = dim;
  axis.extent = rows[longest];
  Cut cut(axis, 0);
  cut.outer = product(rows.take_front(longest));
  cut.inner = product(rows.drop_front(longest + 1));
  return cut;
}

static void remarkOnWholeLogits(MatmulOp matmul, Operation *obstacle) {
  if (isa<func::ReturnOp>(obstacle))
    emitRemark(matmul.getLoc(), "the graph returns or saves them");
  else if (isa<SavedOp>(obstacle))
    emitRemark(matmul.getLoc(), "they are saved for the backward pass");
  else
    emitRemark(obstacle->getLoc(), "this op needs more than a row at a time");
}

namespace {
struct SplitRows : shiplap::impl::SplitRowsBase<SplitRows> {
  using SplitRowsBase::SplitRowsBase;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(normaliseInput(function)))
      return signalPassFailure();
    SmallVector<MatmulOp> matmuls(function.getOps<MatmulOp>());
    for (MatmulOp op : llvm::reverse(matmuls))
      if (isWideMatmul(op))
        pending.insert(op);
    while (!pending.empty())
      split(cast<MatmulOp>(pending.pop_back_val()));
    eraseDeadOps(function.front());
  }

  void split(MatmulOp matmul) {
    Axis axis{getSizes(matmul)[0]};
    Cut rows(axis, 0);
    RowRegion region(matmul, rows);
    if (std::optional<Cut> other =
            cutAsReshaped(matmul, region.obstacle, axis)) {
      region = RowRegion(matmul, rows = *other);
      // A wide hidden layer comes many times, and would be slow to compile.
      if (!region.isHead() && !region.hasOneSource())
        return;
    }
    SmallVector<Interval> chunks =
        findChunks(rows, leastRows > 0              ? leastRows
                         : isForGpu(getOperation()) ? kGpuRows
                                                    : kCpuRows);
    if (chunks.size() < 2)
      return;
    Operation *obstacle = region.obstacle;
    if (!obstacle && !region.lateMembers.empty()) {
      if (region.isHead() && !isRepeated(matmul)) {
        pending.insert_range(region.separateLateMembers());
        pending.insert(matmul);
        return;
      }
      obstacle = region.lateMembers.front();
    }
    pending.set_subtract(region.members);
    if (obstacle) {
      if (region.isHead())
        remarkOnWholeLogits(matmul, obstacle);
      return;
    }
    Splitter splitter(region);
    for (const Interval &own : chunks) {
      axis.own = {own};
      splitter.addChunk();
    }
    splitter.finish();
  }

  /// Whether it is a copy of a copy. The logits are computed three times at
  /// most.
  static bool isRepeated(MatmulOp matmul) {
    auto saved = matmul.getLhs().getDefiningOp<SavedOp>();
    return saved && saved.getSource().getDefiningOp<SavedOp>();
  }

  llvm::SetVector<Operation *> pending;
};
} // namespace
