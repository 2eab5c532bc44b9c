// Attention of a rank's queries over some of the keys.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_ATTENTIONPIECE_H
#define SHIPLAP_PASSES_DISTRIBUTED_ATTENTIONPIECE_H

#include "passes/distributed/TokenShares.h"

namespace shiplap {

struct PieceKeys {
  mlir::Value key, value;
  /// The position of the first in the whole.
  Size begin;
  /// Null if the op has all the keys.
  const TokenShares *shares = nullptr;
  /// Whether this rank's own are left out, since other pieces have them.
  bool skipsOwn = false;
};

/// A plain op, from one that has `lap.tokens`. Its regions, its block map and
/// its seed turn its own positions into those of the whole.
mlir::Operation *buildAttentionPiece(ScalarBuilder &builder,
                                     lap::AttentionOpInterface op,
                                     const TokenShares &queries,
                                     const PieceKeys &keys);

/// Lets `piece` skip the tiles that weigh nothing beside the maxima of
/// `earlier` pieces, as one op over all the keys would.
void dropOutweighedPairs(lap::AttentionOp piece,
                         llvm::ArrayRef<mlir::Operation *> earlier);

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_ATTENTIONPIECE_H
