// Lets a mixture of experts sort the tokens of a microbatch, or of a rank, by
// themselves.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_ROUTING_H
#define SHIPLAP_PASSES_DISTRIBUTED_ROUTING_H

#include "passes/distributed/Partition.h"

#include <map>

namespace shiplap {

/// A sort over the batch mixes its rows. But it is stable, so a part's own sort
/// gives those elements of the whole's that come from the part, in their order.
/// They lie on a shuffled axis, and can go through whatever does not ask for
/// their positions. Three ops know more: a gather and a scatter by the sort's
/// indices stay within the part, and a grouped matmul takes the part's counts.
class Routing {
public:
  explicit Routing(mlir::func::FuncOp function);

  /// Imposes a split on `op`, if it is one of those.
  void advise(Partition &partition, mlir::Operation *op);

private:
  struct Sorted {
    /// Of what is sorted.
    lap::Cut source;
    lap::Axis axis;
  };

  /// The cut along `dim` that `indices` stay within, if they are a sort's.
  std::optional<lap::Cut> findTarget(mlir::Value indices, mlir::Value tensor,
                                     unsigned dim) const;
  void adviseSort(Partition &partition, lap::SortOp op);
  void adviseGather(Partition &partition, mlir::linalg::GenericOp op) const;
  void adviseScatter(Partition &partition, lap::ScatterOp op) const;
  void adviseMatmul(Partition &partition, lap::GroupedMatmulOp op) const;

  std::map<mlir::Operation *, Sorted> sorts;
  /// For each grouped matmul, the sort whose values its groups count.
  llvm::DenseMap<mlir::Operation *, mlir::Operation *> counted;
  /// The ops that turn such counts into the ends of groups.
  llvm::DenseSet<mlir::Operation *> summing;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_ROUTING_H
