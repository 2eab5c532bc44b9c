// The words in which a GPU's kernels store faults, one for each command. They
// lie in host memory, so that reading them never waits for the GPU.
#ifndef SHIPLAP_RUNTIME_CUDA_FAULTWORDS_H
#define SHIPLAP_RUNTIME_CUDA_FAULTWORDS_H

#include "runtime/core/Device.h"
#include "runtime/cuda/Driver.h"

#include <atomic>
#include <span>

namespace shiplap::runtime::cuda {

/// Its owner holds a lock around each call.
class FaultWords {
public:
  /// It is never moved or freed, so a kernel that has been captured in a graph
  /// also finds the words of the modules that are loaded later.
  struct Table {
    /// How many of the words have ever been taken.
    uint32_t count;
    abi::Fault words[(1 << 20) - 1];
  };
  CUdeviceptr getTable();

  CUdeviceptr take(const format::Command &command);
  /// No kernel may be queued. `error` is as below.
  void giveBack(std::span<const CUdeviceptr> addresses,
                std::optional<Error> &error);

  /// Sets an empty `error` to a fault that has not been reported. All count as
  /// reported afterwards, but kernels see them until they are cleared.
  void findNew(std::optional<Error> &error);
  void clearReported();
  /// It may be read without the lock.
  std::atomic<bool> hasReported = false;

private:
  struct Word {
    abi::Fault *host;
    CUdeviceptr device;
    const format::Command *command = nullptr;
  };
  void report(const Word &word, std::optional<Error> &error);

  Table *table = nullptr;
  CUdeviceptr tableOnDevice = 0;
  /// In the order of the commands, so that a module's first fault is reported.
  std::vector<Word> taken;
  std::vector<Word> free;
};

} // namespace shiplap::runtime::cuda

#endif // SHIPLAP_RUNTIME_CUDA_FAULTWORDS_H
