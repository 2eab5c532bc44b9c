/* Shiplap's runtime: load a compiled module, bind it to sizes, and run it.
 *
 * Ownership. The caller owns all tensor memory, the workspace included. Each
 * handle is released once by its own function, which also accepts NULL. A
 * pointer that a handle lends stays valid until the handle is released.
 *
 * Threading. Modules and bindings are immutable: any number of threads may use
 * one at once, each run with its own shiplap_run_state and memory. Runs that
 * share a communicator must come in the same order on every rank.
 *
 * Compatibility. Later releases only add functions, enumerators, flags, and
 * fields at the end of the structs marked "May grow".
 */
#ifndef SHIPLAP_RUNTIME_H
#define SHIPLAP_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SHIPLAP_API __attribute__((visibility("default")))

typedef struct shiplap_module shiplap_module;
typedef struct shiplap_binding shiplap_binding;
typedef struct shiplap_communicator shiplap_communicator;

/*===- Errors -------------------------------------------------------------===*/

typedef enum shiplap_status {
  SHIPLAP_OK,
  SHIPLAP_PAUSED, /* not an error: see shiplap_run */
  SHIPLAP_INVALID_ARGUMENT,
  SHIPLAP_INVALID_MODULE, /* damaged, malformed, or of a later format */
  SHIPLAP_WRONG_TARGET,   /* the device cannot run this module's code */
  SHIPLAP_UNAVAILABLE,    /* a driver, a library or a device is missing */
  SHIPLAP_OUT_OF_MEMORY,
  SHIPLAP_DEVICE_ERROR,
  SHIPLAP_COMMUNICATION_ERROR,
  SHIPLAP_INDEX_OUT_OF_RANGE,
  SHIPLAP_DIVISION_BY_ZERO
} shiplap_status;

/* Describes this thread's latest failure. Valid until its next one. */
SHIPLAP_API const char *shiplap_last_error(void);

/* The release, as "major.minor.patch". */
SHIPLAP_API const char *shiplap_version(void);

/*===- Devices and modules ------------------------------------------------===*/

/* A device is a CUDA ordinal, or one of these. A module loaded on NONE can be
 * described and bound, but not run. */
enum { SHIPLAP_DEVICE_CPU = -1, SHIPLAP_DEVICE_NONE = -2 };

/* Gives the best --target of shiplap-compile for a device, a static string. */
SHIPLAP_API shiplap_status shiplap_device_target(int32_t device,
                                                 const char **target);

/* Checks and copies the bytes of a module file, and loads its code. A module
 * holds native code: load only those that you trust. */
SHIPLAP_API shiplap_status shiplap_module_load(const void *bytes, size_t size,
                                               int32_t device,
                                               shiplap_module **module);

/* The module's bindings stay usable. */
SHIPLAP_API void shiplap_module_release(shiplap_module *module);

/* May grow. */
typedef struct shiplap_signature {
  const char *target; /* "cpu", or a GPU such as "sm_90a" */
  size_t symbol_count;
  size_t input_count;
  const char *const *input_names;
  size_t output_count;
  const char *const *output_names;
  size_t group_count;
  const char *const *group_names;
  size_t command_count;
} shiplap_signature;

SHIPLAP_API const shiplap_signature *
shiplap_module_signature(const shiplap_module *module);

/*===- Bindings -----------------------------------------------------------===*/

typedef enum shiplap_dtype {
  SHIPLAP_F32,
  SHIPLAP_F16,
  SHIPLAP_BF16,
  SHIPLAP_F64,
  SHIPLAP_I8,
  SHIPLAP_I16,
  SHIPLAP_I32,
  SHIPLAP_I64,
  SHIPLAP_U8,
  SHIPLAP_BOOL
} shiplap_dtype;

/* A tensor within one of a run's buffers. */
typedef struct shiplap_view {
  shiplap_dtype dtype;
  uint32_t rank;
  const int64_t *sizes;
  const int64_t *strides; /* in elements */
  size_t buffer;          /* an index into shiplap_run_state.buffers */
  size_t offset;          /* in bytes */
} shiplap_view;

/* The value of a symbol that is to be worked out from the inputs. */
#define SHIPLAP_INFER INT64_MIN

enum {
  /* Overwrite no input, not even those that were compiled as donated. */
  SHIPLAP_BIND_KEEP_INPUTS = 1
};

/* Fixes every size and offset for one set of symbol values. The latest
 * bindings of a module are cached, so asking again is cheap.
 *
 * `symbols` may be NULL, which infers them all. `inputs` may be NULL if none is
 * to be inferred; otherwise each one's dtype, sizes and strides are checked.
 * Its strides may be NULL, which accepts those that the layout will give. */
SHIPLAP_API shiplap_status shiplap_bind(const shiplap_module *module,
                                        const int64_t *symbols,
                                        size_t symbol_count,
                                        const shiplap_view *inputs,
                                        size_t input_count, uint32_t flags,
                                        shiplap_binding **binding);

SHIPLAP_API void shiplap_binding_release(shiplap_binding *binding);

/* A buffer is used by no command before `begin`, nor by any from `end` on. The
 * `end` of one that holds an output is the number of commands. */
typedef struct shiplap_lifetime {
  size_t begin;
  size_t end;
} shiplap_lifetime;

/* The memory of a run: one buffer for each input, in order; then the buffers
 * of the outputs, which several may share; and last the workspace. An output
 * that updates an input in place lies in that input's buffer. May grow. */
typedef struct shiplap_layout {
  size_t buffer_count;
  const size_t *buffer_bytes;
  const size_t *buffer_alignments; /* at most 16 */
  const shiplap_view *inputs;
  const shiplap_view *outputs;
  const int64_t *symbols;
  const shiplap_lifetime *buffer_lifetimes;
} shiplap_layout;

SHIPLAP_API const shiplap_layout *
shiplap_binding_layout(const shiplap_binding *binding);

typedef enum shiplap_command_kind {
  SHIPLAP_COMMAND_LAUNCH,
  SHIPLAP_COMMAND_MATMUL,
  SHIPLAP_COMMAND_ZERO,
  SHIPLAP_COMMAND_START, /* starts a collective, to run beside what follows */
  SHIPLAP_COMMAND_WAIT,  /* what follows needs that collective's result */
  SHIPLAP_COMMAND_CALL   /* the caller fills the outputs from the inputs */
} shiplap_command_kind;

typedef enum shiplap_collective {
  SHIPLAP_ALL_REDUCE,
  SHIPLAP_ALL_GATHER,
  SHIPLAP_REDUCE_SCATTER,
  SHIPLAP_ALL_TO_ALL,
  SHIPLAP_BROADCAST,
  SHIPLAP_SEND,
  SHIPLAP_RECV
} shiplap_collective;

typedef enum shiplap_reduction {
  SHIPLAP_SUM,
  SHIPLAP_MEAN,
  SHIPLAP_MIN,
  SHIPLAP_MAX,
  SHIPLAP_PRODUCT
} shiplap_reduction;

/* May grow. */
typedef struct shiplap_command {
  shiplap_command_kind kind;
  /* CALL: the number of the callback. WAIT: the index of its START. */
  uint32_t id;
  const char *name;
  const char *source; /* "file:line" in the user's program, or "" */
  /* CALL and START. A START has one dense input and one dense output, equal for
   * ALL_REDUCE and BROADCAST; but SEND has no output and RECV no input. */
  size_t input_count;
  const shiplap_view *inputs;
  size_t output_count;
  const shiplap_view *outputs;
  uint32_t group; /* START and WAIT: an index into the signature's groups */
  /* START only, from here on. */
  shiplap_collective collective;
  shiplap_reduction reduction;
  int32_t peer; /* the root of BROADCAST; the other end of SEND and RECV */
  /* ALL_TO_ALL: the elements for and from each rank. NULL: equal shares, unless
   * there is a second input. That is a vector of I64 with both lists, and the
   * shares then lie at the front of the first input and of the output. */
  size_t split_count;
  const int64_t *input_splits;
  const int64_t *output_splits;
} shiplap_command;

/* Gives NULL past the last command. */
SHIPLAP_API const shiplap_command *
shiplap_binding_command(const shiplap_binding *binding, size_t index);

/*===- Communicators ------------------------------------------------------===*/

/* Set struct_size to sizeof, and what you do not use to zero. May grow. */
typedef struct shiplap_communicator_options {
  size_t struct_size;
  int32_t device; /* the CPU uses Gloo, and a GPU uses NCCL */
  /* The longest wait for other ranks, in seconds; 0 means 600. */
  double timeout;

  /* Either join a new group. Its ranks meet in a folder that all can write. */
  int32_t rank;
  int32_t world_size;
  const char *rendezvous;
  /* Gloo: this machine's address as the others reach it. NULL: loopback. */
  const char *address;

  /* Or borrow an ncclComm_t, which must outlive the communicator. After a
   * timeout or an error, a background thread calls `abort`, or ncclCommAbort if
   * that is NULL. */
  void *nccl;
  void (*abort)(void *context);
  void *abort_context;

  /* NCCL: in place of `rendezvous`, the ranks of a new group may meet through
   * this. Like MPI_Bcast, it copies rank 0's bytes over every other rank's, and
   * returns 0. It is called once, by shiplap_communicator_create. */
  int (*broadcast)(void *context, void *bytes, size_t size);
  void *broadcast_context;
} shiplap_communicator_options;

SHIPLAP_API shiplap_status
shiplap_communicator_create(const shiplap_communicator_options *options,
                            shiplap_communicator **communicator);

/* Starts a collective outside any run. `command` is a START whose views lie in
 * `buffers`. On a GPU it follows the work already on `stream`. */
SHIPLAP_API shiplap_status shiplap_communicator_start(
    shiplap_communicator *communicator, const shiplap_command *command,
    void *const *buffers, void *stream, uint64_t *ticket);

/* Waits for it, or on a GPU makes `stream` wait. Call it once for a ticket. */
SHIPLAP_API shiplap_status shiplap_communicator_wait(
    shiplap_communicator *communicator, uint64_t ticket, void *stream);

/* In place of that: blocks this thread until the collective has ended, on a GPU
 * too. So SHIPLAP_OK means that it has succeeded. */
SHIPLAP_API shiplap_status shiplap_communicator_finish(
    shiplap_communicator *communicator, uint64_t ticket);

/* Waits for its collectives to end or to time out. */
SHIPLAP_API void
shiplap_communicator_release(shiplap_communicator *communicator);

/*===- Running ------------------------------------------------------------===*/

enum {
  /* GPU: wait for the stream before pausing or returning. */
  SHIPLAP_RUN_SYNCHRONIZE = 1,
  /* Pause before every command, also those that the runtime then performs. */
  SHIPLAP_RUN_STEP = 2,
  /* CPU: go on after a bad index or a division by zero, so that other ranks
   * still get their collectives. That status is given in place of the next
   * SHIPLAP_PAUSED or SHIPLAP_OK. The run has paused if `command` is less than
   * the number of commands. */
  SHIPLAP_RUN_PAST_FAULTS = 4
};

/* Nanoseconds of CLOCK_MONOTONIC. */
typedef struct shiplap_interval {
  int64_t begin;
  int64_t end;
} shiplap_interval;

/* Set struct_size to sizeof, and what you do not use to zero. It must not move
 * while the run is paused, nor change but as `pause_at` allows. May grow. */
typedef struct shiplap_run_state {
  size_t struct_size;
  /* The address of each of the layout's buffers, on the module's device. */
  void *const *buffers;
  /* One for each group. The caller performs the collectives of a group whose
   * entry is NULL, and all of them if this is NULL. */
  shiplap_communicator *const *communicators;
  void *stream;    /* GPU: a CUstream of the device's primary context */
  int32_t threads; /* CPU: how many to use; 0 means OpenMP's default */
  uint32_t flags;
  /* If not NULL, gets one interval for each command. That of a START lasts
   * until the collective has ended. A timed run on a GPU waits for it. */
  shiplap_interval *timings;
  /* If not 0, the run also pauses before this command. Only the buffers whose
   * lifetimes reach into the commands until then need memory. At that pause,
   * set a later command or 0, and give memory to the buffers that come next. */
  size_t pause_at;

  size_t command; /* set by the runtime: where the run has paused */
  void *internal; /* the runtime's own */
} shiplap_run_state;

/* Runs the commands in order. Once warm, it allocates nothing.
 *
 * At a command that is the caller's to perform (a CALL, or a collective with no
 * communicator) it returns SHIPLAP_PAUSED. Perform command `state->command` and
 * call shiplap_resume, or give up with shiplap_cancel. Any other status ends
 * the run.
 *
 * On a GPU the work is only queued on the stream, so a bad index or a failed
 * collective may be reported by a later run on the device, or by
 * shiplap_synchronize. */
SHIPLAP_API shiplap_status shiplap_run(const shiplap_binding *binding,
                                       shiplap_run_state *state);

SHIPLAP_API shiplap_status shiplap_resume(const shiplap_binding *binding,
                                          shiplap_run_state *state);

/* Ends a paused run, after the collectives that the runtime has started for it.
 * Does nothing to a run that has ended. */
SHIPLAP_API void shiplap_cancel(const shiplap_binding *binding,
                                shiplap_run_state *state);

/* Waits for a GPU stream, and reports what has gone wrong on its device. */
SHIPLAP_API shiplap_status shiplap_synchronize(int32_t device, void *stream);

#ifdef __cplusplus
}
#endif

#endif /* SHIPLAP_RUNTIME_H */
