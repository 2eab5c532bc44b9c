// Runs a program's steps, and keeps its tensors from one to the next.
#ifndef SHIPLAP_TOOLS_RUN_RUNNER_H
#define SHIPLAP_TOOLS_RUN_RUNNER_H

#include "tools/run/Memory.h"
#include "tools/run/Program.h"
#include "tools/run/Ranks.h"

#include <chrono>
#include <functional>

namespace shiplap::run {

class Runner {
public:
  /// Connects the ranks, if the module has collectives.
  explicit Runner(const Program &program);

  /// Gives rank 0's first step, and refuses ranks that would end at another.
  int64_t agreeOnSteps(int64_t first);

  /// Throws if another rank has stopped.
  void run(int64_t step);

  /// Whether `stop` would make every rank stop after this same step. The ranks
  /// meet for that a few times a second. Otherwise they find this one gone.
  bool canStop() const { return !stepsToMeeting; }
  void stop();

  /// Whether the outputs are those of a step that ended. A step that fails may
  /// have updated part of the state.
  bool hasOutputs() const { return isWhole; }
  const shiplap_view &getOutput(size_t index) const;
  /// Gives its sizes. A sharded one is whole, and needs `gatherShares` first.
  std::vector<int64_t> readOutput(size_t index, std::string &elements);

  /// If so, the ranks can copy their outputs only together.
  bool isSharded() const { return peers && hasShares; }
  /// A collective, if `isSharded`.
  void gatherShares();
  /// When sharded ranks meet, they ask these whether all want a copy, and to
  /// take it. They also take one if any stops.
  std::function<bool()> wantsCopy;
  std::function<void()> takeCopy;

private:
  using Clock = std::chrono::steady_clock;
  struct Agreement {
    bool statesDiffer = false, sharesSeeds = false;
  };

  const shiplap_layout &getLayout() const;
  std::unique_ptr<Batch> takeBatch(int64_t step);
  int64_t prepareSteps(int64_t step);
  Agreement meet(const Batch &batch, const std::vector<bool> &isRead);
  void checkSameBatch(const Batch &batch);
  void copyTogether();
  void writeInput(size_t index, const StoredTensor &tensor,
                  std::string_view bytes);
  void replicate(const Batch &batch, const std::vector<bool> &isRead);
  void mixIntoSeeds(size_t input, uint64_t number);
  void carryOver();

  const Program &program;
  Memory memory;
  std::optional<Ranks> connection;
  /// Those that share this rank's sequences.
  std::optional<Ranks> context;
  /// The connection, if the ranks have anything to agree on.
  Ranks *peers = nullptr;
  Handle<shiplap_binding> binding{nullptr, nullptr};
  /// Those of the next steps. Between two meetings no file is read, so a rank
  /// with a bad one can always tell the others.
  std::deque<std::unique_ptr<Batch>> batches;
  /// For each input, whether its buffer has what the next step needs.
  std::vector<bool> isCurrent;
  /// For each sharded output, what `gatherShares` has found.
  std::vector<std::string> wholes;
  bool isWhole = false, hasStopped = false, hasShares;
  int64_t lastStep = 0, stepsToMeeting = 0, stepsSinceMeeting = 0;
  Clock::time_point lastMeeting;
};

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_RUNNER_H
