// A CPU's sort of long rows, digit by digit.
#ifndef SHIPLAP_LOWERING_KERNELS_SORT_RADIX_H
#define SHIPLAP_LOWERING_KERNELS_SORT_RADIX_H

#include "lowering/kernels/loops/Entry.h"

namespace shiplap::sorting {

/// Adds the launches that sort the first `rows` rows of a lap.sort.
void emitRadixSort(loops::KernelDraft &draft, const Size &rows);

} // namespace shiplap::sorting

#endif // SHIPLAP_LOWERING_KERNELS_SORT_RADIX_H
