// A module's kernels on a GPU.
#include "runtime/core/Verifier.h"
#include "runtime/cuda/Elementwise.h"

#include <algorithm>
#include <climits>

using namespace shiplap;
using namespace shiplap::runtime;
using namespace shiplap::runtime::cuda;
using format::ArgumentKind;

namespace {

/// All of a TMA descriptor but its address, innermost dimension first.
class TensorMap {
public:
  TensorMap(const BoundLaunch::Argument &argument, const char *command)
      : command(command), address(argument.tensor.address),
        rank(argument.tensor.sizes.size()), empty(!argument.tensor.elements) {
    const Tensor &tensor = argument.tensor;
    constexpr CUtensorMapDataType types[kDTypeCount] = {
        CU_TENSOR_MAP_DATA_TYPE_FLOAT32,  CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
        CU_TENSOR_MAP_DATA_TYPE_UINT8,    CU_TENSOR_MAP_DATA_TYPE_UINT16,
        CU_TENSOR_MAP_DATA_TYPE_INT32,    CU_TENSOR_MAP_DATA_TYPE_INT64,
        CU_TENSOR_MAP_DATA_TYPE_UINT8,    CU_TENSOR_MAP_DATA_TYPE_UINT8};
    type = types[tensor.dtype];
    uint32_t bytes = argument.format->swizzle_bytes();
    swizzle = bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
              : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
              : bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                            : CU_TENSOR_MAP_SWIZZLE_NONE;
    bool legal = address.offset % kAlignment == 0;
    for (uint32_t i = 0; i < rank && !empty; ++i) {
      uint32_t d = rank - 1 - i;
      sizes[i] = tensor.sizes[d];
      box[i] = argument.format->box()->Get(d);
      // The stride of a dimension of size 1 means nothing.
      strides[i] = sizes[i] == 1 ? kAlignment
                                 : tensor.strides[d] * byteWidth(tensor.dtype);
      legal &= i ? strides[i] % kAlignment == 0
                 : sizes[i] == 1 || tensor.strides[d] == 1;
    }
    if (!legal && !empty)
      fail(SHIPLAP_INVALID_ARGUMENT, "'", command,
           "': TMA cannot copy a tensor with strides ",
           spell(tensor.strides.data(), rank), " at byte ", address.offset,
           ": compile for sm_80 instead");
  }

  void encode(CUtensorMap *map, void *const *buffers) const {
    constexpr cuuint32_t steps[] = {1, 1, 1, 1, 1};
    if (!empty)
      check(driver().cuTensorMapEncodeTiled(
                map, type, rank, address.in(buffers), sizes, strides + 1, box,
                steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            "make a tensor map for '", command, "'");
    else
      *map = {};
  }

private:
  static constexpr int64_t kAlignment = 16;
  const char *command;
  Address address;
  uint32_t rank;
  bool empty;
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  cuuint64_t sizes[5] = {}, strides[5] = {};
  cuuint32_t box[5] = {};
};

class Launch final : public Operation {
public:
  Launch(const Gpu &gpu, const BoundLaunch &launch, CUfunction function,
         CUdeviceptr fault)
      : name(launch.command->name()->c_str()), format(*launch.format),
        function(function), grid(launch.grid) {
    int64_t processors = gpu.processors(launch.besideCollective);
    if (format.persistent())
      grid[0] = std::min(grid[0], processors);
    if (grid[0] > INT_MAX || std::max(grid[1], grid[2]) > UINT16_MAX)
      fail(SHIPLAP_INVALID_ARGUMENT, "'", name, "': a grid of ",
           spell(grid.data(), 3), " blocks is beyond a GPU's limits");
    for (const BoundLaunch::Argument &argument : launch.arguments) {
      ArgumentKind kind = argument.format->kind();
      if (kind == ArgumentKind::TensorMap) {
        maps.emplace_back(argument, name);
        continue;
      }
      if (kind == ArgumentKind::Pointer)
        pointers.emplace_back(words.size(), argument.tensor.address);
      words.push_back(kind == ArgumentKind::Fault        ? int64_t(fault)
                      : kind == ArgumentKind::Processors ? processors
                                                         : argument.value);
    }
  }

  void run(const shiplap_run_state &state) const override {
    alignas(CUtensorMap) int64_t block[kMaxArgumentBytes / 8 + 8];
    auto *map = reinterpret_cast<CUtensorMap *>(block);
    for (const TensorMap &tensorMap : maps)
      tensorMap.encode(map++, state.buffers);
    auto *rest = reinterpret_cast<int64_t *>(map);
    std::fill_n(std::ranges::copy(words, rest).out, 8, 0); // with its padding
    for (auto [word, address] : pointers)
      rest[word] = intptr_t(address.in(state.buffers));
    void *parameters[] = {block};
    NvtxRange range(name);
    check(driver().cuLaunchKernel(function, grid[0], grid[1], grid[2],
                                  format.threads(), 1, 1, format.local_bytes(),
                                  CUstream(state.stream), parameters, nullptr),
          "launch '", name, "'");
  }

private:
  const char *name;
  const format::Launch &format;
  CUfunction function;
  std::array<int64_t, 3> grid;
  std::vector<TensorMap> maps;
  std::vector<int64_t> words;
  std::vector<std::pair<size_t, Address>> pointers; // which words they fill
};

class Zero final : public Operation {
public:
  Zero(Address address, size_t bytes) : address(address), bytes(bytes) {}

  void run(const shiplap_run_state &state) const override {
    check(driver().cuMemsetD8Async(onDevice(address.in(state.buffers)), 0,
                                   bytes, CUstream(state.stream)),
          "clear a buffer");
  }

private:
  Address address;
  size_t bytes;
};

class Faulted final : public Operation {
public:
  Faulted(Gpu &gpu, Address flag)
      : reader(FaultReader::of(gpu)), table(gpu.getFaultTable()), flag(flag) {}

  void run(const shiplap_run_state &state) const override {
    reader.read(table, flag.in(state.buffers), CUstream(state.stream));
  }

private:
  const FaultReader &reader;
  CUdeviceptr table;
  Address flag;
};

class GpuProgram final : public Program {
public:
  explicit GpuProgram(Gpu &gpu) : gpu(gpu) {}

  /// Apart from the constructor, so that a failure runs the destructor.
  void load(const format::Module &module) {
    if (module.entries()->size() == 0)
      return;
    code = gpu.loadPtx(module.code()->data());
    for (const flatbuffers::String *entry : *module.entries())
      if (driver().cuModuleGetFunction(&functions.emplace_back(), code,
                                       entry->c_str()))
        fail(SHIPLAP_INVALID_MODULE, "the module's code lacks the kernel '",
             entry->c_str(), "'");

    constexpr uint32_t kSharedWithoutAsking = 48 << 10;
    std::vector<uint32_t> allowed(functions.size(), kSharedWithoutAsking);
    for (const format::Command *command : *module.commands()) {
      faultWords.push_back(0);
      const format::Launch *launch = command->action_as_Launch();
      if (!launch)
        continue;
      for (const format::Argument *argument : *launch->arguments())
        if (argument->kind() == ArgumentKind::Fault && !faultWords.back())
          faultWords.back() = gpu.watch(*command);
      uint32_t bytes = launch->local_bytes();
      if (bytes > uint32_t(gpu.maxSharedBytes))
        fail(SHIPLAP_WRONG_TARGET, "'", command->name()->c_str(), "' needs ",
             bytes, " bytes of shared memory, but GPU ", gpu.ordinal, " has ",
             gpu.maxSharedBytes);
      if (bytes > allowed[launch->entry()])
        check(driver().cuFuncSetAttribute(
                  functions[launch->entry()],
                  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                  int(allowed[launch->entry()] = bytes)),
              "reserve shared memory for '", command->name()->c_str(), "'");
    }
  }

  ~GpuProgram() override {
    if (!code || gpu.isInherited())
      return;
    Device::Scope scope(gpu);
    driver().cuCtxSynchronize(); // Its kernels may still be queued.
    gpu.forget(faultWords);
    driver().cuModuleUnload(code);
  }

  std::unique_ptr<Operation> prepare(const BoundLaunch &launch) const override {
    return std::make_unique<Launch>(gpu, launch,
                                    functions[launch.format->entry()],
                                    faultWords[launch.position]);
  }

  std::unique_ptr<Operation> prepare(const BoundMatmul &matmul) const override {
    Device::Scope scope(gpu);
    return prepareMatmul(gpu, matmul);
  }

  std::unique_ptr<Operation> prepareZero(Address address,
                                         size_t bytes) const override {
    return std::make_unique<Zero>(address, bytes);
  }

  std::unique_ptr<Operation> prepareFaulted(Address flag) const override {
    Device::Scope scope(gpu);
    return std::make_unique<Faulted>(gpu, flag);
  }

  int64_t matmulScratchBytes() const override {
    return cuda::matmulScratchBytes(gpu);
  }

private:
  Gpu &gpu;
  CUmodule code = nullptr;
  std::vector<CUfunction> functions;
  std::vector<CUdeviceptr> faultWords; // for each command, or 0
};

} // namespace

std::unique_ptr<Program> cuda::loadProgram(Gpu &gpu,
                                           const format::Module &module) {
  auto program = std::make_unique<GpuProgram>(gpu);
  program->load(module);
  return program;
}
