#include "runtime/core/Executor.h"
#include "runtime/core/Error.h"

#include <optional>
#include <utility>

using namespace shiplap;
using namespace shiplap::runtime;

namespace {

/// All of a run's state is in the caller's struct. Its `internal` is null
/// unless the run is under way: then it is the run's stopwatch if it is timed,
/// and otherwise the struct itself.
class Executor {
public:
  Executor(const Binding &binding, shiplap_run_state &state)
      : binding(binding), state(state), device(*binding.module->device),
        scope(device) {}

  void begin() {
    checkBuffers(0);
    for (size_t i = 0; i < groupCount(); ++i)
      if (Communicator *engine = engineOf(i);
          engine && &engine->device != &device)
        fail(SHIPLAP_INVALID_ARGUMENT, "the communicator of the group '",
             binding.module->signature.group_names[i],
             "' is for another device");
    if (binding.readsFaults)
      device.clearReportedFaults(state.stream);
    device.reportErrors();
    state.command = 0;
    state.internal = &state;
    if (state.timings)
      state.internal = device.startStopwatch(state.stream).release();
  }

  /// `resuming`: the run has already paused before the current command.
  shiplap_status proceed(bool resuming) {
    shiplap_status status = advance(resuming);
    if (fault)
      throw *fault;
    return status;
  }

  void abandon() {
    for (size_t i = 0; i < groupCount(); ++i)
      if (Communicator *engine = engineOf(i))
        engine->abandon(&state, state.stream);
    end();
  }

private:
  shiplap_status advance(bool resuming) try {
    if (resuming)
      checkBuffers(state.command);
    for (; state.command < binding.steps.size(); ++state.command) {
      const Binding::Step &step = binding.steps[state.command];
      bool callers = isCallers(step.command);
      bool asked = state.pause_at && state.command == state.pause_at;
      if (!std::exchange(resuming, false) &&
          (callers || asked || state.flags & SHIPLAP_RUN_STEP)) {
        if (callers || asked)
          synchronizeIfAsked();
        if (callers)
          mark(state.command, &shiplap_interval::begin);
        return SHIPLAP_PAUSED;
      }
      callers ? noteCallersWork(step.command) : perform(step);
    }
    synchronizeIfAsked();
    if (Stopwatch *watch = stopwatch())
      watch->finish();
    end();
    return SHIPLAP_OK;
  } catch (...) {
    abandon();
    throw;
  }

  /// Checks those that are used from command `begin` until the next `pause_at`.
  void checkBuffers(size_t begin) const {
    const shiplap_layout &layout = binding.layout;
    const shiplap_signature &signature = binding.module->signature;
    if (!state.buffers)
      fail(SHIPLAP_INVALID_ARGUMENT, "the run's buffers are NULL");
    size_t end = state.pause_at > begin ? state.pause_at : binding.steps.size();
    for (size_t i = 0; i < layout.buffer_count; ++i) {
      const shiplap_lifetime &lifetime = layout.buffer_lifetimes[i];
      if (lifetime.end <= begin || end <= lifetime.begin)
        continue;
      auto address = reinterpret_cast<uintptr_t>(state.buffers[i]);
      size_t alignment = layout.buffer_alignments[i];
      if (!layout.buffer_bytes[i] || (address && !(address & (alignment - 1))))
        continue;
      std::string name = i + 1 == layout.buffer_count ? "the workspace"
                         : i < signature.input_count
                             ? concat("input '", signature.input_names[i], "'")
                             : concat("output buffer ", i);
      if (!address)
        fail(SHIPLAP_INVALID_ARGUMENT, name, " has no memory");
      fail(SHIPLAP_INVALID_ARGUMENT, name, " must be aligned to ", alignment,
           " bytes");
    }
  }

  size_t groupCount() const { return binding.module->signature.group_count; }

  Communicator *engineOf(size_t group) const {
    return state.communicators && state.communicators[group]
               ? state.communicators[group]->engine.get()
               : nullptr;
  }

  bool isCallers(const shiplap_command &command) const {
    if (command.kind == SHIPLAP_COMMAND_START ||
        command.kind == SHIPLAP_COMMAND_WAIT)
      return !engineOf(command.group);
    return command.kind == SHIPLAP_COMMAND_CALL;
  }

  Stopwatch *stopwatch() const {
    return state.internal == &state ? nullptr
                                    : static_cast<Stopwatch *>(state.internal);
  }

  void mark(size_t command, int64_t shiplap_interval::*side) const {
    if (Stopwatch *watch = stopwatch())
      watch->mark(state.timings[command].*side, state.stream);
  }

  void synchronizeIfAsked() const {
    if (state.flags & SHIPLAP_RUN_SYNCHRONIZE)
      device.synchronize(state.stream);
  }

  void compute(const Operation &operation) try {
    operation.run(state);
  } catch (const Error &error) {
    if (!(state.flags & SHIPLAP_RUN_PAST_FAULTS) ||
        (error.status != SHIPLAP_INDEX_OUT_OF_RANGE &&
         error.status != SHIPLAP_DIVISION_BY_ZERO))
      throw;
    if (!fault)
      fault = error;
  }

  void perform(const Binding::Step &step) {
    const shiplap_command &command = step.command;
    if (command.kind == SHIPLAP_COMMAND_START) {
      Timing timing;
      if (stopwatch())
        timing = {stopwatch(), &state.timings[state.command]};
      return engineOf(command.group)
          ->start(command, state.buffers, state.stream, {&state, state.command},
                  timing);
    }
    mark(state.command, &shiplap_interval::begin);
    if (command.kind == SHIPLAP_COMMAND_WAIT)
      engineOf(command.group)->wait({&state, command.id}, state.stream);
    else if (step.operation)
      compute(*step.operation);
    mark(state.command, &shiplap_interval::end);
  }

  /// All that is known of the caller's collective is that its wait ends it.
  void noteCallersWork(const shiplap_command &command) const {
    if (command.kind == SHIPLAP_COMMAND_WAIT)
      mark(command.id, &shiplap_interval::end);
    if (command.kind != SHIPLAP_COMMAND_START)
      mark(state.command, &shiplap_interval::end);
  }

  void end() {
    delete stopwatch();
    state.internal = nullptr;
  }

  const Binding &binding;
  shiplap_run_state &state;
  Device &device;
  Device::Scope scope;
  /// The first that the run has gone past.
  std::optional<Error> fault;
};

} // namespace

shiplap_status runtime::run(const Binding &binding, shiplap_run_state &state) {
  if (!binding.module->device)
    fail(SHIPLAP_INVALID_ARGUMENT, "the module was loaded on no device");
  if (state.internal)
    fail(SHIPLAP_INVALID_ARGUMENT,
         "the run's state is not zeroed, or belongs to a paused run");
  if (state.threads < 0)
    fail(SHIPLAP_INVALID_ARGUMENT, "a run cannot have ", state.threads,
         " threads");
  Executor executor(binding, state);
  executor.begin();
  return executor.proceed(/*resuming=*/false);
}

shiplap_status runtime::resume(const Binding &binding,
                               shiplap_run_state &state) {
  if (!state.internal || !binding.module->device)
    fail(SHIPLAP_INVALID_ARGUMENT, "the run is not paused");
  return Executor(binding, state).proceed(/*resuming=*/true);
}

void runtime::cancel(const Binding &binding, shiplap_run_state &state) {
  if (state.internal && binding.module->device)
    Executor(binding, state).abandon();
}
