// Runs PyTorch's ops on CUDA tensors with their CPU kernels, on the same
// memory. Each is an operation of the current stream. This lies below autograd
// and all tracing, which therefore see a real GPU.
#include "test/emulator/standins/Device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

using namespace shiplap::emulator;
using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

namespace {

/// No autograd, autocast or Python mode sees the ops within its life.
struct BelowDispatcher {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView |
          c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard unprofiled;
};

template <typename Function>
IValue mapTensors(const IValue &value, const Function &function) {
  if (value.isTensor() && value.toTensor().defined())
    return function(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList())
    return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i)
    list.set(i, mapTensors(list.get(i), function));
  return list;
}

size_t spanOf(const Tensor &tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                          tensor.itemsize());
}

/// The bytes between a tensor's rows may be another stream's.
void addElements(std::vector<Use> &uses, const Tensor &tensor, bool isWrite) {
  if (!tensor.numel())
    return;
  std::multimap<int64_t, int64_t> sizes; // by stride, in bytes
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    if (tensor.size(dim) > 1 && tensor.stride(dim))
      sizes.emplace(tensor.stride(dim) * tensor.itemsize(), tensor.size(dim));
  int64_t run = tensor.itemsize();
  std::vector<const char *> starts = {
      static_cast<const char *>(tensor.const_data_ptr())};
  for (auto [stride, size] : sizes) {
    if (stride <= run) {
      run += (size - 1) * stride;
      continue;
    }
    for (size_t count = starts.size(), i = 0; i < count * (size - 1); ++i)
      starts.push_back(starts[i] + stride);
  }
  for (const char *start : starts)
    uses.push_back({ByteRange::of(start, run), isWrite});
}

bool isNamed(const OperatorHandle &op,
             std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, op.schema().name());
}

/// Replaces the arguments by the results.
void runCpuKernel(const OperatorHandle &op, Stack &stack) {
  BelowDispatcher below;
  bool isFunctional = op.schema().overload_name().empty();
  // Only a GPU's softmax changes the dtype.
  if (isFunctional && isNamed(op, {"aten::_softmax", "aten::_log_softmax"}) &&
      stack[2].toBool()) {
    stack[0] = stack[0].toTensor().to(at::kFloat);
    stack[2] = false;
  }
  std::optional<at::ScalarType> narrow;
  if (isFunctional && isNamed(op, {"aten::_softmax_backward_data",
                                   "aten::_log_softmax_backward_data"})) {
    narrow = stack[3].toScalarType();
    stack[3] = stack[0].toTensor().scalar_type();
  }
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
  if (narrow)
    stack[0] = stack[0].toTensor().to(*narrow);
}

void copyMemory(void *to, const Tensor &from) {
  if (from.numel())
    std::memmove(to, from.const_data_ptr(), spanOf(from));
}

/// In a graph, the seed and the offset lie on the device.
void reseed(std::optional<at::Generator> generator,
            const at::PhiloxCudaState &draw) {
  if (!generator)
    return;
  uint64_t seed = draw.captured_ ? *draw.seed_.ptr : draw.seed_.val;
  uint64_t offset = draw.captured_ ? *draw.offset_.ptr + draw.offset_intragraph_
                                   : draw.offset_.val;
  // The CPU's generator reads only 32 bits of its seed.
  generator->set_current_seed(
      (seed * 0x9e3779b97f4a7c15 + offset) * 0xbf58476d1ce4e5b9 >> 32);
}

/// One call of an op.
class Call {
public:
  Call(const OperatorHandle &op, Stack arguments)
      : op(op), schema(op.schema()), given(std::move(arguments)) {
    for (size_t i = 0; i < given.size(); ++i)
      noteArgument(schema.arguments()[i], given[i]);
  }

  Stack run() {
    c10::cuda::CUDAGuard guard(device.value_or(c10::Device(at::kCUDA)));
    stream = c10::cuda::getCurrentCUDAStream();
    if (op.hasTag(at::Tag::nondeterministic_seeded))
      drawSeed();
    if (waitsForData()) {
      // Through PyTorch's own code, so that set_sync_debug_mode sees it.
      BelowDispatcher below;
      at::empty_strided({}, {}, at::device(at::kCUDA).dtype(at::kByte)).item();
    }
    // A GPU does not hold up the host while it waits for another rank.
    if (!tryToDrainStream())
      if (std::optional<Stack> results = tryToQueue())
        return *results;
    return runNow();
  }

private:
  /// Tensors on the CPU that stand for the arguments.
  struct HostArguments {
    Stack stack;
    /// Each argument that the op writes, and what stands for it.
    std::vector<std::pair<Tensor, Tensor>> written;
  };

  void noteArgument(const c10::Argument &formal, const IValue &value) {
    bool isWrite = formal.alias_info() && formal.alias_info()->isWrite();
    if (value.isDevice())
      device = value.toDevice();
    mapTensors(value, [&](const Tensor &tensor) {
      if (!tensor.is_cuda()) {
        bool isAllowed = (!tensor.dim() && !isWrite) ||
                         formal.name() == "indices" ||
                         formal.name() == "scalars";
        TORCH_CHECK(tensor.is_cpu() && isAllowed,
                    "Expected all tensors to be on the same device, but '",
                    formal.name(), "' of ", schema.name(), " is on ",
                    tensor.device());
        return tensor;
      }
      TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(),
                  "Expected all tensors to be on the same device, but ",
                  schema.name(), " got ", *device, " and ", tensor.device());
      device = tensor.device();
      hasMask |= formal.name() == "indices" && tensor.itemsize() == 1;
      addElements(uses, tensor, isWrite);
      return tensor;
    });
  }

  /// Whether a GPU's kernel hands some size or value to the host.
  bool waitsForData() const {
    if (isNamed(op, {"aten::index"}))
      return hasMask;
    return op.hasTag(at::Tag::dynamic_output_shape) ||
           op.hasTag(at::Tag::data_dependent_output);
  }

  void drawSeed() {
    at::Generator source = at::globalContext().defaultGenerator(
        c10::Device(at::kCUDA, c10::cuda::current_device()));
    for (const IValue &value : given)
      if (value.isGenerator() && value.toGenerator().defined())
        source = value.toGenerator();
    TORCH_CHECK(source.device().is_cuda(),
                "Expected a 'cuda' device type for generator but found '",
                source.device().type(), "'");
    std::lock_guard lock(source.mutex());
    draw =
        at::check_generator<at::CUDAGeneratorImpl>(source)->philox_cuda_state(
            4);
    generator = at::detail::createCPUGenerator();
    if (draw.captured_)
      for (int64_t *word : {draw.seed_.ptr, draw.offset_.ptr})
        uses.push_back(Use::read(word, sizeof *word));
  }

  /// With `asZeros` they have memory of their own.
  HostArguments onHost(bool asZeros) const {
    BelowDispatcher below;
    HostArguments host;
    std::map<c10::StorageImpl *, c10::Storage> storages;
    auto view = [&](const Tensor &tensor) {
      const c10::Storage &real = tensor.storage();
      c10::Storage &storage = storages[real.unsafeGetStorageImpl()];
      if (!storage && asZeros)
        storage = at::zeros(int64_t(real.nbytes()), at::kByte).storage();
      else if (!storage)
        storage = {c10::Storage::use_byte_size_t(), real.nbytes(),
                   c10::DataPtr(const_cast<void *>(real.data()), at::kCPU),
                   c10::GetCPUAllocator(), /*resizable=*/true};
      Tensor result = at::detail::make_tensor<c10::TensorImpl>(
          c10::Storage(storage), c10::DispatchKeySet(DispatchKey::CPU),
          tensor.dtype());
      result.unsafeGetTensorImpl()->set_sizes_and_strides(
          tensor.sizes(), tensor.strides(), tensor.storage_offset());
      result._set_conj(tensor.is_conj());
      result._set_neg(tensor.is_neg());
      return result;
    };
    for (size_t i = 0; i < given.size(); ++i) {
      const c10::Argument &formal = schema.arguments()[i];
      if (given[i].isDevice())
        host.stack.emplace_back(c10::Device(at::kCPU));
      else if (formal.name() == "generator" && generator)
        host.stack.emplace_back(*generator);
      else
        host.stack.push_back(mapTensors(given[i], [&](const Tensor &tensor) {
          Tensor result = tensor.is_cuda() ? view(tensor) : tensor.clone();
          if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
            result.unsafeGetTensorImpl()->set_wrapped_number(true);
          if (formal.alias_info() && formal.alias_info()->isWrite())
            host.written.emplace_back(tensor, result);
          return result;
        }));
    }
    return host;
  }

  /// The argument that a result is, if it is one.
  const IValue *argumentFor(const c10::Argument &result) const {
    for (size_t i = 0; result.alias_info() && i < given.size(); ++i)
      if (const c10::AliasInfo *info = schema.arguments()[i].alias_info();
          info && *info == *result.alias_info())
        return &given[i];
    return nullptr;
  }

  /// The op's results, with a new tensor on the GPU for each that `host` has.
  /// `fill` gets each pair.
  template <typename Fill>
  Stack allocateLike(const Stack &host, const Fill &fill) const {
    BelowDispatcher below;
    Stack results;
    for (size_t i = 0; i < host.size(); ++i) {
      const IValue *argument = argumentFor(schema.returns()[i]);
      results.push_back(
          argument ? *argument : mapTensors(host[i], [&](const Tensor &source) {
            Tensor target =
                at::empty_strided(source.sizes(), source.strides(),
                                  source.options().device(at::kCUDA));
            target._set_conj(source.is_conj());
            target._set_neg(source.is_neg());
            fill(target, source, i);
            return target;
          }));
    }
    return results;
  }

  static bool wasResized(const std::pair<Tensor, Tensor> &written) {
    const auto &[real, host] = written;
    return real.sizes() != host.sizes() || real.strides() != host.strides();
  }

  /// Learns the results' sizes from a trial on zeros. Null if that fails.
  std::optional<Stack> tryToQueue() {
    HostArguments trial = onHost(/*asZeros=*/true);
    try {
      runCpuKernel(op, trial.stack);
    } catch (const std::exception &) {
      return std::nullopt;
    }
    if (std::ranges::any_of(trial.written, wasResized))
      return std::nullopt;
    std::vector<std::deque<void *>> targets(trial.stack.size());
    Stack results = allocateLike(
        trial.stack, [&](const Tensor &target, const Tensor &, size_t result) {
          targets[result].push_back(target.data_ptr());
          uses.push_back(Use::write(target.data_ptr(), spanOf(target)));
        });
    enqueue(uses, [op = op, stack = onHost(false).stack, targets,
                   generator = generator, draw = draw]() mutable {
      reseed(generator, draw);
      try {
        runCpuKernel(op, stack);
      } catch (const std::exception &error) {
        fail(op.schema().name(), " failed: ", error.what());
      }
      for (size_t i = 0; i < stack.size(); ++i)
        mapTensors(stack[i], [&](const Tensor &source) {
          if (!targets[i].empty()) {
            copyMemory(targets[i].front(), source);
            targets[i].pop_front();
          }
          return source;
        });
    });
    return results;
  }

  /// Outside the device's mutex, and so that its errors reach the caller.
  Stack runNow() {
    enqueue(uses, [] {});
    {
      Device &gpu = Device::get();
      std::lock_guard lock(gpu.mutex);
      gpu.reach(gpu.findStream(stream).end());
      TORCH_CHECK(!gpu.failure, "CUDA error: ", gpu.failureReport);
    }
    HostArguments host = onHost(/*asZeros=*/false);
    reseed(generator, draw);
    runCpuKernel(op, host.stack);
    auto fill = [&](const Tensor &target, const Tensor &source, size_t = 0) {
      enqueue({Use::write(target.data_ptr(), spanOf(target))},
              [to = target.data_ptr(), source] { copyMemory(to, source); });
    };
    for (const auto &pair : host.written) {
      if (!wasResized(pair))
        continue;
      BelowDispatcher below;
      const auto &[real, resized] = pair;
      real.resize_({int64_t(spanOf(resized) / resized.itemsize())});
      real.as_strided_(resized.sizes(), resized.strides());
      fill(real, resized.clone());
    }
    return allocateLike(host.stack, fill);
  }

  bool tryToDrainStream() const {
    C10_CUDA_CHECK(cudaFree(nullptr)); // It makes the context current.
    Device &gpu = Device::get();
    std::lock_guard lock(gpu.mutex);
    Stream &own = gpu.findStream(stream);
    return !own.capture && gpu.tryToReach(own.end());
  }

  void enqueue(std::vector<Use> used, std::function<void()> work) const {
    Device &gpu = Device::get();
    std::lock_guard lock(gpu.mutex);
    gpu.enqueue(gpu.findStream(stream), {schema.name(), std::move(used),
                                         [work = std::move(work)](Footprint &) {
                                           return work(), true;
                                         }});
  }

  const OperatorHandle op;
  const c10::FunctionSchema &schema;
  const Stack given;
  std::optional<c10::Device> device;
  cudaStream_t stream = nullptr;
  std::vector<Use> uses;
  std::optional<at::Generator> generator;
  at::PhiloxCudaState draw;
  bool hasMask = false;
};

void standIn(const OperatorHandle &op, Stack *stack) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  // PyTorch's own code copies between devices, through the runtime API.
  if (isNamed(op, {"aten::copy_"})) {
    Tensor target = arguments[0].toTensor(), source = arguments[1].toTensor();
    if (target.device() != source.device()) {
      stack->emplace_back(
          at::native::copy_(target, source, arguments[2].toBool()));
      return;
    }
  }
  // A GPU's kernels for lists count their own writes, as no layer above does.
  if (std::string_view name = op.schema().name();
      name.starts_with("aten::_foreach_") && name.ends_with('_'))
    for (const Tensor &tensor : arguments[0].toTensorVector())
      if (!tensor.is_inference())
        tensor.unsafeGetTensorImpl()->bump_version();
  for (IValue &result : Call(op, std::move(arguments)).run())
    stack->push_back(std::move(result));
}

/// The CPU's kernel would draw from the CPU's generator.
std::tuple<Tensor, Tensor> dropout(const Tensor &input, double rate,
                                   std::optional<bool> trains) {
  rate = trains.value_or(true) ? rate : 0;
  Tensor kept = at::empty_like(input, at::kBool).bernoulli_(1 - rate);
  return {input.mul(kept).mul_(rate == 1 ? 0 : 1 / (1 - rate)), kept};
}

bool needsStandIn(const OperatorHandle &op) {
  // These launch nothing: they allocate, or call the runtime API.
  if (isNamed(op, {"aten::empty", "aten::empty_strided", "aten::resize_",
                   "aten::_resize_output_", "aten::set_", "aten::is_set_to",
                   "aten::record_stream", "aten::_local_scalar_dense",
                   "aten::_efficientzerotensor", "aten::_fused_sdp_choice",
                   "aten::_reshape_alias", "aten::is_pinned",
                   "aten::_pin_memory", "aten::native_dropout"}))
    return false;
  // These are composite, yet they call a device's code directly.
  if (isNamed(op, {"aten::copy_", "aten::convolution", "aten::_convolution",
                   "aten::convolution_backward"}))
    return op.schema().overload_name().empty();
  bool isView = std::ranges::any_of(op.schema().returns(), [](auto &result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
  return !isView && op.hasKernelForDispatchKey(DispatchKey::CUDA) &&
         op.hasComputedKernelForDispatchKey(DispatchKey::CPU);
}

struct IgnoredWarnings : c10::WarningHandler {
  void process(const c10::Warning &) override {}
};

} // namespace

extern "C" void shiplapRegisterCpuKernels() {
  // PyTorch warns of each kernel that replaces another.
  IgnoredWarnings ignored;
  c10::WarningUtils::WarningHandlerGuard quiet(&ignored);
  static auto &library = *new torch::Library(
      torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName &name : dispatcher.getAllOpNames())
    if (std::optional<OperatorHandle> op = dispatcher.findSchema(name);
        op && name.getNamespace() == "aten" && needsStandIn(*op))
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&standIn>());
  library.impl("native_dropout", dropout);
}
