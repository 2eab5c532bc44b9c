// The CUDA driver's errors, devices and contexts.
#include "test/emulator/standins/Driver.h"

using namespace shiplap::emulator;

namespace {

/// Like all that a thread keeps here, it has no destructor.
thread_local struct {
  CUresult code;
  char reason[4096];
} lastRefusal;

CUresult refuse(CUresult code, const std::string &reason) {
  std::snprintf(lastRefusal.reason, sizeof lastRefusal.reason, "%s",
                reason.c_str());
  return lastRefusal.code = code;
}

CUcontext contextOf(Device &device, CUdevice ordinal) {
  check(size_t(ordinal) < device.contexts.size(), CUDA_ERROR_INVALID_DEVICE,
        "there is no device ", ordinal);
  return &device.contexts[ordinal];
}

void checkContext(Device &device, CUcontext context) {
  check(std::ranges::any_of(device.contexts,
                            [&](CUctx_st &other) { return &other == context; }),
        CUDA_ERROR_INVALID_CONTEXT, "the handle is not that of a context");
}

} // namespace

CUresult shiplap::emulator::call(Needs needs,
                                 const std::function<void(Device &)> &body) {
  Device &device = Device::get();
  if (device.isForked())
    return refuse(CUDA_ERROR_NOT_INITIALIZED,
                  "the driver was initialised before the process was forked");
  std::lock_guard lock(device.mutex);
  try {
    check(needs == Needs::Nothing || device.initialised,
          CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
    check(needs != Needs::Context || Device::currentContext(),
          CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
    if (needs == Needs::Nothing || !device.failure)
      body(device);
  } catch (const Refusal &refusal) {
    return refuse(refusal.code, refusal.reason);
  } catch (const Fault &fault) {
    return refuse(CUDA_ERROR_INVALID_HANDLE, fault.what());
  }
  if (needs == Needs::Nothing || !device.failure)
    return CUDA_SUCCESS;
  return refuse(device.failure, device.failureReport);
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  switch (error) {
#define NAME(code)                                                             \
  case code:                                                                   \
    *name = #code;                                                             \
    return CUDA_SUCCESS
    NAME(CUDA_SUCCESS);
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_NOT_INITIALIZED);
    NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_INVALID_DEVICE);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_INVALID_PTX);
    NAME(CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
    NAME(CUDA_ERROR_INVALID_HANDLE);
    NAME(CUDA_ERROR_NOT_FOUND);
    NAME(CUDA_ERROR_NOT_READY);
    NAME(CUDA_ERROR_NOT_SUPPORTED);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_MISALIGNED_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_FAILED);
    NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
#undef NAME
  default:
    *name = nullptr;
    return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  if (!error || error != lastRefusal.code)
    return cuGetErrorName(error, text);
  *text = lastRefusal.reason;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  return call(Needs::Nothing, [&](Device &device) {
    checkValue(flags == 0, "cuInit takes no flags");
    device.initialise();
    check(!device.contexts.empty(), CUDA_ERROR_NO_DEVICE,
          "no device is visible");
  });
}

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  return call(Needs::Nothing, [&](Device &device) {
    check(device.initialised, CUDA_ERROR_NOT_INITIALIZED,
          "cuInit has not been called");
    *count = int(device.contexts.size());
  });
}

CUresult cuDeviceGet(CUdevice *handle, int ordinal) {
  return call(Needs::Init, [&](Device &device) {
    *handle = contextOf(device, ordinal)->ordinal;
  });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute,
                              CUdevice ordinal) {
  return call(Needs::Init, [&](Device &device) {
    contextOf(device, ordinal);
    std::map<CUdevice_attribute, unsigned> values = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
         settings::architecture() / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
         settings::architecture() % 10},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, settings::processors()},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
         settings::maxSharedBytes()}};
    checkValue(values.contains(attribute), "attribute ", attribute,
               " is not emulated");
    *value = values[attribute];
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal) {
  return call(Needs::Nothing, [&](Device &device) {
    *context = contextOf(device, ordinal);
    (*context)->isActive = true;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags,
                                    int *isActive) {
  return call(Needs::Nothing, [&](Device &device) {
    *flags = 0;
    *isActive = contextOf(device, ordinal)->isActive;
  });
}

// Unlike the real call it keeps memory and modules, so that a test may plant a
// fault in a process that goes on to use the runtime.
CUresult cuDevicePrimaryCtxReset(CUdevice) {
  return call(Needs::Nothing, [](Device &device) { device.reset(); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call(Needs::Nothing, [&](Device &device) {
    checkContext(device, context);
    Device::pushContext(context);
  });
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  return call(Needs::Nothing, [&](Device &) {
    check(Device::currentContext(), CUDA_ERROR_INVALID_CONTEXT,
          "no context is current on this thread");
    if (context)
      *context = Device::currentContext();
    Device::popContext();
  });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = Device::currentContext();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return call(Needs::Nothing, [&](Device &device) {
    if (context)
      checkContext(device, context);
    Device::popContext();
    if (context)
      Device::pushContext(context);
  });
}

CUresult cuCtxSynchronize() {
  return call(Needs::Context, [](Device &device) {
    device.synchronize(Device::currentContext());
  });
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  return call(Needs::Context, [&](Device &) {
    if (least)
      *least = 0;
    if (greatest)
      *greatest = -5;
  });
}
