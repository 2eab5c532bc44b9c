#include "tools/run/Program.h"

#include "tools/run/Describe.h"
#include "tools/run/Ranks.h"

#include <algorithm>

using namespace shiplap;
using namespace shiplap::run;

// The names that `shiplap.export` uses.
static constexpr std::string_view kDataGroup = "shiplap.data";
static constexpr std::string_view kSeeds = "random.seeds";
static constexpr std::string_view kOptimizer = "optimizer.";

Handle<shiplap_module> run::loadModule(const Options &options,
                                       const std::string &bytes,
                                       int32_t device) {
  shiplap_module *module;
  check(shiplap_module_load(bytes.data(), bytes.size(), device, &module),
        options.module + ": ");
  return {module, shiplap_module_release};
}

Program::Program(const Options &options, const std::string &moduleBytes)
    : options(options) {
  module = loadModule(options, moduleBytes, SHIPLAP_DEVICE_NONE);
  std::string_view target = shiplap_module_signature(&*module)->target;
  device = target == "cpu" ? SHIPLAP_DEVICE_CPU : options.gpu;
  module = loadModule(options, moduleBytes, device);
  signature = shiplap_module_signature(&*module);
  shards = Shards(moduleBytes, options);
  findRoles(moduleBytes);
  for (const std::string &path : options.listCommonInputs())
    commonFiles.emplace_back(path);
  common = collect(commonFiles, /*areOwn=*/false);
}

void Program::findRoles(const std::string &moduleBytes) {
  std::map<std::string_view, size_t> outputs;
  for (size_t i = 0; i < signature->output_count; ++i) {
    outputs.emplace(signature->output_names[i], i);
    names.insert(signature->output_names[i]);
  }
  // In a module with other groups, each rank's state may be a shard.
  std::span groups(signature->group_names, signature->group_count);
  bool isDataParallel =
      std::ranges::count(groups, kDataGroup) == 1 &&
      std::ranges::count(groups, kContextGroup) + 1 == std::ssize(groups);
  for (size_t i = 0; i < signature->input_count; ++i) {
    Input &input = inputs.emplace_back(signature->input_names[i]);
    names.insert(input.name);
    if (auto found = outputs.find(input.name); found != outputs.end())
      input.next = found->second;
    bool isParameter = outputs.contains(kLoss) &&
                       outputs.contains(concat(input.name, ".grad"));
    if (input.name != kSeeds)
      // What is sized like a batch belongs to its rank.
      input.isReplicated = isDataParallel && (input.next || isParameter) &&
                           (shards.inputs[i] || hasFixedShape(moduleBytes, i));
    else if (input.next || options.steps)
      seeds = i;
    if (input.isReplicated || seeds == i)
      stateNames.insert(input.name);
  }
}

Program::Tensors Program::collect(const TensorFiles &files, bool areOwn) const {
  Tensors all;
  for (const TensorFile &file : files) {
    auto isKnown = [&](const auto &entry) {
      return names.contains(entry.first);
    };
    // A state may hold more than the module reads. But a tensor that is meant
    // to override another, and has the wrong name, must not pass unnoticed.
    bool isState = !areOwn && std::ranges::any_of(file.getTensors(), isKnown);
    for (const auto &[name, tensor] : file.getTensors()) {
      bool isSetting = name.starts_with(kOptimizer) &&
                       names.contains(concat(kOptimizer, "steps"));
      if (!names.contains(name) && (!isState || isSetting))
        refuse(file.getPath(), ": the module has no input '", name,
               "'; --describe lists those that it has");
      if (!all.emplace(name, &tensor).second)
        refuse(file.getPath(), ": an earlier file has '", name, "' too");
    }
  }
  return all;
}

std::unique_ptr<Batch> Program::bind(int64_t step) const {
  auto batch = std::make_unique<Batch>(step);
  std::string place;
  for (const std::string &path : options.listInputs(step)) {
    batch->files.emplace_back(path);
    place += path + ": ";
  }
  Tensors own = collect(batch->files, /*areOwn=*/true);
  std::vector<shiplap_view> views;
  std::deque<std::vector<int64_t>> shares;
  for (const Input &input : inputs) {
    batch->isOwn.push_back(own.contains(input.name));
    const Tensors &all = batch->isOwn.back() ? own : common;
    auto found = all.find(input.name);
    if (found == all.end())
      refuse(place, "no input file has the tensor '", input.name, "'");
    const StoredTensor *tensor = batch->inputs.emplace_back(found->second);
    if (!tensor->unsupported.empty())
      refuse(place, "input '", input.name, "' has the unsupported dtype ",
             tensor->unsupported);
    const int64_t *sizes = tensor->sizes.data();
    if (const std::optional<Cut> &cut = shards.inputs[views.size()]) {
      if (!cut->fits(tensor->sizes))
        refuse(place, "input '", input.name,
               "' must have the whole shape of its parameter");
      sizes =
          shares.emplace_back(cut->getShare(tensor->sizes, options.group.rank))
              .data();
    }
    views.push_back({tensor->dtype, uint32_t(tensor->sizes.size()), sizes});
  }
  shiplap_binding *binding;
  check(shiplap_bind(&*module,
                     shards.symbols.empty() ? nullptr : shards.symbols.data(),
                     shards.symbols.size(), views.data(), views.size(),
                     options.steps ? SHIPLAP_BIND_KEEP_INPUTS : 0, &binding),
        place);
  batch->binding = {binding, shiplap_binding_release};
  checkBinding(*binding);
  return batch;
}

std::unique_ptr<Batch> Program::readAhead(int64_t step) const try {
  // A pipe's writer may be waiting for the steps before.
  for (const std::string &path : options.listInputs(step))
    if (!std::filesystem::is_regular_file(path))
      return nullptr;
  std::unique_ptr<Batch> batch = bind(step);
  for (TensorFile &file : batch->files) {
    for (const auto &[name, tensor] : file.getTensors())
      if (stateNames.contains(name))
        return nullptr;
    file.load();
  }
  return batch;
} catch (const std::exception &) {
  return nullptr; // The step itself reports it.
}

void Program::checkBinding(const shiplap_binding &binding) const {
  for (size_t i = 0; i < signature->command_count; ++i)
    if (const shiplap_command *command = shiplap_binding_command(&binding, i);
        command->kind == SHIPLAP_COMMAND_CALL)
      refuse("the module calls '", command->name, "', which needs its host");
  const shiplap_layout &layout = *shiplap_binding_layout(&binding);
  for (size_t i = 0; options.steps && i < inputs.size(); ++i) {
    std::optional<size_t> next = inputs[i].next;
    if (!next)
      continue;
    const shiplap_view &input = layout.inputs[i],
                       &output = layout.outputs[*next];
    if (output.dtype != input.dtype ||
        !std::equal(output.sizes, output.sizes + output.rank, input.sizes,
                    input.sizes + input.rank))
      refuse("the output '", inputs[i].name,
             "' does not fit the input of that name");
  }
}
