// The memory that one launch may use, and which bytes of it the launch used.
#ifndef SHIPLAP_TEST_EMULATOR_MACHINE_GLOBALMEMORY_H
#define SHIPLAP_TEST_EMULATOR_MACHINE_GLOBALMEMORY_H

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace shiplap::emulator {

struct ByteRange {
  uint64_t begin = 0, end = 0;

  static ByteRange of(const void *start, uint64_t bytes) {
    auto begin = reinterpret_cast<uint64_t>(start);
    return {begin, begin + bytes};
  }
  bool holds(uint64_t address, uint64_t size) const {
    return begin <= address && address <= end && size <= end - address;
  }
};

/// One allocation. No access may reach across its ends.
struct Region : ByteRange {
  /// Call it before each operation's first access.
  void prepare();

  /// Set while it still has the bytes of an earlier allocation. They are
  /// poisoned at the first access, since until then that one may be in use.
  bool isStale = false;
  /// Set once it has gone back to the host, whatever is still queued.
  bool isReleased = false;
};

class ByteSet {
public:
  void add(uint64_t begin, uint64_t end) {
    if (ranges.empty() || begin < ranges.back().begin ||
        begin > ranges.back().end)
      append({begin, end});
    else if (end > ranges.back().end)
      ranges.back().end = end;
  }
  /// In order, and apart from each other.
  const std::vector<ByteRange> &merged();

private:
  void append(ByteRange range);

  std::vector<ByteRange> ranges;
  size_t mergeAt = 1024;
};

struct Footprint {
  ByteSet reads, writes;
};

class GlobalMemory {
public:
  void add(std::shared_ptr<Region> region) {
    regions.push_back(std::move(region));
  }

  /// Throws a Fault unless one region holds all the bytes.
  uint8_t *locate(uint64_t address, uint64_t size, bool isWrite) {
    if (!recent[0].holds(address, size))
      search(address, size);
    (isWrite ? footprint.writes : footprint.reads).add(address, address + size);
    return reinterpret_cast<uint8_t *>(address);
  }

  Footprint footprint;

private:
  void search(uint64_t address, uint64_t size);

  std::vector<std::shared_ptr<Region>> regions;
  std::array<ByteRange, 8> recent;
};

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_MACHINE_GLOBALMEMORY_H
