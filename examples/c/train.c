/* Trains with an exported TrainingStep on the CPU, as one of several ranks:
 *
 *   train step.slap RANK RANKS FOLDER state.safetensors BATCH...
 *
 * Each batch is a safetensors file, and makes one step. It trusts its files.
 */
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

/* The numbers of the first JSON list after `key`. Gives how many there are. */
static uint32_t readList(const char *entry, const char *key, int64_t *numbers) {
  char *at = strchr(strstr(entry, key), '[');
  uint32_t count = 0;
  for (; *at != ']' && at[1] != ']' && count < kMaxRank; ++count)
    numbers[count] = strtoll(at + 1, &at, 10);
  return count;
}

/* A copy of a tensor in a safetensors file, or NULL if it has none. */
static void *readTensor(const char *file, const char *name, shiplap_view *view,
                        int64_t *sizes) {
  static const char *const dtypes[] = {"F32\"", "F16\"", "BF16\"", "F64\"",
                                       "I8\"",  "I16\"", "I32\"",  "I64\"",
                                       "U8\"",  "BOOL\""};
  char key[512];
  snprintf(key, sizeof key, "\"%s\":{", name);
  uint64_t header;
  memcpy(&header, file, sizeof header);
  const char *data = file + sizeof header + header;
  const char *entry = strstr(file + sizeof header, key);
  if (!entry || entry >= data)
    return NULL;
  const char *dtype = strstr(entry, "\"dtype\":\"") + strlen("\"dtype\":\"");
  for (int i = 0; i <= SHIPLAP_BOOL; ++i)
    if (!strncmp(dtype, dtypes[i], strlen(dtypes[i])))
      view->dtype = (shiplap_dtype)i;
  view->sizes = sizes;
  view->rank = readList(entry, "\"shape\":[", sizes);
  int64_t range[kMaxRank] = {0};
  readList(entry, "\"data_offsets\":[", range);
  size_t bytes = (size_t)(range[1] - range[0]);
  return memcpy(malloc(bytes + 1), data + range[0], bytes);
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
  int64_t (*sizes)[kMaxRank] = calloc(count, sizeof *sizes);
  for (int step = -1; step < argc - 6; ++step) {
    file = readFile(argv[6 + step], &size);
    for (size_t i = 0; i < count; ++i) {
      const char *name = signature->input_names[i];
      void *tensor = readTensor(file, name, &views[i], sizes[i]);
      require(tensor || buffers[i] || step < 0, "no file has ", name);
      if (tensor) {
        free(buffers[i]);
        buffers[i] = tensor;
      }
    }
    free(file);
    if (step < 0)
      continue;

    shiplap_binding *binding;
    check(shiplap_bind(module, NULL, 0, views, count, 0, &binding));
    const shiplap_layout *layout = shiplap_binding_layout(binding);
    require(layout->buffer_count == count + 2 &&
                layout->outputs[0].dtype == SHIPLAP_F32,
            argv[1], " is no training step with a float32 loss");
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
  free(sizes);
  shiplap_communicator_release(group);
  shiplap_module_release(module);
  return 0;
}
