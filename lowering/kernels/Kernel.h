// What a kernel emitter is given, and what it gives back.
#ifndef SHIPLAP_LOWERING_KERNELS_KERNEL_H
#define SHIPLAP_LOWERING_KERNELS_KERNEL_H

#include "dialects/lap/Lap.h"
#include "lowering/codegen/Target.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/IR/Module.h"

#include <array>

namespace shiplap {

/// How one of a kernel's tensors lies in memory.
struct KernelTensor {
  mlir::Type element;
  Sizes sizes;
  /// In elements. A dimension of size 1 may have any stride. A result is never
  /// broadcast, but may be permuted or part of a larger tensor.
  Sizes strides;
  /// On a GPU the first element's address is a multiple of this many bytes.
  int64_t alignment;

  /// The memory that its elements take.
  double getBytes(llvm::ArrayRef<int64_t> symbols) const;
};

struct KernelRequest {
  /// A lap.fusion, lap.scatter, lap.sort, lap.scan, lap.grouped_matmul,
  /// lap.attention or lap.attention_backward.
  mlir::Operation *op;
  /// The op's operands, then its results. A scatter's result already holds the
  /// base. In attention, query, key, value, output and their gradients have a
  /// last stride of 1; row_max, log_sum, lse_grad and the gradients of
  /// captures are row-major.
  std::vector<KernelTensor> tensors;
  /// Unique in the module. Each entry's name starts with it.
  std::string name;
  const Target &target;
  llvm::LLVMContext &context;
  /// On a GPU, the family and the settings to emit. Null leaves it to the
  /// emitter.
  lap::KernelAttr choice;

  /// That of the choice, or `otherwise`.
  int getSetting(llvm::StringRef name, int otherwise) const {
    return choice ? choice.lookup(name, otherwise) : otherwise;
  }

  /// At the typical sizes, those of some of its tensors, or of all.
  double getBytes(llvm::ArrayRef<unsigned> indices) const;
  double getBytes() const;
  /// The same, of its matmuls.
  double getFlops() const;
};

/// One argument of a launch; runtime/format/KernelAbi.h says how it is passed.
struct LaunchArgument {
  enum class Kind { Tensor, Scratch, Integer, Fault, Processors, TensorMap };
  Kind kind;
  /// Into the request's tensors (Tensor, TensorMap) or the kernel's scratch.
  unsigned index = 0;
  /// Integer.
  Size value;
  /// TensorMap: the tile that one copy moves, outermost dimension first.
  llvm::SmallVector<uint32_t> box;
  uint32_t swizzleBytes = 0;
};

/// The fields mean what those of Launch in runtime/format/module.fbs do.
struct KernelLaunch {
  std::string entry;
  std::array<Size, 3> grid = {1, 1, 1};
  uint32_t threads = 1;
  uint32_t localBytes = 0;
  bool persistent = false;
  std::vector<LaunchArgument> arguments;
  /// At the typical sizes: the memory that it reads or writes, each element
  /// once, and its floating-point operations.
  double bytes = 0, flops = 0;
};

/// Memory that lasts for one kernel's launches, aligned to 256 bytes.
struct KernelScratch {
  Size bytes;
  bool zeroed = false;
};

struct Kernel {
  /// A kernel has one of these two. Only the entries have external linkage.
  mlir::OwningOpRef<mlir::ModuleOp> loops;
  std::unique_ptr<llvm::Module> code;
  /// They run in order.
  std::vector<KernelLaunch> launches;
  std::vector<KernelScratch> scratch;
  /// Row-major tensors of the request to clear before the first launch.
  std::vector<unsigned> zeroedTensors;
  /// A few words for `explain`, such as "row reduction".
  std::string variant;
  /// On a GPU, the choices that give different code for the request, whatever
  /// its own choice is. The first is the default, and each family's first has
  /// no settings.
  std::vector<lap::KernelAttr> candidates;
};

} // namespace shiplap

#endif // SHIPLAP_LOWERING_KERNELS_KERNEL_H
