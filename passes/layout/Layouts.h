// Decides where in memory each tensor of a function lies.
#ifndef SHIPLAP_PASSES_LAYOUT_LAYOUTS_H
#define SHIPLAP_PASSES_LAYOUT_LAYOUTS_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace shiplap {

/// Counts and offsets are in elements.
struct Buffer {
  mlir::Type element;
  Size count;
};

struct Layout {
  unsigned buffer;
  Size offset;
  Sizes strides;

  /// Whether a tensor of these sizes has its elements where `other` has them.
  bool coincides(const Layout &other, llvm::ArrayRef<Size> sizes) const;
};

struct Layouts {
  /// The arguments' come first, in order. Some may be unused.
  std::vector<Buffer> buffers;
  /// For each tensor in the function's block.
  llvm::DenseMap<mlir::Value, Layout> tensors;
};

/// Lays out a normalised function, adding a copy wherever no layout suits both
/// the producer and a reader. Afterwards a concatenation's parts already lie in
/// its result, the base of a scatter or of an accumulating matmul in its
/// result, a bucket's operands side by side where its results will be, and the
/// operands of the return where the function's attributes want them.
Layouts chooseLayouts(mlir::func::FuncOp function);

/// What -lap-assign-layouts does: it writes the layouts into the IR.
mlir::LogicalResult assignLayouts(mlir::func::FuncOp function);

/// Reads them back. Fails with a diagnostic if they do not fit the function.
mlir::FailureOr<Layouts> readLayouts(mlir::func::FuncOp function);

/// The layout of an argument, which its attributes fix.
Layout getArgumentLayout(mlir::BlockArgument argument);

/// Where `value` lies, if it is a view of an argument.
std::optional<Layout> findInArgument(mlir::Value value);

} // namespace shiplap

#endif // SHIPLAP_PASSES_LAYOUT_LAYOUTS_H
