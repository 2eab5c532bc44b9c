// The elements that are sorted together, and where their results go.
#ifndef SHIPLAP_LOWERING_KERNELS_SORT_ROW_H
#define SHIPLAP_LOWERING_KERNELS_SORT_ROW_H

#include "lowering/kernels/sort/Items.h"

namespace shiplap::sorting {

class Row {
public:
  /// The row of that number, in the kernel that `entry` is a function of.
  Row(loops::Entry &entry, emit::Expr number);

  Item read(emit::Expr first, unsigned lanes, LaneValue mask = {}) const;
  /// Puts an item's element and its position at that place of the results.
  void write(emit::Expr at, const Item &item) const;
  /// On a CPU, fetches what `write` will change.
  void prefetchResults(emit::Expr at) const;

private:
  loops::Entry &entry;
  lap::SortOp op;
  /// The source, the values and the indices, each as a vector.
  std::array<TensorMemory, 3> vectors;
};

} // namespace shiplap::sorting

#endif // SHIPLAP_LOWERING_KERNELS_SORT_ROW_H
