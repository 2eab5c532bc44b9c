// What a sort moves around, and the network that sorts it in local memory.
#ifndef SHIPLAP_LOWERING_KERNELS_SORT_ITEMS_H
#define SHIPLAP_LOWERING_KERNELS_SORT_ITEMS_H

#include "lowering/kernels/loops/Entry.h"

namespace shiplap::sorting {

/// An element's key and its position, as i64 scalars or vectors. They share one
/// word if the key has at most 32 bits, and otherwise have one each. No two
/// items of a row are equal, so any way to sort them is stable.
using Item = emit::Exprs;

int64_t countWords(lap::SortOp op);
/// `element` is in its register type, and `position` is an i64.
Item makeItem(lap::SortOp op, emit::Expr element, emit::Expr position);
emit::Expr getPosition(const Item &item);
/// It comes after every element's item.
Item makePadding(mlir::OpBuilder &builder, int64_t words);
emit::Expr precedes(const Item &a, const Item &b);
Item choose(emit::Expr condition, const Item &a, const Item &b);

/// Items in memory, with an array for each word.
struct ItemArray {
  static ItemArray allocateLocal(loops::Entry &entry, int64_t words,
                                 int64_t count);
  /// The same array from that item on.
  ItemArray from(emit::Expr first) const;
  Item load(emit::Expr at, unsigned lanes = 1) const;
  void store(emit::Expr at, const Item &item, unsigned lanes = 1) const;

  loops::Entry *entry;
  llvm::SmallVector<TensorMemory, 2> words;
};

/// The least power of two that is at least `count` and `least`, which is one.
emit::Expr roundUpToPowerOfTwo(emit::Expr count, int64_t least);

// These are bitonic networks, and `size` is a power of two.
/// Sorts the first `size` items, of which there are at least `lanes`.
void sortWithVectors(const ItemArray &items, emit::Expr size, unsigned lanes);
/// Sorts each `size` of the first `count` items, with all threads of a block.
void sortWithThreads(const ItemArray &items, emit::Expr size, emit::Expr count);

} // namespace shiplap::sorting

#endif // SHIPLAP_LOWERING_KERNELS_SORT_ITEMS_H
