// Builds and reads linalg.generic ops on tensors with symbolic sizes.
#ifndef SHIPLAP_DIALECTS_LAP_GENERICS_H
#define SHIPLAP_DIALECTS_LAP_GENERICS_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace shiplap::lap {

/// The size of each of the op's loops.
Sizes getLoopSizes(mlir::linalg::LinalgOp op);

/// An `index`.
mlir::Value buildSize(mlir::OpBuilder &builder, mlir::Location loc,
                      const Size &size);

/// A `tensor.empty` of a sized tensor type.
mlir::Value buildEmpty(mlir::OpBuilder &builder, mlir::Location loc,
                       mlir::Type type);

/// A pointwise op of type `type` on `inputs`, which have its shape. `body` gets
/// one element of each and returns the result's.
mlir::Value buildPointwise(
    mlir::OpBuilder &builder, mlir::Location loc, mlir::Type type,
    mlir::ValueRange inputs,
    llvm::function_ref<mlir::Value(mlir::OpBuilder &, mlir::ValueRange)> body);

mlir::Value buildZeros(mlir::OpBuilder &builder, mlir::Location loc,
                       mlir::Type type);

/// The same elements as `source`, in memory of their own.
mlir::Value buildCopy(mlir::OpBuilder &builder, mlir::Location loc,
                      mlir::Value source);

/// The input of a generic that only widens it, or null.
mlir::Value getWidened(mlir::Operation *op);

/// `outs` of another type for a normalised generic: a fill if it reduces.
mlir::Value buildOuts(mlir::OpBuilder &builder, mlir::linalg::GenericOp op,
                      mlir::Type type);

/// Some consecutive positions along a dimension or a loop.
struct Interval {
  Size begin, count;
};

/// The type of `tensor` with another size along `dim`.
mlir::RankedTensorType withSize(mlir::Value tensor, unsigned dim,
                                const Size &size);

mlir::Value buildSlice(mlir::OpBuilder &builder, mlir::Value tensor,
                       unsigned dim, const Interval &range);

/// The one part itself, if there is only one.
mlir::Value buildConcat(mlir::OpBuilder &builder, mlir::Location loc,
                        mlir::ValueRange parts, unsigned dim);

/// `tensor` itself if it has those sizes.
mlir::Value buildReshape(mlir::OpBuilder &builder, mlir::Value tensor,
                         llvm::ArrayRef<Size> sizes);

} // namespace shiplap::lap

#endif // SHIPLAP_DIALECTS_LAP_GENERICS_H
