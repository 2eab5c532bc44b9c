#include "passes/analysis/Strides.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

Value shiplap::skipViews(Value value) {
  while (auto view = value.getDefiningOp<ViewOpInterface>())
    value = view.getSource();
  return value;
}

bool shiplap::isReadByGeneric(Value tensor) {
  return llvm::any_of(tensor.getUsers(), [](Operation *user) {
    return isa<linalg::GenericOp>(user) ||
           (isa<ViewOpInterface>(user) && isReadByGeneric(user->getResult(0)));
  });
}

Sizes shiplap::getDenseStrides(ArrayRef<Size> sizes, ArrayRef<int64_t> order) {
  Sizes strides(sizes.size());
  Size next = 1;
  for (int64_t dim : llvm::reverse(order)) {
    strides[dim] = next;
    next *= sizes[dim];
  }
  return strides;
}

Sizes shiplap::getArgumentStrides(BlockArgument argument) {
  auto function = cast<FunctionOpInterface>(argument.getOwner()->getParentOp());
  auto given = function.getArgAttrOfType<lap::SizesAttr>(
      argument.getArgNumber(), lap::kStridesAttr);
  return given ? given.getValues() : rowMajorStrides(lap::getSizes(argument));
}

bool shiplap::isRowMajor(ArrayRef<Size> sizes, ArrayRef<Size> strides) {
  if (llvm::is_contained(sizes, 0))
    return true;
  for (auto [size, stride, dense] :
       llvm::zip(sizes, strides, rowMajorStrides(sizes)))
    if (size != 1 && stride != dense)
      return false;
  return true;
}

Size shiplap::getExtent(ArrayRef<Size> sizes, ArrayRef<Size> strides) {
  Size count = product(sizes), extent = 1;
  if (count == 0)
    return 0;
  for (auto [size, stride] : llvm::zip(sizes, strides))
    extent += (size - 1) * stride;
  // The second factor makes it 0 when a symbol leaves the tensor empty.
  return extent == count ? count : extent * count.min(1);
}

Span::Span(const Size &offset, ArrayRef<Size> sizes, ArrayRef<Size> strides)
    : begin(offset), end(offset + 1) {
  for (auto [size, stride] : llvm::zip(sizes, strides))
    end += (size - 1) * stride;
  if (product(sizes) == 0)
    begin = end = 0;
  if (begin.isConstant() && end.isConstant())
    fixed = {*begin.getConstant(), *end.getConstant()};
}

bool Span::isApartFrom(const Span &other, ArrayRef<Size> facts) const {
  if (fixed && other.fixed)
    return std::max(fixed->first, other.fixed->first) >=
           std::min(fixed->second, other.fixed->second);
  auto holds = [&](const Size &gap) {
    return gap.isNonNegative() || llvm::any_of(facts, [&](const Size &fact) {
             return (gap - fact).isNonNegative();
           });
  };
  return begin == end || other.begin == other.end || holds(begin - other.end) ||
         holds(other.begin - end);
}

/// Each run of dimensions that is dense within itself may be split anew, but no
/// new dimension may straddle two runs.
static std::optional<Sizes>
reshapeStrides(ArrayRef<Size> from, ArrayRef<Size> strides, ArrayRef<Size> to) {
  if (isRowMajor(from, strides))
    return rowMajorStrides(to);
  struct Run {
    Size count, stride;
  };
  SmallVector<Run> runs;
  for (size_t dim = from.size(); dim--;) {
    if (from[dim] == 1)
      continue;
    if (!runs.empty() && strides[dim] == runs.back().stride * runs.back().count)
      runs.back().count *= from[dim];
    else
      runs.push_back({from[dim], strides[dim]});
  }
  Sizes result(to.size(), 1);
  const Run *run = runs.begin();
  Size taken = 1;
  for (size_t dim = to.size(); dim--;) {
    if (to[dim] == 1)
      continue;
    if (run == runs.end())
      return std::nullopt;
    result[dim] = run->stride * taken;
    taken *= to[dim];
    if (taken == run->count) {
      ++run;
      taken = 1;
    }
  }
  return run == runs.end() ? std::optional(result) : std::nullopt;
}

std::optional<Sizes> shiplap::getViewStrides(ViewOpInterface view,
                                             ArrayRef<Size> source) {
  Sizes strides(source), from = getSizes(view.getSource());
  Sizes to = getSizes(view->getResult(0));
  if (auto permute = dyn_cast<PermuteOp>(*view))
    return Sizes(applyPermutation(source, permute.getOrder()));
  if (isa<ReshapeOp>(*view))
    return reshapeStrides(from, source, to);
  if (auto slice = dyn_cast<SliceOp>(*view)) {
    strides[slice.getDim()] *= static_cast<int64_t>(slice.getStep());
    return strides;
  }
  for (size_t dim = 0; dim < strides.size(); ++dim)
    if (from[dim] != to[dim])
      strides[dim] = 0;
  return strides;
}

std::optional<Sizes> shiplap::getSourceStrides(ViewOpInterface view,
                                               ArrayRef<Size> result) {
  if (auto permute = dyn_cast<PermuteOp>(*view))
    return Sizes(
        applyPermutation(result, invertPermutationVector(permute.getOrder())));
  if (isa<ReshapeOp>(*view))
    return reshapeStrides(getSizes(view->getResult(0)), result,
                          getSizes(view.getSource()));
  return std::nullopt;
}

std::optional<Sizes> shiplap::getMatrixStrides(ArrayRef<Size> sizes,
                                               ArrayRef<Size> strides,
                                               ArrayRef<int64_t> typical,
                                               bool byRows) {
  if (isRowMajor(sizes, strides))
    return rowMajorStrides(sizes);
  size_t rows = sizes.size() - 2, columns = sizes.size() - 1;
  for (auto [slow, fast] : {std::pair(rows, columns), {columns, rows}}) {
    Sizes matrix(strides);
    if (sizes[fast] == 1)
      matrix[fast] = 1;
    if (sizes[slow] == 1)
      matrix[slow] = sizes[fast];
    // Rows that are apart at the typical sizes overlap at others only in a
    // contrived input, which the runtime refuses.
    if (matrix[fast] == 1 && matrix[slow] != 0 &&
        (matrix[slow] - sizes[fast]).evaluate(typical) >= 0 &&
        (sizes[fast].isConstant() || !matrix[slow].isConstant()))
      return matrix;
    if (byRows)
      break;
  }
  return std::nullopt;
}

static bool hasDenseRows(ArrayRef<Size> sizes, ArrayRef<Size> strides) {
  return sizes.back() == 1 || strides.back() == 1;
}

bool shiplap::canRead(OpOperand &use, ArrayRef<Size> strides) {
  Operation *op = use.getOwner();
  Sizes sizes = getSizes(use.get());
  if (auto view = dyn_cast<ReshapeOp>(op))
    return getViewStrides(view, strides).has_value();
  if (isa<MatmulOp, GroupedMatmulOp>(op))
    return sizes.size() == 1
               ? hasDenseRows(sizes, strides)
               : getMatrixStrides(sizes, strides, getTypicalSymbols(op))
                     .has_value();
  if (isa<StartOpInterface>(op))
    return isRowMajor(sizes, strides);
  if (auto attention = dyn_cast<AttentionOpInterface>(op)) {
    size_t options = attention.getCaptures().size() +
                     bool(attention.getBlockMap()) + bool(attention.getSeed());
    if (use.get() == attention.getSeed())
      return isRowMajor(sizes, strides);
    if (use.getOperandNumber() >= op->getNumOperands() - options)
      return true;
    return sizes.size() == 4 ? hasDenseRows(sizes, strides)
                             : isRowMajor(sizes, strides);
  }
  return true;
}

bool shiplap::canWrite(OpResult result, ArrayRef<Size> strides) {
  Operation *op = result.getOwner();
  Sizes sizes = getSizes(result);
  if (isa<ViewOpInterface>(op))
    return false;
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return getMatrixStrides(sizes, strides, getTypicalSymbols(op),
                            /*byRows=*/matmul.hasRowBias())
        .has_value();
  if (isa<GroupedMatmulOp>(op))
    return getMatrixStrides(sizes, strides, getTypicalSymbols(op),
                            /*byRows=*/true)
        .has_value();
  if (isa<WaitOp>(op))
    return isRowMajor(sizes, strides);
  if (isa<AttentionOpInterface>(op))
    return result.getResultNumber() < (isa<AttentionOp>(op) ? 1U : 3U)
               ? hasDenseRows(sizes, strides)
               : isRowMajor(sizes, strides);
  return true;
}
