#include "runtime/cpu/Cpu.h"
#include "runtime/core/Error.h"
#include "runtime/core/Verifier.h"
#include "runtime/cpu/Features.h"
#include "runtime/cpu/Threads.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

using namespace shiplap;
using namespace shiplap::runtime;
using namespace shiplap::runtime::cpu;
using format::ArgumentKind;

namespace {

class Launch final : public Operation {
public:
  Launch(const BoundLaunch &launch, abi::CpuKernel *kernel)
      : command(*launch.command), kernel(kernel), tasks(launch.grid[0]),
        scratchBytes(launch.format->local_bytes()) {
    // Less work than this ends before a large team of threads has woken.
    constexpr int64_t kFewTasks = 8, kFewElements = 1 << 16;
    int64_t elements = 0;
    for (const BoundLaunch::Argument &argument : launch.arguments) {
      arguments.push_back(
          {argument.format->kind(), argument.tensor.address, argument.value});
      elements += std::min(argument.tensor.elements, kFewElements);
    }
    isSmall = tasks <= kFewTasks && elements < kFewElements;
  }

  void run(const shiplap_run_state &state) const override {
    int threads = isSmall ? 1 : threadCount(state.threads);
    abi::Fault fault = abi::Fault::None;
    int64_t block[kMaxArgumentBytes / 8], *slot = block;
    for (const auto &[kind, address, value] : arguments)
      *slot++ = kind == ArgumentKind::Pointer
                    ? intptr_t(address.in(state.buffers))
                : kind == ArgumentKind::Integer ? value
                : kind == ArgumentKind::Fault   ? intptr_t(&fault)
                                                : threads;
    parallelFor(threads, tasks, [&](int64_t begin, int64_t end) {
      kernel(block, begin, end, threadScratch(scratchBytes));
    });
    if (fault != abi::Fault::None)
      throw describeFault(fault, command);
  }

private:
  struct Argument {
    ArgumentKind kind;
    Address address;
    int64_t value;
  };
  const format::Command &command;
  abi::CpuKernel *kernel;
  int64_t tasks;
  size_t scratchBytes;
  bool isSmall;
  std::vector<Argument> arguments;
};

class Zero final : public Operation {
public:
  Zero(Address address, size_t bytes) : address(address), bytes(bytes) {}

  void run(const shiplap_run_state &state) const override {
    constexpr size_t kTask = 256 << 10;
    char *memory = address.in(state.buffers);
    parallelFor(threadCount(state.threads), (bytes + kTask - 1) / kTask,
                [&](size_t begin, size_t end) {
                  std::memset(memory + begin * kTask, 0,
                              std::min(end * kTask, bytes) - begin * kTask);
                });
  }

private:
  Address address;
  size_t bytes;
};

/// The loader takes a path that it has seen for the object that it loaded then,
/// and descriptors get reused. So a serial number is spelt into the path.
std::string uniquePath(int descriptor) {
  static std::atomic<uint64_t> serial;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++serial; bits; bits >>= 1)
    path += bits & 1 ? "./" : "/";
  return path + std::to_string(descriptor);
}

void *loadSharedObject(const flatbuffers::Vector<uint8_t> &code) {
  int file = memfd_create("shiplap-kernels", MFD_CLOEXEC);
  size_t done = 0;
  while (file >= 0 && done < code.size()) {
    ssize_t written = write(file, code.data() + done, code.size() - done);
    if (written < 0 && errno != EINTR)
      break;
    done += std::max<ssize_t>(written, 0);
  }
  int reason = errno;
  void *handle = nullptr;
  if (done == code.size())
    handle = dlopen(uniquePath(file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (file >= 0)
    close(file);
  if (done < code.size())
    fail(SHIPLAP_DEVICE_ERROR,
         "cannot put the module's code in memory: ", std::strerror(reason));
  if (!handle)
    fail(SHIPLAP_INVALID_MODULE, "cannot load the module's code: ", dlerror());
  return handle;
}

class CpuProgram final : public Program {
public:
  explicit CpuProgram(const format::Module &module) {
    if (module.cpu_features())
      for (const flatbuffers::String *feature : *module.cpu_features())
        if (!hasFeature(feature->string_view()))
          fail(SHIPLAP_WRONG_TARGET, "the module needs the instruction set '",
               feature->c_str(),
               "', which this CPU lacks: compile it for the target cpu here");
    if (module.entries()->size() == 0)
      return;
    object.reset(loadSharedObject(*module.code()));
    for (const flatbuffers::String *entry : *module.entries()) {
      void *kernel = dlsym(object.get(), entry->c_str());
      if (!kernel)
        fail(SHIPLAP_INVALID_MODULE, "the module's code lacks the kernel '",
             entry->c_str(), "'");
      kernels.push_back(reinterpret_cast<abi::CpuKernel *>(kernel));
    }
  }

  std::unique_ptr<Operation> prepare(const BoundLaunch &launch) const override {
    return std::make_unique<Launch>(launch, kernels[launch.format->entry()]);
  }

  std::unique_ptr<Operation> prepare(const BoundMatmul &matmul) const override {
    return matmul.groups ? prepareGroupedMatmul(matmul, *matmul.groups)
                         : prepareMatmul(matmul);
  }

  std::unique_ptr<Operation> prepareZero(Address address,
                                         size_t bytes) const override {
    return std::make_unique<Zero>(address, bytes);
  }

private:
  struct Close {
    void operator()(void *handle) const { dlclose(handle); }
  };
  std::unique_ptr<void, Close> object;
  std::vector<abi::CpuKernel *> kernels;
};

class HostStopwatch final : public Stopwatch {
  void mark(int64_t &time, void *stream) override { time = now(); }
};

class Cpu final : public Device {
  const char *bestTarget() const override {
    if (!std::ranges::all_of(std::array{"avx2", "fma", "f16c", "bmi2"},
                             hasFeature))
      fail(SHIPLAP_WRONG_TARGET,
           "the CPU target needs AVX2, which this machine lacks");
    return std::ranges::all_of(
               std::array{"avx512f", "avx512vl", "avx512bw", "avx512dq"},
               hasFeature)
               ? "cpu-avx512"
               : "cpu-avx2";
  }

  std::unique_ptr<Program> load(const format::Module &module) override {
    return std::make_unique<CpuProgram>(module);
  }

  std::unique_ptr<Stopwatch> startStopwatch(void *stream) override {
    return std::make_unique<HostStopwatch>();
  }
};

} // namespace

Device &cpu::device() {
  static Cpu instance;
  return instance;
}
