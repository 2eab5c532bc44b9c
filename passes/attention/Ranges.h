// What is known at compile time of the integers in attention's regions.
#ifndef SHIPLAP_PASSES_ATTENTION_RANGES_H
#define SHIPLAP_PASSES_ATTENTION_RANGES_H

#include "dialects/lap/Lap.h"

namespace shiplap {

/// Cleans up the regions of `op`, and replaces with a constant each integer
/// that can have one value.
void fold(lap::AttentionOpInterface op);

/// Does in 32 bits the wider arithmetic of `region` that provably fits. That
/// doubles the lanes, and AVX2 has no conversion from 64-bit integers at all.
void narrowIntegers(lap::AttentionOpInterface op, mlir::Region &region);

/// The share of tiles that the mask surely rules out at the typical sizes.
double estimateSkippedShare(lap::AttentionOpInterface op);
/// Likewise, the share of the keys that no query keeps.
double estimateUnreadKeys(lap::AttentionOpInterface op);

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_RANGES_H
