// Derives from a mask what it does to a whole tile.
#ifndef SHIPLAP_PASSES_ATTENTION_TILES_H
#define SHIPLAP_PASSES_ATTENTION_TILES_H

#include "dialects/lap/Lap.h"

namespace shiplap {

/// Fills the empty `tiles` region of `op` from its mask. The code is sound for
/// all values, and unfolded: `fold` removes most of its checks.
void deriveTiles(lap::AttentionOpInterface op);

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_TILES_H
