#include "passes/schedule/BucketPlanner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

using namespace shiplap;

namespace {

struct Problem {
  std::vector<ReadyGradient> transfers;
  Link link;
  int64_t cap;
};

/// Links range from far faster than the compute to far slower.
Problem makeProblem(unsigned seed, size_t count) {
  std::mt19937 random(seed);
  auto logUniform = [&](double low, double high) {
    return std::exp(std::uniform_real_distribution<>(std::log(low),
                                                     std::log(high))(random));
  };
  Problem problem{{},
                  {logUniform(1e-5, 1e-1), logUniform(1e6, 1e10)},
                  random() % 2 ? kNoCap : int64_t(logUniform(1e3, 1e7))};
  double ready = 0;
  for (size_t i = 0; i < count; ++i) {
    ready += random() % 4 ? logUniform(1e-5, 1e-1) : 0;
    problem.transfers.push_back(
        {ready, int64_t(logUniform(1e2, 1e7)), random() % 10 == 0});
  }
  return problem;
}

bool isAllowed(const Problem &problem, size_t begin, size_t end) {
  int64_t bytes = 0;
  bool alone = false;
  for (size_t i = begin; i < end; ++i) {
    bytes += problem.transfers[i].bytes;
    alone |= problem.transfers[i].alone;
  }
  return end == begin + 1 || (end > begin && !alone && bytes <= problem.cap);
}

bool isAllowed(const Problem &problem, const BucketEnds &ends) {
  size_t begin = 0;
  for (size_t end : ends) {
    if (!isAllowed(problem, begin, end))
      return false;
    begin = end;
  }
  return begin == problem.transfers.size();
}

double findBestByBruteForce(const Problem &problem) {
  size_t count = problem.transfers.size();
  double best = INFINITY;
  for (unsigned cuts = 0; cuts < 1U << (count - 1); ++cuts) {
    BucketEnds ends;
    for (size_t end = 1; end <= count; ++end)
      if (end == count || (cuts >> (end - 1) & 1))
        ends.push_back(end);
    if (isAllowed(problem, ends))
      best =
          std::min(best, getFinishTime(problem.transfers, ends, problem.link));
  }
  return best;
}

/// The recurrence, trying every last bucket.
double findBestByRecurrence(const Problem &problem) {
  std::vector<double> finish(1, 0);
  for (size_t end = 1; end <= problem.transfers.size(); ++end) {
    double best = INFINITY;
    int64_t bytes = 0;
    bool alone = false;
    for (size_t begin = end; begin-- > 0;) {
      bytes += problem.transfers[begin].bytes;
      alone |= problem.transfers[begin].alone;
      if (begin + 1 < end && (alone || bytes > problem.cap))
        break;
      best = std::min(
          best, std::max(finish[begin], problem.transfers[end - 1].ready) +
                    problem.link.getSeconds(bytes));
    }
    finish.push_back(best);
  }
  return finish.back();
}

void expectOptimal(const Problem &problem, double best) {
  BucketEnds ends = planBuckets(problem.transfers, problem.link, problem.cap);
  ASSERT_TRUE(isAllowed(problem, ends));
  EXPECT_NEAR(getFinishTime(problem.transfers, ends, problem.link), best,
              best * 1e-9);

  BucketEnds coarse =
      coarsenBuckets(problem.transfers, ends, problem.link, problem.cap);
  ASSERT_TRUE(isAllowed(problem, coarse));
  EXPECT_LE(coarse.size(), ends.size());
  EXPECT_NEAR(getFinishTime(problem.transfers, coarse, problem.link), best,
              best * 1e-9);
  Link slow{problem.link.latency, problem.link.bandwidth / 2};
  EXPECT_LE(getFinishTime(problem.transfers, coarse, slow),
            getFinishTime(problem.transfers, ends, slow) * (1 + 1e-9));
}

TEST(BucketPlanner, FinishTimeQueuesBucketsOnTheLink) {
  std::vector<ReadyGradient> transfers{{1, 10}, {2, 10}, {20, 5}};
  // The first bucket travels from 1 to 12, and the second from 20 to 36.
  EXPECT_DOUBLE_EQ(getFinishTime(transfers, {1, 3}, {1, 1}), 36);
  // From 1 to 12, from 12 to 23, and from 23 to 29.
  EXPECT_DOUBLE_EQ(getFinishTime(transfers, {1, 2, 3}, {1, 1}), 29);
}

TEST(BucketPlanner, MatchesBruteForce) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    Problem problem = makeProblem(seed, 1 + seed % 11);
    expectOptimal(problem, findBestByBruteForce(problem));
  }
}

TEST(BucketPlanner, MatchesTheRecurrenceOnFiveThousandGradients) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    Problem problem = makeProblem(seed, 5000);
    for (ReadyGradient &transfer : problem.transfers)
      transfer.alone = false;
    expectOptimal(problem, findBestByRecurrence(problem));
  }
}

// A quadratic planner would take hours over this.
TEST(BucketPlanner, PlansTwoMillionGradients) {
  std::vector<ReadyGradient> transfers(2'000'000, {0, 1000});
  EXPECT_EQ(planBuckets(transfers, {1e-3, 1e6}), BucketEnds{transfers.size()});
}

TEST(BucketPlanner, NoGradientsGiveNoBuckets) {
  EXPECT_TRUE(planBuckets({}, {}).empty());
  EXPECT_TRUE(coarsenBuckets({}, {}, {}).empty());
  EXPECT_TRUE(planRobustBuckets({}, {}).empty());
}

TEST(BucketPlanner, AFastLinkGetsFewBuckets) {
  std::vector<ReadyGradient> transfers;
  for (int i = 1; i <= 100; ++i)
    transfers.push_back({double(i), 1000});
  Link link{1e-3, 1e6};
  BucketEnds ends = planBuckets(transfers, link);
  EXPECT_EQ(ends.size(), 100U);
  EXPECT_EQ(coarsenBuckets(transfers, ends, link), (BucketEnds{99, 100}));
}

TEST(BucketPlanner, ABucketClosesOnceItIsPastTheLimit) {
  std::vector<ReadyGradient> transfers(5, {0, 4400});
  EXPECT_EQ(splitBuckets(transfers, {4, 5}, 1e6), (BucketEnds{4, 5}));
  EXPECT_EQ(splitBuckets(transfers, {3, 5}, 8000), (BucketEnds{2, 3, 5}));
  EXPECT_EQ(splitBuckets(transfers, {5}, 0), (BucketEnds{1, 2, 3, 4, 5}));
}

TEST(BucketPlanner, ARobustPlanKeepsTheLimits) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    Problem problem = makeProblem(seed, 1 + seed % 40);
    EXPECT_TRUE(
        isAllowed(problem, planRobustBuckets(problem.transfers, problem.link,
                                             problem.cap)))
        << seed;
  }
}

/// The gradients of a GPT of six layers and width 384, which are ready evenly
/// over `seconds`.
std::vector<ReadyGradient> makeGpt(double seconds) {
  constexpr int64_t kRow = 384 * 4, kSquare = 384 * kRow;
  std::vector<int64_t> sizes;
  for (int layer = 0; layer < 6; ++layer)
    sizes.insert(sizes.end(),
                 {4 * kSquare, kRow, 4 * kSquare, 4 * kRow, kRow, kRow, kSquare,
                  kRow, 3 * kSquare, 3 * kRow, kRow, kRow});
  sizes.push_back(256 * kRow);
  double total = std::accumulate(sizes.begin(), sizes.end(), 0.0), done = 0;
  std::vector<ReadyGradient> transfers;
  for (int64_t bytes : sizes)
    transfers.push_back({seconds * (done += double(bytes)) / total, bytes});
  return transfers;
}

/// The finish of the plan that is made from wrong costs, over that of the best
/// buckets of one size.
double compareWithFixed(Link link, double compute, double latency,
                        double bandwidth) {
  std::vector<ReadyGradient> truth = makeGpt(1.2);
  double fixed = INFINITY;
  for (double limit : {1 << 20, 4 << 20, 25 << 20, 1 << 30})
    fixed = std::min(
        fixed,
        getFinishTime(truth, splitBuckets(truth, {truth.size()}, limit), link));
  BucketEnds ends =
      planRobustBuckets(makeGpt(1.2 * compute),
                        {link.latency * latency, link.bandwidth * bandwidth});
  return getFinishTime(truth, ends, link) / fixed;
}

TEST(BucketPlanner, WrongMeasurementsCostLittle) {
  for (double bandwidth : {2e7, 3.1e7, 4e7, 6e7, 1.2e8, 1e9})
    for (double latency : {5e-5, 6e-4, 3e-3}) {
      SCOPED_TRACE(testing::Message() << bandwidth << " " << latency);
      Link link{latency, bandwidth};
      EXPECT_LT(compareWithFixed(link, 1, 1, 1), 1.005);
      for (double compute : {0.5, 0.67, 1.5, 2.0})
        EXPECT_LT(compareWithFixed(link, compute, 1, 1), 1.025) << compute;
      for (double factor : {0.67, 1.5})
        EXPECT_LT(compareWithFixed(link, 1, 1, factor), 1.04) << factor;
      EXPECT_LT(compareWithFixed(link, 0.67, 2, 1), 1.04);
      EXPECT_LT(compareWithFixed(link, 0.67, 8, 1), 1.1);
    }
}

TEST(BucketPlanner, BeatsBucketsOfOneSizeAtHighLatency) {
  for (double latency : {0.02, 0.05}) {
    EXPECT_LT(compareWithFixed({latency, 3.1e7}, 1, 1, 1), 0.98) << latency;
    EXPECT_LT(compareWithFixed({latency, 1.2e8}, 1, 1, 1), 1) << latency;
  }
}

} // namespace
