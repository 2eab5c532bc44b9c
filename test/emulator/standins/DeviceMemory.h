// Which addresses the devices may use.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_DEVICEMEMORY_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_DEVICEMEMORY_H

#include "test/emulator/machine/GlobalMemory.h"

#include <map>

namespace shiplap::emulator {

/// In place of an ordinal: pinned host memory, which every device may use.
inline constexpr int kPinned = -1;
/// In place of an ordinal: memory that no device may use.
inline constexpr int kPageable = -2;

class DeviceMemory {
public:
  static constexpr uint64_t kBytesOfEachDevice = uint64_t(8) << 30;

  /// Poisoned. Null if the device is full.
  void *allocate(uint64_t bytes, int owner);
  /// Pins memory that the caller owns.
  void adopt(void *start, uint64_t bytes);
  /// False unless `start` came from one of those two.
  bool release(void *start);

  /// From now on only the parts of the allocation that are lent may be used.
  /// That gives each tensor of a caching allocator bounds of its own.
  void makePool(const void *start);
  void lend(ByteRange part);
  /// Work that is already queued may still use it.
  void takeBack(const void *start);

  int ownerOf(const void *address) const;
  uint64_t bytesInUse(int ordinal) const;
  /// Null unless one region that the device may use holds all the bytes.
  std::shared_ptr<Region> find(ByteRange range, int ordinal) const;
  /// All that the device may use now.
  GlobalMemory snapshot(int ordinal) const;

private:
  struct Allocation : ByteRange {
    int owner;
    bool isAdopted = false, isPool = false;
  };
  struct Usable {
    std::shared_ptr<Region> region;
    int owner;
  };
  void add(const Allocation &allocation);
  const Allocation *allocationAt(uint64_t address) const;

  /// Each is keyed by its first address.
  std::map<uint64_t, Allocation> allocations;
  std::map<uint64_t, Usable> usable;
};

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_DEVICEMEMORY_H
