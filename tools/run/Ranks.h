// What the processes of one run say to each other outside the module.
#ifndef SHIPLAP_TOOLS_RUN_RANKS_H
#define SHIPLAP_TOOLS_RUN_RANKS_H

#include "tools/run/Api.h"
#include "tools/run/Memory.h"
#include "tools/run/Options.h"

namespace shiplap::run {

inline constexpr std::string_view kContextGroup = "shiplap.context";

/// One communicator serves every group of these ranks, which keeps their
/// collectives in order.
class Ranks {
public:
  /// Waits for the others.
  Ranks(const Options &options, int32_t device);

  /// Gives every rank's list, in order. They must be of one length.
  std::vector<std::vector<int64_t>> gather(const std::vector<int64_t> &own);

  /// The same for bytes, with no gaps between the ranks'.
  std::string gatherBytes(std::string_view own, const char *name);

  /// Gives rank 0's bytes. All ranks must have as many.
  std::string broadcastBytes(std::string_view own, const char *name);

  /// Overwrites the bytes at a device's address with rank 0's.
  void broadcast(void *address, size_t bytes, const char *name);

  shiplap_communicator *get() const { return communicator.get(); }

private:
  void perform(shiplap_command command, void *const *buffers);

  int32_t size;
  Memory scratch;
  Handle<shiplap_communicator> communicator{nullptr, nullptr};
};

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_RANKS_H
