#include "runtime/cuda/Gpu.h"
#include "runtime/format/Targets.h"

#include <atomic>
#include <deque>
#include <map>
#include <unistd.h>
#include <utility>

using namespace shiplap;
using namespace shiplap::runtime;
using namespace shiplap::runtime::cuda;

namespace {

class GpuStopwatch final : public Stopwatch {
public:
  explicit GpuStopwatch(void *stream) : stream(stream) {}

  void mark(int64_t &time, void *on) override {
    events.emplace_back(CU_EVENT_DEFAULT).record(on);
    times.push_back(&time);
  }

  /// Ties the GPU's clock to the host's at the end, so the run is not held up.
  void finish() override {
    Event end(CU_EVENT_DEFAULT);
    end.record(stream);
    check(driver().cuEventSynchronize(end.handle), "finish the timed run");
    int64_t ended = now();
    for (size_t i = 0; i < events.size(); ++i) {
      float milliseconds;
      check(driver().cuEventSynchronize(events[i].handle),
            "finish the timed run");
      check(driver().cuEventElapsedTime(&milliseconds, events[i].handle,
                                        end.handle),
            "read an event's time");
      *times[i] = ended - int64_t(milliseconds * 1e6);
    }
  }

private:
  void *stream;
  std::deque<Event> events;
  std::vector<int64_t *> times;
};

} // namespace

Gpu &Gpu::get(int32_t ordinal) {
  static std::mutex mutex;
  // Never freed: modules may be released after static objects have been.
  static auto &gpus = *new std::map<int32_t, Gpu *>;
  std::lock_guard lock(mutex);
  if (!gpus.contains(ordinal))
    gpus.emplace(ordinal, new Gpu(ordinal));
  return *gpus[ordinal];
}

Gpu::Gpu(int ordinal) : ordinal(ordinal), process(getpid()) {
  CUdevice device;
  context = retainContext(ordinal, device);
  auto read = [&](CUdevice_attribute attribute) {
    int value;
    check(driver().cuDeviceGetAttribute(&value, attribute, device),
          "query GPU ", ordinal);
    return value;
  };
  capability = 10 * read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
               read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  processorCount = read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  collectiveProcessors = std::min(16, (processorCount + 3) / 4);
  maxSharedBytes = read(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
}

bool Gpu::isInherited() const { return process != getpid(); }

// Neither checks: a context that cannot be made current fails the next call.
void Gpu::enter() { driver().cuCtxPushCurrent(context); }

void Gpu::leave() {
  CUcontext popped;
  driver().cuCtxPopCurrent(&popped);
}

const char *Gpu::bestTarget() const {
  const GpuTarget *best = findGpuTarget(capability, maxSharedBytes >> 10);
  if (!best)
    fail(SHIPLAP_WRONG_TARGET, "GPU ", ordinal, " is sm_", capability,
         ", but Shiplap needs sm_80 or later");
  return best->name;
}

std::unique_ptr<Program> Gpu::load(const format::Module &module) {
  std::string_view best = bestTarget(), target = module.target()->string_view();
  if (const GpuTarget *made = findGpuTarget(target);
      !made || !made->runsOn(capability))
    fail(SHIPLAP_WRONG_TARGET, "the module was compiled for the target ",
         target, ", but GPU ", ordinal, " is sm_", capability,
         ": compile it for ", best);
  Scope scope(*this);
  return loadProgram(*this, module);
}

CUmodule Gpu::loadPtx(const void *text) const {
  char log[2048] = "";
  CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER,
                            CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void *values[] = {log, reinterpret_cast<void *>(sizeof log - 1)};
  CUmodule module;
  CUresult result =
      driver().cuModuleLoadDataEx(&module, text, 2, options, values);
  if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
    fail(SHIPLAP_UNAVAILABLE,
         "the CUDA driver is too old for the module's code: ", log);
  if (result == CUDA_ERROR_INVALID_PTX || result == CUDA_ERROR_INVALID_IMAGE)
    fail(SHIPLAP_INVALID_MODULE,
         "the CUDA driver refuses the module's code: ", log);
  check(result, "load the module's code");
  return module;
}

std::unique_ptr<Stopwatch> Gpu::startStopwatch(void *stream) {
  return std::make_unique<GpuStopwatch>(stream);
}

void Gpu::post(const Error &error) {
  std::lock_guard lock(mutex);
  if (!pending)
    pending = error;
}

void Gpu::withdraw(const Error &error) {
  std::lock_guard lock(mutex);
  if (pending && std::string_view(pending->what()) == error.what())
    pending.reset();
}

CUdeviceptr Gpu::watch(const format::Command &command) {
  std::lock_guard lock(mutex);
  return faults.take(command);
}

void Gpu::forget(std::span<const CUdeviceptr> words) {
  std::lock_guard lock(mutex);
  faults.giveBack(words, pending);
}

CUdeviceptr Gpu::getFaultTable() {
  std::lock_guard lock(mutex);
  return faults.getTable();
}

void Gpu::clearReportedFaults(void *stream) {
  if (!faults.hasReported || isInherited())
    return;
  Scope scope(*this);
  CUstreamCaptureStatus status;
  check(driver().cuStreamIsCapturing(CUstream(stream), &status),
        "query a stream");
  if (status != CU_STREAM_CAPTURE_STATUS_NONE)
    return; // Nothing runs yet, and the host may not wait.
  // The run that faulted may not have read its own fault yet.
  check(driver().cuStreamSynchronize(CUstream(stream)),
        "finish the work on GPU ", ordinal);
  std::lock_guard lock(mutex);
  faults.clearReported();
}

void Gpu::reportErrors() {
  if (isInherited())
    fail(SHIPLAP_UNAVAILABLE, "GPU ", ordinal,
         " was opened before this process was forked");
  std::lock_guard lock(mutex);
  faults.findNew(pending);
  if (pending)
    throw *std::exchange(pending, std::nullopt);
}

void Gpu::synchronize(void *stream) {
  CUresult result = driver().cuStreamSynchronize(CUstream(stream));
  reportErrors(); // Ours say more than the driver's.
  check(result, "finish the work on GPU ", ordinal);
}

void Gpu::read(void *to, const void *from, size_t bytes, void *stream) {
  Scope scope(*this);
  // Kernels' faults wait, since the other ranks expect this one's collectives.
  check(driver().cuStreamSynchronize(CUstream(stream)),
        "finish the work on GPU ", ordinal);
  check(driver().cuMemcpyDtoH(to, CUdeviceptr(from), bytes), "read from GPU ",
        ordinal);
}
