// How NCCL's communicators are made, asked for their state and closed.
#include "test/emulator/standins/Driver.h"
#include "test/emulator/standins/Nccl.h"

#include <cstring>
#include <random>
#include <set>

using namespace shiplap::emulator;
using namespace shiplap::emulator::nccl;

/// For tests: what the latest communicator was configured with.
extern "C" {
int shiplapEmulatorLatestMaxCtas;
}

namespace {

auto &communicators = *new std::map<ncclComm_t, Communicator>;
char lastError[1024];

/// Empty if the ranks may share it.
std::string nameOfCurrentGpu() {
  if (settings::number("NCCL_MULTI_RANK_GPU_ENABLE", 0))
    return "";
  return join("GPU ", Device::currentContext()->slot, " of the host '",
              settings::text("NCCL_HOSTID"), "'");
}

/// The real one may synchronise the device meanwhile.
ncclResult_t finishJoining(ncclComm &comm) {
  for (int peer = 0; peer < comm.size; ++peer)
    if (!comm.mailbox.hasJoined(peer))
      return ncclInProgress;
  if (!Device::get().tryToReach(lastOperationOf(comm.context)))
    return ncclInProgress;
  std::set<std::string> gpus;
  for (int peer = 0; peer < comm.size; ++peer)
    if (std::string gpu = comm.mailbox.cardOf(peer);
        !gpu.empty() && !gpus.insert(gpu).second)
      return refuse("two ranks use " + gpu, ncclInvalidUsage);
  return ncclSuccess;
}

ncclResult_t pollState(ncclComm &comm) {
  if (comm.job) {
    // The real one lets both finish the job, and then both free it.
    auto self = std::this_thread::get_id();
    if (std::exchange(comm.job->poller, self).value_or(self) != self) {
      comm.job.reset();
      return comm.state = refuse("two threads poll one communicator at a time",
                                 ncclInvalidUsage);
    }
    if (std::chrono::steady_clock::now() >= comm.job->due &&
        comm.job->tryToEnqueue())
      comm.job.reset();
    return ncclInProgress;
  }
  if (comm.finalizing && comm.state == ncclSuccess) {
    if (!Device::get().tryToReach(comm.last))
      return ncclInProgress;
    Device::get().synchronize(comm.last);
  }
  if (comm.state == ncclInProgress)
    comm.state = finishJoining(comm);
  return comm.state;
}

ncclResult_t settle(ncclComm_t handle) {
  ncclResult_t state = ncclInProgress;
  while (!ncclCommGetAsyncError(handle, &state) && state == ncclInProgress)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return state;
}

ncclResult_t closeCommunicator(ncclComm_t handle, bool waits) {
  if (!handle)
    return ncclSuccess;
  return with(handle, [&](const Communicator &comm) {
    if (waits && comm->captured.use_count() > 1)
      return refuse("the real one hangs until its graphs are destroyed",
                    ncclInvalidUsage);
    if (waits)
      Device::get().synchronize(comm->last);
    comm->closed = true;
    comm->job.reset();
    comm->mailbox.leave(comm->size);
    communicators.erase(handle);
    return ncclSuccess;
  });
}

} // namespace

Point &nccl::lastOperationOf(CUcontext context) {
  static auto &points = *new std::map<CUcontext, Point>;
  return points[context];
}

ncclResult_t nccl::refuse(const std::string &reason, ncclResult_t status) {
  report("NCCL: " + reason);
  std::snprintf(lastError, sizeof lastError, "%s", reason.c_str());
  return status;
}

ncclResult_t
nccl::with(ncclComm_t handle,
           const std::function<ncclResult_t(const Communicator &)> &body) {
  std::lock_guard lock(Device::get().mutex);
  auto found = communicators.find(handle);
  if (found == communicators.end())
    return refuse("the handle is not that of a communicator");
  try {
    return body(Communicator(found->second));
  } catch (const Fault &fault) {
    return refuse(fault.what());
  }
}

const char *ncclGetErrorString(ncclResult_t result) {
  switch (result) {
  case ncclSuccess:
    return "no error";
  case ncclInvalidArgument:
    return "invalid argument";
  case ncclInvalidUsage:
    return "invalid usage";
  case ncclRemoteError:
    return "a remote process exited";
  case ncclInProgress:
    return "in progress";
  default:
    return "system error";
  }
}

const char *ncclGetLastError(ncclComm_t) { return lastError; }

ncclResult_t ncclGetVersion(int *version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  std::random_device entropy;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "shiplap-nccl-%08x%08x",
                entropy(), entropy());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size,
                                    ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
  std::string name(id.internal, strnlen(id.internal, sizeof id.internal));
  if (rank < 0 || rank >= size)
    return refuse(join("there is no rank ", rank, " among ", size));
  if (config && config->magic != initial.magic)
    return refuse("the configuration was not initialised");
  if (!name.starts_with("shiplap-nccl-") || name.find('/') != name.npos)
    return refuse("the identifier did not come from ncclGetUniqueId");
  shiplapEmulatorLatestMaxCtas = (config ? *config : initial).maxCTAs;
  if (ensureContext())
    return refuse("there is no device", ncclUnhandledCudaError);
  bool blocking =
      settings::number("NCCL_COMM_BLOCKING", !config || config->blocking != 0);
  try {
    auto folder = std::filesystem::temp_directory_path() / name;
    auto comm = std::make_shared<ncclComm>(folder.c_str(), size, rank,
                                           nameOfCurrentGpu());
    comm->blocking = blocking;
    std::lock_guard lock(Device::get().mutex);
    communicators[ *handle = comm.get()] = comm;
  } catch (const std::runtime_error &error) {
    return refuse(error.what(), ncclSystemError);
  }
  return blocking ? settle(*handle) : ncclInProgress;
}

ncclResult_t ncclCommInitRank(ncclComm_t *handle, int size, ncclUniqueId id,
                              int rank) {
  return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key,
                           ncclComm_t *child, ncclConfig_t *config) {
  struct Member {
    int color, key;
    ncclUniqueId id;
  } own{color, key};
  ncclGetUniqueId(&own.id);
  Communicator parent;
  std::string tag;
  if (ncclResult_t result = with(handle, [&](const Communicator &comm) {
        parent = comm;
        tag = join("split-", comm->collectives++);
        for (int rank = 0; rank < comm->size; ++rank)
          comm->mailbox.send(rank, tag,
                             {reinterpret_cast<char *>(&own), sizeof own});
        return ncclSuccess;
      }))
    return result;

  std::map<std::pair<int, int>, ncclUniqueId> members; // by key, then by rank
  for (int rank = 0; rank < parent->size; ++rank) {
    std::optional<std::string> message;
    for (bool alive = true; !(message = parent->mailbox.receive(rank, tag));
         alive = parent->mailbox.isAlive(rank)) {
      if (!alive)
        return refuse(join("rank ", rank, " has gone"), ncclRemoteError);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    Member other;
    std::memcpy(&other, message->data(), sizeof other);
    if (other.color == color)
      members[{other.key, rank}] = other.id;
  }
  *child = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR)
    return ncclSuccess;
  ncclConfig_t inherited = NCCL_CONFIG_INITIALIZER;
  inherited.blocking = parent->blocking;
  int rank = std::distance(members.begin(), members.find({key, parent->rank}));
  Device::pushContext(parent->context);
  ncclResult_t result =
      ncclCommInitRankConfig(child, members.size(), members.begin()->second,
                             rank, config ? config : &inherited);
  Device::popContext();
  return result == ncclInProgress ? settle(*child) : result;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return with(handle, [](const Communicator &comm) {
    if (!comm->blocking) {
      comm->finalizing = true;
      return ncclInProgress;
    }
    Device::get().synchronize(comm->last);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return closeCommunicator(handle, true);
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return closeCommunicator(handle, false);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *state) {
  return with(handle, [&](const Communicator &comm) {
    *state = pollState(*comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommCount(const ncclComm_t handle, int *size) {
  return with(handle, [&](const Communicator &comm) {
    *size = comm->size;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommUserRank(const ncclComm_t handle, int *rank) {
  return with(handle, [&](const Communicator &comm) {
    *rank = comm->rank;
    return ncclSuccess;
  });
}

// A buffer that the program registers itself only makes the real one faster.

ncclResult_t ncclCommRegister(const ncclComm_t, void *start, size_t,
                              void **registration) {
  *registration = start;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void *) {
  return ncclSuccess;
}
