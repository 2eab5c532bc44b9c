#include "passes/schedule/BucketPlanner.h"

#include <algorithm>

using namespace shiplap;

/// The bytes before each position, and then those of all.
static std::vector<int64_t>
getOffsets(std::span<const ReadyGradient> transfers) {
  std::vector<int64_t> offsets(1, 0);
  for (const ReadyGradient &transfer : transfers)
    offsets.push_back(offsets.back() + transfer.bytes);
  return offsets;
}

double shiplap::getFinishTime(std::span<const ReadyGradient> transfers,
                              const BucketEnds &ends, Link link) {
  std::vector<int64_t> offsets = getOffsets(transfers);
  double finish = 0;
  size_t begin = 0;
  for (size_t end : ends) {
    finish = std::max(finish, transfers[end - 1].ready) +
             link.getSeconds(offsets[end] - offsets[begin]);
    begin = end;
  }
  return finish;
}

// The earliest finish of the first j transfers is
//
//   F(j) = min over i < j of max(F(i), ready(j)) + cost(i + 1 .. j).
//
// F rises with i, at least as fast as the link carries bytes. So among the i at
// which the link is idle by ready(j) the last is best, and among the others the
// first. Only those two need trying, and they never move back as j grows.
BucketEnds shiplap::planBuckets(std::span<const ReadyGradient> transfers,
                                Link link, int64_t cap) {
  std::vector<int64_t> offsets = getOffsets(transfers);
  std::vector<double> finish(transfers.size() + 1, 0);
  std::vector<size_t> begins(transfers.size() + 1, 0);
  size_t idle = 0;
  for (size_t end = 1; end <= transfers.size(); ++end) {
    const ReadyGradient &last = transfers[end - 1];
    if (last.alone || (end > 1 && transfers[end - 2].alone))
      idle = end - 1;
    while (idle + 1 < end && (offsets[end] - offsets[idle] > cap ||
                              finish[idle + 1] <= last.ready))
      ++idle;
    auto finishFrom = [&](size_t begin) {
      return std::max(finish[begin], last.ready) +
             link.getSeconds(offsets[end] - offsets[begin]);
    };
    bool later = idle + 1 < end && finishFrom(idle + 1) < finishFrom(idle);
    begins[end] = later ? idle + 1 : idle;
    finish[end] = finishFrom(begins[end]);
  }
  BucketEnds ends;
  for (size_t end = transfers.size(); end > 0; end = begins[end])
    ends.push_back(end);
  std::reverse(ends.begin(), ends.end());
  return ends;
}

// The finish is the greatest, over the buckets, of a bucket's ready time plus
// the transfers from it on. Joining a bucket to the next raises no such term
// but the joined bucket's own, so one walk from the end can check each join.
BucketEnds shiplap::coarsenBuckets(std::span<const ReadyGradient> transfers,
                                   const BucketEnds &ends, Link link,
                                   int64_t cap) {
  std::vector<int64_t> offsets = getOffsets(transfers);
  Link slow{link.latency, link.bandwidth / 2};
  double deadline = getFinishTime(transfers, ends, link);
  double slowDeadline = getFinishTime(transfers, ends, slow);
  BucketEnds kept;
  auto canJoin = [&](size_t begin, size_t end) {
    if (kept.empty() || transfers[begin].alone || transfers[end].alone ||
        offsets[kept.back()] - offsets[begin] > cap)
      return false;
    double waited = transfers[kept.back() - 1].ready +
                    link.latency * static_cast<double>(kept.size() - 1);
    int64_t rest = offsets.back() - offsets[begin];
    return waited + link.getSeconds(rest) <= deadline &&
           waited + slow.getSeconds(rest) <= slowDeadline;
  };
  for (size_t bucket = ends.size(); bucket-- > 0;)
    if (!canJoin(bucket ? ends[bucket - 1] : 0, ends[bucket]))
      kept.push_back(ends[bucket]);
  std::reverse(kept.begin(), kept.end());
  return kept;
}

BucketEnds shiplap::splitBuckets(std::span<const ReadyGradient> transfers,
                                 const BucketEnds &ends, double limit) {
  BucketEnds parted;
  size_t next = 0;
  for (size_t end : ends) {
    for (int64_t bytes = 0; next < end;) {
      bytes += transfers[next++].bytes;
      if (next == end || static_cast<double>(bytes) > limit) {
        parted.push_back(next);
        bytes = 0;
      }
    }
  }
  return parted;
}

/// Each bucket is as large as `cap` and the transfers that go alone allow.
static BucketEnds getLargestBuckets(std::span<const ReadyGradient> transfers,
                                    int64_t cap) {
  BucketEnds ends;
  int64_t bytes = 0;
  for (size_t end = 1; end <= transfers.size(); ++end) {
    bytes += transfers[end - 1].bytes;
    if (end == transfers.size() || transfers[end - 1].alone ||
        transfers[end].alone || bytes + transfers[end].bytes > cap) {
      ends.push_back(end);
      bytes = 0;
    }
  }
  return ends;
}

namespace {
/// One way in which the measurements may be wrong.
struct Scenario {
  std::vector<ReadyGradient> transfers;
  Link link;
  /// The earliest finish that any split has.
  double best;
};
} // namespace

BucketEnds shiplap::planRobustBuckets(std::span<const ReadyGradient> transfers,
                                      Link link, int64_t cap) {
  // Only ratios of times matter, so a wrong bandwidth is among these too.
  constexpr double kComputeErrors[] = {1, 1.4, 2, 0.7, 0.5};
  // Noise only ever adds to a measured latency.
  constexpr double kLatencyErrors[] = {1, 0.35, 0.125};
  // Limits on a bucket's time, in latencies. At the first, latency is 1% of it.
  constexpr double kLimits[] = {100, 50, 200, 25, 400, 12, 6, 3};
  // A candidate must be this much better than one that comes before it.
  constexpr double kLeastGain = 1.003;

  std::vector<Scenario> scenarios;
  std::vector<BucketEnds> splits;
  for (double compute : kComputeErrors)
    for (double latency : kLatencyErrors) {
      Scenario &scenario = scenarios.emplace_back(
          Scenario{{transfers.begin(), transfers.end()},
                   {latency * link.latency, link.bandwidth},
                   0});
      for (ReadyGradient &transfer : scenario.transfers)
        transfer.ready *= compute;
      BucketEnds ends = planBuckets(scenario.transfers, scenario.link, cap);
      scenario.best = getFinishTime(scenario.transfers, ends, scenario.link);
      splits.push_back(
          coarsenBuckets(scenario.transfers, ends, scenario.link, cap));
    }
  splits.push_back(getLargestBuckets(transfers, cap));

  BucketEnds chosen;
  double leastLoss = 0;
  for (double latencies : kLimits)
    for (const BucketEnds &split : splits) {
      BucketEnds candidate = splitBuckets(
          transfers, split, latencies * link.latency * link.bandwidth);
      double loss = 1; // the worst ratio of its finish to the earliest
      for (const Scenario &scenario : scenarios)
        if (scenario.best > 0)
          loss = std::max(loss, getFinishTime(scenario.transfers, candidate,
                                              scenario.link) /
                                    scenario.best);
      if (chosen.empty() || loss * kLeastGain < leastLoss) {
        chosen = std::move(candidate);
        leastLoss = loss;
      }
    }
  return chosen;
}
