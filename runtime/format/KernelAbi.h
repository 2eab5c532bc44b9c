// How the runtime calls generated code. Freestanding: kernels include it too.
//
// A launch's arguments are packed into one block of memory. Tensor maps come
// first, 128 bytes each; every other argument follows in order as 8 bytes.
//
// A GPU kernel takes that block by value as its only parameter. The block is
// aligned to, and padded to a multiple of, 64 bytes if it holds a tensor map
// and 8 bytes otherwise.
#ifndef SHIPLAP_RUNTIME_FORMAT_KERNELABI_H
#define SHIPLAP_RUNTIME_FORMAT_KERNELABI_H

#include <stdint.h>

namespace shiplap::abi {

/// Runs tasks [begin, end) of the grid. Threads call it at once on disjoint
/// ranges of any length. `scratch` is the thread's own, 64-byte aligned.
using CpuKernel = void(const int64_t *arguments, int64_t begin, int64_t end,
                       void *scratch);

/// On a GPU every buffer starts at a multiple of this many bytes. On a CPU,
/// buffers need only their elements' alignment.
inline constexpr int64_t kGpuBufferAlignment = 16;

/// What a kernel stores in its fault word, which starts as None. It then
/// finishes without the faulting access, and the runtime reports the error.
/// On a GPU the runtime then stores Reported, until no queued run needs the
/// word.
enum class Fault : int32_t { None, IndexOutOfRange, DivisionByZero, Reported };

} // namespace shiplap::abi

#endif // SHIPLAP_RUNTIME_FORMAT_KERNELABI_H
