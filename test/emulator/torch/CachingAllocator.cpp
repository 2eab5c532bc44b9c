// Gives each tensor bounds of its own within the caching allocator's segments.
#include "test/emulator/standins/Device.h"

#include <c10/cuda/CUDACachingAllocator.h>

using namespace shiplap::emulator;
using c10::cuda::CUDACachingAllocator::TraceEntry;

/// Call it once PyTorch has initialised CUDA.
extern "C" void shiplapWatchCachingAllocator() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(
      [](const TraceEntry &entry) {
        Device &device = Device::get();
        if (device.isForked())
          return;
        std::lock_guard lock(device.mutex);
        void *start = reinterpret_cast<void *>(entry.addr_);
        if (entry.action_ == TraceEntry::SEGMENT_ALLOC) {
          device.memory.makePool(start);
        } else if (entry.action_ == TraceEntry::FREE_REQUESTED) {
          device.memory.takeBack(start);
        } else if (entry.action_ == TraceEntry::ALLOC) {
          device.memory.lend(ByteRange::of(start, entry.size_));
          // It polls events at each allocation, which is no spinning.
          Device::notePurposefulCall();
        }
      });
}
