// The CUDA driver, opened on first need.
#ifndef SHIPLAP_RUNTIME_CUDA_DRIVER_H
#define SHIPLAP_RUNTIME_CUDA_DRIVER_H

#include "runtime/core/Error.h"
#include "runtime/core/Library.h"
#include "runtime/cuda/Functions.h"

#include <cuda.h>

// The header renames it to a function that drivers before 570 lack.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *, CUevent, CUevent);

namespace shiplap::runtime::cuda {

struct Driver {
  SHIPLAP_DRIVER_FUNCTIONS(SHIPLAP_DECLARE)
};

/// Initialised; or it fails with SHIPLAP_UNAVAILABLE.
const Driver &driver();

/// One of NVIDIA's libraries, from where Functions.h says.
Library openLibrary(const char *what, std::vector<std::string> names,
                    const char *remedy);

std::string describe(CUresult result);

/// `action` completes "cannot ...".
template <typename... Parts>
void check(CUresult result, const Parts &...action) {
  if (result != CUDA_SUCCESS)
    fail(result == CUDA_ERROR_OUT_OF_MEMORY ? SHIPLAP_OUT_OF_MEMORY
                                            : SHIPLAP_DEVICE_ERROR,
         "cannot ", action..., ": ", describe(result));
}

/// The primary context of a device, which is the one that PyTorch uses.
CUcontext retainContext(int ordinal, CUdevice &device);

inline CUdeviceptr onDevice(const void *address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

} // namespace shiplap::runtime::cuda

#endif // SHIPLAP_RUNTIME_CUDA_DRIVER_H
