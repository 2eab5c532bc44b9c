#include "passes/attention/Regions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

Block *shiplap::addFunctionBlock(lap::AttentionOpInterface op, Region &region,
                                 int scores, int indices) {
  OpBuilder builder(op.getContext());
  SmallVector<Type> types(scores, builder.getF32Type());
  types.append(indices, builder.getIndexType());
  llvm::append_range(types, op.getCaptures().getTypes());
  return builder.createBlock(&region, {}, types,
                             SmallVector<Location>(types.size(), op.getLoc()));
}

MutableOperandRange shiplap::getCapturesMutable(lap::AttentionOpInterface op) {
  if (auto backward = dyn_cast<lap::AttentionBackwardOp>(*op))
    return backward.getCapturesMutable();
  return cast<lap::AttentionOp>(*op).getCapturesMutable();
}

void shiplap::appendCapture(lap::AttentionOpInterface op, Value tensor) {
  getCapturesMutable(op).append(tensor);
  for (Region &region : op->getRegions())
    if (!region.empty())
      region.addArgument(tensor.getType(), op.getLoc());
}

void shiplap::cleanUpRegions(Operation *op) {
  MLIRContext *context = op->getContext();
  RewritePatternSet patterns(context);
  for (RegisteredOperationName name : context->getRegisteredOperationsByDialect(
           arith::ArithDialect::getDialectNamespace()))
    name.getCanonicalizationPatterns(patterns, context);
  // Stopping short of a fixed point leaves valid code.
  (void)applyPatternsGreedily(op, std::move(patterns));
  IRRewriter rewriter(context);
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, op);
}
