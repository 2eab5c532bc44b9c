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

/// A vocabulary is this wide, and this many times as wide as its model. A
/// feed-forward layer seldom is.
static constexpr int64_t kLeastSplitColumns = 4096, kLeastWidening = 6;
/// A fixed number of rows is split if it takes this much memory.
static constexpr int64_t kLeastBytes = 64 << 20;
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
  Value buildRows(Operation *op);
  Value buildSum(Operation *op);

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

Value Splitter::buildRows(Operation *op) {
  return cast<Splittable>(op)
      .buildPart(rewriter, region.splits.at(op), getPartsRead(op))
      ->getResult(0);
}

/// The sum over this chunk and those before it, in at least 32 bits.
Value Splitter::buildSum(Operation *op) {
  Value whole = op->getResult(0);
  Value earlier = parts[whole].empty() ? Value() : parts[whole].back();
  Location loc = op->getLoc();
  auto matmul = dyn_cast<MatmulOp>(op);
  if (!matmul) {
    Value own = buildRows(op);
    auto add = [&](OpBuilder &inner, ValueRange terms) {
      return arith::AddFOp::create(inner, loc, terms[0], terms[1]);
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
    Value whole = op->getResult(0);
    Value part = region.getCut(whole) ? buildRows(op) : buildSum(op);
    parts[whole].push_back(part);
  }
}

/// The whole, from the parts of consecutive chunks.
static Value buildJoin(OpBuilder &builder, ArrayRef<Value> parts, Value whole,
                       const Cut &cut) {
  if (cut.outer == 1)
    return buildConcat(builder, whole.getLoc(), parts, cut.dim);
  SmallVector<Value> runs;
  for (Value part : parts) {
    Sizes sizes = getSizes(part);
    sizes[cut.dim] = *sizes[cut.dim].divideExactly(cut.outer);
    sizes.insert(sizes.begin() + cut.dim, cut.outer);
    runs.push_back(buildReshape(builder, part, sizes));
  }
  return buildReshape(builder,
                      buildConcat(builder, whole.getLoc(), runs, cut.dim + 1),
                      getSizes(whole));
}

void Splitter::finish() {
  Operation *last = region.members.back();
  for (Operation *op : llvm::reverse(region.followers))
    op->moveAfter(last);
  rewriter.setInsertionPointAfter(last);
  for (Operation *op : llvm::reverse(region.members)) {
    Value whole = op->getResult(0), joined = parts[whole].back();
    auto narrow = [&](OpBuilder &inner, ValueRange elements) {
      return arith::TruncFOp::create(inner, op->getLoc(),
                                     getElementTypeOrSelf(whole), elements[0]);
    };
    if (std::optional<Cut> cut = region.getCut(whole))
      joined = buildJoin(rewriter, parts[whole], whole, *cut);
    else if (joined.getType() != whole.getType())
      joined = buildPointwise(rewriter, op->getLoc(), whole.getType(), joined,
                              narrow);
    rewriter.replaceOp(op, joined);
  }
}

/// With a symbolic number of rows, the last chunks may be empty.
static SmallVector<Interval> cut(const Size &rows, int64_t least) {
  Size step = (rows.ceilDiv(kMostChunks * kRowStep) * kRowStep).max(least);
  SmallVector<Interval> chunks;
  for (Size begin; begin != rows;) {
    int64_t count = std::ssize(chunks) + 1;
    Size end = count == kMostChunks ? rows : (step * count).min(rows);
    chunks.push_back({begin, end - begin});
    begin = end;
  }
  return chunks;
}

static bool isWide(MatmulOp op) {
  if (op.getType().getRank() != 2 || op.getAccumulate())
    return false;
  std::optional<int64_t> rows = getSizes(op)[0].getConstant();
  int64_t columns = getSizes(op)[1].getConstant().value_or(0);
  int64_t depth = getSizes(op.getLhs())[1].getConstant().value_or(columns);
  return columns >= kLeastSplitColumns && columns / kLeastWidening >= depth &&
         (!rows ||
          *rows >= kLeastBytes / columns / getElementBytes(op.getType()));
}

namespace {
struct SplitRows : shiplap::impl::SplitRowsBase<SplitRows> {
  using SplitRowsBase::SplitRowsBase;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(normaliseInput(function)))
      return signalPassFailure();
    int64_t least = leastRows > 0        ? leastRows
                    : isForGpu(function) ? kGpuRows
                                         : kCpuRows;
    llvm::SetVector<Operation *> pending;
    SmallVector<MatmulOp> matmuls(function.getOps<MatmulOp>());
    for (MatmulOp op : llvm::reverse(matmuls))
      if (isWide(op))
        pending.insert(op);
    while (!pending.empty()) {
      auto matmul = cast<MatmulOp>(pending.pop_back_val());
      SmallVector<Interval> chunks = cut(getSizes(matmul)[0], least);
      Axis axis{getSizes(matmul)[0]};
      std::optional<RowRegion> region = RowRegion::find(matmul, axis);
      if (!region || chunks.size() < 2)
        continue;
      pending.set_subtract(region->members);
      Splitter splitter(*region);
      for (const Interval &rows : chunks) {
        axis.own = {rows};
        splitter.addChunk();
      }
      splitter.finish();
      eraseDeadOps(function.front());
    }
  }
};
} // namespace
