// Reads and writes safetensors files.
#ifndef SHIPLAP_TOOLS_RUN_SAFETENSORS_H
#define SHIPLAP_TOOLS_RUN_SAFETENSORS_H

#include "shiplap/runtime.h"
#include "tools/files/Files.h"

#include <map>
#include <optional>
#include <vector>

namespace shiplap::run {

/// No tensor can have this name.
inline constexpr char kMetadata[] = "__metadata__";

/// Row-major. It borrows its bytes.
struct StoredTensor {
  shiplap_dtype dtype;
  std::vector<int64_t> sizes;
  std::string_view bytes;
  /// The file's name for a dtype that Shiplap lacks; otherwise empty.
  std::string unsupported;
};
using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;
/// The entries of a file's metadata whose values are counts.
using Counts = std::map<std::string, int64_t, std::less<>>;

/// Reads the header first, so that a wrong file is refused whatever its size.
/// It throws a std::runtime_error that names the file and what is wrong.
class TensorFile {
public:
  explicit TensorFile(const std::string &path);
  TensorFile(std::string path, files::File file);
  TensorFile(const TensorFile &) = delete;

  /// Until this is called, the tensors of a plain file have no bytes.
  void load();

  const std::string &getPath() const { return path; }
  const StoredTensors &getTensors() const { return tensors; }
  std::optional<int64_t> getCount(std::string_view key) const;

private:
  void readHeader();
  std::string read(uint64_t bytes);

  struct Range {
    StoredTensor *tensor;
    uint64_t begin, end;
  };

  std::string path, data;
  files::File file;
  /// How much of a plain file is unread. A pipe does not tell.
  std::optional<uint64_t> remaining;
  StoredTensors tensors;
  Counts counts;
  std::vector<Range> ranges;
};

/// The parts of a file, in order. They borrow from `tensors` and `header`.
std::vector<std::string_view> layOutSafetensors(const StoredTensors &tensors,
                                                const Counts &counts,
                                                std::string &header);

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_SAFETENSORS_H
