#include "test/emulator/standins/DeviceMemory.h"
#include "test/emulator/machine/Machine.h"

#include <cstring>
#include <sys/mman.h>

namespace shiplap::emulator {

static uint64_t addressOf(const void *pointer) {
  return reinterpret_cast<uint64_t>(pointer);
}

void *DeviceMemory::allocate(uint64_t bytes, int owner) {
  if (bytes > kBytesOfEachDevice - bytesInUse(owner))
    return nullptr;
  void *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    return nullptr;
  // As with the real driver, a forked child has none of it.
  madvise(start, bytes, MADV_DONTFORK);
  std::memset(start, kPoisonByte, bytes);
  add({ByteRange::of(start, bytes), owner});
  return start;
}

void DeviceMemory::adopt(void *start, uint64_t bytes) {
  add({ByteRange::of(start, bytes), kPinned, /*isAdopted=*/true});
}

void DeviceMemory::add(const Allocation &allocation) {
  allocations[allocation.begin] = allocation;
  usable[allocation.begin] = {std::make_shared<Region>(Region{allocation}),
                              allocation.owner};
}

bool DeviceMemory::release(void *start) {
  auto entry = allocations.extract(addressOf(start));
  if (!entry)
    return false;
  const Allocation &allocation = entry.mapped();
  for (auto part = usable.lower_bound(allocation.begin);
       part != usable.end() && part->first < allocation.end;
       part = usable.erase(part))
    part->second.region->isReleased = true;
  if (!allocation.isAdopted)
    munmap(start, allocation.end - allocation.begin);
  return true;
}

void DeviceMemory::makePool(const void *start) {
  allocations.at(addressOf(start)).isPool = true;
  usable.erase(addressOf(start));
}

void DeviceMemory::lend(ByteRange part) {
  if (const Allocation *pool = allocationAt(part.begin); pool && pool->isPool)
    usable[part.begin] = {
        std::make_shared<Region>(Region{part, /*isStale=*/true}), pool->owner};
}

void DeviceMemory::takeBack(const void *start) {
  if (const Allocation *pool = allocationAt(addressOf(start));
      pool && pool->isPool)
    usable.erase(addressOf(start));
}

const DeviceMemory::Allocation *
DeviceMemory::allocationAt(uint64_t address) const {
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin() || address >= (--next)->second.end)
    return nullptr;
  return &next->second;
}

int DeviceMemory::ownerOf(const void *address) const {
  const Allocation *allocation = allocationAt(addressOf(address));
  return allocation ? allocation->owner : kPageable;
}

uint64_t DeviceMemory::bytesInUse(int ordinal) const {
  uint64_t total = 0;
  for (const auto &[begin, allocation] : allocations)
    total += allocation.owner == ordinal ? allocation.end - begin : 0;
  return total;
}

std::shared_ptr<Region> DeviceMemory::find(ByteRange range, int ordinal) const {
  auto next = usable.upper_bound(range.begin);
  if (next == usable.begin())
    return nullptr;
  const auto &[region, owner] = (--next)->second;
  bool fits = region->holds(range.begin, range.end - range.begin);
  return fits && (owner == ordinal || owner == kPinned) ? region : nullptr;
}

GlobalMemory DeviceMemory::snapshot(int ordinal) const {
  GlobalMemory memory;
  for (const auto &[begin, entry] : usable)
    if (entry.owner == ordinal || entry.owner == kPinned)
      memory.add(entry.region);
  return memory;
}

} // namespace shiplap::emulator
