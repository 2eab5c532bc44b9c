// Joins the buckets of a backward pass's graphs into one sequence, and gives
// each gradient its place in memory.
#ifndef SHIPLAP_PASSES_SCHEDULE_BUCKETLAYOUT_H
#define SHIPLAP_PASSES_SCHEDULE_BUCKETLAYOUT_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/Support/JSON.h"

namespace shiplap {

/// There is one buffer for each element type. Offsets count elements.
class BucketLayout {
public:
  /// Takes a scheduled function, which runs after those before it.
  mlir::LogicalResult append(mlir::func::FuncOp function);

  /// "buckets": each has a "label", its "parameters", a "begin" and an "end".
  /// Its "others_before" counts the collectives of its graph that precede it
  /// and are no buckets. "offsets": where each parameter's gradient begins.
  /// "graphs": each one's modelled seconds of "compute" and of "sending".
  /// "finish": when the last op or transfer ends.
  llvm::json::Object describe() const;

private:
  struct Bucket {
    mlir::Type element;
    int64_t othersBefore;
    llvm::SmallVector<mlir::StringAttr> parameters;
    int64_t begin, end;
    /// Only for a piece of a gradient.
    mlir::StringAttr label;
  };

  std::vector<Bucket> buckets;
  llvm::MapVector<mlir::StringAttr, int64_t> offsets;
  /// How much of each buffer is taken, and the end of each gradient so far.
  llvm::DenseMap<mlir::Type, int64_t> lengths;
  llvm::DenseMap<mlir::StringAttr, int64_t> ends;
  llvm::json::Array graphs;
  double computed = 0, finish = 0;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_SCHEDULE_BUCKETLAYOUT_H
