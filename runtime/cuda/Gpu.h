// The CUDA device and its communicator.
#ifndef SHIPLAP_RUNTIME_CUDA_GPU_H
#define SHIPLAP_RUNTIME_CUDA_GPU_H

#include "runtime/core/Communicator.h"
#include "runtime/cuda/Driver.h"
#include "runtime/cuda/FaultWords.h"

#include <atomic>
#include <mutex>
#include <nvtx3/nvToolsExt.h>

namespace shiplap::runtime::cuda {

class Gpu final : public Device {
public:
  static Gpu &get(int32_t ordinal);

  const char *bestTarget() const override;
  std::unique_ptr<Program> load(const format::Module &module) override;
  std::unique_ptr<Stopwatch> startStopwatch(void *stream) override;
  void reportErrors() override;
  void clearReportedFaults(void *stream) override;
  void synchronize(void *stream) override;
  void read(void *to, const void *from, size_t bytes, void *stream) override;

  /// Leaves an error for the next reportErrors, unless one is already there.
  void post(const Error &error);
  /// Takes that error back, if it is still there.
  void withdraw(const Error &error);

  /// A collective's blocks each take a whole SM, and this many at most.
  std::atomic<int> collectiveProcessors = 0;
  /// How many SMs a command should occupy.
  int processors(bool besideCollective) const {
    return std::max(1,
                    processorCount -
                        (besideCollective ? collectiveProcessors.load() : 0));
  }

  /// True in a forked child, which has neither the context nor pinned memory.
  bool isInherited() const;

  /// Compiles PTX, which ends in a NUL. Call it within a Scope.
  CUmodule loadPtx(const void *text) const;

  /// Gives the address of a word in which that command's kernel stores a fault.
  /// Call these within a Scope.
  CUdeviceptr watch(const format::Command &command);
  /// Takes words back, and keeps a fault that has not been reported yet.
  void forget(std::span<const CUdeviceptr> words);
  /// The address of the FaultWords::Table.
  CUdeviceptr getFaultTable();

  const int ordinal;
  int capability; // 80 for sm_80
  int maxSharedBytes;

private:
  explicit Gpu(int ordinal);
  void enter() override;
  void leave() override;

  CUcontext context;
  int process;
  int processorCount;
  std::mutex mutex;
  std::optional<Error> pending;
  FaultWords faults;
};

class Event {
public:
  explicit Event(unsigned flags = CU_EVENT_DISABLE_TIMING) {
    check(driver().cuEventCreate(&handle, flags), "create an event");
  }
  Event(const Event &) = delete;
  ~Event() { driver().cuEventDestroy(handle); }

  void record(void *stream) const {
    check(driver().cuEventRecord(handle, CUstream(stream)), "record an event");
  }
  /// Later work on the stream waits for what was recorded.
  void holdBack(void *stream) const {
    check(driver().cuStreamWaitEvent(CUstream(stream), handle, 0),
          "order two streams");
  }

  CUevent handle;
};

/// Names what is queued during its life, for Nsight.
struct NvtxRange {
  explicit NvtxRange(const char *name) { nvtxRangePushA(name); }
  NvtxRange(const NvtxRange &) = delete;
  ~NvtxRange() { nvtxRangePop(); }
};

std::unique_ptr<Program> loadProgram(Gpu &gpu, const format::Module &module);

std::unique_ptr<Operation> prepareMatmul(Gpu &gpu, const BoundMatmul &matmul);
int64_t matmulScratchBytes(const Gpu &gpu);

std::unique_ptr<Communicator>
createNccl(Gpu &gpu, const shiplap_communicator_options &options,
           const void *config);

} // namespace shiplap::runtime::cuda

#endif // SHIPLAP_RUNTIME_CUDA_GPU_H
