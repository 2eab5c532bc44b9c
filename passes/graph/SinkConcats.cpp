// Moves a concatenation past the pointwise ops that follow it.
#include "dialects/lap/Splittable.h"
#include "passes/analysis/Strides.h"
#include "passes/graph/Passes.h"

namespace shiplap {
#define GEN_PASS_DEF_SINKCONCATS
#include "passes/graph/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

/// Each part repeats the code of the ops that follow.
static constexpr size_t kMaxParts = 4;

/// The only reader of `tensor`, if it maps each element to the same place.
static GenericOp getPointwiseReader(Value tensor) {
  if (!tensor.hasOneUse())
    return nullptr;
  OpOperand &use = *tensor.use_begin();
  auto op = dyn_cast<GenericOp>(use.getOwner());
  auto isPlain = [](AffineMap map) {
    return map.isProjectedPermutation(/*allowZeroInResults=*/true);
  };
  return op && !op.getNumReductionLoops() &&
                 llvm::all_of(op.getIndexingMapsArray(), isPlain) &&
                 op.getMatchingIndexingMap(&use) ==
                     op.getIndexingMapsArray().back()
             ? op
             : nullptr;
}

/// Equal parts become one kernel. It pays if some part takes a kernel or a copy
/// as it is, and the last of the ops that follow is stored in any case.
static bool isWorthSinking(ConcatOp concat) {
  auto isWrittenInPlace = [](Value part) {
    return isa_and_present<MatmulOp, AttentionOpInterface>(
        part.getDefiningOp());
  };
  Value last = concat;
  while (GenericOp next = getPointwiseReader(last))
    last = next.getResult(0);
  return last != concat && !isReadByGeneric(last) &&
         concat.getParts().size() <= kMaxParts &&
         llvm::all_equal(concat.getParts().getTypes()) &&
         getSizes(concat.getParts()[0])[concat.getDim()] != 1 &&
         product(getSizes(concat)) != 0 &&
         !llvm::all_of(concat.getParts(), isWrittenInPlace);
}

static ConcatOp sink(ConcatOp concat, GenericOp reader) {
  IRRewriter rewriter(reader);
  unsigned dim = concat.getDim();
  Axis axis{getSizes(concat)[dim], {{}}};
  Split split = *splitResult(reader->getResult(0), Cut(axis, dim));
  SmallVector<Value> results;
  Interval &range = axis.own[0];
  for (Value part : concat.getParts()) {
    range = {range.begin + range.count, getSizes(part)[dim]};
    SmallVector<Value> reads = getReads(reader);
    for (auto [read, form] : llvm::zip(reads, split.reads))
      if (form.cut)
        read = read == concat ? part : buildSlice(rewriter, read, *form.cut);
    results.push_back(cast<Splittable>(*reader)
                          .buildPart(rewriter, split, reads)
                          ->getResult(0));
  }
  Value joined = buildConcat(rewriter, concat.getLoc(), results, dim);
  rewriter.replaceOp(reader, joined);
  rewriter.eraseOp(concat);
  return joined.getDefiningOp<ConcatOp>();
}

namespace {
struct SinkConcats : shiplap::impl::SinkConcatsBase<SinkConcats> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(normaliseInput(function)))
      return signalPassFailure();
    for (ConcatOp concat : llvm::to_vector(function.getOps<ConcatOp>()))
      if (isWorthSinking(concat))
        while (GenericOp reader = getPointwiseReader(concat))
          concat = sink(concat, reader);
    eraseDeadOps(function.front());
  }
};
} // namespace
