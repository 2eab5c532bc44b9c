// Collectives on Gloo. One thread performs them in order, beside the compute.
#include "runtime/core/ConditionVariable.h"
#include "runtime/core/Library.h"
#include "runtime/core/Rendezvous.h"
#include "runtime/cpu/Cpu.h"
#include "runtime/cpu/Reductions.h"

#include <algorithm>
#include <csignal>
#include <list>
#include <thread>

using namespace shiplap::runtime;

namespace {

/// Gloo ends the process if ranks disagree on a size, so they compare first.
struct Summary {
  int64_t kind, dtype, reduction, root, elements;
  bool operator==(const Summary &) const = default;
};

struct Flight {
  Collective collective;
  std::string name;
  GlooEngine::Splits sent, received;
  Ticket ticket;
  Timing timing;
  /// A transfer has its own, since the peers may start theirs in any order.
  std::thread thread;
  bool begun = false, ended = false;
};

/// Gloo's write to a rank that has left raises SIGPIPE, which would end the
/// process. Threads that start during this one's life get an error instead.
class BlockedSigpipe {
public:
  BlockedSigpipe() {
    sigset_t pipe;
    sigemptyset(&pipe);
    sigaddset(&pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe, &before);
  }
  BlockedSigpipe(const BlockedSigpipe &) = delete;
  ~BlockedSigpipe() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }

private:
  sigset_t before;
};

class GlooCommunicator final : public Communicator {
public:
  explicit GlooCommunicator(const shiplap_communicator_options &options)
      : Communicator(cpu::device(), options.timeout) {
    rank = options.rank;
    size = options.world_size;
    decltype(&shiplap_connect_gloo) connect;
    Library("Gloo", {Library::runtimeFolder() + "/libshiplap_gloo.so"},
            "install libgloo0")
        .resolve(connect, "shiplap_connect_gloo");
    BlockedSigpipe blocked;
    Rendezvous folder(options.rendezvous, rank, size, timeout);
    try {
      engine.reset(connect(
          {rank, size, options.address ? options.address : "127.0.0.1", timeout,
           [&](auto &key, auto &value) { folder.publish(key, value); },
           [&](auto &key) { return folder.await(key); }}));
    } catch (const std::exception &error) {
      fail(SHIPLAP_COMMUNICATION_ERROR, "rank ", rank, " of ", size,
           " cannot connect: ", error.what());
    }
    folder.close();
    sends.resize(size);
    receives.resize(size);
    worker = std::thread([this] { serve(); });
  }

  ~GlooCommunicator() override {
    std::unique_lock lock(mutex);
    while (!flights.empty())
      retire(flights.begin(), lock);
    closing = true;
    changed.notify_all();
    lock.unlock();
    worker.join();
  }

  void wait(Ticket ticket, void *) override {
    std::unique_lock lock(mutex);
    auto flight = std::ranges::find(flights, ticket, &Flight::ticket);
    if (flight == flights.end())
      fail(SHIPLAP_INVALID_ARGUMENT, "no collective in flight has this ticket");
    retire(flight, lock);
    if (failure)
      throw *failure;
  }

  void abandon(const void *owner, void *) noexcept override {
    std::unique_lock lock(mutex);
    for (auto flight = flights.begin(); flight != flights.end();)
      flight = flight->ticket.owner == owner ? retire(flight, lock) : ++flight;
  }

private:
  std::list<Flight>::iterator retire(std::list<Flight>::iterator flight,
                                     std::unique_lock<std::mutex> &lock) {
    changed.wait(lock, [&] { return flight->ended; });
    if (flight->thread.joinable())
      flight->thread.join();
    return flights.erase(flight);
  }

  void enqueue(const Collective &c, void *, Ticket ticket,
               Timing timing) override {
    auto split = [&](const int64_t *splits, int64_t elements) {
      GlooEngine::Splits bytes(c.kind == SHIPLAP_ALL_TO_ALL ? size : 0);
      for (size_t i = 0; i < bytes.size(); ++i)
        bytes[i] = (splits ? splits[i] : elements / size) * byteWidth(c.dtype);
      return bytes;
    };
    std::lock_guard lock(mutex);
    if (failure)
      throw *failure;
    flights.push_back({c, c.name, split(c.inputSplits, c.inputElements),
                       split(c.outputSplits, c.outputElements), ticket,
                       timing});
    Flight &flight = flights.back();
    if (c.kind == SHIPLAP_SEND || c.kind == SHIPLAP_RECV) {
      uint32_t number = (c.kind == SHIPLAP_SEND ? sends : receives)[c.peer]++;
      flight.begun = true;
      BlockedSigpipe blocked;
      flight.thread = std::thread([this, &flight, number] {
        perform(flight, [&] { transfer(flight.collective, 2 * number); });
      });
    }
    changed.notify_all();
  }

  void serve() {
    std::unique_lock lock(mutex);
    while (!closing) {
      auto flight = std::ranges::find(flights, false, &Flight::begun);
      if (flight == flights.end()) {
        changed.wait(lock);
        continue;
      }
      flight->begun = true;
      bool hasFailed = failure.has_value();
      lock.unlock();
      perform(*flight, [&] {
        if (!hasFailed)
          collect(*flight);
      });
      lock.lock();
    }
  }

  template <typename Work>
  void perform(Flight &flight, Work work) {
    shiplap_interval interval{now(), 0};
    std::optional<std::string> reason;
    try {
      work();
    } catch (const std::exception &error) {
      reason = error.what();
    }
    interval.end = now();
    std::lock_guard lock(mutex);
    const Collective &c = flight.collective;
    if (reason && !failure)
      failure.emplace(SHIPLAP_COMMUNICATION_ERROR,
                      concat(describe(c.kind, flight.name.c_str(), c.peer),
                             " failed: ", *reason));
    if (flight.timing.interval)
      *flight.timing.interval = interval;
    flight.ended = true;
    changed.notify_all();
  }

  static void compare(const Summary &ours, const Summary &theirs, int peer) {
    auto spell = [](const Summary &summary) {
      return concat(summary.elements, " elements of ",
                    dtypeName(shiplap_dtype(summary.dtype)));
    };
    if (ours.elements != theirs.elements || ours.dtype != theirs.dtype)
      throw std::runtime_error(concat("it has ", spell(ours), ", but rank ",
                                      peer, " has ", spell(theirs)));
    if (ours != theirs)
      throw std::runtime_error(concat("rank ", peer, " is in another one"));
  }

  void transfer(const Collective &c, uint32_t tag) {
    bool isSend = c.kind == SHIPLAP_SEND;
    size_t elements = isSend ? c.inputElements : c.outputElements;
    Summary ours{0, c.dtype, 0, 0, int64_t(elements)}, theirs = ours;
    auto move = [&](void *data, size_t bytes, uint32_t slot) {
      (*engine.*(isSend ? &GlooEngine::send : &GlooEngine::receive))(
          static_cast<char *>(data), bytes, c.peer, slot);
    };
    move(&theirs, sizeof theirs, tag);
    compare(ours, theirs, c.peer);
    if (elements)
      move(isSend ? c.input : c.output, elements * byteWidth(c.dtype), tag + 1);
  }

  void checkSplits(const Flight &flight) {
    GlooEngine::Splits sent = flight.sent, coming(size);
    GlooEngine::Splits words(size, sizeof(int64_t));
    engine->allToAll(reinterpret_cast<char *>(sent.data()), words,
                     reinterpret_cast<char *>(coming.data()), words);
    int8_t differs = coming != flight.received;
    engine->allReduce(reinterpret_cast<char *>(&differs), 1, 1,
                      cpu::findCombine(SHIPLAP_I8, SHIPLAP_MAX));
    if (differs)
      throw std::runtime_error("the ranks' splits do not match");
  }

  void collect(const Flight &flight) {
    const Collective &c = flight.collective;
    Summary ours{c.kind, c.dtype, c.reduction, c.peer,
                 c.kind == SHIPLAP_ALL_TO_ALL ? 0 : int64_t(c.inputElements)};
    std::vector<Summary> all(size);
    engine->allGather(reinterpret_cast<char *>(&ours),
                      reinterpret_cast<char *>(all.data()), sizeof ours);
    for (int other = 0; other < size; ++other)
      compare(ours, all[other], other);

    size_t width = byteWidth(c.dtype), bytes = c.inputElements * width;
    if (c.kind == SHIPLAP_ALL_TO_ALL) {
      checkSplits(flight);
      char none = 0;
      return engine->allToAll(c.input ? c.input : &none, flight.sent,
                              c.output ? c.output : &none, flight.received);
    }
    if (!bytes)
      return;
    if (c.kind == SHIPLAP_ALL_GATHER)
      return engine->allGather(c.input, c.output, bytes);
    if (c.kind == SHIPLAP_BROADCAST)
      return engine->broadcast(c.output, bytes, c.peer);

    // A float is divided first, so that a sum in half precision stays finite.
    bool dividesFirst = c.reduction == SHIPLAP_MEAN && isFloat(c.dtype);
    GlooEngine::Combine combine = cpu::findCombine(c.dtype, c.reduction);
    if (c.kind == SHIPLAP_ALL_REDUCE) {
      if (dividesFirst)
        cpu::divide(c.dtype, c.output, c.inputElements, size);
      engine->allReduce(c.output, bytes, width, combine);
    } else {
      // Gloo has no reduce-scatter, so each rank gets its share from all.
      size_t share = bytes / size;
      GlooEngine::Splits splits(size, int64_t(share));
      shares.resize(bytes);
      engine->allToAll(c.input, splits, shares.data(), splits);
      if (dividesFirst)
        cpu::divide(c.dtype, shares.data(), c.inputElements, size);
      std::copy_n(shares.data(), share, c.output);
      for (size_t at = share; at < bytes; at += share)
        combine(c.output, c.output, &shares[at], c.outputElements);
    }
    if (c.reduction == SHIPLAP_MEAN && !dividesFirst)
      cpu::divide(c.dtype, c.output, c.outputElements, size);
  }

  std::unique_ptr<GlooEngine> engine;
  std::vector<char> shares; // the worker's
  std::thread worker;

  std::mutex mutex; // guards what follows
  std::condition_variable changed;
  std::list<Flight> flights;
  std::vector<uint32_t> sends, receives; // how many, for each peer
  std::optional<Error> failure;
  bool closing = false;
};

} // namespace

std::unique_ptr<Communicator>
cpu::createGloo(const shiplap_communicator_options &options) {
  return std::make_unique<GlooCommunicator>(options);
}
