// One function of a kernel, and the launch that calls it.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_ENTRY_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_ENTRY_H

#include "lowering/codegen/ScalarEmitter.h"
#include "lowering/kernels/loops/LoopNest.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace shiplap::loops {

/// A kernel whose code is still MLIR.
struct KernelDraft {
  const KernelRequest &request;
  mlir::OwningOpRef<mlir::ModuleOp> module;
  Kernel kernel;
  /// An error has been reported, and the code is to be thrown away.
  bool failed = false;
};

/// It starts with the builder in an empty function of the target's kernel ABI.
/// An argument joins the launch when it is first asked for.
class Entry {
public:
  explicit Entry(KernelDraft &draft);
  Entry(const Entry &) = delete;
  /// Ends the function, which runs `nest`, and adds its launch to the kernel.
  void finish(const LoopNest &nest, const Size &grid, uint32_t threads = 1);
  /// The same for a function that is no nest, and touches that many bytes.
  void finish(const Size &grid, uint32_t threads, double bytes);
  /// Counts operations that no node of a nest stands for, at the typical sizes.
  void addWork(double operations) { launch.flops += operations; }
  /// Launches the finished function once more, with the next `getRound`.
  void addRound(const Size &grid, double bytes, double operations = 0);
  /// An i64 that counts the function's launches from 0.
  emit::Expr getRound();

  /// An i64, which the runtime works out unless it is a constant.
  emit::Expr getSize(const Size &size);
  TensorMemory getMemory(Buffer buffer, mlir::Type element);
  int64_t getAlignment(Buffer buffer) const;
  ScalarEmitter getEmitter(unsigned lanes);

  // On a CPU.
  emit::Expr getFirstTask() { return {builder, function.getArgument(1)}; }
  emit::Expr getEndTask() { return {builder, function.getArgument(2)}; }
  /// An i64: how many threads share the tasks.
  emit::Expr getThreads() {
    return {builder, getArgument({LaunchArgument::Kind::Processors})};
  }
  /// Memory of the thread's own on a CPU, and of the block's on a GPU.
  TensorMemory allocateLocal(mlir::Type element, int64_t count);

  KernelDraft &draft;
  const Target &target;
  mlir::OpBuilder builder;

private:
  mlir::Value getArgument(const LaunchArgument &argument);
  mlir::Value getSharedMemory();
  void countWork(const LoopNest &nest);

  mlir::LLVM::LLVMFuncOp function;
  KernelLaunch launch;
  llvm::SmallVector<mlir::Value> arguments;
};

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_ENTRY_H
