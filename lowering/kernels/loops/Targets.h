// The ways to run a nest. Each adds its launches to the draft.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_TARGETS_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_TARGETS_H

#include "lowering/kernels/loops/Entry.h"

namespace shiplap::loops {

void emitForCpu(LoopNest nest, KernelDraft &draft);
void emitForGpu(LoopNest nest, KernelDraft &draft);

/// For the nest of a lap.scan, on either device.
void emitScan(LoopNest nest, KernelDraft &draft);

// Two kinds of nest have GPU kernels of their own. These say whether it is one.
bool tryGpuTranspose(const LoopNest &nest, KernelDraft &draft);
bool tryGpuOrderedScatter(const LoopNest &nest, KernelDraft &draft);

} // namespace shiplap::loops

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_TARGETS_H
