// Seeded mutations of valid files. They matter most under `make sanitize`.
#include "runtime/core/Tensor.h"
#include "runtime/format/Checksum.h"
#include "test/runtime/Fixture.h"
#include "tools/run/Safetensors.h"

#include <cstring>
#include <gtest/gtest.h>
#include <random>

using namespace shiplap;

static constexpr int kRounds = 20000;

/// Changes a few of the bytes that lie within `reach` of either end.
static std::string mutate(std::string bytes, size_t reach,
                          std::mt19937 &random) {
  constexpr std::string_view kLikely("\0\1\2\x7f\x80\xff"
                                     "09-,[{\"",
                                     13);
  for (unsigned count = 1 + random() % 3; count--;) {
    size_t at = random() % std::min(reach, bytes.size());
    char &byte = bytes[random() % 2 ? at : bytes.size() - 1 - at];
    byte = char(random() % 2 ? random() : kLikely[random() % kLikely.size()]);
  }
  return bytes;
}

TEST(Fuzz, TruncatedAndDamagedModulesAreRefused) {
  std::string bytes = readFixture();
  shiplap_module *module;
  for (size_t size = 0; size < bytes.size(); size += 1 + size / 64) {
    EXPECT_EQ(
        SHIPLAP_INVALID_MODULE,
        shiplap_module_load(bytes.data(), size, SHIPLAP_DEVICE_CPU, &module));
    std::string damaged = bytes;
    damaged[size] ^= 1;
    EXPECT_EQ(SHIPLAP_INVALID_MODULE,
              shiplap_module_load(damaged.data(), damaged.size(),
                                  SHIPLAP_DEVICE_CPU, &module));
  }
}

TEST(Fuzz, AModuleThatBindsKeepsItsViewsInsideItsBuffers) {
  std::mt19937 random(1);
  std::string original = readFixture();
  int refused = 0, bound = 0;
  for (int round = 0; round < kRounds; ++round) {
    // The tables lie around the code. A right checksum lets the damage in.
    std::string bytes = mutate(original, 6000, random);
    size_t body = bytes.size() - sizeof(uint64_t);
    uint64_t sum =
        format::checksum(reinterpret_cast<const uint8_t *>(bytes.data()), body);
    std::memcpy(&bytes[body], &sum, sizeof sum);
    shiplap_module *module;
    if (shiplap_module_load(bytes.data(), bytes.size(), SHIPLAP_DEVICE_NONE,
                            &module)) {
      ++refused;
      continue;
    }
    int64_t length = 1 + round % 200;
    shiplap_binding *binding;
    if (!shiplap_bind(module, &length, 1, nullptr, 0, 0, &binding)) {
      ++bound;
      const shiplap_layout &layout = *shiplap_binding_layout(binding);
      for (size_t i = 0; i < shiplap_module_signature(module)->output_count;
           ++i) {
        const shiplap_view &view = layout.outputs[i];
        __int128 last = 0;
        for (uint32_t d = 0; d < view.rank; ++d)
          last += __int128(view.sizes[d] - 1) * view.strides[d];
        ASSERT_LT(view.buffer, layout.buffer_count);
        ASSERT_TRUE(std::count(view.sizes, view.sizes + view.rank, 0) ||
                    view.offset + (last + 1) * runtime::byteWidth(view.dtype) <=
                        layout.buffer_bytes[view.buffer]);
      }
      shiplap_binding_release(binding);
    }
    shiplap_module_release(module);
  }
  EXPECT_GT(refused, kRounds / 20);
  EXPECT_GT(bound, kRounds / 20);
}

TEST(Fuzz, TensorsThatParseLieInsideTheirFile) {
  std::mt19937 random(2);
  std::string data(24, 'x');
  std::string header, original;
  for (std::string_view part :
       run::layOutSafetensors({{"a", {SHIPLAP_F32, {2, 3}, data}},
                               {"b", {SHIPLAP_I64, {3}, data}}},
                              {{"count", 7}}, header))
    original += part;
  int refused = 0;
  for (int round = 0; round < kRounds; ++round) {
    std::string file = mutate(original, original.size(), random);
    try {
      run::TensorFile parsed(
          "file", {fmemopen(file.data(), file.size(), "rb"), fclose});
      for (auto &[name, tensor] : parsed.getTensors())
        ASSERT_NE(file.find(tensor.bytes), std::string::npos);
    } catch (const std::runtime_error &) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kRounds / 2);
  EXPECT_LT(refused, kRounds);
}
