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
                                 const BucketEnds &ends, Link link) {
  constexpr double kLatenciesInBucket = 100;
  BucketEnds parted;
  size_t next = 0;
  for (size_t end : ends) {
    for (int64_t bytes = 0; next < end;) {
      bytes += transfers[next++].bytes;
      if (next == end ||
          link.getSeconds(bytes) > kLatenciesInBucket * link.latency) {
        parted.push_back(next);
        bytes = 0;
      }
    }
  }
  return parted;
}
