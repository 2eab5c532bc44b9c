// Brings a rank the keys that its queries may keep, and takes their gradients
// home. What travels is worked out from the mask when the module runs.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_KEYEXCHANGE_H
#define SHIPLAP_PASSES_DISTRIBUTED_KEYEXCHANGE_H

#include "passes/distributed/TokenShares.h"

namespace shiplap {

/// Every rank evaluates the tiles and the block map of all ranks' queries, so
/// they agree on each message without asking. Tensors are [B, heads, keys,
/// width].
class KeyExchange {
public:
  /// Builds the tables that say what goes where.
  KeyExchange(ScalarBuilder &builder, lap::AttentionOpInterface op,
              const TokenShares &queries, const TokenShares &keys);

  /// These two give a future.
  mlir::Value startFetch(mlir::Value own, llvm::StringRef label);
  mlir::Value startReturn(mlir::Value gradient, llvm::StringRef label);

  /// All the keys, at their positions. Those that did not travel are zero.
  mlir::Value finishFetch(mlir::Value future);
  /// `own` plus the other ranks' terms, added in f32 and in the order of ranks.
  mlir::Value finishReturn(mlir::Value future, mlir::Value own);

private:
  /// The first dimension of the tables: this rank's keys that another wants, or
  /// another's that this rank wants.
  enum Side { kOurs, kTheirs };

  Index locate(ScalarBuilder &inner, Index rank, Index local) const;
  Index getCount(ScalarBuilder &inner, Index rank) const;
  Index findRow(ScalarBuilder &inner, Side side, Index rank, Index local) const;
  Size getCapacity(Side side) const;
  mlir::Value start(mlir::Value tensor, Side side, llvm::StringRef label);

  ScalarBuilder &builder;
  const TokenShares &keys;
  /// No rank has more parcels of keys.
  Size parcels;
  /// As `TokenShares::buildTable` gives it.
  mlir::Value ranges;
  /// [side, rank, parcel]: 1 if it travels.
  mlir::Value wanted;
  /// [side, rank x parcel]: the parcel at each place of a message, and the
  /// place of each parcel.
  mlir::Value contents, places;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_KEYEXCHANGE_H
