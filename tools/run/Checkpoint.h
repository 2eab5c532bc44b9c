// The outputs of the last step that ended, kept so that no failure loses them.
#ifndef SHIPLAP_TOOLS_RUN_CHECKPOINT_H
#define SHIPLAP_TOOLS_RUN_CHECKPOINT_H

#include "tools/run/Runner.h"

#include <chrono>
#include <mutex>

namespace shiplap::run {

/// One thread runs the steps, and any thread may call `saveAfter`.
class Checkpoint {
public:
  explicit Checkpoint(const Program &program);

  /// Whether a copy after this step is worth its time. A large state is copied
  /// only so often that the copies take a small share of the run.
  bool isDue() const;

  /// Copies the outputs of the step that has just ended. `done` counts the
  /// steps of this run.
  void take(Runner &runner, int64_t step, int64_t done);

  /// Writes the copy to the output, or else to a temporary file, and throws.
  void save();

  /// Ends a run that is cut short: saves the copy, and prints the error with
  /// what was saved. Only the first call does anything.
  void saveAfter(const std::string &error);

private:
  using Clock = std::chrono::steady_clock;

  std::error_code write(const std::string &path, bool isCutShort) const;
  void saveOrRescue(bool isCutShort);

  Options options;
  int64_t earlierSteps;
  /// For each output. The second of two with one name gets a suffix.
  std::vector<std::string> names;
  Clock::time_point begin = Clock::now();
  Clock::duration copying{};

  std::mutex mutex; // guards what follows
  std::vector<std::string> contents;
  StoredTensors tensors;
  int64_t step = 0, done = 0;
  bool isUnsaved = false, hasEnded = false;
  /// What the user is told of the last file that was written.
  std::string saved;
};

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_CHECKPOINT_H
