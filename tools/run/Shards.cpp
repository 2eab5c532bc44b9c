#include "tools/run/Shards.h"

#include "runtime/format/module_generated.h"
#include "tools/run/Api.h"

#include <numeric>

using namespace shiplap;
using namespace shiplap::run;

static size_t multiply(std::span<const int64_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t(1), std::multiplies());
}

std::vector<int64_t> Cut::getShare(std::span<const int64_t> sizes,
                                   int64_t rank) const {
  std::vector<int64_t> share(sizes.begin(), sizes.end());
  share[dim] = getBegin(rank + 1) - getBegin(rank);
  return share;
}

std::vector<int64_t> Cut::getWhole(std::span<const int64_t> sizes) const {
  std::vector<int64_t> whole(sizes.begin(), sizes.end());
  whole[dim] = extent;
  return whole;
}

std::string Cut::take(std::string_view whole, std::span<const int64_t> sizes,
                      size_t width, int64_t rank) const {
  size_t row = width * multiply(sizes.subspan(dim + 1));
  int64_t begin = getBegin(rank), count = getBegin(rank + 1) - begin;
  std::string share;
  for (size_t run = 0; run < multiply(sizes.first(dim)); ++run)
    share += whole.substr((run * extent + begin) * row, count * row);
  return share;
}

size_t Cut::getMostBytes(std::span<const int64_t> sizes, size_t width) const {
  return width * multiply(getShare(sizes, 0));
}

std::string Cut::join(std::string_view shares, std::span<const int64_t> sizes,
                      size_t width) const {
  size_t row = width * multiply(sizes.subspan(dim + 1)),
         padded = getMostBytes(sizes, width);
  std::string whole;
  for (size_t run = 0; run < multiply(sizes.first(dim)); ++run)
    for (int64_t rank = 0; getBegin(rank) < extent; ++rank) {
      size_t bytes = (getBegin(rank + 1) - getBegin(rank)) * row;
      whole += shares.substr(rank * padded + run * bytes, bytes);
    }
  return whole;
}

Shards::Shards(const std::string &moduleBytes, const Options &options)
    : symbols(options.symbols) {
  const format::Module &module = *format::GetModule(moduleBytes.data());
  auto findCut = [&](const format::Port *port) -> std::optional<Cut> {
    if (port->shard_dim() < 0)
      return std::nullopt;
    const format::Expression &extent =
        *module.expressions()->Get(port->shard_extent());
    if (extent.op() != format::Operator::Constant || extent.a() < 0 ||
        extent.a() > INT32_MAX)
      refuse("'", port->name()->c_str(),
             "' is sharded, so it must have a fixed shape");
    return Cut(port->shard_dim(), extent.a(), options.group.world_size);
  };
  for (const format::Port *port : *module.inputs())
    inputs.push_back(findCut(port));
  for (const format::Port *port : *module.outputs())
    outputs.push_back(findCut(port));
  if (!module.sharding())
    return;

  context = int32_t(module.sharding()->context());
  if (context < 1 || options.group.world_size % context)
    refuse("the module spreads each sequence over ", context,
           " ranks, so --world-size must be a multiple of that");
  if (symbols.empty())
    symbols.resize(module.symbol_count(), SHIPLAP_INFER);
  auto give = [&](uint32_t index, int64_t value, const char *option) {
    const format::Expression &wanted = *module.expressions()->Get(index);
    if (wanted.op() == format::Operator::Symbol &&
        wanted.a() < std::ssize(symbols))
      symbols[wanted.a()] = value;
    else if (wanted.op() == format::Operator::Constant && wanted.a() != value)
      refuse("the module is sharded for ", option, " ", wanted.a(), ", not ",
             value);
  };
  give(module.sharding()->size(), options.group.world_size, "--world-size");
  give(module.sharding()->rank(), options.group.rank, "--rank");
}
