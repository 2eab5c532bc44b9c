#include "passes/distributed/RowSlicer.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;

static constexpr unsigned kMaxDepth = 16;

/// Whether each element depends on nothing but the same element of each input.
static bool isElementwise(linalg::GenericOp op) {
  return op.getNumResults() == 1 && op.getNumDpsInputs() > 0 &&
         !op.hasIndexSemantics() && op.getNumReductionLoops() == 0 &&
         !op.payloadUsesValueFromOperand(op.getDpsInitOperand(0)) &&
         llvm::all_of(op.getIndexingMapsArray(),
                      [](AffineMap map) { return map.isIdentity(); });
}

RowSlicer::RowSlicer(Value whole) : whole(whole) { collect(whole, 0); }

void RowSlicer::collect(Value value, unsigned depth) {
  Operation *op = value.getDefiningOp();
  if (!op || !op->hasOneUse() || depth > kMaxDepth)
    return;
  if (isa<lap::MatmulOp>(op)) {
    if (cast<RankedTensorType>(value.getType()).getRank() == 2)
      sliced.insert(op);
  } else if (auto permute = dyn_cast<lap::PermuteOp>(op)) {
    sliced.insert(op);
    collect(permute.getSource(), depth + 1);
  } else if (auto generic = dyn_cast<linalg::GenericOp>(op);
             generic && isElementwise(generic)) {
    sliced.insert(op);
    for (Value input : generic.getInputs())
      collect(input, depth + 1);
  } else if (auto scatter = dyn_cast<lap::ScatterOp>(op);
             scatter && scatter.getAccumulate() &&
             isa<FloatType>(getElementTypeOrSelf(value))) {
    // Taking a scatter apart costs a pass over memory, which pays only if there
    // is work in its base to slice.
    sliced.insert(op);
    collect(scatter.getBase(), depth + 1);
    if (sliced.back() == op)
      sliced.pop_back();
  }
}

Value RowSlicer::buildRows(OpBuilder &builder, int64_t begin, int64_t count) {
  return build(builder, whole, 0, {begin, count});
}

Value RowSlicer::build(OpBuilder &builder, Value value, unsigned dim,
                       const lap::Interval &range) {
  Operation *op = value.getDefiningOp();
  if (!sliced.contains(op))
    return lap::buildSlice(builder, value, dim, range);
  if (isa<lap::ScatterOp>(op))
    return buildScatter(builder, op, dim, range);
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return lap::buildPart(builder, generic, dim, range,
                          [&](Value input, unsigned along) {
                            return build(builder, input, along, range);
                          });

  SmallVector<Value> operands(op->getOperands());
  if (auto permute = dyn_cast<lap::PermuteOp>(op)) {
    operands[0] = build(builder, operands[0], permute.getOrder()[dim], range);
  } else {
    // A matmul's rows come from its lhs, and its columns from its rhs and bias.
    operands[dim] = build(builder, operands[dim], dim, range);
    if (cast<lap::MatmulOp>(op).getAccumulate())
      operands[2] = build(builder, operands[2], dim, range);
    else if (dim == 1 && operands.size() == 3)
      operands[2] = build(builder, operands[2], 0, range);
  }
  Operation *part = builder.clone(*op);
  part->setOperands(operands);
  part->getResult(0).setType(lap::withSize(value, dim, range.count));
  part->removeAttr(lap::kCostAttr);
  return part->getResult(0);
}

Value RowSlicer::buildScatter(OpBuilder &builder, Operation *op, unsigned dim,
                              const lap::Interval &range) {
  auto scatter = cast<lap::ScatterOp>(op);
  Location loc = op->getLoc();
  Value &updates = scattered[op];
  if (!updates) {
    Value zeros = lap::buildPointwise(
        builder, loc, scatter.getType(), {}, [&](OpBuilder &inner, ValueRange) {
          return arith::ConstantOp::create(
              inner, loc, inner.getZeroAttr(getElementTypeOrSelf(scatter)));
        });
    auto sum = cast<lap::ScatterOp>(builder.clone(*op));
    sum.getBaseMutable().assign(zeros);
    updates = sum;
  }
  Value added = lap::buildSlice(builder, updates, dim, range);
  Value base = build(builder, scatter.getBase(), dim, range);
  return lap::buildPointwise(builder, loc, base.getType(), {base, added},
                             [&](OpBuilder &inner, ValueRange terms) {
                               return arith::AddFOp::create(inner, loc,
                                                            terms[0], terms[1]);
                             });
}

void RowSlicer::eraseWhole() {
  for (Operation *op : sliced) {
    auto generic = dyn_cast<linalg::GenericOp>(op);
    Operation *empty =
        generic ? generic.getOutputs()[0].getDefiningOp() : nullptr;
    op->erase();
    if (empty && isOpTriviallyDead(empty))
      empty->erase();
  }
  sliced.clear();
}
