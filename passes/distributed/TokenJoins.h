// The collectives that make a tensor the same on all ranks of a context group.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_TOKENJOINS_H
#define SHIPLAP_PASSES_DISTRIBUTED_TOKENJOINS_H

#include "passes/distributed/Partition.h"
#include "passes/distributed/TokenShares.h"

namespace shiplap {

/// Replaces the placeholder with a sum of terms, or a gather of shares that are
/// cut in such blocks.
void joinTokens(const Join &join, lap::GroupAttr group, int64_t block,
                lap::SizesAttr shifts);

/// Makes the readers of `tensor` read the first rank's.
void takeFromFirstRank(mlir::Value tensor, lap::GroupAttr group);

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_TOKENJOINS_H
