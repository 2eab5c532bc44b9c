// What the Python package needs of the library beyond shiplap/runtime.h. The
// two ship together, so any of this may change in any release.
#ifndef SHIPLAP_RUNTIME_CORE_INTERNAL_H
#define SHIPLAP_RUNTIME_CORE_INTERNAL_H

#include "shiplap/runtime.h"

/// A flag of shiplap_bind: no collective will run, so kernels take every SM.
inline constexpr uint32_t kBindWithoutCollectives = 1U << 30;

extern "C" {

/// As shiplap_communicator_create. A new NCCL group follows `ncclConfig`, an
/// ncclConfig_t of the loaded library's release, unless that is NULL.
SHIPLAP_API shiplap_status shiplap_internal_communicator_create(
    const shiplap_communicator_options *options, const void *ncclConfig,
    shiplap_communicator **communicator);

/// Runs a CPU's binding that never pauses. `words` are the binding, the number
/// of threads and each buffer's address: ctypes converts one argument in far
/// less time than it fills a struct. If an input is misaligned, nothing runs,
/// and the status is SHIPLAP_PAUSED.
SHIPLAP_API shiplap_status shiplap_internal_run_packed(void *const *words);

/// The name of the oldest collective that has failed or has not ended, or "".
/// It is valid until this thread's next call.
SHIPLAP_API const char *
shiplap_internal_oldest_unfinished(shiplap_communicator *communicator);

/// Call it with a name before `stream` replays a CUDA graph that holds the
/// communicator's collectives, and with NULL afterwards. A hang or a failure in
/// between is then reported. The first call also reports the device's errors.
SHIPLAP_API shiplap_status
shiplap_internal_watch_replay(int32_t gpu, shiplap_communicator *communicator,
                              const char *name, void *stream);

/// Says how many SMs a collective may take, for the bindings made from now on.
SHIPLAP_API shiplap_status
shiplap_internal_set_collective_processors(int32_t gpu, int32_t count);
}

#endif // SHIPLAP_RUNTIME_CORE_INTERNAL_H
