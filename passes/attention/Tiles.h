// Derives from a mask what it does to a whole tile.
#ifndef SHIPLAP_PASSES_ATTENTION_TILES_H
#define SHIPLAP_PASSES_ATTENTION_TILES_H

#include "dialects/lap/Lap.h"

namespace shiplap {

/// The least and greatest value over a tile. For an integer they are signed.
/// For an i1 they are "true everywhere" and "maybe true somewhere".
struct TileBounds {
  mlir::Value low, high;
};

/// Whether the bounds of an op's operands say much about those of its result.
bool hasTightBounds(mlir::Operation *op);

/// Code that bounds a value of a region over a tile. `uniform` has copies of
/// the region's arguments that are the same in all of it.
TileBounds
buildBounds(const mlir::ImplicitLocOpBuilder &builder, mlir::Value value,
            const mlir::IRMapping &uniform,
            llvm::ArrayRef<std::pair<mlir::Value, TileBounds>> varying);

/// Fills the empty `tiles` region of `op` from its mask. The code is sound for
/// all values, and unfolded: `fold` removes most of its checks.
void deriveTiles(lap::AttentionOpInterface op);

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_TILES_H
