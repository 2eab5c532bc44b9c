#include "tools/run/Options.h"

#include <charconv>
#include <getopt.h>
#include <sstream>

using namespace shiplap::run;

const char shiplap::run::kUsage[] = R"(usage: shiplap-run MODULE [options]

  -i, --input FILE   A safetensors file with inputs, by name. May be repeated
  -o, --output FILE  Where to write the outputs
  --steps N          Run N times, and print each loss. An output that has the
                     name of an input is its next value
  --first-step N     The number of the first step (0, unless the run resumes)
  --describe         Print the target, the groups, and each input and output
                     with its dtype and shape
  --device N         The GPU of a GPU module ($LOCAL_RANK, or 0)
  --symbols A,B,...  The symbols' values, if the inputs' shapes do not tell
  --rank N           This process's rank ($RANK, or 0)
  --world-size N     How many ranks there are ($WORLD_SIZE, or 1)
  --rendezvous DIR   A folder that all ranks can write, in which they meet
  --address HOST     This machine as other ranks reach it (127.0.0.1)
  --timeout SECONDS  How long to wait for other ranks (600)

In the names of inputs and outputs, {rank} stands for the rank, and with --steps,
{step} for the step's number. A step's own file overrides the others. Each of the
module's groups holds all the ranks. A run that fails or is stopped saves the
steps that it has done.
)";

template <typename T>
static T parseNumber(std::string_view text, const char *what) {
  T value;
  auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !(value >= 0))
    refuse(what, " takes a number that is not negative, not '", text, "'");
  return value;
}

static int32_t fromEnvironment(const char *name, int32_t otherwise) {
  const char *text = std::getenv(name);
  return text ? parseNumber<int32_t>(text, name) : otherwise;
}

static std::string fillIn(std::string path, std::string_view name,
                          int64_t number) {
  for (size_t at; (at = path.find(name)) != std::string::npos;)
    path.replace(at, name.size(), std::to_string(number));
  return path;
}

bool Options::varies(const std::string &path) const {
  return forStep(path, 0) != path;
}

std::string Options::forStep(const std::string &path, int64_t step) const {
  return steps ? fillIn(path, kStep, step) : path;
}

std::vector<std::string> Options::listInputs(int64_t step) const {
  std::vector<std::string> paths;
  for (const std::string &path : inputs)
    if (varies(path))
      paths.push_back(forStep(path, step));
  return paths;
}

std::vector<std::string> Options::listCommonInputs() const {
  std::vector<std::string> paths = inputs;
  std::erase_if(paths, [&](const std::string &path) { return varies(path); });
  return paths;
}

Options shiplap::run::parseOptions(int argc, char **argv) {
  const option known[] = {
      {"input", 1, nullptr, 'i'},      {"output", 1, nullptr, 'o'},
      {"describe", 0, nullptr, 'D'},   {"device", 1, nullptr, 'd'},
      {"symbols", 1, nullptr, 's'},    {"rank", 1, nullptr, 'r'},
      {"world-size", 1, nullptr, 'w'}, {"rendezvous", 1, nullptr, 'R'},
      {"address", 1, nullptr, 'a'},    {"timeout", 1, nullptr, 't'},
      {"help", 0, nullptr, 'h'},       {"steps", 1, nullptr, 'n'},
      {"first-step", 1, nullptr, 'f'}, {}};
  Options options{.gpu = fromEnvironment("LOCAL_RANK", 0)};
  options.group.rank = fromEnvironment("RANK", 0);
  options.group.world_size = fromEnvironment("WORLD_SIZE", 1);
  for (int key;
       (key = getopt_long(argc, argv, ":i:o:h", known, nullptr)) >= 0;) {
    std::string value = optarg ? optarg : "";
    if (key == 'i') {
      options.inputs.push_back(value);
    } else if (key == 'o') {
      options.output = value;
    } else if (key == 'D') {
      options.describes = true;
    } else if (key == 'h') {
      options.helps = true;
    } else if (key == 'd') {
      options.gpu = parseNumber<int32_t>(value, "--device");
    } else if (key == 's') {
      std::istringstream list(value);
      for (std::string item; std::getline(list, item, ',');)
        options.symbols.push_back(parseNumber<int64_t>(item, "--symbols"));
    } else if (key == 'n') {
      options.steps = parseNumber<int64_t>(value, "--steps");
      if (options.steps == 0)
        refuse("--steps must be at least 1");
    } else if (key == 'f') {
      options.firstStep = parseNumber<int64_t>(value, "--first-step");
    } else if (key == 'r') {
      options.group.rank = parseNumber<int32_t>(value, "--rank");
    } else if (key == 'w') {
      options.group.world_size = parseNumber<int32_t>(value, "--world-size");
    } else if (key == 'R') {
      options.rendezvous = value;
    } else if (key == 'a') {
      options.group.address = optarg;
    } else if (key == 't') {
      options.group.timeout = parseNumber<double>(value, "--timeout");
    } else {
      refuse(argv[optind - 1], key == ':' ? " needs a value" : " is no option",
             "; see --help");
    }
  }
  if (!options.helps && optind + 1 != argc)
    refuse("name one module file; see --help");
  options.module = options.helps ? "" : argv[optind];
  if (options.firstStep && !options.steps)
    refuse("--first-step needs --steps");
  options.outputOfRank0 = fillIn(options.output, "{rank}", 0);
  options.output = fillIn(options.output, "{rank}", options.group.rank);
  for (std::string &path : options.inputs)
    path = fillIn(path, "{rank}", options.group.rank);
  return options;
}
