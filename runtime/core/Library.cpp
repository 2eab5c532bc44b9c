#include "runtime/core/Library.h"
#include "runtime/core/Error.h"

#include <dlfcn.h>

using namespace shiplap::runtime;

Library::Library(const char *what, const std::vector<std::string> &names,
                 const char *remedy)
    : what(what) {
  // A copy that the process already uses must win: handles pass between us.
  for (const std::string &name : names)
    if ((handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)))
      return;
  std::string reason;
  for (const std::string &name : names) {
    if ((handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)))
      return;
    reason += concat(reason.empty() ? "" : "; ", dlerror());
  }
  fail(SHIPLAP_UNAVAILABLE, "cannot load ", what, " (", reason, "): ", remedy);
}

std::optional<Library> Library::ifGlobal(const char *symbol) {
  Library global("the process", RTLD_DEFAULT);
  return global.has(symbol) ? std::optional(global) : std::nullopt;
}

std::optional<Library> Library::ifLoaded(const char *name) {
  if (void *handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD))
    return Library(name, handle);
  return std::nullopt;
}

bool Library::has(const char *symbol) const { return dlsym(handle, symbol); }

void *Library::find(const char *symbol) const {
  if (void *address = dlsym(handle, symbol))
    return address;
  fail(SHIPLAP_UNAVAILABLE, what, " is too old: it has no ", symbol);
}

std::string Library::runtimeFolder() {
  Dl_info info;
  if (!dladdr(reinterpret_cast<void *>(&runtimeFolder), &info))
    return ".";
  std::string path = info.dli_fname;
  size_t slash = path.rfind('/');
  return slash == std::string::npos ? "." : path.substr(0, slash);
}
