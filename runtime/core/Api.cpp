// The C API. No exception gets past this file.
#include "runtime/core/Error.h"
#include "runtime/core/Executor.h"
#include "runtime/core/Internal.h"
#include "runtime/cuda/Gpu.h"
#include "shiplap/runtime.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <unistd.h>

using namespace shiplap::runtime;

struct shiplap_module {
  BindingCache bindings;
};

struct shiplap_binding {
  std::shared_ptr<const Binding> bound;
};

static thread_local std::string lastError;

template <typename Body>
static shiplap_status guarded(Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>)
      return body(), SHIPLAP_OK;
    else
      return body();
  } catch (const Error &error) {
    lastError = error.what();
    return error.status;
  } catch (const std::bad_alloc &) {
    lastError = "out of memory";
    return SHIPLAP_OUT_OF_MEMORY;
  } catch (const std::exception &error) {
    lastError = error.what();
    return SHIPLAP_DEVICE_ERROR;
  }
}

template <typename T>
static T &required(T *pointer, const char *name) {
  if (!pointer)
    fail(SHIPLAP_INVALID_ARGUMENT, "'", name, "' is NULL");
  return *pointer;
}

template <typename T>
static T &sized(T *pointer, const char *name) {
  T &value = required(pointer, name);
  if (value.struct_size < sizeof(T))
    fail(SHIPLAP_INVALID_ARGUMENT, "the struct_size of '", name,
         "' is not set");
  return value;
}

static void checkFlags(uint32_t flags, uint32_t known) {
  if (flags & ~known)
    fail(SHIPLAP_INVALID_ARGUMENT, "unknown flags ", flags & ~known);
}

const char *shiplap_last_error() { return lastError.c_str(); }

const char *shiplap_version() { return SHIPLAP_VERSION; }

shiplap_status shiplap_device_target(int32_t device, const char **target) {
  return guarded(
      [&] { required(target, "target") = Device::get(device).bestTarget(); });
}

shiplap_status shiplap_module_load(const void *bytes, size_t size,
                                   int32_t device, shiplap_module **module) {
  return guarded([&] {
    required(module, "module") = nullptr;
    std::span file(static_cast<const uint8_t *>(bytes), bytes ? size : 0);
    *module = new shiplap_module{
        BindingCache(std::make_shared<Module>(file, device))};
  });
}

void shiplap_module_release(shiplap_module *module) { delete module; }

const shiplap_signature *
shiplap_module_signature(const shiplap_module *module) {
  return module ? &module->bindings.module->signature : nullptr;
}

shiplap_status shiplap_bind(const shiplap_module *module,
                            const int64_t *symbols, size_t symbolCount,
                            const shiplap_view *inputs, size_t inputCount,
                            uint32_t flags, shiplap_binding **binding) {
  return guarded([&] {
    required(binding, "binding") = nullptr;
    const BindingCache &cache = required(module, "module").bindings;
    const shiplap_signature &signature = cache.module->signature;
    checkFlags(flags, SHIPLAP_BIND_KEEP_INPUTS | kBindWithoutCollectives);
    if (symbols && symbolCount != signature.symbol_count)
      fail(SHIPLAP_INVALID_ARGUMENT, "the module has ", signature.symbol_count,
           " symbols, but got ", symbolCount);
    if (inputs && inputCount != signature.input_count)
      fail(SHIPLAP_INVALID_ARGUMENT, "the module takes ", signature.input_count,
           " inputs, but got ", inputCount);
    std::vector<int64_t> values(signature.symbol_count, SHIPLAP_INFER);
    if (symbols)
      values.assign(symbols, symbols + symbolCount);
    *binding =
        new shiplap_binding{cache.bind(std::move(values), inputs, flags)};
  });
}

void shiplap_binding_release(shiplap_binding *binding) { delete binding; }

const shiplap_layout *shiplap_binding_layout(const shiplap_binding *binding) {
  return binding ? &binding->bound->layout : nullptr;
}

const shiplap_command *shiplap_binding_command(const shiplap_binding *binding,
                                               size_t index) {
  return binding && index < binding->bound->steps.size()
             ? &binding->bound->steps[index].command
             : nullptr;
}

shiplap_status
shiplap_communicator_create(const shiplap_communicator_options *options,
                            shiplap_communicator **communicator) {
  return shiplap_internal_communicator_create(options, nullptr, communicator);
}

shiplap_status shiplap_internal_communicator_create(
    const shiplap_communicator_options *options, const void *ncclConfig,
    shiplap_communicator **communicator) {
  return guarded([&] {
    required(communicator, "communicator") = nullptr;
    *communicator = new shiplap_communicator{
        Communicator::create(sized(options, "options"), ncclConfig), getpid()};
  });
}

shiplap_status shiplap_communicator_start(shiplap_communicator *communicator,
                                          const shiplap_command *command,
                                          void *const *buffers, void *stream,
                                          uint64_t *ticket) {
  return guarded([&] {
    Communicator &engine = *required(communicator, "communicator").engine;
    required(ticket, "ticket") = ++communicator->tickets;
    Device::Scope scope(engine.device);
    engine.start(required(command, "command"), &required(buffers, "buffers"),
                 stream, {communicator, *ticket}, {});
  });
}

shiplap_status shiplap_communicator_wait(shiplap_communicator *communicator,
                                         uint64_t ticket, void *stream) {
  return guarded([&] {
    Communicator &engine = *required(communicator, "communicator").engine;
    Device::Scope scope(engine.device);
    engine.wait({communicator, ticket}, stream);
  });
}

shiplap_status shiplap_communicator_finish(shiplap_communicator *communicator,
                                           uint64_t ticket) {
  return guarded([&] {
    Communicator &engine = *required(communicator, "communicator").engine;
    Device::Scope scope(engine.device);
    engine.finish({communicator, ticket});
  });
}

void shiplap_communicator_release(shiplap_communicator *communicator) {
  // A forked child has none of its threads, and must not speak for the parent.
  if (communicator && communicator->process == getpid())
    delete communicator;
}

shiplap_status shiplap_run(const shiplap_binding *binding,
                           shiplap_run_state *state) {
  return guarded([&] {
    checkFlags(sized(state, "state").flags, SHIPLAP_RUN_SYNCHRONIZE |
                                                SHIPLAP_RUN_STEP |
                                                SHIPLAP_RUN_PAST_FAULTS);
    return run(*required(binding, "binding").bound, *state);
  });
}

shiplap_status shiplap_resume(const shiplap_binding *binding,
                              shiplap_run_state *state) {
  return guarded([&] {
    return resume(*required(binding, "binding").bound, sized(state, "state"));
  });
}

void shiplap_cancel(const shiplap_binding *binding, shiplap_run_state *state) {
  if (binding && state)
    guarded([&] { cancel(*binding->bound, *state); });
}

shiplap_status shiplap_synchronize(int32_t number, void *stream) {
  return guarded([&] {
    Device &device = Device::get(number);
    Device::Scope scope(device);
    device.synchronize(stream);
  });
}

shiplap_status shiplap_internal_run_packed(void *const *words) {
  const auto *binding = static_cast<const shiplap_binding *>(words[0]);
  shiplap_run_state state{};
  state.struct_size = sizeof state;
  state.threads = int32_t(reinterpret_cast<intptr_t>(words[1]));
  state.buffers = words + 2;
  const Binding &bound = *binding->bound;
  for (size_t i = 0; i < bound.module->signature.input_count; ++i)
    if (reinterpret_cast<uintptr_t>(state.buffers[i]) &
        (bound.layout.buffer_alignments[i] - 1))
      return SHIPLAP_PAUSED;
  return shiplap_run(binding, &state);
}

const char *
shiplap_internal_oldest_unfinished(shiplap_communicator *communicator) {
  thread_local std::string name;
  name.clear();
  guarded([&] {
    Communicator &engine = *required(communicator, "communicator").engine;
    Device::Scope scope(engine.device);
    name = engine.getOldestUnfinished();
  });
  return name.c_str();
}

shiplap_status shiplap_internal_watch_replay(int32_t gpu,
                                             shiplap_communicator *communicator,
                                             const char *name, void *stream) {
  return guarded([&] {
    Device &device = Device::get(gpu);
    if (name) {
      device.clearReportedFaults(stream);
      device.reportErrors();
    }
    if (!communicator)
      return;
    Device::Scope scope(device);
    name ? communicator->engine->beginReplay(name, stream)
         : communicator->engine->endReplay(stream);
  });
}

shiplap_status shiplap_internal_set_collective_processors(int32_t gpu,
                                                          int32_t count) {
  return guarded([&] { cuda::Gpu::get(gpu).collectiveProcessors = count; });
}
