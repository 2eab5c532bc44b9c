#include "lowering/kernels/loops/LoopKernel.h"

#include "lowering/kernels/loops/Targets.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::loops;

FailureOr<Kernel> shiplap::emitLoopKernel(const KernelRequest &request) {
  FailureOr<LoopNest> nest = buildNest(request);
  if (failed(nest))
    return failure();
  KernelDraft draft{request, ModuleOp::create(request.op->getLoc())};
  if (request.target.isGpu())
    draft.kernel.candidates = {
        lap::KernelAttr::get(request.op->getContext(), "loops")};
  // With no rows, a column sum must still be written.
  if (nest->stores.empty() ||
      (!nest->columnTotals && llvm::any_of(nest->loops, [](const Loop &loop) {
        return !loop.reduced && loop.size == 0;
      })))
    return std::move(draft.kernel);

  auto *emit = isa<lap::ScanOp>(request.op) ? emitScan
               : request.target.isGpu()     ? emitForGpu
                                            : emitForCpu;
  emit(std::move(*nest), draft);
  if (draft.failed)
    return failure();
  emit::defineTables(*draft.module);
  draft.kernel.loops = std::move(draft.module);
  return std::move(draft.kernel);
}
