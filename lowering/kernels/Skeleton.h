// A skeleton is a kernel written in C++ and built to bitcode, with two kinds of
// holes: `extern "C" const` variables and `extern "C"` functions that it
// declares but does not define, with names that start with "shiplap_". Filling
// them in specialises it.
#ifndef SHIPLAP_LOWERING_KERNELS_SKELETON_H
#define SHIPLAP_LOWERING_KERNELS_SKELETON_H

#include "lowering/kernels/Kernel.h"

#include "llvm/IR/Module.h"

namespace shiplap {

class Skeleton {
public:
  /// `bitcode` must outlive the skeleton. Only the functions that the entries
  /// reach are ever read.
  static mlir::FailureOr<Skeleton> load(llvm::StringRef bitcode,
                                        const KernelRequest &request);

  // These define a constant, and do nothing if the skeleton does not use it.
  /// For an integer, a bool or an enumeration.
  void setInteger(llvm::StringRef name, int64_t value);
  /// For a float or a double.
  void setFloat(llvm::StringRef name, double value);

  /// Makes a function an entry of the kernel, and gives the entry's name.
  std::string addEntry(llvm::StringRef function);

  /// Links in `functions`, which are always inlined, and drops what no entry
  /// reaches. It is an error if a hole remains, or if the two sides disagree
  /// on a function's type.
  mlir::FailureOr<std::unique_ptr<llvm::Module>>
  finish(std::unique_ptr<llvm::Module> functions) &&;

  llvm::Module &getModule() { return *module; }

private:
  Skeleton(std::unique_ptr<llvm::Module> module, const KernelRequest &request)
      : module(std::move(module)), request(request) {}
  void define(llvm::GlobalVariable &variable, llvm::Constant *value);

  std::unique_ptr<llvm::Module> module;
  const KernelRequest &request;
  llvm::SmallVector<std::string> entries;
};

} // namespace shiplap

#endif // SHIPLAP_LOWERING_KERNELS_SKELETON_H
