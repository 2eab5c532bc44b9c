// NCCL, between processes on one machine. In a collective every rank sends its
// input to every other and combines them in rank order, so all get equal bits.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_NCCL_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_NCCL_H

#include "test/emulator/standins/Device.h"
#include "test/emulator/standins/Mailbox.h"

#include <nccl.h>
#include <thread>

struct ncclComm {
  ncclComm(const char *folder, int size, int rank, const std::string &gpu)
      : mailbox(folder, rank, gpu), size(size), rank(rank), sends(size),
        receives(size) {}

  /// What a non-blocking communicator has accepted, but will not put on its
  /// stream until it is asked for its state.
  struct Job {
    /// False while it waits for other ranks.
    std::function<bool()> tryToEnqueue;
    std::chrono::steady_clock::time_point due;
    std::optional<std::thread::id> poller;
  };

  shiplap::emulator::Mailbox mailbox;
  int size, rank;
  CUcontext context = shiplap::emulator::Device::currentContext();
  bool blocking = true, finalizing = false, closed = false;
  std::optional<Job> job;
  ncclResult_t state = ncclInProgress;
  /// How many of each have been issued; the number tags the messages.
  uint64_t collectives = 0;
  std::vector<uint64_t> sends, receives;
  /// How many calls have been captured, for each peer and direction.
  std::map<std::pair<int, bool>, uint64_t> captures;
  shiplap::emulator::Point last;
  /// Each graph that has one of its operations holds this.
  std::shared_ptr<bool> captured = std::make_shared<bool>();
};

namespace shiplap::emulator::nccl {

using Communicator = std::shared_ptr<ncclComm>;

/// A device runs its operations in the order of issue, across communicators, as
/// with NCCL_LAUNCH_ORDER_IMPLICIT=1. This is its latest.
Point &lastOperationOf(CUcontext context);

ncclResult_t refuse(const std::string &reason,
                    ncclResult_t status = ncclInvalidArgument);

/// Runs `body` under the device's mutex, if the handle is a communicator's.
ncclResult_t
with(ncclComm_t handle,
     const std::function<ncclResult_t(const Communicator &)> &body);

} // namespace shiplap::emulator::nccl

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_NCCL_H
