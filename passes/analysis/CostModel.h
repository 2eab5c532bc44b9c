// How long ops take, at the typical sizes of their function's symbols.
#ifndef SHIPLAP_PASSES_ANALYSIS_COSTMODEL_H
#define SHIPLAP_PASSES_ANALYSIS_COSTMODEL_H

#include "mlir/IR/Operation.h"

namespace shiplap {

/// The defaults are those of a CPU core or two.
struct Machine {
  double flops = 1e11;
  double halfFlops = 1e11;
  double bandwidth = 1e10;
  double launch = 2e-6;
  /// The share of a matmul's speed that attention and grouped matmuls reach.
  double efficiency = 0.85;

  /// The function's `lap.machine`. What that leaves out is its target's.
  static Machine of(mlir::Operation *function);
  /// The operations a second of a matmul with such elements.
  double getMatmulRate(mlir::Type element, bool allowTf32) const;
  /// The same, of the kernels of `op`.
  double getRate(mlir::Operation *op) const;
  /// One launch, in which memory and arithmetic overlap.
  double getSeconds(double bytes, double flops, double rate) const;
  /// A call back to the host, whose tensors have so many bytes.
  double getCallSeconds(double bytes) const;
};

/// Whether `op` runs nothing: a view, a size or the like.
bool isFree(mlir::Operation *op);

class CostModel {
public:
  CostModel(Machine machine, llvm::ArrayRef<int64_t> symbols)
      : machine(machine), symbols(symbols) {}

  const Machine &getMachine() const { return machine; }
  /// The time for which `op` occupies the device; none for a collective.
  double getSeconds(mlir::Operation *op) const;
  /// Those of a matmul or of attention, and 0 for any other op.
  double getFlops(mlir::Operation *op) const;
  /// A tensor's bytes if it were dense, and 0 for any other value.
  int64_t getBytes(mlir::Value value) const;
  int64_t getBytes(mlir::ValueRange values) const;

private:
  double getExtent(mlir::Value tensor, int dim) const;

  Machine machine;
  llvm::ArrayRef<int64_t> symbols;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_COSTMODEL_H
