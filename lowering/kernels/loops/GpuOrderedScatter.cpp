// A scatter of whole rows that keeps their order, as a repeatable gradient of
// an embedding must. Each target row has an owner. A warp looks through all the
// indices, 32 at a time, and applies the updates of one owner to some columns.
#include "lowering/kernels/loops/GpuSchedule.h"
#include "lowering/kernels/loops/GpuThreads.h"
#include "lowering/kernels/loops/Targets.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

/// About as many warps as a large GPU holds at once.
static constexpr int64_t kEnoughWarps = 1 << 13;

/// A power of two. More owners than 32nds of the updates would mostly look.
static int64_t countOwners(const LoopNest &nest) {
  int64_t rows = 1;
  for (const Subscript &subscript : nest.stores.front().subscripts)
    rows = std::max(rows, nest.getTypical(subscript.size));
  int64_t warps =
      llvm::divideCeilSigned(nest.countSteps(nest.getKept()), kWarpThreads);
  return static_cast<int64_t>(llvm::PowerOf2Ceil(std::max<int64_t>(
      std::min({rows, kEnoughWarps / warps,
                nest.countSteps(nest.getReduced()) / kWarpThreads}),
      1)));
}

bool tryGpuOrderedScatter(const LoopNest &nest, KernelDraft &draft) {
  const Store &store = nest.stores.front();
  int64_t owners = countOwners(nest);
  if (owners == 1 || llvm::any_of(store.subscripts, [&](const Subscript &own) {
        return nest.nodes[own.index].loops & nest.getKept();
      }))
    return false;
  draft.kernel.variant = "ordered scatter";
  Entry entry(draft);
  OpBuilder &builder = entry.builder;
  Type i64 = builder.getI64Type();
  Size columns = gpu::countSteps(nest, nest.getKept());
  Size warps = columns.ceilDiv(kWarpThreads);
  Expr thread = gpu::getThread(builder).to(i64);
  Expr lane = thread & (kWarpThreads - 1);
  // A warp past the last gets an owner that no row has.
  Expr owner = (gpu::getBlock(builder).to(i64) * kBlockThreads + thread) >>
               llvm::Log2_64(kWarpThreads);
  Expr column =
      gpu::takeDigit(owner, entry.getSize(warps)) * kWarpThreads + lane;
  Expr steps = entry.getSize(gpu::countSteps(nest, nest.getReduced()));

  auto isOwned = [&](Expr step) {
    Scope scope(entry, nest);
    gpu::enterAll(scope, nest, nest.getReduced(), min(step, steps - 1));
    Expr key = int64(builder, 0);
    for (const Subscript &subscript : store.subscripts) {
      scope.compute(subscript.index);
      key = key + scope.getLanes(subscript.index).to(i64);
    }
    return (step < steps) & ((key & (owners - 1)) == owner);
  };
  auto apply = [&](Expr step) {
    Scope scope(entry, nest);
    gpu::enterAll(scope, nest, nest.getKept(), column);
    gpu::enterAll(scope, nest, nest.getReduced(), step);
    scope.compute(store.getInputs());
    scope.store(store);
  };
  emitFor(int64(builder, 0), steps, kWarpThreads, [&](Expr first) {
    emitWhile(
        {gpu::ballot(isOwned(first + lane))},
        [](const Exprs &pending) { return pending[0] != 0; },
        [&](const Exprs &pending) {
          Expr rest = pending[0] & (pending[0] - 1);
          Expr lowest = ((pending[0] ^ rest) - 1).apply<math::CtPopOp>();
          emitIf(column < entry.getSize(columns),
                 [&] { apply(first + lowest.to(i64)); });
          return Exprs{rest};
        });
  });
  entry.finish(nest, (warps * owners).ceilDiv(kBlockThreads / kWarpThreads),
               kBlockThreads);
  return true;
}

} // namespace shiplap::loops
