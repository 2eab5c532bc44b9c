// The GPUs that Shiplap generates code for. The compiler, the runtime and the
// emulator all read this table.
#ifndef SHIPLAP_RUNTIME_FORMAT_TARGETS_H
#define SHIPLAP_RUNTIME_FORMAT_TARGETS_H

#include <algorithm>
#include <string>
#include <string_view>

namespace shiplap {

struct GpuTarget {
  /// Also LLVM's and ptxas's name for it.
  const char *name;
  /// 86 for compute capability 8.6.
  int capability;
  /// 80 for PTX 8.0, which has all of Hopper and which any CUDA 12 driver
  /// takes.
  int ptxVersion;
  /// The shared memory of an SM. A block may have all but 1 KiB of it.
  int sharedKiB;
  /// It has TMA and wgmma, and its code runs on no other kind of card.
  bool hasWgmma;
  /// What the cost model assumes until it is given measurements: matmul's
  /// operations a second in f32 and in 16 bits, and memory's bytes a second.
  double flops, halfFlops, bandwidth;

  bool runsOn(int card) const {
    return hasWgmma ? card == capability : card >= capability;
  }
  int getBlockSharedKiB() const { return sharedKiB - 1; }
};

/// The rates are round figures for the card at the end of each line.
inline constexpr GpuTarget kGpuTargets[] = {
    {"sm_80", 80, 80, 164, false, 18e12, 250e12, 1.6e12},    // A100
    {"sm_86", 86, 80, 100, false, 25e12, 70e12, 0.8e12},     // RTX 3090
    {"sm_89", 89, 80, 100, false, 55e12, 160e12, 0.9e12},    // RTX 4090
    {"sm_90a", 90, 80, 228, true, 50e12, 700e12, 3.0e12},    // H100
    {"sm_100", 100, 86, 228, false, 60e12, 1400e12, 7e12},   // B200
    {"sm_120", 120, 87, 100, false, 70e12, 200e12, 1.6e12}}; // RTX 5090

/// Code for sm_80 runs on every later card, so it keeps to the least of them.
inline constexpr int kPortableSharedKiB = 99;

/// Null if no GPU has that name.
inline const GpuTarget *findGpuTarget(std::string_view name) {
  const auto *found = std::ranges::find(kGpuTargets, name, &GpuTarget::name);
  return found == std::end(kGpuTargets) ? nullptr : found;
}

/// The latest target whose code a card can run, or null.
inline const GpuTarget *findGpuTarget(int capability, int blockSharedKiB) {
  const GpuTarget *best = nullptr;
  for (const GpuTarget &target : kGpuTargets)
    if (target.runsOn(capability) &&
        (!best || target.getBlockSharedKiB() <= blockSharedKiB))
      best = &target;
  return best;
}

inline constexpr const char *kCpuTargets[] = {"cpu", "cpu-avx2", "cpu-avx512"};

/// Every name, for an error or a help text.
inline std::string listTargets() {
  std::string names;
  for (const char *name : kCpuTargets)
    names += std::string(name) + ", ";
  for (const GpuTarget &target : kGpuTargets)
    names += std::string(target.name) + ", ";
  names.resize(names.size() - 2);
  return names.replace(names.rfind(','), 1, " or");
}

} // namespace shiplap

#endif // SHIPLAP_RUNTIME_FORMAT_TARGETS_H
