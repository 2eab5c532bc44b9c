// The CUDA driver's modules, launches and tensor maps.
#include "test/emulator/machine/Machine.h"
#include "test/emulator/machine/TensorMap.h"
#include "test/emulator/standins/Driver.h"

#include <cstring>
#include <filesystem>
#include <fstream>
#include <unistd.h>

using namespace shiplap::emulator;

/// More shared memory than this needs an opt-in.
constexpr uint32_t kDefaultSharedBytes = 48 * 1024;

struct CUfunc_st {
  std::shared_ptr<const Program> program;
  const Kernel *kernel;
  uint32_t maxDynamicSharedBytes;
  CUcontext context = Device::currentContext();
};

struct CUmod_st {
  std::shared_ptr<const Program> program;
  std::map<std::string, CUfunc_st> functions;
};

namespace {

auto &modules = *new std::map<CUmodule, std::unique_ptr<CUmod_st>>;

/// Each launch has an order of its own, which the seed makes repeatable.
uint64_t nextOrder(uint64_t seed) {
  static uint64_t next = 0;
  if (next >> 32 != uint32_t(seed))
    next = seed << 32;
  return next++;
}

CUmod_st &findModule(CUmodule module) {
  check(modules.contains(module), CUDA_ERROR_INVALID_HANDLE,
        "the handle is not that of a loaded module");
  return *module;
}

CUfunc_st &findFunction(CUfunction function) {
  for (auto &[handle, module] : modules)
    for (auto &[name, candidate] : module->functions)
      if (&candidate == function)
        return candidate;
  throw Refusal{CUDA_ERROR_INVALID_HANDLE,
                "the handle is not that of a loaded function"};
}

/// The emulator does not check types or resources as the real driver's compiler
/// does. If the environment names ptxas, that has to accept the module too.
void assemble(const Program &program) {
  const char *ptxas = std::getenv("SHIPLAP_EMULATOR_PTXAS");
  if (!ptxas || !*ptxas)
    return;
  auto path = std::filesystem::temp_directory_path() /
              join("shiplap-", getpid(), ".ptx");
  std::ofstream(path) << program.source;
  std::string command =
      join("\"$SHIPLAP_EMULATOR_PTXAS\" -o /dev/null -arch=sm_",
           settings::architecture(), program.architectureSpecific ? "a " : " ",
           path, " 2>&1");
  std::string log;
  FILE *output = popen(command.c_str(), "r");
  for (char line[256]; output && std::fgets(line, sizeof line, output);)
    log += line;
  bool accepted = output && pclose(output) == 0;
  std::filesystem::remove(path);
  check(accepted, CUDA_ERROR_INVALID_PTX, log);
}

std::shared_ptr<const Program> load(const char *ptx) {
  std::shared_ptr<const Program> program;
  try {
    program = std::make_shared<Program>(ptx);
  } catch (const Fault &fault) {
    throw Refusal{CUDA_ERROR_INVALID_PTX, fault.what()};
  }
  check(program->version <= 90, CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
        "driver 580 takes PTX up to version 9.0");
  check(program->architectureSpecific
            ? program->architecture == settings::architecture()
            : program->architecture <= settings::architecture(),
        CUDA_ERROR_NO_BINARY_FOR_GPU, "code for sm_", program->architecture,
        " does not run on sm_", settings::architecture());
  for (const auto &[name, kernel] : program->kernels) {
    check(kernel.staticSharedBytes <= kDefaultSharedBytes,
          CUDA_ERROR_INVALID_PTX, name,
          " has over 48 KiB of static shared memory");
    check(kernel.parameterBytes <= (program->version >= 81 ? 32764 : 4096),
          CUDA_ERROR_INVALID_PTX, name, " has too many bytes of parameters");
  }
  assemble(*program);
  return program;
}

void checkLimits(const CUfunc_st &function, Dim3 blocks, Dim3 threads,
                 uint32_t sharedBytes) {
  const Kernel &kernel = *function.kernel;
  std::string launch = "cannot launch " + kernel.name + ": ";
  constexpr Dim3 kMaxBlocks{0x7fffffff, 65535, 65535},
      kMaxThreads{1024, 1024, 64};
  for (unsigned axis = 0; axis < 3; ++axis) {
    checkValue(blocks[axis] >= 1 && blocks[axis] <= kMaxBlocks[axis], launch,
               "the grid has ", blocks[axis], " blocks along ", "xyz"[axis]);
    checkValue(threads[axis] >= 1 && threads[axis] <= kMaxThreads[axis], launch,
               "a block has ", threads[axis], " threads along ", "xyz"[axis]);
  }
  uint32_t size = threads[0] * threads[1] * threads[2];
  uint32_t most = kernel.maxThreads ? std::min(kernel.maxThreads, 1024u) : 1024;
  checkValue(size <= most, launch, size, " threads are more than ", most);
  checkValue(!kernel.requiredThreads[0] || threads == kernel.requiredThreads,
             launch, "the block's shape is not that of .reqntid");
  check(size * kernel.maxRegisters <= 65536, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
        launch, "a block needs more than 65536 registers");
  checkValue(sharedBytes <= function.maxDynamicSharedBytes, launch, sharedBytes,
             " bytes of shared memory need an opt-in; the limit is ",
             function.maxDynamicSharedBytes);
}

Type elementType(CUtensorMapDataType type) {
  static const std::map<CUtensorMapDataType, Type> types = {
      {CU_TENSOR_MAP_DATA_TYPE_UINT8, {Type::Unsigned, 8}},
      {CU_TENSOR_MAP_DATA_TYPE_UINT16, {Type::Unsigned, 16}},
      {CU_TENSOR_MAP_DATA_TYPE_UINT32, {Type::Unsigned, 32}},
      {CU_TENSOR_MAP_DATA_TYPE_INT32, {Type::Signed, 32}},
      {CU_TENSOR_MAP_DATA_TYPE_UINT64, {Type::Unsigned, 64}},
      {CU_TENSOR_MAP_DATA_TYPE_INT64, {Type::Signed, 64}},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, kF16},
      {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, kBF16},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, kF32},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT64, kF64}};
  checkValue(types.contains(type), "data type ", type, " is not emulated");
  return types.at(type);
}

/// Appends one line of JSON for a launch, if the environment asks for that.
void logCounters(const std::string &kernel, const Counters &counters) {
  if (const char *path = std::getenv("SHIPLAP_EMULATOR_COUNTERS"))
    std::ofstream(path, std::ios::app) << counters.toJson(kernel) + "\n";
}

} // namespace

CUresult cuModuleLoadDataEx(CUmodule *handle, const void *image,
                            unsigned optionCount, CUjit_option *options,
                            void **values) {
  CUresult result = call(Needs::Context, [&](Device &device) {
    auto module = std::make_unique<CUmod_st>();
    module->program = load(static_cast<const char *>(image));
    for (const auto &[name, kernel] : module->program->kernels)
      module->functions[name] = {module->program, &kernel,
                                 kDefaultSharedBytes -
                                     kernel.staticSharedBytes};
    *handle = module.get();
    modules[*handle] = std::move(module);
  });
  std::map<CUjit_option, void *> given;
  for (unsigned i = 0; i < optionCount; ++i)
    given[options[i]] = values[i];
  if (void *log = given[CU_JIT_ERROR_LOG_BUFFER]; log && result) {
    const char *reason = nullptr;
    cuGetErrorString(result, &reason);
    std::snprintf(
        static_cast<char *>(log),
        reinterpret_cast<size_t>(given[CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]),
        "%s", reason);
  }
  return result;
}

CUresult cuModuleUnload(CUmodule module) {
  return call(Needs::Nothing, [&](Device &) {
    check(Device::currentContext(), CUDA_ERROR_INVALID_CONTEXT,
          "no context is current on this thread");
    findModule(module);
    modules.erase(module);
  });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module,
                             const char *name) {
  return call(Needs::Init, [&](Device &) {
    check(findModule(module).functions.contains(name), CUDA_ERROR_NOT_FOUND,
          "the module has no entry named ", name);
    *function = &module->functions[name];
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute,
                            int value) {
  return call(Needs::Init, [&](Device &device) {
    CUfunc_st &function = findFunction(handle);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT)
      return;
    checkValue(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
               "attribute ", attribute, " is not emulated");
    uint32_t most =
        settings::maxSharedBytes() - function.kernel->staticSharedBytes;
    checkValue(uint32_t(value) <= most, function.kernel->name, " asks for ",
               value, " bytes of shared memory; the device allows ", most);
    function.maxDynamicSharedBytes = value;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned gridX, unsigned gridY,
                        unsigned gridZ, unsigned blockX, unsigned blockY,
                        unsigned blockZ, unsigned sharedBytes, CUstream stream,
                        void **arguments, void **extra) {
  return call(Needs::Context, [&](Device &device) {
    CUfunc_st function = findFunction(handle);
    check(function.context == Device::currentContext(),
          CUDA_ERROR_INVALID_HANDLE,
          "the function was loaded in another context");
    const Kernel &kernel = *function.kernel;
    Dim3 blocks{gridX, gridY, gridZ}, threads{blockX, blockY, blockZ};
    checkLimits(function, blocks, threads, sharedBytes);
    checkValue(!extra && (arguments || kernel.parameters.empty()),
               "the arguments must come in kernelParams");
    std::vector<uint8_t> parameters(kernel.parameterBytes, kPoisonByte);
    for (Parameter parameter : kernel.parameters)
      std::memcpy(&parameters[parameter.offset], *arguments++, parameter.bytes);

    uint64_t seed = nextOrder(settings::seed());
    Stream &own = device.findOwnStream(stream);
    GlobalMemory memory = device.memory.snapshot(own.context->ordinal);
    for (std::span<uint8_t> data : function.program->variables)
      memory.add(std::make_shared<Region>(
          Region{ByteRange::of(data.data(), data.size())}));
    auto run = [=, memory = std::move(memory)](Footprint &used) mutable {
      Counters counters;
      Grid grid{*function.kernel, blocks,     threads,
                sharedBytes,      parameters, settings::processors(),
                counters,         memory};
      std::mt19937_64 random(seed);
      grid.run(random);
      logCounters(function.kernel->name, counters);
      used = std::move(memory.footprint);
      return true;
    };
    device.enqueue(own, {"the kernel " + kernel.name, {}, std::move(run)});
  });
}

CUresult cuTensorMapEncodeTiled(
    CUtensorMap *result, CUtensorMapDataType type, cuuint32_t rank, void *base,
    const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
    const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
    CUtensorMapFloatOOBfill fill) {
  return call(Needs::Context, [&](Device &device) {
    check(settings::architecture() >= 90, CUDA_ERROR_NOT_SUPPORTED,
          "tensor maps need sm_90");
    TensorMap map{};
    map.element = elementType(type);
    map.rank = rank;
    map.base = reinterpret_cast<uint64_t>(base);
    map.swizzleBytes = swizzle ? 16 << swizzle : 0;
    map.fillsWithNan = fill;
    checkValue(reinterpret_cast<uint64_t>(result) % 64 == 0,
               "a tensor map must be aligned to 64 bytes");
    checkValue(rank >= 1 && rank <= TensorMap::kMaxRank,
               "a tensor map cannot have rank ", rank);
    checkValue(base && map.base % 16 == 0,
               "a tensor map's base must be a multiple of 16 bytes");
    checkValue(!interleave && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B,
               "this interleave or swizzle is not emulated");
    checkValue(!fill || map.element.isFloat(), "only floats can fill with NaN");
    uint64_t boxBytes = map.element.bytes();
    for (unsigned axis = 0; axis < rank; ++axis) {
      map.sizes[axis] = sizes[axis];
      map.strides[axis] = axis ? strides[axis - 1] : 0;
      map.box[axis] = box[axis];
      boxBytes *= box[axis];
      checkValue(sizes[axis] >= 1 && sizes[axis] <= uint64_t(1) << 32,
                 "a tensor map cannot have a size of ", sizes[axis]);
      checkValue(map.strides[axis] % 16 == 0 && map.strides[axis] >> 40 == 0,
                 "a tensor map cannot have a stride of ", map.strides[axis],
                 " bytes");
      checkValue(box[axis] >= 1 && box[axis] <= 256,
                 "a tensor map cannot have a box size of ", box[axis]);
      checkValue(steps[axis] == 1, "element strides are not emulated");
    }
    unsigned rowBytes = box[0] * map.element.bytes();
    checkValue(rowBytes % 16 == 0 && (!swizzle || rowBytes <= map.swizzleBytes),
               "a box's rows of ", rowBytes,
               " bytes must be a multiple of 16 that fits the swizzle");
    checkValue(boxBytes <= settings::maxSharedBytes(),
               "the box is larger than shared memory");
    *result = {};
    std::memcpy(result, &map, sizeof map);
  });
}
