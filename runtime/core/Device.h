// What the executor needs from a CPU or a GPU.
#ifndef SHIPLAP_RUNTIME_CORE_DEVICE_H
#define SHIPLAP_RUNTIME_CORE_DEVICE_H

#include "runtime/core/Error.h"
#include "runtime/core/Tensor.h"
#include "runtime/format/KernelAbi.h"
#include "runtime/format/module_generated.h"

#include <array>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

namespace shiplap::runtime {

/// A launch whose expressions have been evaluated. Its grid is not empty.
struct BoundLaunch {
  struct Argument {
    const format::Argument *format;
    Tensor tensor;     // Pointer and TensorMap
    int64_t value = 0; // Integer
  };
  uint32_t position; // among the commands
  const format::Command *command;
  const format::Launch *format;
  std::array<int64_t, 3> grid;
  std::vector<Argument> arguments;
  bool besideCollective = false;
};

/// One operand of a product, as BLAS libraries want it described.
struct Matrix {
  Address address;
  bool columnMajor;
  int64_t leading; // the stride that is not 1; spans at least a row or column
  int64_t batchStride;
};

/// result[m, n] = alpha lhs[m, k] x rhs[k, n] + beta result, or else the plain
/// product + bias[n]. The result is row-major and not empty, but k may be 0.
struct BoundMatmul {
  shiplap_dtype dtype, resultDtype; // They differ only if the second is F32.
  int64_t batch, m, n, k;
  Matrix lhs, rhs, result;
  std::optional<Address> bias;
  Address scratch; // Program::matmulScratchBytes of it
  bool allowTf32, besideCollective;
  const char *name;
  double alpha = 1, beta = 0; // If beta is 0, the result is not read.
  format::Epilogue epilogue = format::Epilogue::None;
  Address extra;
  /// On a CPU: `batch` counts groups of the rows, or of the depth.
  struct Groups {
    Address ends;
    bool ofDepth;
    const format::Command *command;
  };
  std::optional<Groups> groups;

  /// Of one of its own three matrices.
  shiplap_dtype dtypeOf(const Matrix &matrix) const {
    return &matrix == &result ? resultDtype : dtype;
  }
};

/// A command that is ready to run, on any memory and from any thread.
class Operation {
public:
  virtual ~Operation() = default;
  virtual void run(const shiplap_run_state &state) const = 0;
  /// Of a matmul: whether it does the epilogue that it was asked for.
  virtual bool hasEpilogue() const { return false; }
};

/// A module's code on a device. It outlives its operations.
class Program {
public:
  virtual ~Program() = default;
  virtual std::unique_ptr<Operation> prepare(const BoundLaunch &) const = 0;
  virtual std::unique_ptr<Operation> prepare(const BoundMatmul &) const = 0;
  virtual std::unique_ptr<Operation> prepareZero(Address address,
                                                 size_t bytes) const = 0;
  /// The Faulted command. Where a fault stops the run, the flag is always 0.
  virtual std::unique_ptr<Operation> prepareFaulted(Address flag) const {
    return prepareZero(flag, sizeof(int32_t));
  }
  virtual int64_t matmulScratchBytes() const { return 0; }
};

/// Notes when a stream reaches given points.
class Stopwatch {
public:
  virtual ~Stopwatch() = default;
  /// `time` is filled in by the end of finish().
  virtual void mark(int64_t &time, void *stream) = 0;
  virtual void finish() {}
};

/// Lives as long as the process.
class Device {
public:
  /// Takes SHIPLAP_DEVICE_CPU or a CUDA ordinal.
  static Device &get(int32_t number);

  virtual const char *bestTarget() const = 0;
  /// `module` is verified, and outlives the program.
  virtual std::unique_ptr<Program> load(const format::Module &module) = 0;
  virtual std::unique_ptr<Stopwatch> startStopwatch(void *stream) = 0;
  /// Fails with what has gone wrong in queued work since the last call.
  virtual void reportErrors() {}
  /// Hides the faults that have been reported from the Faulted commands that
  /// are queued next. If there are any, it first waits for the stream.
  virtual void clearReportedFaults(void *stream) {}
  /// Waits for the stream, then reports errors.
  virtual void synchronize(void *stream) {}
  /// Copies the device's memory to the host's, after the work on the stream.
  virtual void read(void *to, const void *from, size_t bytes, void *stream) {
    std::memcpy(to, from, bytes);
  }

  /// Makes the device this thread's current one, as running on it requires.
  class Scope {
  public:
    explicit Scope(Device &device) : device(device) { device.enter(); }
    Scope(const Scope &) = delete;
    ~Scope() { device.leave(); }

  private:
    Device &device;
  };

protected:
  ~Device() = default;
  virtual void enter() {}
  virtual void leave() {}
};

/// Nanoseconds of CLOCK_MONOTONIC.
int64_t now();

Error describeFault(abi::Fault fault, const format::Command &command);

} // namespace shiplap::runtime

#endif // SHIPLAP_RUNTIME_CORE_DEVICE_H
