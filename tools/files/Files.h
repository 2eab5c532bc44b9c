// How every tool reads and writes a user's files.
#ifndef SHIPLAP_TOOLS_FILES_FILES_H
#define SHIPLAP_TOOLS_FILES_FILES_H

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace shiplap::files {

using File = std::unique_ptr<FILE, int (*)(FILE *)>;

inline std::error_code lastError() { return {errno, std::generic_category()}; }

/// Gives `file_too_large` past `limit`, and for a plain file reads none of it.
std::error_code readAll(FILE *file, size_t limit, std::string &contents);

/// Whether the names are those of one plain file, which need not exist yet.
bool isSameFile(const std::string &first, const std::string &second);

/// A file that appears whole or not at all. A symbolic link is followed, and
/// keeps pointing at it. A pipe or a device is written into.
class Output {
public:
  explicit Output(const std::string &path);
  Output(const Output &) = delete;
  /// Removes what was staged but not committed.
  ~Output();

  /// Whether a file of that size could be written. It changes nothing.
  std::error_code probe(uint64_t bytes = 0);

  /// Writes these parts into a hidden file beside the target, or into a stream.
  std::error_code stage(std::span<const std::string_view> parts);
  /// Gives the hidden file the target's name.
  std::error_code commit();

  bool isStream() const { return stream; }

private:
  std::error_code open();
  void discard();

  std::filesystem::path target, staged;
  bool stream = false;
  int descriptor = -1;
};

} // namespace shiplap::files

#endif // SHIPLAP_TOOLS_FILES_FILES_H
