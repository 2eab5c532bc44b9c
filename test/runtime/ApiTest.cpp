#include "shiplap/runtime.h"
#include "test/runtime/Fixture.h"

#include <cstring>
#include <gtest/gtest.h>
#include <thread>

namespace {

class Api : public testing::Test {
protected:
  void SetUp() override {
    std::string bytes = readFixture();
    ASSERT_EQ(SHIPLAP_OK, shiplap_module_load(bytes.data(), bytes.size(),
                                              SHIPLAP_DEVICE_CPU, &module))
        << shiplap_last_error();
  }
  void TearDown() override { shiplap_module_release(module); }

  /// With every element of x equal to v, attention gives v, and each element of
  /// the second output is 4 * length * v * v before it is averaged.
  float run(int64_t length, float v, shiplap_communicator *group) {
    shiplap_binding *binding = nullptr;
    EXPECT_EQ(SHIPLAP_OK,
              shiplap_bind(module, &length, 1, nullptr, 0, 0, &binding));
    const shiplap_layout &layout = *shiplap_binding_layout(binding);
    std::vector<std::vector<float>> memory;
    std::vector<void *> buffers;
    buffers.reserve(layout.buffer_count);
    for (size_t i = 0; i < layout.buffer_count; ++i)
      buffers.push_back(
          memory.emplace_back((layout.buffer_bytes[i] + 3) / 4, v).data());
    shiplap_run_state state{sizeof state, buffers.data(), &group, nullptr, 1};
    status = shiplap_run(binding, &state);
    while (status == SHIPLAP_PAUSED)
      status = shiplap_resume(binding, &state);
    const shiplap_view &gram = layout.outputs[1];
    float result = memory[gram.buffer][gram.offset / 4];
    shiplap_binding_release(binding);
    return result;
  }

  template <typename Body>
  static void onRanks(int size, double timeout, Body body) {
    std::string folder =
        testing::TempDir() + "shiplap-api-test-" + std::to_string(getpid());
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank)
      threads.emplace_back([&, rank] {
        shiplap_communicator_options options{sizeof options, SHIPLAP_DEVICE_CPU,
                                             timeout,        rank,
                                             size,           folder.c_str()};
        shiplap_communicator *group;
        ASSERT_EQ(SHIPLAP_OK, shiplap_communicator_create(&options, &group))
            << shiplap_last_error();
        body(rank, group);
        shiplap_communicator_release(group);
      });
  }

  shiplap_module *module = nullptr;
  static inline thread_local shiplap_status status;
};

TEST_F(Api, ThreadsShareAModule) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread)
    threads.emplace_back([&] {
      for (int length = 1; length < 100; ++length)
        EXPECT_NEAR(run(length, 2, nullptr), 16.0 * length, 1e-3 * length);
    });
}

TEST_F(Api, RanksAverageAGradient) {
  onRanks(3, 60, [&](int rank, shiplap_communicator *group) {
    for (int step = 0; step < 20; ++step) {
      EXPECT_NEAR(run(3, float(rank + 1), group), 4 * (1 + 4 + 9), 1e-3);
      EXPECT_EQ(status, SHIPLAP_OK) << shiplap_last_error();
    }
  });
}

TEST_F(Api, ARankThatLeavesIsAnError) {
  onRanks(2, 5, [&](int rank, shiplap_communicator *group) {
    if (rank == 1)
      return;
    run(3, 1, group);
    EXPECT_EQ(status, SHIPLAP_COMMUNICATION_ERROR);
    EXPECT_TRUE(std::string(shiplap_last_error())
                    .starts_with("all_reduce 'weight' on rank 0 of 2"))
        << shiplap_last_error();
  });
}

TEST_F(Api, BuffersNeedMemoryOnlyInTheirLifetimes) {
  int64_t length = 3;
  shiplap_binding *binding;
  ASSERT_EQ(SHIPLAP_OK,
            shiplap_bind(module, &length, 1, nullptr, 0, 0, &binding));
  const shiplap_layout &layout = *shiplap_binding_layout(binding);
  size_t commands = shiplap_module_signature(module)->command_count;
  size_t gram = layout.outputs[1].buffer;
  EXPECT_LT(layout.buffer_lifetimes[0].end, commands);
  EXPECT_GT(layout.buffer_lifetimes[gram].begin, 0U);

  for (bool forgetsGram : {false, true}) {
    std::vector<std::vector<float>> memory(layout.buffer_count);
    std::vector<void *> buffers(layout.buffer_count);
    shiplap_run_state state{sizeof state, buffers.data()};
    status = SHIPLAP_PAUSED;
    for (size_t next = 0; status == SHIPLAP_PAUSED; ++next) {
      ASSERT_EQ(state.command, next);
      for (size_t i = 0; i < layout.buffer_count; ++i) {
        if (next == layout.buffer_lifetimes[i].begin &&
            (i != gram || !forgetsGram))
          memory[i].assign((layout.buffer_bytes[i] + 3) / 4, 2);
        if (next == layout.buffer_lifetimes[i].end)
          memory[i] = std::vector<float>();
        buffers[i] = memory[i].data();
      }
      state.pause_at = next + 1;
      status = (next ? shiplap_resume : shiplap_run)(binding, &state);
    }
    if (forgetsGram) {
      EXPECT_EQ(status, SHIPLAP_INVALID_ARGUMENT);
      EXPECT_TRUE(std::string(shiplap_last_error()).ends_with("no memory"));
    } else {
      ASSERT_EQ(status, SHIPLAP_OK) << shiplap_last_error();
      EXPECT_NEAR(memory[gram][layout.outputs[1].offset / 4], 48, 1e-3);
    }
  }
  shiplap_binding_release(binding);
}

TEST_F(Api, RefusesCommunicatorOptionsThatAreCutShort) {
  shiplap_communicator_options options{sizeof options - 1, SHIPLAP_DEVICE_CPU,
                                       5, 0, 1};
  shiplap_communicator *group;
  EXPECT_EQ(SHIPLAP_INVALID_ARGUMENT,
            shiplap_communicator_create(&options, &group));
}

TEST_F(Api, RefusesBadArguments) {
  shiplap_binding *binding;
  for (int64_t length : {int64_t{-1}, INT64_MAX})
    EXPECT_EQ(SHIPLAP_INVALID_ARGUMENT,
              shiplap_bind(module, &length, 1, nullptr, 0, 0, &binding));
  EXPECT_EQ(SHIPLAP_INVALID_ARGUMENT,
            shiplap_bind(module, nullptr, 0, nullptr, 0, 0, &binding));
  EXPECT_EQ(SHIPLAP_INVALID_ARGUMENT, shiplap_run(nullptr, nullptr));
}

} // namespace
