// Checks a run's file names before its first step, so that a mistake in one
// costs no training and no earlier checkpoint.
#ifndef SHIPLAP_TOOLS_RUN_PATHS_H
#define SHIPLAP_TOOLS_RUN_PATHS_H

#include "tools/run/Program.h"

namespace shiplap::run {

/// In a checkpoint's metadata: how many steps led to it, over all runs; and, if
/// its run was cut short, the number of the step that would have come next.
inline constexpr char kStepsDone[] = "shiplap.steps";
inline constexpr char kNextStep[] = "shiplap.next_step";

/// The steps that led to the state in the input files.
int64_t countEarlierSteps(const Program &program);

/// The number of the first step, which is 0 unless the run is resumed.
int64_t findFirstStep(const Program &program);

/// Its cost follows the files that exist, and not the number of steps.
void checkFiles(const Program &program, int64_t first);

/// In TMPDIR. The caller removes it.
std::string makeTemporaryFolder();

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_PATHS_H
