// Splits a sequence of gradients into the buckets that finish soonest. It knows
// nothing of MLIR, nor of where the times come from.
#ifndef SHIPLAP_PASSES_SCHEDULE_BUCKETPLANNER_H
#define SHIPLAP_PASSES_SCHEDULE_BUCKETPLANNER_H

#include "passes/analysis/Link.h"

#include <cstddef>
#include <span>
#include <vector>

namespace shiplap {

struct ReadyGradient {
  /// When it can leave. It never falls along a sequence.
  double ready;
  int64_t bytes;
  /// It shares a bucket with nothing.
  bool alone = false;
};

/// Where each bucket ends: one past the position of its last transfer.
using BucketEnds = std::vector<size_t>;

/// When the last bucket has arrived.
double getFinishTime(std::span<const ReadyGradient> transfers,
                     const BucketEnds &ends, Link link);

/// The split with the earliest finish, in linear time. No bucket of several
/// transfers has more than `cap` bytes.
BucketEnds planBuckets(std::span<const ReadyGradient> transfers, Link link,
                       int64_t cap = kNoCap);

/// Joins neighbouring buckets where the finish gets no later, on `link` or on
/// one of half its bandwidth. Each bucket costs the host some time that the
/// link's model leaves out, but a plan that is only just in time would suffer
/// from any error in that model.
BucketEnds coarsenBuckets(std::span<const ReadyGradient> transfers,
                          const BucketEnds &ends, Link link,
                          int64_t cap = kNoCap);

/// Closes a bucket as soon as it has more than `limit` bytes.
BucketEnds splitBuckets(std::span<const ReadyGradient> transfers,
                        const BucketEnds &ends, double limit);

/// Of several candidates, the split that loses least if the times or the link
/// were measured wrongly. Buckets of one size are among the candidates.
///
/// The earliest finish alone would be fragile. On a busy link it lets buckets
/// grow for as long as the link has work. If compute then runs slower than
/// modelled, the link idles until such a bucket is full.
BucketEnds planRobustBuckets(std::span<const ReadyGradient> transfers,
                             Link link, int64_t cap = kNoCap);

} // namespace shiplap

#endif // SHIPLAP_PASSES_SCHEDULE_BUCKETPLANNER_H
