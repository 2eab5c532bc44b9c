#include "tools/run/Memory.h"

#include "runtime/core/Tensor.h"
#include "runtime/cuda/Driver.h"

#include <cstring>

using namespace shiplap;
using namespace shiplap::run;
namespace cuda = runtime::cuda;

namespace {
/// The runtime never allocates or copies, so its list of functions lacks these.
struct Allocator {
  Allocator() {
    runtime::Library library =
        cuda::openLibrary("the CUDA driver", {"libcuda.so.1"}, "install it");
    SHIPLAP_RESOLVE(cuMemAlloc)
    SHIPLAP_RESOLVE(cuMemFree)
    SHIPLAP_RESOLVE(cuMemcpyHtoD)
    SHIPLAP_RESOLVE(cuMemcpyDtoH)
  }
  static const Allocator &get() {
    static const Allocator instance;
    return instance;
  }
  SHIPLAP_DECLARE(cuMemAlloc)
  SHIPLAP_DECLARE(cuMemFree)
  SHIPLAP_DECLARE(cuMemcpyHtoD)
  SHIPLAP_DECLARE(cuMemcpyDtoH)
};
} // namespace

/// Calls `visit` with the offset in bytes of each element, in row-major order.
template <typename Visit>
static void forEachElement(const shiplap_view &view, Visit visit) {
  std::vector<int64_t> position(view.rank);
  for (uint32_t d = 0; d < view.rank; ++d)
    if (view.sizes[d] == 0)
      return;
  for (int64_t offset = 0;;) {
    visit(view.offset + offset * runtime::byteWidth(view.dtype));
    int64_t d = int64_t{view.rank} - 1;
    for (; d >= 0 && ++position[d] == view.sizes[d]; --d) {
      offset -= (view.sizes[d] - 1) * view.strides[d];
      position[d] = 0;
    }
    if (d < 0)
      return;
    offset += view.strides[d];
  }
}

Memory::Memory(int32_t device) : isOnGpu(device >= 0) {
  if (CUdevice handle; isOnGpu)
    cuda::driver().cuCtxPushCurrent(cuda::retainContext(device, handle));
}

void Memory::fit(const shiplap_layout &layout) {
  host.resize(layout.buffer_count);
  addresses.resize(layout.buffer_count);
  capacities.resize(layout.buffer_count);
  for (size_t i = 0; i < layout.buffer_count; ++i) {
    size_t bytes = layout.buffer_bytes[i];
    if (bytes <= capacities[i])
      continue;
    capacities[i] = bytes;
    bool isWorkspace = i + 1 == layout.buffer_count;
    host[i] = {};
    host[i].resize(isOnGpu && isWorkspace ? 0 : bytes);
    if (!isOnGpu) {
      addresses[i] = host[i].data();
      continue;
    }
    CUdeviceptr address = cuda::onDevice(addresses[i]);
    if (address)
      cuda::check(Allocator::get().cuMemFree(address), "free a buffer");
    cuda::check(Allocator::get().cuMemAlloc(&address, bytes), "allocate ",
                bytes, " bytes");
    addresses[i] = reinterpret_cast<void *>(address);
  }
}

void Memory::write(const shiplap_view &view, std::string_view elements) {
  std::vector<char> &buffer = host[view.buffer];
  size_t width = runtime::byteWidth(view.dtype);
  forEachElement(view, [&](size_t offset) {
    std::memcpy(&buffer[offset], elements.data(), width);
    elements.remove_prefix(width);
  });
  if (isOnGpu && !buffer.empty())
    cuda::check(
        Allocator::get().cuMemcpyHtoD(cuda::onDevice(addresses[view.buffer]),
                                      buffer.data(), buffer.size()),
        "copy an input to the GPU");
}

std::string Memory::read(const shiplap_view &view) {
  std::vector<char> &buffer = host[view.buffer];
  if (isOnGpu && !buffer.empty())
    cuda::check(Allocator::get().cuMemcpyDtoH(
                    buffer.data(), cuda::onDevice(addresses[view.buffer]),
                    buffer.size()),
                "copy an output from the GPU");
  std::string elements;
  forEachElement(view, [&](size_t offset) {
    elements.append(&buffer[offset], runtime::byteWidth(view.dtype));
  });
  return elements;
}
