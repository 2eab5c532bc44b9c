// A module with every size, offset and argument fixed.
#ifndef SHIPLAP_RUNTIME_CORE_BINDING_H
#define SHIPLAP_RUNTIME_CORE_BINDING_H

#include "runtime/core/Module.h"

#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

namespace shiplap::runtime {

class Binding {
public:
  Binding(std::shared_ptr<const Module> module, std::vector<int64_t> symbols,
          uint32_t flags);
  Binding(const Binding &) = delete;

  struct Step {
    shiplap_command command;
    /// For a launch, matmul or zero; null if there is nothing to compute.
    std::unique_ptr<Operation> operation;
  };

  const std::shared_ptr<const Module> module;
  const std::vector<int64_t> symbols;
  const uint32_t flags;
  std::vector<Step> steps;
  shiplap_layout layout;
  /// Whether it has a Faulted command.
  bool readsFaults = false;

private:
  friend class Binder;
  // What `layout` and `steps` point into.
  std::vector<size_t> bufferBytes, bufferAlignments;
  std::vector<shiplap_lifetime> bufferLifetimes;
  std::deque<Tensor> tensors;
  std::deque<std::vector<shiplap_view>> viewLists;
  std::deque<std::vector<int64_t>> splitLists;
};

/// A module's latest bindings. Thread-safe.
class BindingCache {
public:
  explicit BindingCache(std::shared_ptr<const Module> module)
      : module(std::move(module)) {}

  /// As shiplap_bind; `inputs` is null or has one view for each input.
  std::shared_ptr<const Binding> bind(std::vector<int64_t> symbols,
                                      const shiplap_view *inputs,
                                      uint32_t flags) const;

  const std::shared_ptr<const Module> module;

private:
  static constexpr size_t kCapacity = 32;
  mutable std::mutex mutex;
  mutable std::list<std::shared_ptr<const Binding>> recent;
};

} // namespace shiplap::runtime

#endif // SHIPLAP_RUNTIME_CORE_BINDING_H
