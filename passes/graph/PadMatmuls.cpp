// Rounds the rows of a GPU's large matmuls up to 16 bytes.
#include "dialects/lap/Generics.h"
#include "passes/graph/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_PADMATMULS
#include "passes/graph/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// Below this alignment cuBLASLt can use neither TMA nor its widest loads.
static constexpr int64_t kRowAlignment = 16;
/// A product that is smaller or thinner takes no longer than padding it would.
static constexpr double kLeastWork = 1 << 24;
static constexpr int64_t kLeastSide = 16;

namespace {
class Padder {
public:
  explicit Padder(func::FuncOp function)
      : rewriter(function.getContext()), typical(getTypicalSymbols(function)) {}
  void visit(MatmulOp op);

private:
  bool isLarge(ArrayRef<Size> sides) const;
  Value pad(Value tensor, unsigned dim, const Size &size);

  IRRewriter rewriter;
  ArrayRef<int64_t> typical;
  DenseMap<std::pair<Value, unsigned>, Value> padded;
};
} // namespace

/// Whether a matrix is expected to lie column by column.
static bool isTransposed(Value matrix) {
  auto permute = matrix.getDefiningOp<PermuteOp>();
  return permute &&
         permute.getOrder().back() + 1 != std::ssize(permute.getOrder());
}

bool Padder::isLarge(ArrayRef<Size> sides) const {
  double work = 1;
  for (const Size &side : sides)
    work *= static_cast<double>(side.evaluate(typical));
  return work >= kLeastWork &&
         llvm::all_of(sides.take_back(3), [&](const Size &side) {
           return side.evaluate(typical) >= kLeastSide;
         });
}

/// Zeros follow the tensor. A matrix and its transpose share the memory.
Value Padder::pad(Value tensor, unsigned dim, const Size &size) {
  Size missing = size - getSizes(tensor)[dim];
  if (missing == 0)
    return tensor;
  Location loc = tensor.getLoc();
  if (auto permute = tensor.getDefiningOp<PermuteOp>())
    return PermuteOp::create(
        rewriter, loc, withSize(tensor, dim, size),
        pad(permute.getSource(), permute.getOrder()[dim], size),
        permute.getOrder());
  Value &known = padded[{tensor, dim}];
  if (known)
    return known;
  Value zeros = buildPointwise(
      rewriter, NameLoc::get(rewriter.getStringAttr("pad"), loc),
      withSize(tensor, dim, missing), {}, [&](OpBuilder &inner, ValueRange) {
        return arith::ConstantOp::create(
            inner, loc, inner.getZeroAttr(getElementTypeOrSelf(tensor)));
      });
  return known = buildConcat(rewriter, loc, {tensor, zeros}, dim);
}

void Padder::visit(MatmulOp op) {
  Sizes sizes = getSizes(op), sides = sizes;
  sides.push_back(getSizes(op.getLhs()).back());
  if (!isLarge(sides))
    return;
  int64_t step = kRowAlignment / getElementBytes(op.getLhs().getType());
  auto roundUp = [&](const Size &size, bool isRow) {
    return isRow && size.isConstant() ? size.ceilDiv(step) * step : size;
  };
  unsigned rows = sizes.size() - 2, columns = rows + 1;
  Size m = roundUp(sizes[rows], isTransposed(op.getLhs()));
  Size n = roundUp(sizes[columns], true);
  Size k = roundUp(sides.back(),
                   !isTransposed(op.getLhs()) || isTransposed(op.getRhs()));

  rewriter.setInsertionPoint(op);
  op.getLhsMutable().assign(pad(pad(op.getLhs(), rows, m), columns, k));
  op.getRhsMutable().assign(pad(pad(op.getRhs(), rows, k), columns, n));
  if (Value bias = op.getBias())
    op.getBiasMutable().assign(op.hasRowBias()
                                   ? pad(bias, 0, n)
                                   : pad(pad(bias, rows, m), columns, n));
  rewriter.setInsertionPointAfter(op);
  Value result = op;
  for (const auto &[dim, size] : {std::pair(rows, m), {columns, n}}) {
    if (size == sizes[dim])
      continue;
    result.setType(withSize(result, dim, size));
    Value slice = buildSlice(rewriter, result, dim, {0, sizes[dim]});
    result.replaceAllUsesExcept(slice, slice.getDefiningOp());
    rewriter.setInsertionPointAfter(op);
  }
}

namespace {
struct PadMatmuls : shiplap::impl::PadMatmulsBase<PadMatmuls> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(normaliseInput(function)))
      return signalPassFailure();
    if (!isForGpu(function))
      return;
    Padder padder(function);
    for (MatmulOp op : llvm::to_vector(function.getOps<MatmulOp>()))
      padder.visit(op);
    eraseDeadOps(function.front());
  }
};
} // namespace
