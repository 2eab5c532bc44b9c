// The state of which each rank keeps a share. Files always have all of it.
#ifndef SHIPLAP_TOOLS_RUN_SHARDS_H
#define SHIPLAP_TOOLS_RUN_SHARDS_H

#include "tools/run/Options.h"

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shiplap::run {

/// A dimension of a row-major tensor, cut as `torch.chunk` cuts it.
class Cut {
public:
  Cut(size_t dim, int64_t extent, int64_t ranks)
      : dim(dim), extent(extent), chunk((extent + ranks - 1) / ranks) {}

  /// The sizes of a tensor that has this rank's share of that dimension.
  std::vector<int64_t> getShare(std::span<const int64_t> sizes,
                                int64_t rank) const;
  /// The same, for one that has all of it.
  std::vector<int64_t> getWhole(std::span<const int64_t> sizes) const;
  bool fits(std::span<const int64_t> whole) const {
    return dim < whole.size() && whole[dim] == extent;
  }

  /// In these, `sizes` are the whole's, and `width` is an element's bytes.
  std::string take(std::string_view whole, std::span<const int64_t> sizes,
                   size_t width, int64_t rank) const;
  /// The bytes of the largest share.
  size_t getMostBytes(std::span<const int64_t> sizes, size_t width) const;
  /// `shares` has each rank's, padded to that many bytes.
  std::string join(std::string_view shares, std::span<const int64_t> sizes,
                   size_t width) const;

private:
  int64_t getBegin(int64_t rank) const {
    return std::min(rank * chunk, extent);
  }

  size_t dim;
  int64_t extent, chunk;
};

/// What a module file says of its shards, for the ranks of this run.
struct Shards {
  Shards() = default;
  /// Refuses a module that was compiled for other ranks.
  Shards(const std::string &moduleBytes, const Options &options);

  std::vector<std::optional<Cut>> inputs, outputs;
  /// The values to bind: the user's, and those of the group.
  std::vector<int64_t> symbols;
  /// So many consecutive ranks share each sequence.
  int32_t context = 1;
};

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_SHARDS_H
