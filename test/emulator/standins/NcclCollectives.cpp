// NCCL's collectives and messages.
#include "test/emulator/instructions/Instructions.h"
#include "test/emulator/standins/Nccl.h"

#include <cstring>

using namespace shiplap::emulator;
using namespace shiplap::emulator::nccl;

namespace {

/// One call, from its issue until its result is written.
struct Call {
  /// Ranks must agree on it.
  std::string signature;
  const void *input = nullptr;
  size_t inputBytes = 0;
  void *output = nullptr;
  size_t outputBytes = 0;
  /// Writes the output from the inputs of the ranks in `sources`.
  std::function<void(const std::vector<std::string_view> &)> combine;
  /// Negative for a collective.
  int peer = -1;
  bool isSend = false;

  Communicator comm;
  Stream *stream = nullptr;
  std::string sendTag, receiveTag;
  std::vector<int> targets, sources;
  std::vector<std::string> received;
  bool posted = false;
  /// Of a captured collective, as it waits for the other ranks to capture it.
  std::string captureTag;
  int ranksMet = 0;

  void noteCapture();
  bool tryToMeet();
  void address();
  void post();
  bool tryToFinish();
};

thread_local int groupDepth = 0;
thread_local std::vector<Call> group;

/// The operation then hangs until the communicator is aborted.
bool failAsynchronously(ncclComm &comm, const std::string &reason,
                        ncclResult_t status) {
  comm.state = refuse(join("rank ", comm.rank, ": ", reason), status);
  return false;
}

/// Either all ranks capture a call or none does, and a replay pairs only with
/// replays of that same capture.
void Call::noteCapture() {
  if (!stream->capture) {
    signature += ", run directly";
    return;
  }
  // Registered buffers have hung all-gathers between nodes, and do not suit
  // PyTorch's expandable segments.
  if (settings::number("NCCL_GRAPH_REGISTER", 1))
    fail("a call is captured, but NCCL_GRAPH_REGISTER is not 0");
  uint64_t number = comm->captures[{peer, isSend}]++;
  signature += join(", captured as number ", number);
  if (peer >= 0)
    return;
  captureTag = join("capture-", number);
  for (int rank = 0; rank < comm->size; ++rank)
    comm->mailbox.send(rank, captureTag, "");
}

/// The real one may spin in a capture until the other ranks are in it too.
bool Call::tryToMeet() {
  for (; !captureTag.empty() && ranksMet < comm->size; ++ranksMet) {
    bool alive = comm->mailbox.isAlive(ranksMet);
    bool hasGoneOn =
        comm->mailbox.holds(ranksMet, join("all-", comm->collectives));
    if (comm->mailbox.receive(ranksMet, captureTag))
      continue;
    if (hasGoneOn)
      return failAsynchronously(
          *comm, join("rank ", ranksMet, " has not captured ", signature),
          ncclInvalidUsage);
    if (!alive)
      failAsynchronously(*comm, join("rank ", ranksMet, " has gone"),
                         ncclRemoteError);
    return false;
  }
  return true;
}

/// Each replay of a graph is another call.
void Call::address() {
  if (peer < 0) {
    sendTag = receiveTag = join("all-", comm->collectives++);
    for (int rank = 0; rank < comm->size; ++rank)
      sources.push_back(rank);
    targets = sources;
    return;
  }
  // The receiver answers, so a send blocks until its receive is issued.
  uint64_t number = (isSend ? comm->sends : comm->receives)[peer]++;
  sendTag = join(isSend ? "data-" : "ready-", number);
  receiveTag = join(isSend ? "ready-" : "data-", number);
  sources = targets = {peer};
}

void Call::post() {
  if (std::exchange(posted, true) || comm->closed)
    return;
  std::string message = signature + '\n';
  message.append(static_cast<const char *>(input), inputBytes);
  for (int target : targets)
    comm->mailbox.send(target, sendTag, message);
}

bool Call::tryToFinish() {
  if (comm->closed)
    return true;
  if (comm->state != ncclSuccess)
    return false;
  while (received.size() < sources.size()) {
    int source = sources[received.size()];
    bool alive = comm->mailbox.isAlive(source);
    std::optional<std::string> message =
        comm->mailbox.receive(source, receiveTag);
    if (!message && alive)
      return false;
    if (!message)
      return failAsynchronously(*comm, join("rank ", source, " has gone"),
                                ncclRemoteError);
    std::string theirs = message->substr(0, message->find('\n'));
    if (theirs != signature)
      return failAsynchronously(
          *comm, join(signature, " meets rank ", source, "'s ", theirs),
          ncclInvalidUsage);
    received.push_back(message->erase(0, theirs.size() + 1));
  }
  if (combine)
    std::exchange(combine, {})({received.begin(), received.end()});
  return true;
}

/// `captured` is the operation as a graph holds it.
void enqueue(std::vector<Call> calls, const Operation *captured = nullptr) {
  Device &device = Device::get();
  Stream &stream = *calls[0].stream;
  Point &last = lastOperationOf(stream.context);
  Operation operation{.name = "NCCL's " + calls[0].signature};
  for (const Call &call : calls) {
    operation.uses.push_back(Use::read(call.input, call.inputBytes));
    operation.uses.push_back(Use::write(call.output, call.outputBytes));
  }
  if (stream.capture) {
    device.locate(operation, stream.context->ordinal);
    operation.replay = [calls, located = operation,
                        hold = calls[0].comm->captured](Stream &lane) {
      std::vector<Call> again = calls;
      for (Call &call : again)
        call.stream = &lane;
      enqueue(std::move(again), &located);
    };
    return device.enqueue(stream, std::move(operation));
  }
  if (captured)
    operation = *captured;
  operation.behind = last;
  for (Call &call : calls) {
    call.address();
    operation.after.push_back(call.stream->end());
    // The real one orders a communicator's operations, whatever their streams.
    operation.after.push_back(call.comm->last);
  }
  operation.run = [calls](Footprint &) mutable {
    for (Call &call : calls)
      call.post();
    bool finished = true;
    for (Call &call : calls)
      finished &= call.tryToFinish();
    return finished;
  };
  device.enqueue(stream, std::move(operation));
  device.keepAdvancing(last = stream.end());
  for (const Call &call : calls) {
    call.comm->last = last;
    if (call.stream != &stream)
      device.enqueue(*call.stream, {.after = {last}});
  }
}

/// False while the calls wait for other ranks to capture them. They are dropped
/// if the communicator fails meanwhile.
bool tryToEnqueue(std::vector<Call> &calls) {
  for (Call &call : calls)
    if (!call.tryToMeet())
      return call.comm->closed || call.comm->state != ncclSuccess;
  enqueue(calls);
  return true;
}

ncclResult_t flushGroup() {
  if (group.empty())
    return ncclSuccess;
  std::vector<Call> calls = std::exchange(group, {});
  ncclComm &comm = *calls[0].comm;
  if (comm.blocking) {
    while (!tryToEnqueue(calls)) {
      Device::get().mutex.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      Device::get().mutex.lock();
    }
    return comm.state;
  }
  std::chrono::milliseconds delay(
      settings::number("SHIPLAP_EMULATOR_NCCL_DELAY_MS", 0));
  comm.job = {[calls]() mutable { return tryToEnqueue(calls); },
              std::chrono::steady_clock::now() + delay};
  return ncclInProgress;
}

/// `describe` makes the call, given the communicator and the element type.
template <typename Describe>
ncclResult_t issue(ncclComm_t handle, ncclDataType_t dataType,
                   cudaStream_t stream, Describe describe) {
  return with(handle, [&](const Communicator &comm) {
    static const std::map<ncclDataType_t, Type> types = {
        {ncclInt8, {Type::Signed, 8}},
        {ncclUint8, {Type::Unsigned, 8}},
        {ncclInt32, {Type::Signed, 32}},
        {ncclUint32, {Type::Unsigned, 32}},
        {ncclInt64, {Type::Signed, 64}},
        {ncclUint64, {Type::Unsigned, 64}},
        {ncclFloat16, kF16},
        {ncclBfloat16, kBF16},
        {ncclFloat32, kF32},
        {ncclFloat64, kF64}};
    if (!types.contains(dataType))
      fail("data type ", dataType, " is not emulated");
    if (comm->state == ncclInProgress || comm->job)
      fail("the communicator is used before it is known to be ready");
    if (comm->state != ncclSuccess)
      return comm->state;
    Call call = describe(*comm, types.at(dataType));
    call.signature += join(" of type ", dataType);
    call.comm = comm;
    call.stream = stream ? &Device::get().findStream(stream)
                         : comm->context->defaultStream;
    if (call.stream->context != comm->context)
      fail("the stream is not of the communicator's device");
    call.noteCapture();
    group.push_back(std::move(call));
    return groupDepth ? ncclSuccess : flushGroup();
  });
}

void checkRank(const ncclComm &comm, int rank) {
  if (rank < 0 || rank >= comm.size)
    fail("there is no rank ", rank, " among ", comm.size);
}

/// Combines `count` elements of each input, from element `first` on.
void reduce(const std::vector<std::string_view> &inputs, size_t first,
            size_t count, Type type, ncclRedOp_t op, void *output) {
  // NCCL scales each input by 1/n, rounded to the data type.
  double scale = toDouble(fromDouble(1.0 / inputs.size(), type), type);
  for (size_t i = 0; i < count; ++i) {
    uint64_t total = 0;
    for (size_t rank = 0; rank < inputs.size(); ++rank) {
      uint64_t value = 0;
      std::memcpy(&value, &inputs[rank][(first + i) * type.bytes()],
                  type.bytes());
      if (op == ncclAvg && type.isFloat())
        value = fromDouble(toDouble(value, type) * scale, type);
      if (rank == 0)
        total = value;
      else if (op != ncclProd)
        total = applyAtomic(op == ncclMax   ? AtomicOp::Max
                            : op == ncclMin ? AtomicOp::Min
                                            : AtomicOp::Add,
                            type, total, value);
      else if (type.isFloat())
        total = fromDouble(toDouble(total, type) * toDouble(value, type), type);
      else
        total *= value;
    }
    if (op == ncclAvg && type.kind == Type::Signed)
      total = int64_t(type.extend(total)) / int64_t(inputs.size());
    else if (op == ncclAvg && type.kind == Type::Unsigned)
      total = type.extend(total) / inputs.size();
    std::memcpy(static_cast<char *>(output) + i * type.bytes(), &total,
                type.bytes());
  }
}

ncclResult_t issueReduction(const void *input, void *output, size_t count,
                            ncclDataType_t dataType, ncclRedOp_t op,
                            ncclComm_t handle, cudaStream_t stream,
                            bool scatters) {
  return issue(handle, dataType, stream, [&](ncclComm &comm, Type type) {
    if (op < ncclSum || op > ncclAvg)
      fail("there is no reduction ", op);
    size_t bytes = count * type.bytes();
    size_t first = scatters ? comm.rank * count : 0;
    return Call{join(scatters ? "reduce-scatter " : "all-reduce ", op, " of ",
                     count, " elements"),
                input,
                scatters ? bytes * comm.size : bytes,
                output,
                bytes,
                [=](const auto &inputs) {
                  reduce(inputs, first, count, type, op, output);
                }};
  });
}

auto concatenateInto(void *output) {
  return [=](const std::vector<std::string_view> &inputs) {
    char *next = static_cast<char *>(output);
    for (std::string_view input : inputs)
      next = std::copy(input.begin(), input.end(), next);
  };
}

} // namespace

ncclResult_t ncclGroupStart() {
  ++groupDepth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!groupDepth)
    return refuse("ncclGroupEnd has no ncclGroupStart", ncclInvalidUsage);
  std::lock_guard lock(Device::get().mutex);
  return --groupDepth ? ncclSuccess : flushGroup();
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return issueReduction(input, output, count, type, op, comm, stream, false);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count,
                               ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return issueReduction(input, output, count, type, op, comm, stream, true);
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count,
                        ncclDataType_t dataType, ncclRedOp_t op, int root,
                        ncclComm_t handle, cudaStream_t stream) {
  return issue(handle, dataType, stream, [&](ncclComm &comm, Type type) {
    checkRank(comm, root);
    Call call{join("reduce ", op, " to ", root, " of ", count, " elements"),
              input, count * type.bytes()};
    if (comm.rank == root) {
      call.output = output;
      call.outputBytes = call.inputBytes;
      call.combine = [=](const auto &inputs) {
        reduce(inputs, 0, count, type, op, output);
      };
    }
    return call;
  });
}

ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count,
                          ncclDataType_t dataType, ncclComm_t handle,
                          cudaStream_t stream) {
  return issue(handle, dataType, stream, [&](ncclComm &comm, Type type) {
    size_t share = count * type.bytes(), bytes = share * comm.size;
    auto takeShares = [=, rank = comm.rank](auto inputs) {
      for (std::string_view &whole : inputs)
        whole = whole.substr(rank * share, share);
      concatenateInto(output)(inputs);
    };
    return Call{join("all-to-all of ", count, " elements"),
                input,
                bytes,
                output,
                bytes,
                takeShares};
  });
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count,
                           ncclDataType_t dataType, ncclComm_t handle,
                           cudaStream_t stream) {
  return issue(handle, dataType, stream, [&](ncclComm &comm, Type type) {
    size_t bytes = count * type.bytes();
    return Call{join("all-gather of ", count, " elements"),
                input,
                bytes,
                output,
                bytes * comm.size,
                concatenateInto(output)};
  });
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count,
                           ncclDataType_t dataType, int root, ncclComm_t handle,
                           cudaStream_t stream) {
  return issue(handle, dataType, stream, [&](ncclComm &comm, Type type) {
    checkRank(comm, root);
    size_t bytes = count * type.bytes();
    return Call{join("broadcast from ", root, " of ", count, " elements"),
                input,
                comm.rank == root ? bytes : 0,
                output,
                bytes,
                concatenateInto(output)};
  });
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t dataType,
                      int peer, ncclComm_t handle, cudaStream_t stream) {
  return issue(handle, dataType, stream, [&](ncclComm &comm, Type type) {
    checkRank(comm, peer);
    return Call{.signature = join("message of ", count, " elements"),
                .input = input,
                .inputBytes = count * type.bytes(),
                .peer = peer,
                .isSend = true};
  });
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t dataType,
                      int peer, ncclComm_t handle, cudaStream_t stream) {
  return issue(handle, dataType, stream, [&](ncclComm &comm, Type type) {
    checkRank(comm, peer);
    return Call{.signature = join("message of ", count, " elements"),
                .output = output,
                .outputBytes = count * type.bytes(),
                .combine = concatenateInto(output),
                .peer = peer};
  });
}
