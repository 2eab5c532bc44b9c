#include "tools/run/Memory.h"

#include "runtime/core/Tensor.h"
#include "runtime/cuda/Driver.h"

#include <algorithm>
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

/// Calls `visit` with the offset and the length in bytes of each run of
/// adjacent elements, in row-major order.
template <typename Visit>
static void forEachRun(const shiplap_view &view, Visit visit) {
  if (std::count(view.sizes, view.sizes + view.rank, 0))
    return;
  int64_t outer = view.rank, length = 1, width = runtime::byteWidth(view.dtype);
  while (outer &&
         (view.sizes[outer - 1] == 1 || view.strides[outer - 1] == length))
    length *= view.sizes[--outer];
  std::vector<int64_t> position(outer);
  for (int64_t offset = 0;;) {
    visit(view.offset + offset * width, length * width);
    int64_t d = outer - 1;
    for (; d >= 0 && ++position[d] == view.sizes[d]; --d) {
      offset -= (view.sizes[d] - 1) * view.strides[d];
      position[d] = 0;
    }
    if (d < 0)
      return;
    offset += view.strides[d];
  }
}

/// The bytes from a view's first element to the end of its last.
static size_t spanOf(const shiplap_view &view) {
  int64_t last = 0;
  for (uint32_t d = 0; d < view.rank; ++d) {
    if (view.sizes[d] == 0)
      return 0;
    last += (view.sizes[d] - 1) * view.strides[d];
  }
  return (last + 1) * runtime::byteWidth(view.dtype);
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
  forEachRun(view, [&](size_t offset, size_t length) {
    std::memcpy(&buffer[offset], elements.data(), length);
    elements.remove_prefix(length);
  });
  if (size_t span = spanOf(view); isOnGpu && span)
    cuda::check(Allocator::get().cuMemcpyHtoD(
                    cuda::onDevice(addresses[view.buffer]) + view.offset,
                    &buffer[view.offset], span),
                "copy an input to the GPU");
}

void Memory::read(const shiplap_view &view, std::string &elements) {
  std::vector<char> &buffer = host[view.buffer];
  if (size_t span = spanOf(view); isOnGpu && span)
    cuda::check(Allocator::get().cuMemcpyDtoH(
                    &buffer[view.offset],
                    cuda::onDevice(addresses[view.buffer]) + view.offset, span),
                "copy an output from the GPU");
  elements.clear();
  forEachRun(view, [&](size_t offset, size_t length) {
    elements.append(&buffer[offset], length);
  });
}

std::string Memory::read(const shiplap_view &view) {
  std::string elements;
  read(view, elements);
  return elements;
}
