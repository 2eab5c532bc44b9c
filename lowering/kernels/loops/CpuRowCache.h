// Decides which values one pass over a row leaves in memory for the next.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_CPUROWCACHE_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_CPUROWCACHE_H

#include "lowering/kernels/loops/LoopNest.h"

namespace shiplap::loops {

struct CachedValue {
  NodeId node;
  /// The pass that computes it.
  unsigned pass;
  /// The result whose row holds it, perhaps only until a later pass writes the
  /// row's true contents. If null, the thread's own memory does.
  const Store *home;
};

/// For a nest whose last loop is reduced, and has the lanes.
llvm::SmallVector<CachedValue> planRowCache(const LoopNest &nest,
                                            llvm::ArrayRef<Pass> passes);

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_CPUROWCACHE_H
