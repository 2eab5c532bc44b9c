#include "tools/files/Files.h"

#include <sys/stat.h>
#include <vector>

static constexpr size_t kChunkBytes = 1 << 20;

std::error_code shiplap::files::readAll(FILE *file, size_t limit,
                                        std::string &contents) {
  std::error_code tooLarge = std::make_error_code(std::errc::file_too_large);
  struct stat status;
  if (fstat(fileno(file), &status))
    return lastError();
  size_t known = S_ISREG(status.st_mode) ? status.st_size : 0;
  if (known > limit)
    return tooLarge;

  // One growing string would need three times the limit to refuse a pipe.
  std::vector<std::string> chunks;
  size_t total = 0;
  for (size_t wanted = known + 1; !feof(file); wanted = kChunkBytes) {
    std::string &chunk = chunks.emplace_back(wanted, '\0');
    chunk.resize(fread(chunk.data(), 1, wanted, file));
    if (ferror(file))
      return lastError();
    total += chunk.size();
    if (total > limit)
      return tooLarge;
  }
  contents = std::move(chunks.front());
  contents.reserve(total);
  for (std::string &chunk : std::span(chunks).subspan(1))
    contents += std::string(std::move(chunk));
  return {};
}
