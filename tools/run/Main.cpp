// shiplap-run: runs a module on tensors from safetensors files.
#include "runtime/core/Error.h"
#include "tools/run/Describe.h"
#include "tools/run/Memory.h"
#include "tools/run/Safetensors.h"

#include <charconv>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <getopt.h>
#include <iostream>
#include <memory>
#include <optional>
#include <unistd.h>

using namespace shiplap::run;
using shiplap::runtime::concat;
namespace fs = std::filesystem;

static constexpr char kUsage[] = R"(usage: shiplap-run MODULE [options]

  -i, --input FILE   A safetensors file with inputs, by name. May be repeated
  -o, --output FILE  Where to write the outputs
  --describe         Print the target, the groups, and each input and output
                     with its dtype and shape
  --device N         The GPU of a GPU module ($LOCAL_RANK, or 0)
  --symbols A,B,...  The symbols' values, if the inputs' shapes do not tell
  --rank N           This process's rank ($RANK, or 0)
  --world-size N     How many ranks there are ($WORLD_SIZE, or 1)
  --rendezvous DIR   A folder that all ranks can write, in which they meet
  --address HOST     This machine as other ranks reach it (127.0.0.1)
  --timeout SECONDS  How long to wait for other ranks (600)

In the names of inputs and outputs, {rank} stands for the rank. Each of the
module's groups holds all the ranks.
)";

template <typename... Parts>
[[noreturn]] static void refuse(const Parts &...parts) {
  throw std::runtime_error(concat(parts...));
}

static void check(shiplap_status status, const std::string &subject = "") {
  if (status != SHIPLAP_OK)
    refuse(subject, shiplap_last_error());
}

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

namespace {
struct Options {
  std::string module, output, rendezvous;
  std::vector<std::string> inputs;
  std::vector<int64_t> symbols;
  bool describes = false, helps = false;
  int32_t gpu = fromEnvironment("LOCAL_RANK", 0);
  shiplap_communicator_options group = {.struct_size = sizeof group,
                                        .rank = fromEnvironment("RANK", 0),
                                        .world_size =
                                            fromEnvironment("WORLD_SIZE", 1)};

  std::string forRank(std::string path) const {
    for (size_t at; (at = path.find("{rank}")) != std::string::npos;)
      path.replace(at, std::strlen("{rank}"), std::to_string(group.rank));
    return path;
  }
};

template <typename T>
using Handle = std::unique_ptr<T, void (*)(T *)>;
} // namespace

static Options parseOptions(int argc, char **argv) {
  const option known[] = {
      {"input", 1, nullptr, 'i'},      {"output", 1, nullptr, 'o'},
      {"describe", 0, nullptr, 'D'},   {"device", 1, nullptr, 'd'},
      {"symbols", 1, nullptr, 's'},    {"rank", 1, nullptr, 'r'},
      {"world-size", 1, nullptr, 'w'}, {"rendezvous", 1, nullptr, 'R'},
      {"address", 1, nullptr, 'a'},    {"timeout", 1, nullptr, 't'},
      {"help", 0, nullptr, 'h'},       {}};
  Options options;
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
  options.output = options.forRank(options.output);
  for (std::string &path : options.inputs)
    path = options.forRank(path);
  return options;
}

static std::string readFile(const std::string &path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || fs::is_directory(path))
    refuse("cannot read '", path, "': ", std::strerror(file ? EISDIR : errno));
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

/// The file is replaced whole, or not at all.
static void writeFile(const std::string &path, const std::string &bytes) {
  bool isSpecial = fs::exists(path) && !fs::is_regular_file(path);
  std::string partial = isSpecial ? path : concat(path, ".", getpid());
  std::ofstream file(partial, std::ios::binary);
  file << bytes;
  file.close();
  if (file && (isSpecial || std::rename(partial.c_str(), path.c_str()) == 0))
    return;
  std::string reason = std::strerror(errno);
  if (!isSpecial)
    std::remove(partial.c_str());
  refuse("cannot write '", path, "': ", reason);
}

static Handle<shiplap_module> load(const Options &options,
                                   const std::string &bytes, int32_t device) {
  shiplap_module *module;
  check(shiplap_module_load(bytes.data(), bytes.size(), device, &module),
        options.module + ": ");
  return {module, shiplap_module_release};
}

/// In the order of the module's inputs. They borrow from `files`.
static std::vector<StoredTensor> readInputs(const Options &options,
                                            const shiplap_signature &signature,
                                            std::deque<std::string> &files) {
  StoredTensors all;
  for (const std::string &path : options.inputs) {
    files.push_back(readFile(path));
    try {
      StoredTensors tensors = parseSafetensors(files.back());
      all.merge(tensors);
      if (!tensors.empty())
        refuse("an earlier file has '", tensors.begin()->first, "' too");
    } catch (const std::runtime_error &error) {
      refuse(path, ": ", error.what());
    }
  }
  std::vector<StoredTensor> inputs;
  for (size_t i = 0; i < signature.input_count; ++i) {
    const char *name = signature.input_names[i];
    auto found = all.find(name);
    if (found == all.end())
      refuse("no input file has the tensor '", name, "'");
    if (!found->second.unsupported.empty())
      refuse("input '", name, "' has the unsupported dtype ",
             found->second.unsupported);
    inputs.push_back(found->second);
  }
  return inputs;
}

/// One communicator serves every group, which keeps their collectives in order.
static Handle<shiplap_communicator> connect(Options options, int32_t device) {
  bool isAlone = options.rendezvous.empty() && options.group.world_size == 1;
  if (isAlone)
    options.rendezvous =
        fs::temp_directory_path() / concat("shiplap-", getpid());
  if (options.rendezvous.empty())
    refuse("several ranks need --rendezvous");
  options.group.device = device;
  options.group.rendezvous = options.rendezvous.c_str();
  shiplap_communicator *communicator;
  check(shiplap_communicator_create(&options.group, &communicator));
  if (std::error_code ignored; isAlone)
    fs::remove(options.rendezvous, ignored);
  return {communicator, shiplap_communicator_release};
}

static void run(const Options &options) {
  std::string bytes = readFile(options.module);
  Handle<shiplap_module> described = load(options, bytes, SHIPLAP_DEVICE_NONE);
  const shiplap_signature &signature = *shiplap_module_signature(&*described);
  if (options.describes)
    return describe(bytes, std::cout);
  if (options.output.empty())
    refuse("name the file for the outputs with -o");
  std::vector<std::string> read = options.inputs;
  read.push_back(options.module);
  for (const std::string &path : read)
    if (std::error_code absent; fs::equivalent(path, options.output, absent))
      refuse("'", path, "' is an input, and would be lost");

  std::deque<std::string> files;
  std::vector<StoredTensor> inputs = readInputs(options, signature, files);
  std::vector<shiplap_view> views;
  views.reserve(inputs.size());
  for (const StoredTensor &input : inputs)
    views.push_back(
        {input.dtype, uint32_t(input.sizes.size()), input.sizes.data()});
  int32_t device = std::string_view(signature.target) == "cpu"
                       ? SHIPLAP_DEVICE_CPU
                       : options.gpu;
  shiplap_binding *bound;
  check(shiplap_bind(&*load(options, bytes, device),
                     options.symbols.empty() ? nullptr : options.symbols.data(),
                     options.symbols.size(), views.data(), views.size(), 0,
                     &bound));
  Handle<shiplap_binding> binding(bound, shiplap_binding_release);
  for (size_t i = 0; i < signature.command_count; ++i)
    if (const shiplap_command *command = shiplap_binding_command(bound, i);
        command->kind == SHIPLAP_COMMAND_CALL)
      refuse("the module calls '", command->name, "', which needs its host");

  const shiplap_layout &layout = *shiplap_binding_layout(bound);
  Memory memory(layout, device);
  for (size_t i = 0; i < inputs.size(); ++i)
    memory.write(layout.inputs[i], inputs[i].bytes);
  Handle<shiplap_communicator> communicator(nullptr, nullptr);
  if (signature.group_count)
    communicator = connect(options, device);
  std::vector<shiplap_communicator *> groups(signature.group_count,
                                             communicator.get());
  shiplap_run_state state{.struct_size = sizeof state,
                          .buffers = memory.getAddresses(),
                          .communicators = groups.data(),
                          .flags = SHIPLAP_RUN_SYNCHRONIZE};
  check(shiplap_run(bound, &state));

  StoredTensors outputs;
  for (size_t i = 0; i < signature.output_count; ++i) {
    const shiplap_view &view = layout.outputs[i];
    StoredTensor tensor{view.dtype,
                        {view.sizes, view.sizes + view.rank},
                        files.emplace_back(memory.read(view))};
    for (std::string name = signature.output_names[i];
         !outputs.emplace(name, tensor).second;)
      name += concat(".", i);
  }
  writeFile(options.output, writeSafetensors(outputs));
}

int main(int argc, char **argv) try {
  Options options = parseOptions(argc, argv);
  options.helps ? void(std::cout << kUsage) : run(options);
  return 0;
} catch (const std::bad_alloc &) {
  std::cerr << "shiplap-run: error: out of memory\n";
  return 1;
} catch (const std::exception &error) {
  std::cerr << "shiplap-run: error: " << error.what() << '\n';
  return 1;
}
