// Turns the regions of attention into functions for a skeleton to call.
//
// Each function's first two parameters are
//
//   const int64_t *environment   the arguments that `getEnvironment` lists
//   int32_t *fault               takes an abi::Fault; best a local variable
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_REGIONFUNCTIONS_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_REGIONFUNCTIONS_H

#include "dialects/lap/Lap.h"
#include "lowering/codegen/ScalarEmitter.h"
#include "lowering/kernels/Kernel.h"

namespace shiplap {

/// The position among a request's tensors of an operand of its op. Operands
/// with equal values may lie differently, so this takes the use.
inline unsigned getTensorIndex(mlir::OpOperand &operand) {
  return operand.getOperandNumber();
}
inline unsigned getTensorIndex(mlir::OpResult result) {
  return result.getOwner()->getNumOperands() + result.getResultNumber();
}

/// Whether the op's seed ends in a `dropout::Part`.
inline bool hasSeedOfPart(lap::AttentionOpInterface op) {
  return op.getSeed() && lap::getSizes(op.getSeed()) == Sizes{6};
}

class RegionFunctions;

/// One function while its body is being built.
class RegionFunction {
public:
  /// One of the parameters that follow the first two.
  mlir::Value getParameter(unsigned position) const;

  /// Gives an i64 batch, head, query or key (`dimension` 0 to 3) the bounds
  /// that the op guarantees. A query or key may be up to `kOverhang` past the
  /// end.
  LaneValue bound(LaneValue index, unsigned dimension) const;
  static constexpr int64_t kOverhang = 1024;

  /// Emits a region, given the values of its arguments before the captures.
  /// An empty score or derivative gives its first argument, an empty mask keeps
  /// all, and an empty tiles region says "maybe" of a mask and otherwise "all".
  mlir::FailureOr<llvm::SmallVector<LaneValue>>
  emit(mlir::Region &region, llvm::ArrayRef<LaneValue> arguments,
       ScalarEmitter::Hook hook = nullptr);

  /// Gives a region's arguments those values, and its captures their tensors.
  void bind(mlir::Region &region, llvm::ArrayRef<LaneValue> arguments);

  /// One of the request's tensors, which joins the environment.
  TensorMemory getTensor(unsigned index);
  /// The gradient of the capture that `op` names, which joins the environment.
  TensorMemory getGradient(lap::AccumulateOp op);

  mlir::OpBuilder &builder;
  ScalarEmitter emitter;

private:
  friend class RegionFunctions;
  RegionFunction(RegionFunctions &owner, mlir::OpBuilder &builder,
                 mlir::Block &entry, unsigned lanes);
  mlir::Value read(LaunchArgument argument, mlir::Type type);

  RegionFunctions &owner;
  mlir::Block &entry;
};

class RegionFunctions {
public:
  explicit RegionFunctions(const KernelRequest &request);

  /// Gives the function's result, or null if it has none.
  using Body =
      llvm::function_ref<mlir::FailureOr<mlir::Value>(RegionFunction &)>;
  /// Adds a function that handles `lanes` pairs at once. `parameters` follow
  /// the two that all take.
  mlir::LogicalResult define(llvm::StringRef name, mlir::TypeRange parameters,
                             unsigned lanes, Body body);

  /// The symbols and tensors that the functions defined so far use, in the
  /// order in which they expect them.
  llvm::ArrayRef<LaunchArgument> getEnvironment() const { return environment; }

  /// The functions' code, for `Skeleton::finish`.
  mlir::FailureOr<std::unique_ptr<llvm::Module>> lower();

private:
  friend class RegionFunction;

  const KernelRequest &request;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  std::vector<LaunchArgument> environment;
};

/// The position in `learned` of the capture that `op` names.
unsigned getLearnedPosition(lap::AccumulateOp op);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_REGIONFUNCTIONS_H
