// The command line of shiplap-run.
#ifndef SHIPLAP_TOOLS_RUN_OPTIONS_H
#define SHIPLAP_TOOLS_RUN_OPTIONS_H

#include "tools/run/Api.h"

#include <optional>
#include <string>
#include <vector>

namespace shiplap::run {

extern const char kUsage[];
inline constexpr std::string_view kStep = "{step}";

/// The names of files have the rank filled in, but not the step.
struct Options {
  std::string module, output, outputOfRank0, rendezvous;
  std::vector<std::string> inputs;
  std::vector<int64_t> symbols;
  std::optional<int64_t> steps, firstStep;
  bool describes = false, helps = false;
  int32_t gpu = 0;
  shiplap_communicator_options group = {.struct_size = sizeof group};

  /// Whether the name stands for another file at each step.
  bool varies(const std::string &path) const;
  std::string forStep(const std::string &path, int64_t step) const;
  /// The files of that step alone, and those that serve every step.
  std::vector<std::string> listInputs(int64_t step) const;
  std::vector<std::string> listCommonInputs() const;
};

Options parseOptions(int argc, char **argv);

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_OPTIONS_H
