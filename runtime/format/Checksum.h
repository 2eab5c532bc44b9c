// The checksum that closes a module file. It finds damage, not tampering.
#ifndef SHIPLAP_RUNTIME_FORMAT_CHECKSUM_H
#define SHIPLAP_RUNTIME_FORMAT_CHECKSUM_H

#include <cstddef>
#include <cstdint>

namespace shiplap::format {

inline constexpr uint32_t kFormatVersion = 3;

/// 64-bit FNV-1a.
inline uint64_t checksum(const uint8_t *bytes, size_t size) {
  uint64_t hash = 0xcbf29ce484222325;
  for (size_t i = 0; i < size; ++i)
    hash = (hash ^ bytes[i]) * 0x100000001b3;
  return hash;
}

} // namespace shiplap::format

#endif // SHIPLAP_RUNTIME_FORMAT_CHECKSUM_H
