// The emulator's environment variables, read each time they are needed.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_SETTINGS_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_SETTINGS_H

#include <algorithm>
#include <cstdint>
#include <cstdlib>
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

/// 80 or 90.
inline unsigned architecture() {
  return number("SHIPLAP_EMULATOR_ARCH", 90) == 80 ? 80 : 90;
}

/// Few, so that persistent kernels loop at the sizes of tests.
inline unsigned processors() {
  return std::max<uint64_t>(1, number("SHIPLAP_EMULATOR_SMS", 4));
}

inline unsigned maxSharedBytes() {
  return (architecture() == 80 ? 163 : 227) * 1024;
}

inline uint64_t seed() { return number("SHIPLAP_EMULATOR_SEED", 0); }

} // namespace shiplap::emulator::settings

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_SETTINGS_H
