#include "test/emulator/machine/GlobalMemory.h"
#include "test/emulator/machine/Machine.h"

#include <algorithm>
#include <cstring>

namespace shiplap::emulator {

void Region::prepare() {
  if (isReleased)
    fail<Fault::OutOfBounds>("out of bounds: the memory at ", hex(begin),
                             " was released while work on it was queued");
  if (std::exchange(isStale, false))
    std::memset(reinterpret_cast<void *>(begin), kPoisonByte, end - begin);
}

void ByteSet::append(ByteRange range) {
  if (ranges.size() >= mergeAt)
    mergeAt = std::max(mergeAt, 2 * merged().size());
  ranges.push_back(range);
}

const std::vector<ByteRange> &ByteSet::merged() {
  std::ranges::sort(ranges, {}, &ByteRange::begin);
  size_t count = 0;
  for (ByteRange range : ranges)
    if (count && range.begin <= ranges[count - 1].end)
      ranges[count - 1].end = std::max(ranges[count - 1].end, range.end);
    else
      ranges[count++] = range;
  ranges.resize(count);
  return ranges;
}

void GlobalMemory::search(uint64_t address, uint64_t size) {
  auto hit = std::ranges::find_if(
      recent, [&](ByteRange range) { return range.holds(address, size); });
  if (hit == recent.end()) {
    auto found = std::ranges::find_if(regions, [&](const auto &region) {
      return region->holds(address, size);
    });
    if (found == regions.end()) {
      std::string nearest;
      uint64_t least = ~uint64_t(0);
      for (const auto &region : regions) {
        int64_t offset = address - region->begin;
        uint64_t gap = offset < 0 ? -offset : address + size - region->end;
        if (gap < least) {
          least = gap;
          nearest = join(", which is offset ", offset,
                         " of the nearest allocation, of ",
                         region->end - region->begin, " bytes");
        }
      }
      fail<Fault::OutOfBounds>("out of bounds: ", size,
                               " bytes of global memory at ", hex(address),
                               nearest);
    }
    (*found)->prepare();
    *--hit = **found;
  }
  std::rotate(recent.begin(), hit, hit + 1);
}

} // namespace shiplap::emulator
