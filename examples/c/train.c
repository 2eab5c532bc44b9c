/* Trains with an exported TrainingStep on the CPU, as one of several ranks:
 *
 *   train step.slap RANK RANKS FOLDER state.safetensors BATCH...
 *
 * Each batch is a safetensors file, and makes one step. This shows the calls
 * and prints the losses. To keep what is trained, use shiplap-run.
 */
#include <search.h>
#include <shiplap/runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMaxRank = 16 };

static void require(int holds, const char *problem, const char *subject) {
  if (!holds) {
    fprintf(stderr, "%s%s\n", problem, subject);
    exit(1);
  }
}

static void check(shiplap_status status) {
  require(status == SHIPLAP_OK, shiplap_last_error(), "");
}

static char *readFile(const char *path, size_t *size) {
  FILE *file = fopen(path, "rb");
  require(file && !fseek(file, 0, SEEK_END), "cannot read ", path);
  *size = (size_t)ftell(file);
  char *bytes = calloc(*size + 1, 1);
  require(!fseek(file, 0, SEEK_SET) && fread(bytes, 1, *size, file) == *size,
          "cannot read ", path);
  fclose(file);
  return bytes;
}

/* Where the value of `key` begins, in a tensor's entry in the header. */
static char *findField(char *entry, const char *key) {
  char *at = strstr(entry, key);
  require(at != NULL, "a tensor has no ", key);
  return at + strlen(key);
}

/* Reads the rest of a JSON list. Gives how many numbers there are. */
static uint32_t readList(char *at, int64_t *numbers) {
  uint32_t count = 0;
  for (; *at && *at != ']' && count < kMaxRank; at += *at == ',')
    numbers[count++] = strtoll(at, &at, 10);
  return count;
}

typedef struct Input {
  shiplap_view *view;
  void **buffer;
  int64_t sizes[kMaxRank];
  size_t bytes;
} Input;

static void readTensor(char *entry, const char *data, size_t size, Input *input,
                       const char *path) {
  static const char *const dtypes[] = {"F32\"", "F16\"", "BF16\"", "F64\"",
                                       "I8\"",  "I16\"", "I32\"",  "I64\"",
                                       "U8\"",  "BOOL\""};
  const char *name = findField(entry, "\"dtype\":\"");
  int dtype = 0;
  while (dtype <= SHIPLAP_BOOL &&
         strncmp(name, dtypes[dtype], strlen(dtypes[dtype])) != 0)
    ++dtype;
  require(dtype <= SHIPLAP_BOOL, "an unknown dtype is in ", path);
  uint32_t rank = readList(findField(entry, "\"shape\":["), input->sizes);
  *input->view = (shiplap_view){(shiplap_dtype)dtype, rank, input->sizes};
  int64_t range[kMaxRank] = {0};
  readList(findField(entry, "\"data_offsets\":["), range);
  require(0 <= range[0] && range[0] <= range[1] && (size_t)range[1] <= size,
          "the end is missing from ", path);
  input->bytes = (size_t)(range[1] - range[0]);
  free(*input->buffer);
  *input->buffer = malloc(input->bytes + 1);
  require(*input->buffer != NULL, "there is no memory for ", path);
  memcpy(*input->buffer, data + range[0], input->bytes);
}

static Input *findInput(const char *name) {
  ENTRY *found = hsearch((ENTRY){(char *)name, NULL}, FIND);
  return found ? found->data : NULL;
}

/* Copies each tensor of a safetensors file into the input of its name. */
static void readTensors(const char *path) {
  size_t size;
  char *file = readFile(path, &size);
  uint64_t length = UINT64_MAX;
  if (size >= sizeof length)
    memcpy(&length, file, sizeof length);
  require(length > 0 && length < size && length + sizeof length <= size,
          "there is no whole header in ", path);
  char *data = file + sizeof length + length;
  data[-1] = '\0';
  /* An entry is "NAME":{...}, with no braces inside. */
  for (char *at = file + sizeof length, *name; (name = strchr(at, '"'));) {
    char *entry = strchr(++name, '"'), *end = entry ? strchr(entry, '}') : NULL;
    require(end != NULL, "there is no whole header in ", path);
    *entry = *end = '\0';
    Input *input = findInput(name);
    if (input)
      readTensor(entry + 1, data, size - (size_t)(data - file), input, path);
    require(input || !strcmp(name, "__metadata__") || !strcmp(name, "loss"),
            "the module has no input ", name);
    at = end + 1;
  }
  free(file);
}

/* Every rank starts from rank 0's state, but draws its own random numbers. */
static void shareState(shiplap_communicator *group, int rank,
                       const shiplap_signature *signature) {
  for (size_t i = 0; i < signature->input_count; ++i) {
    const char *name = signature->input_names[i];
    Input *input = findInput(name);
    if (!input || !input->bytes)
      continue;
    int64_t size = (int64_t)input->bytes, stride = 1;
    shiplap_view view = {SHIPLAP_U8, 1, &size, &stride};
    shiplap_command broadcast = {.kind = SHIPLAP_COMMAND_START,
                                 .name = name,
                                 .input_count = 1,
                                 .inputs = &view,
                                 .output_count = 1,
                                 .outputs = &view,
                                 .collective = SHIPLAP_BROADCAST};
    uint64_t ticket;
    check(shiplap_communicator_start(group, &broadcast, input->buffer, NULL,
                                     &ticket));
    check(shiplap_communicator_finish(group, ticket));
  }
  Input *seeds = findInput("random.seeds");
  for (size_t i = 0; seeds && i < seeds->bytes / sizeof(uint64_t); ++i)
    ((uint64_t *)*seeds->buffer)[i] ^= (uint64_t)rank * 0x2545F4914F6CDD1D;
}

int main(int argc, char **argv) {
  require(argc > 6, "usage: train MODULE RANK RANKS FOLDER STATE BATCH...", "");
  size_t size;
  char *file = readFile(argv[1], &size);
  shiplap_module *module;
  check(shiplap_module_load(file, size, SHIPLAP_DEVICE_CPU, &module));
  free(file);
  shiplap_communicator_options options = {.struct_size = sizeof options,
                                          .device = SHIPLAP_DEVICE_CPU,
                                          .rank = atoi(argv[2]),
                                          .world_size = atoi(argv[3]),
                                          .rendezvous = argv[4]};
  shiplap_communicator *group;
  check(shiplap_communicator_create(&options, &group));

  /* The inputs, then the loss and the workspace. The module updates the state
   * in its inputs' buffers, so those stay from one step to the next. */
  const shiplap_signature *signature = shiplap_module_signature(module);
  size_t count = signature->input_count;
  void **buffers = (void **)calloc(count + 2, sizeof *buffers);
  shiplap_view *views = calloc(count, sizeof *views);
  Input *inputs = calloc(count, sizeof *inputs);
  require(hcreate(2 * count), "there is no memory for ", argv[1]);
  for (size_t i = 0; i < count; ++i) {
    inputs[i] = (Input){&views[i], &buffers[i]};
    hsearch((ENTRY){(char *)signature->input_names[i], &inputs[i]}, ENTER);
  }
  readTensors(argv[5]);
  shareState(group, options.rank, signature);

  for (int step = 0; step < argc - 6; ++step) {
    readTensors(argv[6 + step]);
    for (size_t i = 0; i < count; ++i)
      require(buffers[i] != NULL, "no file has ", signature->input_names[i]);
    shiplap_binding *binding;
    check(shiplap_bind(module, NULL, 0, views, count, 0, &binding));
    const shiplap_layout *layout = shiplap_binding_layout(binding);
    require(layout->buffer_count == count + 2 &&
                layout->outputs[0].dtype == SHIPLAP_F32,
            argv[1], " is no training step with a float32 loss");
    for (size_t i = 0; i < count; ++i)
      require(inputs[i].bytes == layout->buffer_bytes[i],
              "the shape does not match the bytes of ",
              signature->input_names[i]);
    for (size_t i = count; i < count + 2; ++i)
      buffers[i] = realloc(buffers[i], layout->buffer_bytes[i] + 1);
    shiplap_run_state run = {
        .struct_size = sizeof run, .buffers = buffers, .communicators = &group};
    check(shiplap_run(binding, &run));
    printf("step %d: loss %g\n", step, *(float *)buffers[count]);
    shiplap_binding_release(binding);
  }

  for (size_t i = 0; i < count + 2; ++i)
    free(buffers[i]);
  free((void *)buffers);
  free(views);
  free(inputs);
  hdestroy();
  shiplap_communicator_release(group);
  shiplap_module_release(module);
  return 0;
}
