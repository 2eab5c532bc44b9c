#include "tools/run/Safetensors.h"

#include "runtime/core/Error.h"
#include "runtime/core/Tensor.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <nlohmann/json.hpp>
#include <sys/stat.h>

using namespace shiplap;
using namespace shiplap::run;
using nlohmann::json;

static constexpr uint64_t kMaxHeaderBytes = 100'000'000;
static constexpr int kMaxDepth = 4;
/// A tensor takes about eight, and each takes about 100 bytes once parsed.
static constexpr int kMaxValues = 2'000'000;
static constexpr uint64_t kPipeChunkBytes = 1 << 20;
static constexpr std::string_view kNames[runtime::kDTypeCount] = {
    "F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64", "U8", "BOOL"};

template <typename... Parts>
static void require(bool holds, const Parts &...parts) {
  if (!holds)
    throw std::runtime_error(runtime::concat(parts...));
}

/// The JSON parser's own hook for this takes quadratic time.
static void checkLimits(std::string_view text) {
  int depth = 0, values = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"')
      for (++i; i < text.size() && text[i] != '"'; ++i)
        i += text[i] == '\\';
    if (i >= text.size())
      return;
    bool opens = text[i] == '{' || text[i] == '[';
    depth += opens - (text[i] == '}' || text[i] == ']');
    values += opens || text[i] == ',';
    require(depth <= kMaxDepth, "its header is nested too deeply");
    require(values <= kMaxValues, "its header has more than ", kMaxValues,
            " values");
  }
}

static std::vector<int64_t> readCounts(const std::string &name,
                                       const json &entry, const char *field) {
  auto isCount = [](const json &number) {
    return number.is_number_unsigned() && number.get<uint64_t>() <= INT64_MAX;
  };
  auto list = entry.find(field);
  require(list != entry.end() && list->is_array() &&
              std::all_of(list->begin(), list->end(), isCount),
          "the ", field, " of '", name, "' is not a list of counts");
  return list->get<std::vector<int64_t>>();
}

static StoredTensor readTensor(const std::string &name, const json &entry,
                               int64_t storedBytes) {
  require(entry.value("dtype", json()).is_string(), "'", name,
          "' has no dtype");
  StoredTensor tensor{SHIPLAP_U8, readCounts(name, entry, "shape")};
  auto dtype = entry["dtype"].get<std::string>();
  const auto *known = std::ranges::find(kNames, dtype);
  if (known == std::end(kNames)) {
    tensor.unsupported = dtype.empty() ? "\"\"" : dtype;
    return tensor;
  }
  tensor.dtype = shiplap_dtype(known - kNames);
  int64_t bytes = runtime::byteWidth(tensor.dtype);
  for (int64_t size : tensor.sizes)
    require(!__builtin_mul_overflow(bytes, size, &bytes), "'", name,
            "' is too large");
  require(bytes == storedBytes, "'", name, "' has ", storedBytes,
          " bytes, but its shape needs ", bytes);
  return tensor;
}

static Counts readMetadata(const json &metadata) {
  Counts counts;
  for (const auto &[key, value] : metadata.items()) {
    std::string text = value.is_string() ? value.get<std::string>() : "";
    int64_t count = -1;
    const char *end = text.data() + text.size();
    if (std::from_chars(text.data(), end, count).ptr == end && count >= 0)
      counts[key] = count;
  }
  return counts;
}

template <typename Action>
static void labelErrors(const std::string &path, Action action) try {
  action();
} catch (const std::runtime_error &error) {
  require(false, "cannot read '", path, "': ", error.what());
}

TensorFile::TensorFile(const std::string &path)
    : TensorFile(path, {fopen(path.c_str(), "rb"), fclose}) {}

TensorFile::TensorFile(std::string name, files::File opened)
    : path(std::move(name)), file(std::move(opened)) {
  labelErrors(path, [&] { readHeader(); });
  // A pipe's writer may be waiting to go on to the next file.
  if (!remaining)
    load();
}

std::string TensorFile::read(uint64_t bytes) {
  constexpr char kShort[] = "it is truncated, or is not a safetensors file";
  require(bytes <= remaining.value_or(bytes), kShort);
  std::string result;
  while (result.size() < bytes) {
    size_t done = result.size();
    size_t next = remaining ? bytes : std::min(bytes - done, kPipeChunkBytes);
    result.resize(done + next);
    if (fread(&result[done], 1, next, file.get()) != next)
      require(false, ferror(file.get()) ? std::strerror(errno) : kShort);
  }
  if (remaining)
    *remaining -= bytes;
  return result;
}

void TensorFile::readHeader() {
  require(bool(file), std::strerror(errno));
  if (struct stat status;
      fstat(fileno(file.get()), &status) == 0 && S_ISREG(status.st_mode))
    remaining = status.st_size;
  uint64_t length;
  std::memcpy(&length, read(sizeof length).data(), sizeof length);
  require(length <= kMaxHeaderBytes,
          "it is not a safetensors file, or its header is larger than 100 MB");
  std::string text = read(length);
  checkLimits(text);
  json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  require(header.is_object(), "its header is not a JSON object");
  for (const auto &[name, entry] : header.items()) {
    if (name == kMetadata) {
      counts = readMetadata(entry);
      continue;
    }
    std::vector<int64_t> range = readCounts(name, entry, "data_offsets");
    require(range.size() == 2 && range[0] <= range[1] &&
                uint64_t(range[1]) <= remaining.value_or(UINT64_MAX),
            "the data of '", name, "' lies outside the file; is it truncated?");
    tensors[name] = readTensor(name, entry, range[1] - range[0]);
    ranges.push_back({&tensors[name], uint64_t(range[0]), uint64_t(range[1])});
  }
}

void TensorFile::load() {
  if (!file)
    return;
  uint64_t bytes = 0;
  for (const Range &range : ranges)
    bytes = std::max(bytes, range.end);
  labelErrors(path, [&] { data = read(bytes); });
  file.reset();
  for (auto [tensor, begin, end] : ranges)
    tensor->bytes = std::string_view(data).substr(begin, end - begin);
}

std::optional<int64_t> TensorFile::getCount(std::string_view key) const {
  auto found = counts.find(key);
  return found == counts.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string_view>
run::layOutSafetensors(const StoredTensors &tensors, const Counts &counts,
                       std::string &header) {
  json entries = json::object();
  for (const auto &[key, count] : counts)
    entries[kMetadata][key] = std::to_string(count);
  std::vector<std::string_view> parts(1);
  size_t offset = 0;
  // The widest elements go first, so that each tensor is aligned.
  for (int64_t width : {8, 4, 2, 1})
    for (const auto &[name, tensor] : tensors) {
      if (runtime::byteWidth(tensor.dtype) != width)
        continue;
      entries[name] = {
          {"dtype", kNames[tensor.dtype]},
          {"shape", tensor.sizes},
          {"data_offsets", {offset, offset + tensor.bytes.size()}}};
      offset += tensor.bytes.size();
      parts.push_back(tensor.bytes);
    }
  std::string text =
      entries.dump(-1, ' ', false, json::error_handler_t::replace);
  uint64_t length = (text.size() + 7) / 8 * 8;
  text.resize(length, ' ');
  header = std::string(reinterpret_cast<char *>(&length), sizeof length) + text;
  parts.front() = header;
  return parts;
}
