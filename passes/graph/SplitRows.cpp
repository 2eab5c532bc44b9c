// Computes a very wide matmul, and all that reads it, some rows at a time.
#include "dialects/lap/Generics.h"
#include "passes/graph/Passes.h"
#include "passes/graph/RowRegion.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_SPLITROWS
#include "passes/graph/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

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

  void addChunk(const Interval &rows);
  /// Puts the chunks in the place of the members.
  void finish();

private:
  Value getPart(Value tensor, unsigned dim);
  Value buildRows(Operation *op);
  Value buildSum(Operation *op);

  const RowRegion &region;
  IRRewriter rewriter;
  Interval range;
  /// What the chunks so far have made of each member's result.
  DenseMap<Value, SmallVector<Value>> parts;
};
} // namespace

Value Splitter::getPart(Value tensor, unsigned dim) {
  return region.members.contains(tensor.getDefiningOp())
             ? parts[tensor].back()
             : buildSlice(rewriter, tensor, dim, range);
}

Value Splitter::buildRows(Operation *op) {
  if (auto generic = dyn_cast<GenericOp>(op))
    return buildPart(
        rewriter, generic, *region.getRowLoop(generic), range,
        [&](Value input, unsigned dim) { return getPart(input, dim); });
  unsigned dim = region.rowDims.at(op->getResult(0));
  SmallVector<Value> operands(op->getOperands());
  for (auto [index, operand] : llvm::enumerate(operands))
    if (!isa<MatmulOp>(op) || index == dim)
      operand = getPart(operand, dim);
  Operation *part = rewriter.clone(*op);
  part->setOperands(operands);
  part->removeAttr(kCostAttr);
  part->getResult(0).setType(withSize(op->getResult(0), dim, range.count));
  return part->getResult(0);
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
  Value lhs = getPart(matmul.getLhs(), 1), rhs = getPart(matmul.getRhs(), 0);
  return MatmulOp::create(rewriter, loc, type, lhs, rhs, earlier,
                          matmul.getAllowTf32(), /*accumulate=*/bool(earlier),
                          /*divisor=*/nullptr);
}

void Splitter::addChunk(const Interval &rows) {
  range = rows;
  for (Operation *op : region.members) {
    Value whole = op->getResult(0);
    Value part = region.rowDims.contains(whole) ? buildRows(op) : buildSum(op);
    parts[whole].push_back(part);
  }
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
    if (auto dim = region.rowDims.find(whole); dim != region.rowDims.end())
      joined = buildConcat(rewriter, op->getLoc(), parts[whole], dim->second);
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
      std::optional<RowRegion> region = RowRegion::find(matmul);
      if (!region || chunks.size() < 2)
        continue;
      pending.set_subtract(region->members);
      Splitter splitter(*region);
      for (const Interval &rows : chunks)
        splitter.addChunk(rows);
      splitter.finish();
      eraseDeadOps(function.front());
    }
  }
};
} // namespace
