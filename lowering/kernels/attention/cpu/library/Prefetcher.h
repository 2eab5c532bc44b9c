// Brings the rows that will be packed next into the second-level cache. The
// products call it between their blocks, so memory works while they compute.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PREFETCHER_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PREFETCHER_H

#include "lowering/kernels/attention/cpu/library/Panels.h"

namespace shiplap::cpu {

class Prefetcher {
public:
  void clear() { current = count = credit = 0; }
  void add(const Rows &rows) { queue[count++] = rows; }

  /// Asks for about this many more bytes. A large burst would stall the caller.
  SHIPLAP_INLINE void advance(int64_t bytes) {
    if (current == count)
      return;
    for (credit += bytes; credit > 0 && current < count;) {
      Rows &rows = queue[current];
      int64_t rowBytes = rows.width * rows.getElementBytes();
      for (int64_t offset = 0; offset < rowBytes; offset += kLineBytes)
        __builtin_prefetch(rows.data + offset, 0, /*locality=*/2);
      credit -= rowBytes;
      rows.data += rows.pitch;
      current += --rows.count == 0;
    }
  }

private:
  static constexpr int64_t kLineBytes = 64;

  Rows queue[4];
  int64_t current = 0, count = 0, credit = 0;
};

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PREFETCHER_H
