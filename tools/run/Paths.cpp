#include "tools/run/Paths.h"

#include "runtime/core/Tensor.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstring>
#include <sys/stat.h>
#include <unistd.h>

using namespace shiplap;
using namespace shiplap::run;
namespace fs = std::filesystem;

/// After this long, a bad batch is left for its own step to find.
static constexpr std::chrono::seconds kTimeForHeaders(2);

/// The steps for which `pattern` names something that exists.
static std::set<int64_t> listExistingSteps(const Options &options,
                                           const std::string &pattern) {
  std::set<int64_t> steps;
  if (!options.varies(pattern))
    return steps;
  size_t number = pattern.find(kStep), name = pattern.rfind('/', number) + 1;
  std::string folder = name ? pattern.substr(0, name) : ".";
  std::string part = pattern.substr(name, pattern.find('/', number) - name);
  std::error_code ignored; // The check of the first output reports it.
  for (const auto &entry : fs::directory_iterator(folder, ignored)) {
    std::string found = entry.path().filename();
    // The pattern may go on with a digit, so each length is tried.
    for (size_t end = number - name; end < found.size(); ++end) {
      int64_t step = -1;
      const char *last = found.data() + end + 1;
      if (std::from_chars(&found[number - name], last, step).ptr != last)
        break;
      if (step >= 0 && options.forStep(part, step) == found &&
          fs::exists(options.forStep(pattern, step), ignored))
        steps.insert(step);
    }
  }
  return steps;
}

int64_t run::countEarlierSteps(const Program &program) {
  int64_t steps = 0;
  for (const TensorFile &file : program.commonFiles)
    steps = std::max(steps, file.getCount(kStepsDone).value_or(0));
  return steps;
}

int64_t run::findFirstStep(const Program &program) {
  const Options &options = program.options;
  if (options.firstStep || !options.steps)
    return options.firstStep.value_or(0);
  for (const TensorFile &file : program.commonFiles)
    if (std::optional<int64_t> next = file.getCount(kNextStep))
      return *next;
  for (const std::string &pattern : {options.output, options.outputOfRank0})
    for (int64_t step : listExistingSteps(options, pattern))
      for (const TensorFile &file : program.commonFiles)
        if (files::isSameFile(file.getPath(), options.forStep(pattern, step)))
          return step + (step < INT64_MAX);
  return 0;
}

static void checkWritable(const std::string &path, uint64_t bytes = 0) {
  if (std::error_code error = files::Output(path).probe(bytes))
    refuse("cannot write '", path, "': ", error.message());
}

/// Refuses to replace a checkpoint from before the one that is being resumed.
static void checkIsLater(const std::string &path, int64_t earlierSteps) {
  std::optional<int64_t> steps;
  try {
    steps = TensorFile(path).getCount(kStepsDone);
  } catch (const std::runtime_error &) {
    return; // It is no checkpoint.
  }
  if (steps && *steps <= earlierSteps)
    refuse("'", path, "' is from before the state that is resumed, and would ",
           "be lost. Give another -o, or count on with --first-step ",
           earlierSteps);
}

/// Identifies a file, whatever its name.
using Inode = std::pair<dev_t, ino_t>;

/// Gives the plain files that the run will replace.
static std::set<Inode> checkOutputs(const Program &program, int64_t first,
                                    int64_t last) {
  const Options &options = program.options;
  std::vector<std::string> paths = {options.forStep(options.output, first)};
  for (int64_t step : listExistingSteps(options, options.output))
    if (first < step && step <= last)
      paths.push_back(options.forStep(options.output, step));
  std::set<Inode> replaced;
  for (const std::string &path : paths) {
    checkWritable(path);
    struct stat status;
    if (stat(path.c_str(), &status) || !S_ISREG(status.st_mode))
      continue;
    replaced.emplace(status.st_dev, status.st_ino);
    if (int64_t earlier = countEarlierSteps(program);
        earlier && options.varies(options.output))
      checkIsLater(path, earlier);
  }
  if (options.varies(fs::path(options.output).parent_path()))
    for (int64_t step = first; step <= last; ++step)
      checkWritable(options.forStep(options.output, step));
  return replaced;
}

static void checkInput(const std::string &path,
                       const std::set<Inode> &replaced) {
  struct stat status;
  if (stat(path.c_str(), &status) || access(path.c_str(), R_OK))
    refuse("cannot read '", path, "': ", std::strerror(errno));
  if (replaced.contains({status.st_dev, status.st_ino}))
    refuse("'", path, "' is an input, and would be lost");
}

/// Gives the bytes of the step's outputs, or 0 if a pipe is among its files: a
/// pipe can be read only once.
static uint64_t checkHeaders(const Program &program, int64_t step) {
  for (const std::string &path : program.options.listInputs(step))
    if (fs::is_other(path))
      return 0;
  std::unique_ptr<Batch> batch = program.bind(step);
  uint64_t total = 0;
  for (const shiplap_view &view :
       std::span(shiplap_binding_layout(&*batch->binding)->outputs,
                 program.signature->output_count)) {
    uint64_t bytes = runtime::byteWidth(view.dtype);
    for (int64_t size : std::span(view.sizes, view.rank))
      bytes *= size;
    total += bytes;
  }
  return total;
}

void run::checkFiles(const Program &program, int64_t first) {
  const Options &options = program.options;
  int64_t steps = options.steps.value_or(1);
  if (steps > INT64_MAX - std::max(first, countEarlierSteps(program)))
    refuse("the number of the last step does not fit in 64 bits");
  int64_t last = first + steps - 1;
  std::set<Inode> replaced = checkOutputs(program, first, last);
  checkInput(options.module, replaced);
  for (const std::string &path : options.listCommonInputs())
    checkInput(path, replaced);
  if (options.listInputs(first).empty())
    last = first;
  for (int64_t step = first; step <= last; ++step)
    for (const std::string &path : options.listInputs(step))
      checkInput(path, replaced);

  checkWritable(options.forStep(options.output, first),
                checkHeaders(program, first));
  using Clock = std::chrono::steady_clock;
  Clock::time_point deadline = Clock::now() + kTimeForHeaders;
  for (int64_t step = first + 1; step < last && Clock::now() < deadline; ++step)
    checkHeaders(program, step);
  if (last > first)
    checkHeaders(program, last);
}

std::string run::makeTemporaryFolder() {
  std::string folder = fs::temp_directory_path() / "shiplap-XXXXXX";
  if (!mkdtemp(folder.data()))
    refuse("cannot make the folder '", folder, "': ", std::strerror(errno));
  return folder;
}
