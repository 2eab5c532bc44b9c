// How each op is computed a part at a time. Splittable.td has the interface.
#ifndef SHIPLAP_DIALECTS_LAP_SPLITTABLE_H
#define SHIPLAP_DIALECTS_LAP_SPLITTABLE_H

#include "dialects/lap/Cut.h"

namespace shiplap::lap {

/// What one part has of a tensor.
struct Form {
  enum Kind {
    Whole,
    /// The elements that `cut` gives it.
    Part,
    /// A tensor of the whole shape. Those of all the parts add up to the whole.
    Term,
    /// Likewise, but they combine by a maximum or the like, as the op that made
    /// them does.
    Extreme
  };

  Form(Kind kind = Whole) : kind(kind) {}
  Form(const Cut &cut) : kind(Part), cut(cut) {}
  bool operator==(const Form &) const = default;

  Kind kind;
  std::optional<Cut> cut;
};

/// The form of each tensor of an op, in one part.
struct Split {
  llvm::SmallVector<Form, 3> reads;
  llvm::SmallVector<Form, 1> results;
  /// For an op with scalar code: how the loop or the batch index is cut.
  std::optional<Cut> loop;
};

/// The tensors whose elements `op` reads: its operands, but for `outs`, and
/// then those that its scalar code extracts from.
llvm::SmallVector<mlir::Value> getReads(mlir::Operation *op);

/// Gives `op` other tensors in the places of those that `getReads` lists.
void setReads(mlir::Operation *op, mlir::ValueRange reads);

/// A copy of `op` on other reads, with the result types that `split` asks for.
/// That is all it takes to build a part, unless the op knows of positions.
mlir::Operation *cloneAsPart(mlir::OpBuilder &builder, mlir::Operation *op,
                             const Split &split, mlir::ValueRange reads);

/// The dimension of `tensor` at which each `tensor.extract` of it in `region`
/// has an index that passes the test, if there is one.
std::optional<unsigned>
findIndexedDim(mlir::Region &region, mlir::Value tensor,
               llvm::function_ref<bool(mlir::Value)> isIndex);

/// The dimension of a capture that all of the op's regions read at one index: 0
/// for the batch, and 2 for the query.
std::optional<unsigned> findCapturedDim(AttentionOpInterface op,
                                        unsigned capture, unsigned index);

/// The integer that `value` is a cast of; itself if it is no cast.
mlir::Value skipIntegerCasts(mlir::Value value);

void registerSplittableModels(mlir::DialectRegistry &registry);
void attachAttentionModels(mlir::MLIRContext &context);

} // namespace shiplap::lap

#include "dialects/lap/Splittable.h.inc"

namespace shiplap::lap {

/// As `Splittable::split`. An op without the interface mixes everything.
std::optional<Split> splitRead(mlir::Operation *op, unsigned read,
                               const Cut &cut);
std::optional<Split> splitResult(mlir::OpResult result, const Cut &cut);

} // namespace shiplap::lap

#endif // SHIPLAP_DIALECTS_LAP_SPLITTABLE_H
