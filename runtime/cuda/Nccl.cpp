// Collectives on NCCL. They run on a stream of their own, which events order
// against the caller's. A watchdog thread turns a hang into an error.
#include "runtime/core/ConditionVariable.h"
#include "runtime/core/Rendezvous.h"
#include "runtime/cuda/Elementwise.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <nccl.h>
#include <thread>

using namespace shiplap::runtime;
using namespace shiplap::runtime::cuda;
using namespace std::chrono_literals;

namespace {

struct Nccl {
  explicit Nccl(const Library &library) {
    SHIPLAP_NCCL_FUNCTIONS(SHIPLAP_RESOLVE)
  }

  static const Nccl &get() {
    static const Nccl instance(
        openLibrary("NCCL", {"libnccl.so.2"},
                    "install NCCL, and put its folder on LD_LIBRARY_PATH"));
    return instance;
  }

  /// A handle means nothing to another copy of the library than its maker.
  static const Nccl &ofLender() {
    static const Nccl instance = [] {
      std::optional<Library> library = Library::ifGlobal("ncclCommCount");
      if (!library)
        library = Library::ifLoaded("libnccl.so.2");
      return library ? Nccl(*library) : get();
    }();
    return instance;
  }

  SHIPLAP_NCCL_FUNCTIONS(SHIPLAP_DECLARE)
};

/// A collective, from its start until it has both ended and been waited for.
struct Flight {
  Event ready, done{CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC};
  Ticket ticket;
  shiplap_collective kind;
  int peer;
  std::string name;
  bool queued, ended, awaited;
  /// When it was first seen with nothing left to wait for but other ranks.
  int64_t since;
};

class NcclCommunicator final : public Communicator {
public:
  NcclCommunicator(Gpu &gpu, const shiplap_communicator_options &options)
      : Communicator(gpu, options.timeout),
        api(options.nccl ? Nccl::ofLender() : Nccl::get()), gpu(gpu),
        comm(ncclComm_t(options.nccl)), borrowed(options.nccl),
        abortHook(options.abort), abortContext(options.abort_context) {}

  /// Apart from the constructor, so that a failure runs the destructor.
  void connect(const shiplap_communicator_options &options,
               const void *config) {
    if (borrowed) {
      check(api.ncclCommCount(comm, &size));
      check(api.ncclCommUserRank(comm, &rank));
    } else {
      join(options, config);
    }
    int least, greatest;
    cuda::check(driver().cuCtxGetStreamPriorityRange(&least, &greatest),
                "query stream priorities");
    cuda::check(driver().cuStreamCreateWithPriority(
                    &stream, CU_STREAM_NON_BLOCKING, greatest),
                "create the communication stream");
    // Now, since loading code may wait for collectives in flight.
    if (!std::has_single_bit(unsigned(size)))
      divider = &Divider::of(gpu);
    watchdog = std::thread([this] { watch(); });
  }

  ~NcclCommunicator() override {
    Device::Scope scope(gpu);
    bool connected = watchdog.joinable();
    if (connected) {
      std::unique_lock lock(mutex);
      closing = true;
      changed.notify_all();
      lock.unlock();
      watchdog.join();
    }
    if (comm && !borrowed && !failure) {
      if (connected && settle(api.ncclCommFinalize(comm)) == ncclSuccess)
        api.ncclCommDestroy(comm);
      else
        api.ncclCommAbort(comm);
    }
    flights.clear();
    spare.clear();
    if (stream)
      driver().cuStreamDestroy(stream);
  }

  void wait(Ticket ticket, void *on) override {
    std::lock_guard lock(mutex);
    if (failure)
      throw *failure;
    Flight &flight = find(ticket);
    flight.done.holdBack(on);
    flight.awaited = true;
    recycle();
  }

  void finish(Ticket ticket) override {
    std::unique_lock lock(mutex);
    Flight &flight = find(ticket);
    lock.unlock();
    // If it hangs, the watchdog's abort ends it.
    CUresult status = driver().cuEventSynchronize(flight.done.handle);
    lock.lock();
    if (status != CUDA_SUCCESS)
      noteFailure(flight, cuda::describe(status));
    flight.ended = flight.awaited = true;
    recycle();
    if (failure) {
      gpu.withdraw(*failure);
      throw *failure;
    }
  }

  void abandon(const void *owner, void *on) noexcept override {
    std::lock_guard lock(mutex);
    for (Flight &flight : flights)
      if (flight.ticket.owner == owner && !std::exchange(flight.awaited, true))
        driver().cuStreamWaitEvent(CUstream(on), flight.done.handle, 0);
    recycle();
    // The failed run has reported it, so the device's next one need not.
    if (failure)
      gpu.withdraw(*failure);
  }

  void beginReplay(const char *name, void *on) override {
    track({name, SHIPLAP_ALL_REDUCE}, on, {this, 0});
  }

  void endReplay(void *on) override {
    std::lock_guard lock(mutex);
    Flight &flight = find({this, 0});
    flight.done.record(on);
    flight.queued = flight.awaited = true;
    flight.since = 0;
  }

  std::string getOldestUnfinished() override {
    std::lock_guard lock(mutex);
    if (failure)
      return failedName;
    for (const Flight &flight : flights)
      if (!flight.ended &&
          driver().cuEventQuery(flight.done.handle) != CUDA_SUCCESS)
        return flight.name;
    return "";
  }

private:
  void check(ncclResult_t result) const {
    if (result != ncclSuccess && result != ncclInProgress)
      fail(SHIPLAP_COMMUNICATION_ERROR, explain(result));
  }

  /// The code's name, such as "unhandled system error", seldom gives the cause.
  std::string explain(ncclResult_t result) const {
    std::string_view last = api.ncclGetLastError(nullptr);
    return concat("NCCL reports: ", api.ncclGetErrorString(result),
                  last.empty() ? "" : ". Its last message: ", last);
  }

  /// A call on a non-blocking communicator goes on in the background, and what
  /// it queues is not on the stream until that ends.
  ncclResult_t settle(ncclResult_t result) const {
    int64_t begin = now();
    for (int tries = 0;
         result == ncclInProgress && !isOverdue(begin) && !aborting; ++tries) {
      if (tries > 100)
        std::this_thread::sleep_for(tries > 1000 ? 2000us : 20us);
      if (ncclResult_t status = api.ncclCommGetAsyncError(comm, &result))
        return status;
    }
    return result;
  }

  void complete(ncclResult_t result) const {
    check(result = settle(result));
    if (result == ncclInProgress)
      fail(SHIPLAP_COMMUNICATION_ERROR, "no answer from the other ranks in ",
           timeout, " s");
  }

  bool isOverdue(int64_t since) const {
    return double(now() - since) > timeout * 1e9;
  }

  void join(const shiplap_communicator_options &options, const void *config) {
    rank = options.rank;
    size = options.world_size;
    ncclUniqueId id{};
    if (rank == 0)
      check(api.ncclGetUniqueId(&id));
    if (options.broadcast) {
      if (options.broadcast(options.broadcast_context, &id, sizeof id))
        fail(SHIPLAP_COMMUNICATION_ERROR, "rank ", rank, " of ", size,
             " could not meet the others: its broadcast function failed");
      return initialise(id, config);
    }
    Rendezvous rendezvous(options.rendezvous, rank, size, timeout);
    if (rank == 0)
      rendezvous.publish("nccl", std::string(id.internal, sizeof id.internal));
    rendezvous.await("nccl").copy(id.internal, sizeof id.internal);
    initialise(id, config);
    rendezvous.close();
  }

  void initialise(const ncclUniqueId &id, const void *given) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (given) { // Each release adds fields at the end.
      size_t bytes =
          std::min(*static_cast<const size_t *>(given), sizeof config);
      std::memcpy(&config, given, bytes);
      config.size = bytes;
    } else {
      config.maxCTAs = gpu.collectiveProcessors;
    }
    config.blocking = 0; // Only such a communicator can be aborted safely.
    complete(api.ncclCommInitRankConfig(&comm, size, id, rank, &config));
  }

  void enqueue(const Collective &collective, void *after, Ticket ticket,
               Timing timing) override {
    bool reduces = collective.kind == SHIPLAP_ALL_REDUCE ||
                   collective.kind == SHIPLAP_REDUCE_SCATTER;
    if (reduces && collective.dtype == SHIPLAP_I16)
      fail(SHIPLAP_INVALID_ARGUMENT,
           describe(collective.kind, collective.name, collective.peer),
           ": NCCL cannot reduce int16");
    std::lock_guard calling(calls);
    Flight &flight = track(collective, after, ticket);
    try {
      NvtxRange range(collective.name);
      flight.ready.holdBack(stream);
      if (timing.stopwatch)
        timing.stopwatch->mark(timing.interval->begin, stream);
      reduces ? reduce(collective) : move(collective);
      if (timing.stopwatch)
        timing.stopwatch->mark(timing.interval->end, stream);
      flight.done.record(stream);
    } catch (const Error &error) {
      std::lock_guard lock(mutex);
      noteFailure(flight, error.what());
      throw *failure;
    }
    std::lock_guard lock(mutex);
    flight.queued = true;
    flight.since = 0;
  }

  /// The watchdog knows of a collective before NCCL does, whose call may hang.
  Flight &track(const Collective &collective, void *after, Ticket ticket) {
    std::lock_guard lock(mutex);
    if (failure)
      throw *failure;
    if (spare.empty())
      spare.emplace_back();
    Flight &flight = spare.front();
    flight.ready.record(after);
    flight.ticket = ticket;
    flight.kind = collective.kind;
    flight.peer = collective.peer;
    flight.name = collective.name;
    // A captured one is not running, and its events may not be queried.
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    driver().cuStreamIsCapturing(CUstream(after), &capture);
    flight.ended = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    flight.queued = flight.awaited = false;
    flight.since = now();
    flights.splice(flights.end(), spare, spare.begin());
    if (idle)
      changed.notify_all();
    return flight;
  }

  void reduce(const Collective &c) {
    constexpr ncclDataType_t types[kDTypeCount] = {
        ncclFloat32,  ncclFloat16, ncclBfloat16, ncclFloat64, ncclInt8,
        ncclNumTypes, ncclInt32,   ncclInt64,    ncclUint8,   ncclUint8};
    constexpr ncclRedOp_t ops[] = {ncclSum, ncclAvg, ncclMin, ncclMax,
                                   ncclProd};
    bool divides = divider && c.reduction == SHIPLAP_MEAN &&
                   (c.dtype == SHIPLAP_F16 || c.dtype == SHIPLAP_BF16);
    ncclRedOp_t op = divides ? ncclSum : ops[c.reduction];
    // In place it divides first, as stock DDP does, so the sum stays finite.
    if (divides && c.kind == SHIPLAP_ALL_REDUCE)
      divider->divide(c.dtype, c.output, c.outputElements, size, stream);
    auto function = c.kind == SHIPLAP_ALL_REDUCE ? api.ncclAllReduce
                                                 : api.ncclReduceScatter;
    complete(function(c.input, c.output, c.outputElements, types[c.dtype], op,
                      comm, stream));
    if (divides && c.kind == SHIPLAP_REDUCE_SCATTER)
      divider->divide(c.dtype, c.output, c.outputElements, size, stream);
  }

  /// The collectives that do no arithmetic move bytes.
  void move(const Collective &c) {
    size_t width = byteWidth(c.dtype);
    size_t in = c.inputElements * width, out = c.outputElements * width;
    if (c.kind == SHIPLAP_ALL_GATHER)
      return complete(
          api.ncclAllGather(c.input, c.output, in, ncclUint8, comm, stream));
    if (c.kind == SHIPLAP_BROADCAST)
      return complete(api.ncclBroadcast(c.input, c.output, in, ncclUint8,
                                        c.peer, comm, stream));
    if (c.kind == SHIPLAP_SEND)
      return complete(
          api.ncclSend(c.input, in, ncclUint8, c.peer, comm, stream));
    if (c.kind == SHIPLAP_RECV)
      return complete(
          api.ncclRecv(c.output, out, ncclUint8, c.peer, comm, stream));

    check(api.ncclGroupStart());
    char *from = c.input, *to = c.output;
    ncclResult_t refusal = ncclSuccess; // The group must be closed even so.
    for (int other = 0; other < size; ++other) {
      size_t sent = c.inputSplits ? c.inputSplits[other] * width : in / size;
      size_t received =
          c.outputSplits ? c.outputSplits[other] * width : out / size;
      for (ncclResult_t result :
           {api.ncclSend(from, sent, ncclUint8, other, comm, stream),
            api.ncclRecv(to, received, ncclUint8, other, comm, stream)})
        if (result != ncclSuccess && result != ncclInProgress)
          refusal = result;
      from += sent;
      to += received;
    }
    ncclResult_t result = api.ncclGroupEnd();
    check(refusal);
    complete(result);
  }

  // The rest is called with `mutex` held.

  Flight &find(Ticket ticket) {
    auto flight = std::ranges::find_if(flights, [&](const Flight &other) {
      return other.ticket == ticket && !other.awaited;
    });
    if (flight == flights.end())
      fail(SHIPLAP_INVALID_ARGUMENT, "no collective in flight has this ticket");
    return *flight;
  }

  void recycle() {
    for (auto flight = flights.begin(); flight != flights.end();) {
      auto current = flight++;
      if (current->ended && current->awaited)
        spare.splice(spare.end(), flights, current);
    }
  }

  void noteFailure(const Flight &flight, const std::string &reason) {
    if (failure)
      return;
    failure.emplace(
        SHIPLAP_COMMUNICATION_ERROR,
        concat(describe(flight.kind, flight.name.c_str(), flight.peer),
               " failed: ", reason));
    failedName = flight.name;
    gpu.post(*failure);
    changed.notify_all();
  }

  /// Two threads that poll at once can both free the job of a call. A call that
  /// is under way polls for itself.
  ncclResult_t pollUnlessCalling() {
    std::unique_lock calling(calls, std::try_to_lock);
    ncclResult_t state = ncclInProgress;
    ncclResult_t status =
        calling ? api.ncclCommGetAsyncError(comm, &state) : ncclSuccess;
    return status == ncclSuccess ? state : status;
  }

  /// Looks at the oldest collective that has not ended; false if there is none.
  bool inspect() {
    for (Flight &flight : flights) {
      if (flight.ended)
        continue;
      if (flight.queued) {
        CUresult done = driver().cuEventQuery(flight.done.handle);
        if ((flight.ended = done == CUDA_SUCCESS))
          continue;
        ncclResult_t state = ncclSuccess;
        if (done != CUDA_ERROR_NOT_READY)
          noteFailure(flight, cuda::describe(done));
        else
          state = pollUnlessCalling();
        if (state != ncclSuccess && state != ncclInProgress)
          noteFailure(flight, explain(state));
        if (!flight.since &&
            driver().cuEventQuery(flight.ready.handle) == CUDA_SUCCESS)
          flight.since = now();
      }
      if (flight.since && isOverdue(flight.since))
        noteFailure(flight, concat("no answer from the other ranks in ",
                                   timeout, " s"));
      return true;
    }
    return false;
  }

  void watch() {
    Device::Scope scope(gpu);
    // Otherwise its queries would spoil another thread's capture.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    std::unique_lock lock(mutex);
    while (!failure) {
      idle = !inspect();
      recycle();
      if (idle && closing)
        return;
      if (idle)
        changed.wait(lock);
      else if (!failure)
        changed.wait_for(lock, closing ? 1ms : 50ms);
    }
    lock.unlock();
    // A call that is under way gets a moment to leave. If it is stuck inside a
    // blocking communicator, only the abort will free it.
    aborting = true;
    std::unique_lock calling(calls, std::chrono::system_clock::now() + 1s);
    if (borrowed && abortHook)
      abortHook(abortContext);
    else
      api.ncclCommAbort(comm);
  }

  const Nccl &api;
  Gpu &gpu;
  ncclComm_t comm;
  const bool borrowed;
  void (*const abortHook)(void *);
  void *const abortContext;
  CUstream stream = nullptr;
  const Divider *divider = nullptr;
  std::thread watchdog;
  std::atomic<bool> aborting = false;
  std::timed_mutex calls; // held, before `mutex`, while NCCL queues work

  std::mutex mutex; // guards what follows
  std::condition_variable changed;
  std::list<Flight> flights, spare;
  std::optional<Error> failure;
  std::string failedName;
  bool idle = false, closing = false;
};

} // namespace

std::unique_ptr<Communicator>
cuda::createNccl(Gpu &gpu, const shiplap_communicator_options &options,
                 const void *config) {
  Device::Scope scope(gpu);
  auto communicator = std::make_unique<NcclCommunicator>(gpu, options);
  communicator->connect(options, config);
  return communicator;
}
