// A shared library that is opened on first need, not at link time.
#ifndef SHIPLAP_RUNTIME_CORE_LIBRARY_H
#define SHIPLAP_RUNTIME_CORE_LIBRARY_H

#include <optional>
#include <string>
#include <vector>

namespace shiplap::runtime {

/// Stays loaded until the process ends.
class Library {
public:
  /// Opens the first of `names` that loads, or fails naming `what` is missing
  /// and the `remedy`.
  Library(const char *what, const std::vector<std::string> &names,
          const char *remedy);

  /// The process's global symbols, if `symbol` is among them.
  static std::optional<Library> ifGlobal(const char *symbol);

  /// A library that the process has already loaded.
  static std::optional<Library> ifLoaded(const char *name);

  bool has(const char *symbol) const;

  template <typename Function>
  void resolve(Function *&function, const char *symbol) const {
    function = reinterpret_cast<Function *>(find(symbol));
  }

  /// The folder of the file that holds the runtime's code.
  static std::string runtimeFolder();

private:
  Library(const char *what, void *handle) : what(what), handle(handle) {}
  void *find(const char *symbol) const;

  const char *what;
  void *handle = nullptr;
};

} // namespace shiplap::runtime

/// For lists of functions: a member named as the function is, and the statement
/// that fills it from `library`. A name that is a macro is expanded first.
#define SHIPLAP_SPELL(name) #name
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SHIPLAP_DECLARE(name) decltype(&::name) name = nullptr;
#define SHIPLAP_RESOLVE(name) library.resolve(name, SHIPLAP_SPELL(name));

#endif // SHIPLAP_RUNTIME_CORE_LIBRARY_H
