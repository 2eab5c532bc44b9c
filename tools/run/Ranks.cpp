#include "tools/run/Ranks.h"

#include "tools/run/Paths.h"

#include <cstring>
#include <unistd.h>

using namespace shiplap::run;

static constexpr int64_t kDense = 1;

Ranks::Ranks(const Options &options, int32_t device)
    : size(options.group.world_size), scratch(device) {
  bool isAlone = options.rendezvous.empty();
  if (isAlone && size != 1)
    refuse("several ranks need --rendezvous");
  std::string folder = isAlone ? makeTemporaryFolder() : options.rendezvous;
  shiplap_communicator_options group = options.group;
  group.device = device;
  group.rendezvous = folder.c_str();
  shiplap_communicator *created;
  shiplap_status status = shiplap_communicator_create(&group, &created);
  if (isAlone)
    rmdir(folder.c_str());
  check(status);
  communicator = {created, shiplap_communicator_release};
}

void Ranks::perform(shiplap_command command, void *const *buffers) {
  command.kind = SHIPLAP_COMMAND_START;
  command.input_count = command.output_count = 1;
  uint64_t ticket;
  check(shiplap_communicator_start(get(), &command, buffers, nullptr, &ticket));
  check(shiplap_communicator_finish(get(), ticket));
}

std::string Ranks::gatherBytes(std::string_view own, const char *name) {
  int64_t count = std::ssize(own), total = count * size;
  size_t sizes[] = {own.size(), own.size() * size, /*the workspace*/ 0};
  scratch.fit({.buffer_count = std::size(sizes), .buffer_bytes = sizes});
  shiplap_view input{SHIPLAP_U8, 1, &count, &kDense, 0};
  shiplap_view output{SHIPLAP_U8, 1, &total, &kDense, 1};
  scratch.write(input, own);
  if (count)
    perform({.name = name,
             .inputs = &input,
             .outputs = &output,
             .collective = SHIPLAP_ALL_GATHER},
            scratch.getAddresses());
  return scratch.read(output);
}

std::string Ranks::broadcastBytes(std::string_view own, const char *name) {
  int64_t count = std::ssize(own);
  size_t sizes[] = {own.size(), 0, /*the workspace*/ 0};
  scratch.fit({.buffer_count = std::size(sizes), .buffer_bytes = sizes});
  shiplap_view view{SHIPLAP_U8, 1, &count, &kDense, 0};
  scratch.write(view, own);
  broadcast(scratch.getAddresses()[0], own.size(), name);
  return scratch.read(view);
}

std::vector<std::vector<int64_t>>
Ranks::gather(const std::vector<int64_t> &own) {
  size_t bytes = own.size() * sizeof(int64_t);
  std::string gathered =
      gatherBytes({reinterpret_cast<const char *>(own.data()), bytes},
                  "the ranks' agreement");
  std::vector<std::vector<int64_t>> lists(size, own);
  for (int32_t rank = 0; rank < size; ++rank)
    std::memcpy(lists[rank].data(), &gathered[rank * bytes], bytes);
  return lists;
}

void Ranks::broadcast(void *address, size_t bytes, const char *name) {
  auto count = int64_t(bytes);
  shiplap_view view{SHIPLAP_U8, 1, &count, &kDense};
  if (bytes)
    perform({.name = name,
             .inputs = &view,
             .outputs = &view,
             .collective = SHIPLAP_BROADCAST},
            &address);
}
