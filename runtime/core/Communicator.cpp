#include "runtime/core/Communicator.h"
#include "runtime/core/Error.h"
#include "runtime/cpu/Cpu.h"
#include "runtime/cuda/Gpu.h"

using namespace shiplap::runtime;

static constexpr double kDefaultTimeout = 600, kMaxTimeout = 1e9;

std::unique_ptr<Communicator>
Communicator::create(const shiplap_communicator_options &given,
                     const void *ncclConfig) {
  shiplap_communicator_options options = given;
  if (!(options.timeout >= 0))
    fail(SHIPLAP_INVALID_ARGUMENT, "a timeout cannot be ", options.timeout);
  options.timeout = options.timeout == 0
                        ? kDefaultTimeout
                        : std::min(options.timeout, kMaxTimeout);
  if (!options.nccl) {
    if (options.rank < 0 || options.rank >= options.world_size)
      fail(SHIPLAP_INVALID_ARGUMENT, "there is no rank ", options.rank,
           " in a group of ", options.world_size);
    if (!options.rendezvous && !(options.broadcast && options.device >= 0))
      fail(SHIPLAP_INVALID_ARGUMENT, "a new group needs a rendezvous folder");
  }
  if (options.device >= 0)
    return cuda::createNccl(cuda::Gpu::get(options.device), options,
                            ncclConfig);
  if (options.device != SHIPLAP_DEVICE_CPU || options.nccl)
    fail(SHIPLAP_INVALID_ARGUMENT, "device ", options.device,
         " cannot have this communicator");
  return cpu::createGloo(options);
}

std::string Communicator::describe(shiplap_collective kind, const char *name,
                                   int peer) const {
  constexpr const char *kinds[] = {"all_reduce", "all_gather", "reduce_scatter",
                                   "all_to_all", "broadcast",  "send",
                                   "recv"};
  std::string other = kind == SHIPLAP_SEND   ? concat(" to rank ", peer)
                      : kind == SHIPLAP_RECV ? concat(" from rank ", peer)
                                             : "";
  return concat(kinds[kind], " '", name, "'", other, " on rank ", rank, " of ",
                size);
}

void Communicator::start(const shiplap_command &command, void *const *buffers,
                         void *stream, Ticket ticket, Timing timing) {
  shiplap_collective kind = command.collective;
  bool hasCounts = kind == SHIPLAP_ALL_TO_ALL && command.input_count == 2;
  if (unsigned(kind) > SHIPLAP_RECV ||
      unsigned(command.reduction) > SHIPLAP_PRODUCT ||
      command.input_count - hasCounts != (kind != SHIPLAP_RECV) ||
      command.output_count != (kind != SHIPLAP_SEND))
    fail(SHIPLAP_INVALID_ARGUMENT, "the command is not a valid collective");
  Collective collective{command.name ? command.name : "", kind,
                        command.reduction};
  collective.peer = command.peer;
  collective.inputSplits = command.input_splits;
  collective.outputSplits = command.output_splits;
  auto require = [&](bool holds, const auto &...parts) {
    if (!holds)
      fail(SHIPLAP_INVALID_ARGUMENT,
           describe(kind, collective.name, command.peer), ": ", parts...);
  };
  auto locate = [&](const shiplap_view &view, char *&data, size_t &elements) {
    require(unsigned(view.dtype) < kDTypeCount, "unknown dtype");
    collective.dtype = view.dtype;
    data = Address{view.buffer, view.offset}.in(buffers);
    elements = 1;
    for (uint32_t d = 0; d < view.rank; ++d)
      elements *= view.sizes[d];
  };
  std::vector<int64_t> counts(hasCounts ? 2 * size : 0);
  if (hasCounts) {
    char *data;
    size_t elements;
    locate(command.inputs[1], data, elements);
    require(collective.dtype == SHIPLAP_I64 && elements == counts.size(),
            "its counts do not suit a group of this size");
    device.read(counts.data(), data, elements * sizeof(int64_t), stream);
  }
  if (command.input_count)
    locate(*command.inputs, collective.input, collective.inputElements);
  if (command.output_count)
    locate(*command.outputs, collective.output, collective.outputElements);
  if (collective.dtype == SHIPLAP_BOOL)
    collective.reduction =
        command.reduction == SHIPLAP_MIN || command.reduction == SHIPLAP_PRODUCT
            ? SHIPLAP_MIN
            : SHIPLAP_MAX;

  auto trim = [&](size_t &elements, const int64_t *splits) {
    size_t left = elements;
    for (size_t count : std::span(splits, size)) {
      require(count <= left, "its counts exceed its ", elements, " elements");
      left -= count;
    }
    elements -= left;
    return splits;
  };
  if (hasCounts) {
    collective.inputSplits = trim(collective.inputElements, &counts[0]);
    collective.outputSplits = trim(collective.outputElements, &counts[size]);
  }

  auto divides = [&](size_t elements, const int64_t *splits) {
    if (!splits)
      return elements % size == 0;
    for (size_t i = 0; i < command.split_count; ++i) {
      if (size_t(splits[i]) > elements)
        return false;
      elements -= splits[i];
    }
    return elements == 0 && command.split_count == size_t(size);
  };
  size_t in = collective.inputElements, out = collective.outputElements;
  bool fits = true;
  if (kind == SHIPLAP_ALL_GATHER)
    fits = in * size == out;
  else if (kind == SHIPLAP_REDUCE_SCATTER)
    fits = in == out * size;
  else if (kind == SHIPLAP_ALL_TO_ALL)
    fits = hasCounts || (divides(in, command.input_splits) &&
                         divides(out, command.output_splits));
  else if (kind == SHIPLAP_ALL_REDUCE || kind == SHIPLAP_BROADCAST)
    require(in == out && collective.input == collective.output,
            "it must work in place");
  require(fits, in, " elements in and ", out,
          " out do not suit a group of this size");
  if (kind >= SHIPLAP_BROADCAST)
    require(command.peer >= 0 && command.peer < size &&
                (kind == SHIPLAP_BROADCAST || command.peer != rank),
            "its peer cannot be rank ", command.peer);
  enqueue(collective, stream, ticket, timing);
}
