// The emulator's environment variables, read each time they are needed.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_SETTINGS_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_SETTINGS_H

#include "runtime/format/Targets.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>
#include <string_view>

namespace shiplap::emulator::settings {

inline constexpr int kMaxDevices = 8;

inline std::string_view text(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

inline uint64_t number(const char *name, uint64_t otherwise) {
  std::string_view value = text(name);
  return value.empty() ? otherwise : std::strtoull(value.data(), nullptr, 10);
}

/// The capability of one of Shiplap's targets, such as 86.
inline unsigned architecture() { return number("SHIPLAP_EMULATOR_ARCH", 90); }

/// Few, so that persistent kernels loop at the sizes of tests.
inline unsigned processors() {
  return std::max<uint64_t>(1, number("SHIPLAP_EMULATOR_SMS", 4));
}

inline unsigned maxSharedBytes() {
  const GpuTarget *card = findGpuTarget(int(architecture()), INT32_MAX);
  return card ? card->getBlockSharedKiB() << 10 : 48 << 10;
}

/// SHIPLAP_EMULATOR_BREAKS is a list such as "wgmma,mma:hangs". This gives what
/// follows the colon, if anything does, for each name in the list.
inline std::map<std::string, std::string> breakages() {
  std::map<std::string, std::string> listed;
  std::string_view rest = text("SHIPLAP_EMULATOR_BREAKS");
  while (!rest.empty()) {
    std::string_view entry = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), entry.size() + 1));
    std::string_view name = entry.substr(0, entry.find(':'));
    listed.emplace(name, entry.substr(std::min(entry.size(), name.size() + 1)));
  }
  return listed;
}

inline uint64_t seed() { return number("SHIPLAP_EMULATOR_SEED", 0); }

} // namespace shiplap::emulator::settings

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_SETTINGS_H
