// The runtime's C API, with exceptions and ownership.
#ifndef SHIPLAP_TOOLS_RUN_API_H
#define SHIPLAP_TOOLS_RUN_API_H

#include "runtime/core/Error.h"

#include <memory>

namespace shiplap::run {

using runtime::concat;

inline constexpr char kErrorPrefix[] = "shiplap-run: error: ";

template <typename... Parts>
[[noreturn]] void refuse(const Parts &...parts) {
  throw std::runtime_error(concat(parts...));
}

inline void check(shiplap_status status, const std::string &subject = "") {
  if (status != SHIPLAP_OK)
    refuse(subject, shiplap_last_error());
}

template <typename T>
using Handle = std::unique_ptr<T, void (*)(T *)>;

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_API_H
