// The part of CUDA's runtime API that PyTorch needs, on the stand-in driver.
// Whatever else it calls reaches the real library, which finds no driver.
#include "test/emulator/standins/Driver.h"

#include <cstring>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *, CUevent, CUevent);

using namespace shiplap::emulator;

namespace {

thread_local cudaError_t lastError = cudaSuccess;

/// The codes that the stand-in driver gives have the same numbers in both APIs.
cudaError_t answer(CUresult result) {
  return result ? lastError = cudaError_t(result) : cudaSuccess;
}

CUresult choose(int ordinal) {
  CUcontext context = nullptr;
  CUresult result = cuInit(0);
  if (!result)
    result = cuDevicePrimaryCtxRetain(&context, ordinal);
  return result ? result : cuCtxSetCurrent(context);
}

template <typename Function, typename... Arguments>
cudaError_t forward(Function function, Arguments... arguments) {
  CUresult result = ensureContext();
  return answer(result ? result : function(arguments...));
}

CUdeviceptr asAddress(const void *pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

cudaError_t refuseKernel() {
  return answer(call(Needs::Nothing, [](Device &) {
    check(false, CUDA_ERROR_NOT_SUPPORTED,
          "the emulator cannot run PyTorch's own kernels, and this op has no "
          "kernel for the CPU to stand in");
  }));
}

} // namespace

CUresult shiplap::emulator::ensureContext() {
  return Device::currentContext() ? CUDA_SUCCESS : choose(0);
}

cudaError_t cudaGetLastError() { return std::exchange(lastError, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return lastError; }

const char *cudaGetErrorName(cudaError_t error) {
  const char *name = nullptr;
  return cuGetErrorName(CUresult(error), &name) ? "unknown" : name;
}

const char *cudaGetErrorString(cudaError_t error) {
  const char *text = nullptr;
  return cuGetErrorString(CUresult(error), &text)
             ? "the emulator lacks this function"
             : text;
}

cudaError_t cudaDriverGetVersion(int *version) {
  return answer(cuDriverGetVersion(version));
}

cudaError_t
cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                 unsigned long long,
                                 cudaDriverEntryPointQueryResult *status) {
  // PyTorch asks for many that it may never call, and needs all to exist.
  *function =
      reinterpret_cast<void *>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
  for (const char *suffix : {"", "_v2"})
    if (void *found = dlsym(RTLD_DEFAULT, join(name, suffix).c_str()))
      *function = found;
  if (status)
    *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Devices

cudaError_t cudaGetDeviceCount(int *count) {
  *count = 0;
  CUresult result = cuInit(0);
  return answer(result ? result : cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int *ordinal) {
  CUcontext context = Device::currentContext();
  *ordinal = context ? context->ordinal : 0;
  return context ? cudaSuccess : answer(cuInit(0));
}

cudaError_t cudaSetDevice(int ordinal) { return answer(choose(ordinal)); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal) {
  CUdevice device;
  if (CUresult result = cuInit(0);
      result || (result = cuDeviceGet(&device, ordinal)))
    return answer(result);
  cudaDeviceProp &p = *properties = {};
  // A broken card is another kind of card, to whatever is cached about it.
  std::string broken(settings::text("SHIPLAP_EMULATOR_BREAKS"));
  std::snprintf(p.name, sizeof p.name, "Shiplap emulator%s%s",
                broken.empty() ? "" : " with broken ", broken.c_str());
  p.pciBusID = Device::get().contexts[ordinal].slot + 1;
  p.uuid.bytes[0] = char(p.pciBusID);
  p.major = int(settings::architecture() / 10);
  p.minor = int(settings::architecture() % 10);
  p.multiProcessorCount = int(settings::processors());
  p.totalGlobalMem = DeviceMemory::kBytesOfEachDevice;
  p.l2CacheSize = 50 << 20;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = UINT16_MAX;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = 1 << 16;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor =
      settings::maxSharedBytes();
  p.unifiedAddressing = p.streamPrioritiesSupported = p.canMapHostMemory = 1;
  return cudaSuccess;
}

// A feature that is not emulated is absent.
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute,
                                   int ordinal) {
  *value = 0;
  cuInit(0);
  CUresult result =
      cuDeviceGetAttribute(value, CUdevice_attribute(attribute), ordinal);
  return result == CUDA_ERROR_INVALID_VALUE ? cudaSuccess : answer(result);
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return forward(cuCtxSynchronize); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return forward(cuCtxGetStreamPriorityRange, least, greatest);
}

// Memory

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  return forward(cuMemGetInfo, free, total);
}

cudaError_t cudaMalloc(void **start, size_t bytes) {
  CUdeviceptr address = 0;
  cudaError_t error =
      bytes ? forward(cuMemAlloc, &address, bytes) : cudaSuccess;
  *start = reinterpret_cast<void *>(address);
  return error;
}

cudaError_t cudaFree(void *start) {
  return forward(cuMemFree, asAddress(start));
}

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned flags) {
  *start = nullptr;
  return bytes ? forward(cuMemHostAlloc, start, bytes, flags) : cudaSuccess;
}

cudaError_t cudaMallocHost(void **start, size_t bytes) {
  return cudaHostAlloc(start, bytes, 0);
}

cudaError_t cudaFreeHost(void *start) { return forward(cuMemFreeHost, start); }

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned flags) {
  return forward(cuMemHostRegister, start, bytes, flags);
}

cudaError_t cudaHostUnregister(void *start) {
  return forward(cuMemHostUnregister, start);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes,
                                     const void *pointer) {
  return answer(call(Needs::Nothing, [&](Device &device) {
    int owner = device.memory.ownerOf(pointer);
    *attributes = {};
    attributes->type = owner == kPageable ? cudaMemoryTypeUnregistered
                       : owner == kPinned ? cudaMemoryTypeHost
                                          : cudaMemoryTypeDevice;
    attributes->device = owner == kPinned ? 0 : owner;
    attributes->devicePointer = const_cast<void *>(pointer);
  }));
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes,
                            cudaMemcpyKind, cudaStream_t stream) {
  return forward(cuMemcpyAsync, asAddress(to), asAddress(from), bytes, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int,
                                size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes,
                       cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void *start, int value, size_t bytes,
                            cudaStream_t stream) {
  return forward(cuMemsetD8Async, asAddress(start), value, bytes, stream);
}

cudaError_t cudaMemset(void *start, int value, size_t bytes) {
  return cudaMemsetAsync(start, value, bytes, nullptr);
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags,
                                         int priority) {
  return forward(cuStreamCreateWithPriority, stream, flags, priority);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  return forward(cuStreamGetPriority, stream, priority);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return forward(cuStreamDestroy, stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return forward(cuStreamQuery, stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return forward(cuStreamSynchronize, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned flags) {
  return forward(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function,
                               void *data) {
  return forward(cuLaunchHostFunc, stream, function, data);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return forward(cuEventCreate, event, flags);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return answer(cuEventDestroy(event));
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return forward(cuEventRecord, event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream,
                                     unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return answer(cuEventQuery(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return answer(cuEventSynchronize(event));
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start,
                                 cudaEvent_t end) {
  return answer(cuEventElapsedTime(milliseconds, start, end));
}

// Graphs. The two APIs number their enumerators alike.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream,
                                   cudaStreamCaptureMode mode) {
  return forward(cuStreamBeginCapture, stream, CUstreamCaptureMode(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  return forward(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  cudaStreamCaptureStatus *status) {
  return answer(cuStreamIsCapturing(
      stream, reinterpret_cast<CUstreamCaptureStatus *>(status)));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus *status,
                                     unsigned long long *number,
                                     cudaGraph_t *graph,
                                     const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **, size_t *) {
  return answer(cuStreamGetCaptureInfo(
      stream, reinterpret_cast<CUstreamCaptureStatus *>(status),
      reinterpret_cast<cuuint64_t *>(number), graph, nullptr, nullptr,
      nullptr));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  return answer(cuThreadExchangeStreamCaptureMode(
      reinterpret_cast<CUstreamCaptureMode *>(mode)));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes,
                              size_t *count) {
  return answer(cuGraphGetNodes(graph, nodes, count));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *instance,
                                          cudaGraph_t graph,
                                          unsigned long long flags) {
  return answer(cuGraphInstantiateWithFlags(instance, graph, flags));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  return forward(cuGraphLaunch, instance, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return answer(cuGraphDestroy(graph));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  return answer(cuGraphExecDestroy(instance));
}

// PyTorch's own kernels are machine code.

cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t,
                             cudaStream_t) {
  return refuseKernel();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *, const void *,
                                void **) {
  return refuseKernel();
}

// What nvcc turns <<<...>>> into.
extern "C" cudaError_t __cudaLaunchKernel() { return refuseKernel(); }
