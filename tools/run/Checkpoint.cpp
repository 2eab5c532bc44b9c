#include "tools/run/Checkpoint.h"

#include "tools/run/Paths.h"

#include <iostream>
#include <unistd.h>
#include <utility>

using namespace shiplap::run;

/// The copies may take this long, and this share of the run besides.
static constexpr std::chrono::milliseconds kFreeTime(500);
static constexpr double kShareOfRun = 0.02;

Checkpoint::Checkpoint(const Program &program)
    : options(program.options), earlierSteps(countEarlierSteps(program)),
      contents(program.signature->output_count) {
  for (size_t i = 0; i < contents.size(); ++i) {
    std::string name = program.signature->output_names[i];
    while (name == kMetadata || !tensors.try_emplace(name).second)
      name += concat(".", i);
    names.push_back(name);
  }
}

bool Checkpoint::isDue() const {
  return copying < kFreeTime + kShareOfRun * (Clock::now() - begin);
}

void Checkpoint::take(Runner &runner, int64_t newStep, int64_t newDone) {
  if (done == newDone) // Only this thread writes it.
    return;
  Clock::time_point start = Clock::now();
  runner.gatherShares(); // If a rank is lost here, the last copy stays.
  std::lock_guard lock(mutex);
  isUnsaved = false; // Half a copy must never be written.
  for (size_t i = 0; i < names.size(); ++i) {
    std::vector<int64_t> sizes = runner.readOutput(i, contents[i]);
    tensors[names[i]] = {runner.getOutput(i).dtype, std::move(sizes),
                         contents[i]};
  }
  step = newStep;
  done = newDone;
  isUnsaved = true;
  copying += Clock::now() - start;
}

std::error_code Checkpoint::write(const std::string &path,
                                  bool isCutShort) const {
  Counts counts;
  if (options.steps)
    counts[kStepsDone] = earlierSteps + done;
  if (options.steps && isCutShort)
    counts[kNextStep] = step + 1;
  std::string header;
  files::Output output(path);
  std::error_code error =
      output.stage(layOutSafetensors(tensors, counts, header));
  return error ? error : output.commit();
}

void Checkpoint::saveOrRescue(bool isCutShort) {
  if (!std::exchange(isUnsaved, false))
    return;
  auto note = [&](const std::string &path) {
    saved =
        concat(". The outputs of step ", step, " are saved in '", path, "'");
  };
  std::string path = options.forStep(options.output, step);
  std::error_code error = write(path, isCutShort);
  if (!error)
    return note(path);
  std::string problem = concat("cannot write '", path, "': ", error.message());
  try {
    std::string folder = makeTemporaryFolder();
    std::string rescue = folder + "/outputs.safetensors";
    if (!write(rescue, done < options.steps.value_or(1)))
      note(rescue);
    else
      rmdir(folder.c_str());
  } catch (const std::exception &second) {
    refuse(problem, "; ", second.what());
  }
  refuse(problem);
}

void Checkpoint::save() {
  std::lock_guard lock(mutex);
  saveOrRescue(/*isCutShort=*/false);
}

void Checkpoint::saveAfter(const std::string &error) {
  std::lock_guard lock(mutex);
  if (std::exchange(hasEnded, true))
    return;
  std::string message = error;
  try {
    saveOrRescue(done < options.steps.value_or(1));
  } catch (const std::exception &second) {
    message += concat("; ", second.what());
  }
  std::cerr << concat(kErrorPrefix, message, saved, '\n');
}
