// Runs a program's steps, and keeps its tensors from one to the next.
#ifndef SHIPLAP_TOOLS_RUN_RUNNER_H
#define SHIPLAP_TOOLS_RUN_RUNNER_H

#include "tools/run/Memory.h"
#include "tools/run/Program.h"
#include "tools/run/Ranks.h"

namespace shiplap::run {

class Runner {
public:
  /// Connects the ranks, if the module has collectives.
  explicit Runner(const Program &program);

  /// Gives rank 0's first step, and refuses ranks that would end at another.
  int64_t agreeOnSteps(int64_t first);

  /// Before each step, every rank calls one of these two. So all ranks stop
  /// after the same step: `run` throws if another has called `stop`.
  void run(Batch &batch);
  void stop();

  /// Whether the outputs are those of a step that ended. A step that fails may
  /// have updated part of the state.
  bool hasOutputs() const { return isWhole; }
  const shiplap_view &getOutput(size_t index) const;
  void readOutput(size_t index, std::string &elements);

private:
  const shiplap_layout &getLayout() const;
  bool agreeToRun(bool hasNewState);
  void replicate(const std::vector<int64_t> &isRead);
  void mixIntoSeeds(size_t input, uint64_t number);
  void carryOver();

  const Program &program;
  Memory memory;
  std::optional<Ranks> connection;
  /// The connection, if the ranks have anything to agree on.
  Ranks *peers = nullptr;
  Handle<shiplap_binding> binding{nullptr, nullptr};
  /// For each input, whether its buffer has what the next step needs.
  std::vector<bool> isCurrent;
  bool isWhole = false, hasStopped = false;
};

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_RUNNER_H
