// Makes kernels out of the GPU skeleton, one for each launch of an op.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SPECIALIZER_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SPECIALIZER_H

#include "lowering/kernels/Skeleton.h"

namespace shiplap::gpu {

/// The function that the derivative calls with each term of a capture's
/// gradient. skeleton/Entries.cpp defines it as `accumulate`.
inline constexpr llvm::StringLiteral kAccumulate = "shiplap_accumulate";

class Specializer {
public:
  /// `regions` holds the functions that the skeleton lacks.
  Specializer(const KernelRequest &request,
              std::unique_ptr<llvm::Module> regions)
      : request(request), regions(std::move(regions)) {}

  /// Adds a kernel for `launch`, whose arguments and threads are set, and names
  /// it there. The kernel calls the skeleton's `function`, and `fill` defines
  /// the constants.
  mlir::LogicalResult add(KernelLaunch &launch, llvm::StringRef function,
                          llvm::StringRef name,
                          llvm::function_ref<void(Skeleton &)> fill);

  std::unique_ptr<llvm::Module> takeCode() { return std::move(code); }

private:
  const KernelRequest &request;
  std::unique_ptr<llvm::Module> regions, code;
};

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SPECIALIZER_H
