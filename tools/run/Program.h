// A loaded module, and the part that each of its inputs plays in training.
#ifndef SHIPLAP_TOOLS_RUN_PROGRAM_H
#define SHIPLAP_TOOLS_RUN_PROGRAM_H

#include "tools/run/Api.h"
#include "tools/run/Options.h"
#include "tools/run/Safetensors.h"
#include "tools/run/Shards.h"

#include <deque>
#include <set>

namespace shiplap::run {

inline constexpr std::string_view kLoss = "loss";

using TensorFiles = std::deque<TensorFile>;

/// The inputs of one step, which the module has accepted.
struct Batch {
  int64_t step;
  /// The step's own. Their data may not be loaded yet.
  TensorFiles files;
  /// For each input: its tensor, and whether that is from one of `files`.
  std::vector<const StoredTensor *> inputs;
  std::vector<bool> isOwn;
  Handle<shiplap_binding> binding{nullptr, nullptr};
};

class Program {
public:
  struct Input {
    std::string_view name;
    /// The output of the same name, which is its next value.
    std::optional<size_t> next;
    /// Whether data-parallel ranks must all have the same value.
    bool isReplicated = false;
  };

  /// Reads the headers of the files that serve every step.
  Program(const Options &options, const std::string &moduleBytes);

  /// Reads the headers of the step's own files, and checks all that they tell.
  std::unique_ptr<Batch> bind(int64_t step) const;

  /// The same with the data, for a step that can run with no meeting of the
  /// ranks. Null if its own files hold state or seeds, or cannot be read now.
  std::unique_ptr<Batch> readAhead(int64_t step) const;

  const Options &options;
  int32_t device;
  Handle<shiplap_module> module{nullptr, nullptr};
  const shiplap_signature *signature;
  Shards shards;
  std::vector<Input> inputs;
  /// The input that seeds the random ops, if each rank and step needs its own.
  std::optional<size_t> seeds;
  TensorFiles commonFiles;

private:
  using Tensors = std::map<std::string_view, const StoredTensor *>;

  void findRoles(const std::string &moduleBytes);
  Tensors collect(const TensorFiles &files, bool areOwn) const;
  void checkBinding(const shiplap_binding &binding) const;

  /// Of the inputs and the outputs.
  std::set<std::string_view> names;
  /// Of the inputs that are replicated, and of the seeds.
  std::set<std::string_view> stateNames;
  Tensors common;
};

Handle<shiplap_module> loadModule(const Options &options,
                                  const std::string &bytes, int32_t device);

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_PROGRAM_H
