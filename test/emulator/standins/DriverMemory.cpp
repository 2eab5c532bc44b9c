// The CUDA driver's allocations, copies and memsets.
#include "test/emulator/standins/Driver.h"
#include "test/emulator/standins/Graphs.h"

#include <cstring>

using namespace shiplap::emulator;

namespace {

void *asPointer(CUdeviceptr address) {
  return reinterpret_cast<void *>(address);
}

void *allocate(Device &device, size_t bytes, int owner) {
  checkValue(bytes > 0, "cannot allocate 0 bytes");
  refuseDuringCapture("allocating memory");
  void *start = device.memory.allocate(bytes, owner);
  check(start, CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
  return start;
}

CUresult deallocate(void *start) {
  return call(Needs::Context, [&](Device &device) {
    if (!start)
      return;
    refuseDuringCapture("freeing memory");
    int owner = device.memory.ownerOf(start);
    for (CUctx_st &context : device.contexts)
      if (owner == kPinned || owner == context.ordinal)
        device.synchronize(&context);
    checkValue(device.memory.release(start), "the address was not allocated");
  });
}

/// Pageable memory is read before this returns, and written only by a copy that
/// waits for the stream.
void copy(Device &device, void *to, const void *from, size_t bytes,
          Stream &stream) {
  if (!bytes)
    return;
  bool fromPageable = device.memory.ownerOf(from) == kPageable;
  bool toPageable = device.memory.ownerOf(to) == kPageable;
  if (stream.capture && (fromPageable || toPageable))
    spoil(*stream.capture, "a graph would keep an address of pageable memory");
  Operation operation{.name = "a copy", .crossesDevices = true};
  std::string staged;
  if (fromPageable)
    staged.assign(static_cast<const char *>(from), bytes);
  else
    operation.uses.push_back(Use::read(from, bytes));
  if (!toPageable)
    operation.uses.push_back(Use::write(to, bytes));
  operation.run = [=, staged = std::move(staged)](Footprint &) {
    std::memmove(to, fromPageable ? staged.data() : from, bytes);
    return true;
  };
  device.enqueue(stream, std::move(operation));
  if (toPageable)
    device.synchronize(stream.end());
}

CUresult copyNow(void *to, const void *from, size_t bytes,
                 const void *onDevice) {
  return call(Needs::Context, [&](Device &device) {
    Stream &stream = device.findStream(nullptr);
    checkValue(!bytes || device.memory.find(ByteRange::of(onDevice, bytes),
                                            stream.context->ordinal),
               "a copy reaches outside device memory");
    copy(device, to, from, bytes, stream);
    device.synchronize(stream.end());
  });
}

} // namespace

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  return call(Needs::Context, [&](Device &device) {
    *address = reinterpret_cast<CUdeviceptr>(
        allocate(device, bytes, Device::currentContext()->ordinal));
  });
}

CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned) {
  return call(Needs::Context, [&](Device &device) {
    *start = allocate(device, bytes, kPinned);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return deallocate(asPointer(address));
}

CUresult cuMemFreeHost(void *start) { return deallocate(start); }

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  return call(Needs::Context, [&](Device &device) {
    *total = DeviceMemory::kBytesOfEachDevice;
    *free =
        *total - device.memory.bytesInUse(Device::currentContext()->ordinal);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *start,
                                   unsigned) {
  return call(Needs::Context, [&](Device &device) {
    checkValue(device.memory.ownerOf(start) == kPinned,
               "the memory is not mapped");
    *address = reinterpret_cast<CUdeviceptr>(start);
  });
}

CUresult cuMemHostRegister(void *start, size_t bytes, unsigned) {
  return call(Needs::Context, [&](Device &device) {
    checkValue(start && bytes, "cannot register no memory");
    check(device.memory.ownerOf(start) == kPageable,
          CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
          "the memory is already registered");
    device.memory.adopt(start, bytes);
  });
}

CUresult cuMemHostUnregister(void *start) {
  return call(Needs::Context, [&](Device &device) {
    check(
        device.memory.ownerOf(start) == kPinned && device.memory.release(start),
        CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "the memory is not registered");
  });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
  return copyNow(asPointer(to), from, bytes, asPointer(to));
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
  return copyNow(to, asPointer(from), bytes, asPointer(from));
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes,
                       CUstream stream) {
  return call(Needs::Context, [&](Device &device) {
    copy(device, asPointer(to), asPointer(from), bytes,
         device.findStream(stream));
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes,
                         CUstream stream) {
  return call(Needs::Context, [&](Device &device) {
    void *start = asPointer(address);
    device.enqueue(device.findStream(stream),
                   {"a memset", {Use::write(start, bytes)}, [=](Footprint &) {
                      std::fill_n(static_cast<uint8_t *>(start), bytes, value);
                      return true;
                    }});
  });
}
