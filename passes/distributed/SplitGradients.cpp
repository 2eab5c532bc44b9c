#include "dialects/lap/Splittable.h"
#include "passes/analysis/GradientSync.h"
#include "passes/analysis/Settings.h"
#include "passes/distributed/Passes.h"
#include "passes/graph/Passes.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/MapVector.h"

#include <cmath>

namespace shiplap {
#define GEN_PASS_DEF_SPLITGRADIENTS
#include "passes/distributed/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

/// A cap below this asks for a bucket for each gradient, not for crumbs.
static constexpr int64_t kMinSplittingCap = 64 << 10;
/// Smaller pieces, or thinner matmuls, lose more than they hide.
static constexpr int64_t kMinPieceBytes = 1 << 20;
static constexpr int64_t kMinPieceRows = 128;
static constexpr int64_t kMaxHidingPieces = 16;
/// The least share of the backward's time that pieces must save.
static constexpr double kMinSplitGain = 0.01;

namespace {
/// Builds a gradient a range of rows at a time, with the ops that serve it
/// alone.
class Pieces {
public:
  explicit Pieces(Value whole) : whole(whole), axis{lap::getSizes(whole)[0]} {
    collect(whole, lap::Cut(axis, 0), 0);
  }
  Pieces(const Pieces &) = delete;

  /// The ops that are split, each before its operands' producers.
  auto getOps() const { return llvm::make_first_range(splits); }
  Value buildRows(OpBuilder &builder, const lap::Interval &rows) {
    axis.own = {rows};
    return build(builder, whole, lap::Cut(axis, 0));
  }

private:
  static constexpr unsigned kMaxDepth = 16;

  void collect(Value value, const lap::Cut &cut, unsigned depth);
  Value build(OpBuilder &builder, Value value, const lap::Cut &cut);

  Value whole;
  lap::Axis axis;
  llvm::MapVector<Operation *, lap::Split> splits;
  /// For each scatter, its updates added to zeros, which all the pieces read.
  DenseMap<Operation *, Value> scattered;
};
} // namespace

void Pieces::collect(Value value, const lap::Cut &cut, unsigned depth) {
  Operation *op = value.getDefiningOp();
  if (!op || !op->hasOneUse() || depth > kMaxDepth)
    return;
  if (auto scatter = dyn_cast<lap::ScatterOp>(op)) {
    if (!scatter.getAccumulate() ||
        !isa<FloatType>(getElementTypeOrSelf(value)))
      return;
    // Taking a scatter apart costs a pass over memory, which pays only if there
    // is work in its base to split.
    splits[op] = {};
    collect(scatter.getBase(), cut, depth + 1);
    if (splits.back().first == op)
      splits.pop_back();
    return;
  }
  auto generic = dyn_cast<linalg::GenericOp>(op);
  if (generic ? generic.getNumReductionLoops() || !generic.getNumDpsInputs()
              : !isa<lap::MatmulOp, lap::PermuteOp>(op))
    return;
  std::optional<lap::Split> split =
      lap::splitResult(cast<OpResult>(value), cut);
  if (!split)
    return;
  splits[op] = *split;
  if (!isa<lap::MatmulOp>(op))
    for (auto [read, form] : llvm::zip(lap::getReads(op), split->reads))
      if (form.cut)
        collect(read, *form.cut, depth + 1);
}

Value Pieces::build(OpBuilder &builder, Value value, const lap::Cut &cut) {
  Operation *op = value.getDefiningOp();
  if (!splits.contains(op))
    return lap::buildSlice(builder, value, cut);
  auto scatter = dyn_cast<lap::ScatterOp>(op);
  if (!scatter) {
    const lap::Split &split = splits.find(op)->second;
    SmallVector<Value> reads = lap::getReads(op);
    for (auto [read, form] : llvm::zip(reads, split.reads))
      if (form.cut)
        read = build(builder, read, *form.cut);
    return cast<lap::Splittable>(op)
        .buildPart(builder, split, reads)
        ->getResult(0);
  }
  Location loc = op->getLoc();
  if (!scattered.contains(op)) {
    Value zeros = lap::buildZeros(builder, loc, scatter.getType());
    auto sum = cast<lap::ScatterOp>(builder.clone(*op));
    sum.getBaseMutable().assign(zeros);
    scattered[op] = sum;
  }
  Value added = lap::buildSlice(builder, scattered[op], cut);
  Value base = build(builder, scatter.getBase(), cut);
  return lap::buildPointwise(builder, loc, base.getType(), {base, added},
                             [&](OpBuilder &inner, ValueRange terms) {
                               return arith::AddFOp::create(inner, loc,
                                                            terms[0], terms[1]);
                             });
}

/// The first row of a piece. Large pieces start at aligned rows, which the
/// matmul libraries need for their best kernels.
static int64_t getFirstRow(int64_t rows, int64_t pieces, int64_t piece) {
  int64_t alignment = rows / pieces >= 128 ? 64 : 1;
  int64_t row = rows / pieces * piece + rows % pieces * piece / pieces;
  return piece == pieces ? rows : row / alignment * alignment;
}

/// A gradient with too few rows is cut as a vector.
static int64_t countRows(RankedTensorType type, int64_t pieces) {
  return type.getDimSize(0) >= pieces ? type.getDimSize(0)
                                      : type.getNumElements();
}

static int64_t countPiecesUnderCap(RankedTensorType type, int64_t bytes,
                                   int64_t cap, int64_t pieces) {
  if (bytes <= cap || cap < kMinSplittingCap)
    return pieces;
  for (pieces = std::max<int64_t>(pieces, llvm::divideCeil(bytes, cap));;
       pieces += 1 + pieces / 16) {
    int64_t rows = countRows(type, pieces), most = 0;
    for (int64_t piece = 0; piece < pieces; ++piece)
      most = std::max(most, getFirstRow(rows, pieces, piece + 1) -
                                getFirstRow(rows, pieces, piece));
    if (most * (bytes / rows) <= cap)
      return pieces;
  }
}

/// With `compute` seconds of matmul to slice and `exposed` seconds of transfer
/// that nothing hides, k pieces hide all but 1/k of the smaller, and cost k
/// latencies.
static int64_t countHidingPieces(RankedTensorType type, int64_t bytes,
                                 double compute, double exposed, double total,
                                 Link link) {
  double hidden = std::min(compute, exposed);
  if (hidden <= 0)
    return 1;
  double most = std::min({kMaxHidingPieces, bytes / kMinPieceBytes,
                          type.getDimSize(0) / kMinPieceRows});
  double pieces =
      std::floor(std::min(most, std::sqrt(hidden / (link.latency + 1e-9))));
  if (pieces < 2)
    return 1;
  double gain = hidden * (1 - 1 / pieces) - link.latency * (pieces - 1);
  return gain > kMinSplitGain * total ? static_cast<int64_t>(pieces) : 1;
}

static void split(lap::AllReduceStartOp start, int64_t pieces) {
  OpBuilder builder(start);
  Location loc = start.getLoc();
  Value whole = start.getInputs()[0];
  auto type = cast<RankedTensorType>(whole.getType());
  int64_t rows = countRows(type, pieces);
  if (rows != type.getDimSize(0))
    whole = lap::ReshapeOp::create(builder, loc, type.clone({rows}), whole);
  Pieces slicer(whole);

  StringAttr name = getParameter(start);
  lap::WaitOp wait = getWait(start);
  OpBuilder atWait(wait);
  SmallVector<Value> reduced;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    int64_t begin = getFirstRow(rows, pieces, piece);
    int64_t end = getFirstRow(rows, pieces, piece + 1);
    auto part = buildGradientStart(
        builder, loc, slicer.buildRows(builder, {begin, end - begin}), {name},
        start.getReduction(),
        name.getValue() + "[" + Twine(begin) + ":" + Twine(end) + "]");
    part->setAttr(lap::kPieceAttr, builder.getI64IntegerAttr(piece));
    reduced.push_back(lap::WaitOp::create(atWait, loc, part).getResult(0));
  }
  Value joined =
      lap::ConcatOp::create(atWait, loc, whole.getType(), reduced, uint64_t(0));
  if (joined.getType() != type)
    joined = lap::ReshapeOp::create(atWait, loc, type, joined);
  wait.getResult(0).replaceAllUsesWith(joined);
  wait.erase();
  start.erase();
  for (Operation *op : slicer.getOps())
    op->erase();
}

static LogicalResult splitGradients(func::FuncOp function) {
  FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
  if (failed(settings))
    return failure();
  SmallVector<lap::AllReduceStartOp> starts = getGradientStarts(function);
  if (starts.empty() || needsSharding(function))
    return success();

  DenseMap<Operation *, double> elapsed;
  double total = 0;
  for (Operation &op : function.front())
    elapsed[&op] = total += settings->costs.getSeconds(&op);

  for (lap::AllReduceStartOp start : starts) {
    Value gradient = start.getInputs()[0];
    auto type = cast<RankedTensorType>(gradient.getType());
    if (start.getInputs().size() > 1 || start->hasAttr(lap::kPieceAttr) ||
        !type.hasStaticShape() || type.getRank() == 0)
      continue;
    int64_t bytes = settings->costs.getBytes(gradient), pieces = 1;
    if (settings->plan) {
      pieces =
          settings->plan->placements.at(getParameter(start)).buckets.size();
      if (pieces > std::max<int64_t>(1, type.getNumElements()))
        return start.emitError("lap.messages cuts ")
               << getParameter(start) << " into more pieces than elements";
    } else {
      double compute = 0;
      Pieces slicer(gradient);
      for (Operation *op : slicer.getOps())
        if (isa<lap::MatmulOp>(op))
          compute += settings->costs.getSeconds(op);
      double exposed =
          settings->link.getSeconds(bytes) - (total - elapsed[start]);
      pieces =
          countPiecesUnderCap(type, bytes, settings->cap,
                              countHidingPieces(type, bytes, compute, exposed,
                                                total, settings->link));
    }
    if (pieces > 1)
      split(start, pieces);
  }
  eraseDeadOps(function.front());
  return success();
}

namespace {
struct SplitGradients : shiplap::impl::SplitGradientsBase<SplitGradients> {
  void runOnOperation() override {
    if (!getOperation().isExternal() && failed(splitGradients(getOperation())))
      signalPassFailure();
  }
};
} // namespace
