// The algebra of strided tensors: what views do to strides, and which strides
// each op can take.
#ifndef SHIPLAP_PASSES_ANALYSIS_STRIDES_H
#define SHIPLAP_PASSES_ANALYSIS_STRIDES_H

#include "dialects/lap/Lap.h"

namespace shiplap {

/// The tensor whose memory `value` is a view of; itself if it is no view.
mlir::Value skipViews(mlir::Value value);

/// Whether a generic takes `tensor`, or a view of it, as an input.
bool isReadByGeneric(mlir::Value tensor);

/// The strides of a dense tensor whose dimensions, slowest first, are `order`.
Sizes getDenseStrides(llvm::ArrayRef<Size> sizes,
                      llvm::ArrayRef<int64_t> order);

/// Those that the attributes of a function's argument give it.
Sizes getArgumentStrides(mlir::BlockArgument argument);

bool isRowMajor(llvm::ArrayRef<Size> sizes, llvm::ArrayRef<Size> strides);

/// The number of elements from a tensor's first to just past its last.
Size getExtent(llvm::ArrayRef<Size> sizes, llvm::ArrayRef<Size> strides);

/// The strides of a view's result, or nothing for a reshape that needs a copy.
std::optional<Sizes> getViewStrides(lap::ViewOpInterface view,
                                    llvm::ArrayRef<Size> source);

/// The strides that a view's source must have for its result to have `result`.
/// Only permutes and some reshapes have an answer.
std::optional<Sizes> getSourceStrides(lap::ViewOpInterface view,
                                      llvm::ArrayRef<Size> result);

/// Strides for the same elements that a matmul library takes, if there are any.
/// With `byRows`, the last must be 1.
std::optional<Sizes> getMatrixStrides(llvm::ArrayRef<Size> sizes,
                                      llvm::ArrayRef<Size> strides,
                                      llvm::ArrayRef<int64_t> typical,
                                      bool byRows = false);

/// Whether the op that reads `use` can take it with these strides.
bool canRead(mlir::OpOperand &use, llvm::ArrayRef<Size> strides);

/// Whether the op that makes `result` can write it with these strides.
bool canWrite(mlir::OpResult result, llvm::ArrayRef<Size> strides);

/// The elements of a buffer from a strided tensor's first to its last.
struct Span {
  Span(const Size &offset, llvm::ArrayRef<Size> sizes,
       llvm::ArrayRef<Size> strides);
  /// Whether the two are sure to share no element, for all the values of the
  /// symbols that make none of the `facts` negative.
  bool isApartFrom(const Span &other, llvm::ArrayRef<Size> facts = {}) const;

  Size begin, end;

private:
  std::optional<std::pair<int64_t, int64_t>> fixed;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_STRIDES_H
