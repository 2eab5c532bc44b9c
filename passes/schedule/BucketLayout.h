// Joins the buckets of a backward pass's graphs into one sequence, and gives
// each gradient its place in memory.
#ifndef SHIPLAP_PASSES_SCHEDULE_BUCKETLAYOUT_H
#define SHIPLAP_PASSES_SCHEDULE_BUCKETLAYOUT_H

#include "passes/analysis/Replay.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/Support/JSON.h"

namespace shiplap {

/// There is one buffer for each element type. Offsets count elements.
class BucketLayout {
public:
  explicit BucketLayout(Timeline timeline) : replay(timeline) {}

  /// Takes a scheduled function, which runs after those before it.
  mlir::LogicalResult append(mlir::func::FuncOp function);

  /// "buckets": each has a "label", its "parameters", a "begin" and an "end".
  /// Its "others_before" and "others_after" count the collectives of all graphs
  /// that are no buckets, and that start before it and after it.
  /// "offsets": where each parameter's gradient begins.
  /// "compute": the modelled seconds of all ops.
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
  /// How many collectives that are no buckets have started so far.
  int64_t others = 0;
  Replay replay;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_SCHEDULE_BUCKETLAYOUT_H
