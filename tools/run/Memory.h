// A run's buffers, on the host and on the device that runs the module.
#ifndef SHIPLAP_TOOLS_RUN_MEMORY_H
#define SHIPLAP_TOOLS_RUN_MEMORY_H

#include "shiplap/runtime.h"

#include <string>
#include <string_view>
#include <vector>

namespace shiplap::run {

/// It serves a short-lived program, and frees GPU memory only to grow it.
class Memory {
public:
  explicit Memory(int32_t device);

  /// A buffer keeps its contents unless it must grow.
  void fit(const shiplap_layout &layout);

  /// These take and give a view's elements in row-major order.
  void write(const shiplap_view &view, std::string_view elements);
  void read(const shiplap_view &view, std::string &elements);
  std::string read(const shiplap_view &view);

  void *const *getAddresses() const { return addresses.data(); }

private:
  bool isOnGpu;
  std::vector<std::vector<char>> host;
  std::vector<void *> addresses;
  std::vector<size_t> capacities;
};

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_MEMORY_H
