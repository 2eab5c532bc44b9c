// One interface over the engines that perform collectives.
#ifndef SHIPLAP_RUNTIME_CORE_COMMUNICATOR_H
#define SHIPLAP_RUNTIME_CORE_COMMUNICATOR_H

#include "runtime/core/Device.h"

#include <memory>

namespace shiplap::runtime {

/// A collective whose operands have been checked against the group's size.
struct Collective {
  const char *name;
  shiplap_collective kind;
  shiplap_reduction reduction; // for bool, Min or Max
  shiplap_dtype dtype;
  int peer;
  char *input, *output;
  size_t inputElements, outputElements;
  const int64_t *inputSplits, *outputSplits; // null: equal shares
};

/// Names a collective between its start and its wait.
struct Ticket {
  const void *owner;
  uint64_t number;
  bool operator==(const Ticket &) const = default;
};

/// Where to note the times at which a collective begins and ends.
struct Timing {
  Stopwatch *stopwatch = nullptr;
  shiplap_interval *interval = nullptr;
};

/// Thread-safe. Once a collective has failed, all later ones fail too.
class Communicator {
public:
  static std::unique_ptr<Communicator>
  create(const shiplap_communicator_options &options, const void *ncclConfig);
  virtual ~Communicator() = default;

  /// Call these within the device's Scope.
  void start(const shiplap_command &command, void *const *buffers, void *stream,
             Ticket ticket, Timing timing);
  virtual void wait(Ticket ticket, void *stream) = 0;
  /// A wait that blocks this thread, as every wait on a CPU does.
  virtual void finish(Ticket ticket) { wait(ticket, nullptr); }
  /// Lets go of an owner's collectives, once their memory is safe to reuse.
  virtual void abandon(const void *owner, void *stream) noexcept = 0;
  /// Where waits do not block, this tells which collective is stuck.
  virtual std::string getOldestUnfinished() { return ""; }
  /// Between these two, `stream` replays a CUDA graph that holds collectives.
  /// They are then watched as one of that name.
  virtual void beginReplay(const char *name, void *stream) {}
  virtual void endReplay(void *stream) {}

  Device &device;

protected:
  Communicator(Device &device, double timeout)
      : device(device), timeout(timeout) {}
  virtual void enqueue(const Collective &collective, void *stream,
                       Ticket ticket, Timing timing) = 0;
  /// Begins an error message: "all_reduce 'bucket 2' on rank 0 of 4".
  std::string describe(shiplap_collective kind, const char *name,
                       int peer) const;

  const double timeout; // in seconds
  int rank = 0, size = 1;
};

} // namespace shiplap::runtime

#endif // SHIPLAP_RUNTIME_CORE_COMMUNICATOR_H
