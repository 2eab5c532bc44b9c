#include "runtime/core/Binding.h"
#include "runtime/core/Error.h"
#include "runtime/core/Expressions.h"
#include "runtime/core/Internal.h"
#include "runtime/core/Packing.h"

#include <algorithm>
#include <numeric>

using namespace shiplap;
using namespace shiplap::runtime;
using format::BufferKind;

/// Whether the elements fill their span once each, in some order.
static bool isDense(const Tensor &tensor) {
  std::vector<size_t> order(tensor.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t d) { return tensor.strides[d]; });
  int64_t expected = 1;
  for (size_t d : order) {
    if (tensor.elements == 0 || tensor.sizes[d] == 1)
      continue;
    if (tensor.strides[d] != expected)
      return false;
    expected *= tensor.sizes[d];
  }
  return true;
}

namespace shiplap::runtime {

/// Fills in a Binding.
class Binder {
public:
  explicit Binder(Binding &binding)
      : binding(binding), module(binding.module->format),
        program(binding.module->program.get()),
        values(evaluate(module, binding.symbols)) {}

  void run() {
    if (module.requirements())
      for (const format::Requirement *requirement : *module.requirements())
        require(value(requirement->value()) >= 0,
                requirement->message()->c_str());
    placeBuffers();
    shiplap_layout &layout = binding.layout;
    layout.inputs = bindPorts(*module.inputs());
    layout.outputs = bindPorts(*module.outputs());
    inCommands = true;
    binding.steps.reserve(module.commands()->size());
    for (const format::Command *command : *module.commands())
      binding.steps.push_back(bindCommand(*command));
    for (size_t i = 0; i < module.outputs()->size(); ++i)
      binding.bufferLifetimes[layout.outputs[i].buffer].end =
          binding.steps.size();
    layout.buffer_lifetimes = binding.bufferLifetimes.data();
    layout.buffer_count = binding.bufferBytes.size();
    layout.buffer_bytes = binding.bufferBytes.data();
    layout.buffer_alignments = binding.bufferAlignments.data();
    layout.symbols = binding.symbols.data();
  }

private:
  template <typename... Parts>
  void require(bool holds, const Parts &...parts) const {
    if (holds)
      return;
    std::string where = subject ? concat("'", subject, "': ") : "", symbols;
    for (size_t i = 0; i < binding.symbols.size(); ++i)
      symbols += concat(i ? ", s" : " (with s", i, " = ", binding.symbols[i]);
    fail(SHIPLAP_INVALID_ARGUMENT, where, parts..., symbols,
         symbols.empty() ? "" : ")");
  }

  int64_t value(uint32_t expression) const {
    require(values[expression].has_value(),
            "a size overflows 64 bits or divides by zero");
    return *values[expression];
  }

  int64_t extent(uint32_t expression) const {
    int64_t result = value(expression);
    require(result >= 0, "a size, stride or offset is negative: ", result);
    return result;
  }

  std::vector<int64_t>
  extents(const flatbuffers::Vector<uint32_t> &expressions) const {
    std::vector<int64_t> result;
    for (uint32_t expression : expressions)
      result.push_back(extent(expression));
    return result;
  }

  size_t addBuffer(int64_t bytes) {
    binding.bufferBytes.push_back(bytes);
    binding.bufferAlignments.push_back(
        binding.module->isGpu ? abi::kGpuBufferAlignment : 1);
    binding.bufferLifetimes.push_back({module.commands()->size(), 0});
    return binding.bufferBytes.size() - 1;
  }

  /// Notes that the command which is being bound uses this buffer.
  void touch(size_t buffer) {
    shiplap_lifetime &lifetime = binding.bufferLifetimes[buffer];
    lifetime.begin = std::min(lifetime.begin, binding.steps.size());
    lifetime.end = binding.steps.size() + 1;
  }

  void placeBuffers() {
    const auto &buffers = *module.buffers();
    for (const format::Buffer *buffer : buffers) {
      sizes.push_back(extent(buffer->bytes()));
      require(sizes.back() <= kMaxBufferBytes, "a buffer of ", sizes.back(),
              " bytes exceeds the limit of ", kMaxBufferBytes);
    }
    places.resize(buffers.size());

    std::vector<Donor> donors;
    std::vector<size_t> donorBuffers;
    for (const format::Port *port : *module.inputs()) {
      subject = port->name()->c_str();
      uint32_t index = port->view()->buffer();
      places[index].buffer = addBuffer(sizes[index]);
      Tensor tensor = bindView(*port->view());
      require(tensor.address.offset == 0, "an input must start its buffer");
      // The gaps in a strided input belong to some other tensor.
      if (buffers[index]->donated() && isDense(tensor) &&
          !(binding.flags & SHIPLAP_BIND_KEEP_INPUTS)) {
        donors.push_back({tensor.elements * byteWidth(tensor.dtype),
                          buffers[index]->last_command()});
        donorBuffers.push_back(places[index].buffer);
      }
    }

    std::vector<Temporary> temporaries;
    std::vector<Address *> results;
    for (uint32_t i = 0; i < buffers.size(); ++i) {
      if (buffers[i]->kind() == BufferKind::Output) {
        places[i].buffer = addBuffer(sizes[i]);
      } else if (buffers[i]->kind() == BufferKind::Temporary) {
        temporaries.push_back({sizes[i], buffers[i]->first_command(),
                               buffers[i]->last_command()});
        results.push_back(&places[i]);
      }
    }
    scratches.resize(module.commands()->size());
    int64_t scratchBytes = program ? program->matmulScratchBytes() : 0;
    for (uint32_t i = 0; scratchBytes && i < scratches.size(); ++i) {
      if (module.commands()->Get(i)->action_as_Matmul()) {
        temporaries.push_back({scratchBytes, i, i});
        results.push_back(&scratches[i]);
      }
    }

    size_t workspace = addBuffer(pack(
        temporaries, donors, getTemporaryAlignment(binding.module->isGpu)));
    for (size_t i = 0; i < temporaries.size(); ++i) {
      const Temporary &temporary = temporaries[i];
      *results[i] = {temporary.donor ? donorBuffers[*temporary.donor]
                                     : workspace,
                     size_t(temporary.offset)};
    }
  }

  Tensor bindView(const format::View &view) {
    Tensor tensor{shiplap_dtype(view.dtype()), extents(*view.sizes()),
                  extents(*view.strides()), places[view.buffer()]};
    if (inCommands)
      touch(tensor.address.buffer);
    if (std::ranges::count(tensor.sizes, 0))
      return tensor;
    int64_t offset = extent(view.offset()), width = byteWidth(tensor.dtype);
    int64_t last = offset;
    bool overflow = false;
    tensor.elements = 1;
    for (size_t d = 0; d < tensor.sizes.size(); ++d) {
      int64_t reach;
      overflow |= __builtin_mul_overflow(tensor.sizes[d] - 1, tensor.strides[d],
                                         &reach) ||
                  __builtin_add_overflow(last, reach, &last) ||
                  __builtin_mul_overflow(tensor.elements, tensor.sizes[d],
                                         &tensor.elements);
    }
    if (overflow || last >= sizes[view.buffer()] / width)
      require(false, "a view of shape ",
              spell(tensor.sizes.data(), tensor.sizes.size()), " and strides ",
              spell(tensor.strides.data(), tensor.sizes.size()), " at offset ",
              offset, " does not fit its buffer of ", sizes[view.buffer()],
              " bytes");
    tensor.address.offset += offset * width;
    size_t &alignment = binding.bufferAlignments[tensor.address.buffer];
    alignment = std::max<size_t>(alignment, width);
    return tensor;
  }

  /// Binds a view for the C API, which gets pointers into the binding.
  shiplap_view publish(const format::View &view) {
    return binding.tensors.emplace_back(bindView(view)).asView();
  }

  const shiplap_view *keep(std::vector<shiplap_view> views) {
    return binding.viewLists.emplace_back(std::move(views)).data();
  }

  template <typename Ports>
  const shiplap_view *bindPorts(const Ports &ports) {
    std::vector<shiplap_view> views;
    for (const format::Port *port : ports) {
      subject = port->name()->c_str();
      views.push_back(publish(*port->view()));
    }
    return keep(std::move(views));
  }

  template <typename Views>
  const shiplap_view *bindViews(const Views &list) {
    std::vector<shiplap_view> views;
    for (const format::View *view : list)
      views.push_back(publish(*view));
    return keep(std::move(views));
  }

  Binding::Step bindCommand(const format::Command &command) {
    Binding::Step step{};
    shiplap_command &info = step.command;
    info.name = subject = command.name()->c_str();
    info.source = command.source() ? command.source()->c_str() : "";
    if (command.action_as_Launch()) {
      info.kind = SHIPLAP_COMMAND_LAUNCH;
      step.operation = bindLaunch(command);
    } else if (const auto *matmul = command.action_as_Matmul()) {
      info.kind = SHIPLAP_COMMAND_MATMUL;
      step.operation =
          matmul->ends() ? bindGroups(command) : bindMatmul(command);
      skipsSpares = step.operation && step.operation->hasEpilogue();
    } else if (const auto *zero = command.action_as_Zero()) {
      info.kind = SHIPLAP_COMMAND_ZERO;
      Tensor tensor = bindView(*zero->view());
      require(isDense(tensor), "only a dense view can be cleared");
      if (program && tensor.elements)
        step.operation = program->prepareZero(
            tensor.address, tensor.elements * byteWidth(tensor.dtype));
    } else if (const auto *faulted = command.action_as_Faulted()) {
      info.kind = SHIPLAP_COMMAND_LAUNCH;
      Tensor flag = bindView(*faulted->flag());
      require(flag.dtype == SHIPLAP_I32 && flag.elements == 1,
              "the flag of a fault must be one int32");
      binding.readsFaults = true;
      if (program)
        step.operation = program->prepareFaulted(flag.address);
    } else if (const auto *start = command.action_as_CollectiveStart()) {
      info.kind = SHIPLAP_COMMAND_START;
      bindCollective(*start, info);
    } else if (const auto *wait = command.action_as_Wait()) {
      info.kind = SHIPLAP_COMMAND_WAIT;
      info.id = wait->start();
      const shiplap_command &started = binding.steps[info.id].command;
      info.group = started.group;
      if (started.input_count)
        touch(started.inputs->buffer);
      if (started.output_count)
        touch(started.outputs->buffer);
    } else {
      const format::HostCall &call = *command.action_as_HostCall();
      info.kind = SHIPLAP_COMMAND_CALL;
      info.id = call.id();
      info.input_count = call.inputs()->size();
      info.inputs = bindViews(*call.inputs());
      info.output_count = call.outputs()->size();
      info.outputs = bindViews(*call.outputs());
    }
    return step;
  }

  bool isBesideCollective(const format::Command &command) const {
    return command.beside_collective() &&
           !(binding.flags & kBindWithoutCollectives);
  }

  std::unique_ptr<Operation> bindLaunch(const format::Command &command) {
    const format::Launch &launch = *command.action_as_Launch();
    if (launch.spare() && skipsSpares)
      return nullptr;
    BoundLaunch bound{
        uint32_t(binding.steps.size()), &command, &launch, {1, 1, 1}};
    bound.besideCollective = isBesideCollective(command);
    for (unsigned d = 0; d < (binding.module->isGpu ? 3 : 1); ++d)
      if (!(bound.grid[d] = extent(launch.grid()->Get(d))))
        return nullptr;
    for (const format::Argument *argument : *launch.arguments()) {
      auto &result = bound.arguments.emplace_back();
      result.format = argument;
      if (argument->kind() == format::ArgumentKind::Integer)
        result.value = value(argument->value());
      else if (argument->kind() == format::ArgumentKind::Pointer ||
               argument->kind() == format::ArgumentKind::TensorMap)
        result.tensor = bindView(*argument->view());
    }
    return program ? program->prepare(bound) : nullptr;
  }

  /// The stride of a dimension of size 1 means nothing, so it gets a legal one.
  Matrix asMatrix(const Tensor &tensor) const {
    size_t rank = tensor.sizes.size();
    int64_t rows = tensor.sizes[rank - 2], columns = tensor.sizes[rank - 1];
    int64_t down = tensor.strides[rank - 2], across = tensor.strides[rank - 1];
    if (tensor.elements == 0)
      return {tensor.address, false, 1, 0};
    int64_t batch = rank == 3 && tensor.sizes[0] > 1 ? tensor.strides[0] : 0;
    if ((across == 1 || columns == 1) && (down >= columns || rows == 1))
      return {tensor.address, false, rows == 1 ? columns : down, batch};
    if ((down != 1 && rows != 1) || across < rows)
      require(false, "a matrix of shape ", spell(tensor.sizes.data(), rank),
              " cannot have the strides ", spell(tensor.strides.data(), rank));
    return {tensor.address, true, across, batch};
  }

  std::unique_ptr<Operation> bindMatmul(const format::Command &command) {
    const format::Matmul &matmul = *command.action_as_Matmul();
    Tensor lhs = bindView(*matmul.lhs()), rhs = bindView(*matmul.rhs());
    Tensor result = bindView(*matmul.result());
    size_t rank = result.sizes.size();
    int64_t batch = rank == 3 ? result.sizes[0] : 1;
    int64_t m = result.sizes[rank - 2], n = result.sizes[rank - 1];
    int64_t k = lhs.sizes[rank - 1];
    if (lhs.sizes[rank - 2] != m || rhs.sizes[rank - 2] != k ||
        rhs.sizes[rank - 1] != n ||
        (rank == 3 && (lhs.sizes[0] != batch || rhs.sizes[0] != batch)))
      require(false, "the product of shapes ", spell(lhs.sizes.data(), rank),
              " and ", spell(rhs.sizes.data(), rank), " cannot have shape ",
              spell(result.sizes.data(), rank));
    bool addsNothing = k == 0 && matmul.accumulate() && !matmul.divisor();
    if (result.elements == 0 || addsNothing)
      return nullptr;

    BoundMatmul bound{lhs.dtype,     result.dtype,  batch,           m, n, k,
                      asMatrix(lhs), asMatrix(rhs), asMatrix(result)};
    require(batch == 1 || bound.result.batchStride > 0,
            "the results of a batch overlap");
    bound.scratch = scratches[binding.steps.size()];
    if (program && program->matmulScratchBytes())
      touch(bound.scratch.buffer);
    bound.name = command.name()->c_str();
    bound.allowTf32 = matmul.allow_tf32();
    bound.besideCollective = isBesideCollective(command);
    if (flatbuffers::Optional<uint32_t> divisor = matmul.divisor()) {
      require(value(*divisor) > 0, "a divisor must be positive");
      bound.alpha = 1 / double(value(*divisor));
    }
    bound.beta = matmul.accumulate() ? bound.alpha : 0;
    if (matmul.bias()) {
      Tensor bias = bindView(*matmul.bias());
      require(bias.elements == n && bias.isContiguous() &&
                  !bound.result.columnMajor,
              "a bias must be a dense row of a row-major result");
      bound.bias = bias.address;
    }
    if (matmul.epilogue() != format::Epilogue::None) {
      bound.epilogue = matmul.epilogue();
      Tensor extra = bindView(*matmul.extra());
      int64_t wanted = bound.epilogue == format::Epilogue::LhsSums ? m
                       : bound.epilogue == format::Epilogue::RhsSums
                           ? n
                           : result.elements;
      require(extra.elements == wanted && extra.isContiguous() &&
                  result.isContiguous(),
              "an epilogue needs dense results of the right size");
      bound.extra = extra.address;
    }
    if (bound.result.columnMajor) { // Compute the transpose.
      std::swap(bound.m, bound.n);
      std::swap(bound.lhs, bound.rhs);
      for (Matrix *matrix : {&bound.lhs, &bound.rhs, &bound.result})
        matrix->columnMajor = !matrix->columnMajor;
    }
    return program ? program->prepare(bound) : nullptr;
  }

  std::unique_ptr<Operation> bindGroups(const format::Command &command) {
    const format::Matmul &matmul = *command.action_as_Matmul();
    Tensor lhs = bindView(*matmul.lhs()), rhs = bindView(*matmul.rhs());
    Tensor result = bindView(*matmul.result()), ends = bindView(*matmul.ends());
    int64_t groups = ends.sizes[0], m = lhs.sizes[0], k = lhs.sizes[1];
    int64_t n = rhs.sizes.back();
    bool ofDepth = rhs.sizes.size() == 2;
    using Shape = std::vector<int64_t>;
    require(rhs.sizes == (ofDepth ? Shape{k, n} : Shape{groups, k, n}) &&
                result.sizes == (ofDepth ? Shape{groups, m, n} : Shape{m, n}),
            "the shapes of a grouped matmul do not agree");
    if (result.elements == 0)
      return nullptr;
    BoundMatmul bound{lhs.dtype,     result.dtype,  groups,          m, n, k,
                      asMatrix(lhs), asMatrix(rhs), asMatrix(result)};
    require(ends.isContiguous() && !bound.result.columnMajor &&
                (!ofDepth || groups == 1 || bound.result.batchStride > 0),
            "a grouped matmul needs dense ends and a row-major result");
    bound.name = command.name()->c_str();
    bound.groups = {ends.address, ofDepth, &command};
    return program ? program->prepare(bound) : nullptr;
  }

  void bindCollective(const format::CollectiveStart &start,
                      shiplap_command &info) {
    info.group = start.group();
    info.collective = shiplap_collective(start.kind());
    info.reduction = shiplap_reduction(start.reduction());
    info.peer = start.peer();
    auto bindSide = [&](const format::View *view, const auto *splits,
                        size_t &count, const shiplap_view *&views,
                        const int64_t *&shares) {
      if (!view)
        return;
      count = 1;
      views = keep({publish(*view)});
      require(isDense(binding.tensors.back()),
              "a collective's operands must be dense");
      if (splits && splits->size() > 0) {
        info.split_count = splits->size();
        shares = binding.splitLists.emplace_back(extents(*splits)).data();
      }
    };
    bindSide(start.input(), start.input_splits(), info.input_count, info.inputs,
             info.input_splits);
    bindSide(start.output(), start.output_splits(), info.output_count,
             info.outputs, info.output_splits);
    if (start.counts()) {
      info.input_count = 2;
      info.inputs = keep({*info.inputs, publish(*start.counts())});
      require(isDense(binding.tensors.back()),
              "a collective's counts must be dense");
    }
    if (info.collective == SHIPLAP_ALL_REDUCE ||
        info.collective == SHIPLAP_BROADCAST) {
      const Tensor &in = binding.tensors.end()[-2],
                   &out = binding.tensors.back();
      require(in.address.buffer == out.address.buffer &&
                  in.address.offset == out.address.offset &&
                  in.elements == out.elements,
              "this collective must work in place");
    }
  }

  Binding &binding;
  const format::Module &module;
  const Program *program;
  std::vector<std::optional<int64_t>> values;
  const char *subject = nullptr; // the port or command that errors name
  bool skipsSpares = false;      // the last matmul does its epilogue
  bool inCommands = false;       // the ports are bound
  // For each of the module's buffers.
  std::vector<int64_t> sizes;
  std::vector<Address> places;
  // For each command.
  std::vector<Address> scratches;
};

} // namespace shiplap::runtime

Binding::Binding(std::shared_ptr<const Module> module,
                 std::vector<int64_t> symbols, uint32_t flags)
    : module(std::move(module)), symbols(std::move(symbols)), flags(flags) {
  Binder(*this).run();
}
