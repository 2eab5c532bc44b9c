// Runs a binding's commands in order, pausing where the caller must act.
#ifndef SHIPLAP_RUNTIME_CORE_EXECUTOR_H
#define SHIPLAP_RUNTIME_CORE_EXECUTOR_H

#include "runtime/core/Binding.h"
#include "runtime/core/Communicator.h"

#include <atomic>

struct shiplap_communicator {
  std::unique_ptr<shiplap::runtime::Communicator> engine;
  int process; // the one that made it
  std::atomic<uint64_t> tickets = 0;
};

namespace shiplap::runtime {

/// As shiplap_run, shiplap_resume and shiplap_cancel. A run that fails has been
/// cancelled.
shiplap_status run(const Binding &binding, shiplap_run_state &state);
shiplap_status resume(const Binding &binding, shiplap_run_state &state);
void cancel(const Binding &binding, shiplap_run_state &state);

} // namespace shiplap::runtime

#endif // SHIPLAP_RUNTIME_CORE_EXECUTOR_H
