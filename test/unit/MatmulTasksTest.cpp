// Real batches and experts give every thread of a large machine work. The tasks
// of kernels are counted in test/lowering/loops/tasks.mlir.
#include "runtime/cpu/MatmulTasks.h"

#include <gtest/gtest.h>

using namespace shiplap::runtime::cpu;

namespace {
struct Product {
  int64_t m, n, k;
};
} // namespace

TEST(MatmulTasks, ABatchGivesEachThreadATask) {
  const std::pair<int64_t, Product> batches[] = {{32, {2048, 2048, 128}},
                                                 {96, {512, 64, 512}},
                                                 {8, {1024, 14336, 4096}},
                                                 {4096, {16, 16, 64}}};
  for (int threads : {96, 128, 256})
    for (const auto &[batch, product] : batches) {
      auto [whole, blocks] = cutBatch(product, batch, threads);
      EXPECT_GE(whole + (batch - whole) * blocks, threads) << batch;
    }
}

TEST(MatmulTasks, ExpertsGive256TasksFor128Threads) {
  // Mixtral's experts, and Qwen3-MoE's. One gets a quarter of the tokens.
  const std::pair<size_t, Product> layers[] = {{8, {877, 14336, 4096}},
                                               {128, {193, 768, 2048}}};
  for (const auto &[experts, product] : layers) {
    std::vector<Product> parts(experts, product);
    parts[0].m *= int64_t(experts) / 3;
    auto total = [&] {
      double work = 0;
      for (const Product &part : parts)
        work += getWork(part);
      return work;
    };
    double before = total();
    cutGroups(parts, 128, [](Product &, int64_t, int64_t) {});
    EXPECT_GE(parts.size(), 256U);
    EXPECT_EQ(total(), before);
    for (const Product &part : parts)
      EXPECT_LE(getWork(part), before / 256);
  }
}
