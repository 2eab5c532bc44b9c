// shiplap-run: runs a module on tensors from safetensors files.
#include "runtime/cpu/Halves.h"
#include "tools/run/Describe.h"
#include "tools/run/Memory.h"
#include "tools/run/Options.h"
#include "tools/run/Safetensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <set>
#include <unistd.h>

using namespace shiplap::run;
using shiplap::runtime::concat;
namespace fs = std::filesystem;

static void check(shiplap_status status, const std::string &subject = "") {
  if (status != SHIPLAP_OK)
    refuse(subject, shiplap_last_error());
}

template <typename T>
using Handle = std::unique_ptr<T, void (*)(T *)>;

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

/// The tensors borrow from `files`.
static StoredTensors readTensors(const std::vector<std::string> &paths,
                                 std::deque<std::string> &files) {
  StoredTensors all;
  for (const std::string &path : paths) {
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
  return all;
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

/// Those of one step, or without a step those that serve all.
static std::vector<std::string> listInputs(const Options &options,
                                           std::optional<int64_t> step) {
  std::vector<std::string> paths;
  for (const std::string &path : options.inputs)
    if (options.varies(path) == step.has_value())
      paths.push_back(options.forStep(path, step.value_or(0)));
  return paths;
}

/// Before the first step, so that a mistake in a name costs no training.
static void checkPaths(const Options &options) {
  if (options.output.empty())
    refuse("name the file for the outputs with -o");
  std::vector<std::string> read = listInputs(options, std::nullopt);
  read.push_back(options.module);
  std::set<fs::path> written;
  for (int64_t step = 0; step < options.steps.value_or(1); ++step) {
    std::ranges::copy(listInputs(options, step), std::back_inserter(read));
    if (step == 0 || options.varies(options.output))
      written.insert(fs::weakly_canonical(
          fs::absolute(options.forStep(options.output, step))));
  }
  for (const std::string &path : read) {
    if (access(path.c_str(), R_OK))
      refuse("cannot read '", path, "': ", std::strerror(errno));
    std::error_code absent;
    if (written.contains(fs::weakly_canonical(fs::absolute(path), absent)) ||
        fs::equivalent(path, options.output, absent))
      refuse("'", path, "' is an input, and would be lost");
  }
  for (const fs::path &path : written)
    if (!fs::is_directory(path.parent_path()))
      refuse("cannot write '", path.string(), "': ", std::strerror(ENOENT));
}

/// NaN unless it is a float.
static double toNumber(shiplap_dtype dtype, const std::string &bytes) {
  auto as = [&](auto number) {
    std::memcpy(&number, bytes.data(), sizeof number);
    return number;
  };
  if (dtype == SHIPLAP_F64)
    return as(double());
  float number = dtype == SHIPLAP_F32 ? as(float()) : NAN;
  if (dtype == SHIPLAP_F16 || dtype == SHIPLAP_BF16) {
    uint16_t half = as(uint16_t());
    shiplap::runtime::cpu::widen(dtype, &half, &number, 1);
  }
  return number;
}

namespace {
/// A module, and the tensors that it keeps from one step to the next.
class Runner {
public:
  Runner(const Options &options, const std::string &bytes, int32_t device)
      : options(options), device(device),
        common(readTensors(listInputs(options, std::nullopt), files)),
        module(load(options, bytes, device)),
        signature(*shiplap_module_signature(&*module)), memory(device),
        isCurrent(signature.input_count) {}

  void run(int64_t step) {
    std::deque<std::string> ownFiles;
    StoredTensors own = readTensors(listInputs(options, step), ownFiles);
    std::vector<const StoredTensor *> inputs;
    for (size_t i = 0; i < signature.input_count; ++i)
      inputs.push_back(&find(signature.input_names[i], own));
    bind(inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      bool isOwn = own.contains(signature.input_names[i]);
      if (isOwn || !isCurrent[i])
        memory.write(getLayout().inputs[i], inputs[i]->bytes);
      isCurrent[i] = !isOwn;
    }
    if (signature.group_count && !communicator)
      communicator = connect(options, device);
    std::vector<shiplap_communicator *> groups(signature.group_count,
                                               communicator.get());
    shiplap_run_state state{.struct_size = sizeof state,
                            .buffers = memory.getAddresses(),
                            .communicators = groups.data(),
                            .flags = SHIPLAP_RUN_SYNCHRONIZE};
    check(shiplap_run(binding.get(), &state));
    if (options.steps)
      carryOver(step);
  }

  void writeOutputs(const std::string &path) {
    std::deque<std::string> contents;
    StoredTensors outputs;
    for (size_t i = 0; i < signature.output_count; ++i) {
      const shiplap_view &view = getLayout().outputs[i];
      StoredTensor tensor{view.dtype,
                          {view.sizes, view.sizes + view.rank},
                          contents.emplace_back(memory.read(view))};
      for (std::string name = signature.output_names[i];
           !outputs.emplace(name, tensor).second;)
        name += concat(".", i);
    }
    writeFile(path, writeSafetensors(outputs));
  }

private:
  const shiplap_layout &getLayout() const {
    return *shiplap_binding_layout(binding.get());
  }

  const StoredTensor &find(const char *name, const StoredTensors &own) const {
    const StoredTensors &all = own.contains(name) ? own : common;
    auto found = all.find(name);
    if (found == all.end())
      refuse("no input file has the tensor '", name, "'");
    if (!found->second.unsupported.empty())
      refuse("input '", name, "' has the unsupported dtype ",
             found->second.unsupported);
    return found->second;
  }

  void bind(const std::vector<const StoredTensor *> &inputs) {
    std::vector<shiplap_view> views;
    views.reserve(inputs.size());
    for (const StoredTensor *input : inputs)
      views.push_back(
          {input->dtype, uint32_t(input->sizes.size()), input->sizes.data()});
    shiplap_binding *bound;
    check(shiplap_bind(
        &*module, options.symbols.empty() ? nullptr : options.symbols.data(),
        options.symbols.size(), views.data(), views.size(),
        options.steps ? SHIPLAP_BIND_KEEP_INPUTS : 0, &bound));
    binding = {bound, shiplap_binding_release};
    for (size_t i = 0; i < signature.command_count; ++i)
      if (const shiplap_command *command = shiplap_binding_command(bound, i);
          command->kind == SHIPLAP_COMMAND_CALL)
        refuse("the module calls '", command->name, "', which needs its host");
    memory.fit(getLayout());
  }

  /// Prints the loss, and gives each input the output of its name.
  void carryOver(int64_t step) {
    std::map<std::string_view, size_t> inputs;
    for (size_t i = 0; i < signature.input_count; ++i)
      inputs[signature.input_names[i]] = i;
    for (size_t i = 0; i < signature.output_count; ++i) {
      const shiplap_view &output = getLayout().outputs[i];
      std::string_view name = signature.output_names[i];
      if (name == "loss" && output.rank == 0)
        std::cout << "step " << step << ": loss "
                  << toNumber(output.dtype, memory.read(output)) << '\n'
                  << std::flush;
      auto found = inputs.find(name);
      if (found == inputs.end())
        continue;
      const shiplap_view &input = getLayout().inputs[found->second];
      if (output.dtype != input.dtype ||
          !std::equal(output.sizes, output.sizes + output.rank, input.sizes,
                      input.sizes + input.rank))
        refuse("the output '", name, "' does not fit the input of that name");
      if (output.buffer != input.buffer)
        memory.write(input, memory.read(output));
      isCurrent[found->second] = true;
    }
  }

  const Options &options;
  int32_t device;
  std::deque<std::string> files;
  StoredTensors common;
  Handle<shiplap_module> module;
  const shiplap_signature &signature;
  Memory memory;
  /// For each input, whether its buffer has what the next step needs.
  std::vector<bool> isCurrent;
  Handle<shiplap_binding> binding{nullptr, nullptr};
  Handle<shiplap_communicator> communicator{nullptr, nullptr};
};
} // namespace

static void run(const Options &options) {
  std::string bytes = readFile(options.module);
  Handle<shiplap_module> described = load(options, bytes, SHIPLAP_DEVICE_NONE);
  if (options.describes)
    return describe(bytes, std::cout);
  checkPaths(options);
  std::string_view target = shiplap_module_signature(&*described)->target;
  Runner runner(options, bytes,
                target == "cpu" ? SHIPLAP_DEVICE_CPU : options.gpu);
  int64_t steps = options.steps.value_or(1);
  for (int64_t step = 0; step < steps; ++step) {
    runner.run(step);
    if (step + 1 == steps || options.varies(options.output))
      runner.writeOutputs(options.forStep(options.output, step));
  }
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
