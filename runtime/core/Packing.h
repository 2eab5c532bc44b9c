// Lets temporaries share memory when their lifetimes do not overlap.
#ifndef SHIPLAP_RUNTIME_CORE_PACKING_H
#define SHIPLAP_RUNTIME_CORE_PACKING_H

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace shiplap::runtime {

/// 16 TiB: times the most buffers that a module may have, it fits 63 bits.
inline constexpr int64_t kMaxBufferBytes = int64_t(1) << 44;

/// What cuBLASLt's fastest kernels want of their operands, or a cache line.
constexpr int64_t getTemporaryAlignment(bool isGpu) { return isGpu ? 256 : 64; }

/// cuBLASLt's workspace on a card of that capability, such as 86. Each matmul
/// has a temporary for it, with room to align it.
constexpr int64_t getCublasWorkspaceBytes(int capability) {
  return (capability >= 90 ? 32 : 4) << 20;
}
constexpr int64_t getMatmulScratchBytes(int capability) {
  return getCublasWorkspaceBytes(capability) + getTemporaryAlignment(true);
}

/// Memory that is needed from command `first` through command `last`.
struct Temporary {
  int64_t bytes;
  uint32_t first, last;
  // The results.
  std::optional<size_t> donor = std::nullopt; // none: in the workspace
  int64_t offset = 0;
};

/// An input's memory, which is free after command `last`.
struct Donor {
  int64_t bytes;
  uint32_t last;
};

/// Places each temporary at a multiple of `alignment`, and gives the size of
/// the workspace. Sizes must be small enough that their sum cannot overflow.
int64_t pack(std::span<Temporary> temporaries, std::span<const Donor> donors,
             int64_t alignment);

} // namespace shiplap::runtime

#endif // SHIPLAP_RUNTIME_CORE_PACKING_H
