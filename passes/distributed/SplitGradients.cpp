#include "passes/analysis/GradientSync.h"
#include "passes/analysis/Settings.h"
#include "passes/distributed/Passes.h"
#include "passes/distributed/RowSlicer.h"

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
  RowSlicer slicer(whole);
  if (rows != type.getDimSize(0)) {
    whole = lap::ReshapeOp::create(builder, loc, type.clone({rows}), whole);
    slicer = RowSlicer(whole);
  }

  StringAttr name = getParameter(start);
  lap::WaitOp wait = getWait(start);
  OpBuilder atWait(wait);
  SmallVector<Value> reduced;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    int64_t begin = getFirstRow(rows, pieces, piece);
    int64_t end = getFirstRow(rows, pieces, piece + 1);
    auto part = buildGradientStart(
        builder, loc, slicer.buildRows(builder, begin, end - begin), {name},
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
  slicer.eraseWhole();
}

static LogicalResult splitGradients(func::FuncOp function) {
  FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
  if (failed(settings))
    return failure();
  SmallVector<lap::AllReduceStartOp> starts = getGradientStarts(function);
  if (starts.empty())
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
      RowSlicer slicer(gradient);
      for (Operation *op : slicer.getSlicedOps())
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
