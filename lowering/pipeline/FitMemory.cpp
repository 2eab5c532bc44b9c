#include "dialects/lap/MemoryLimit.h"
#include "lowering/pipeline/Passes.h"
#include "lowering/plan/PackedMemory.h"
#include "passes/memory/Passes.h"

namespace shiplap {
#define GEN_PASS_DEF_FITMEMORY
#include "lowering/pipeline/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

/// After so many misses, it recomputes all that it can.
static constexpr int kMostMisses = 6;

static OwningOpRef<ModuleOp> copyIntoModule(func::FuncOp program) {
  OwningOpRef<ModuleOp> module = ModuleOp::create(program.getLoc());
  (*module)->setDiscardableAttrs(
      program->getParentOp()->getDiscardableAttrDictionary());
  module->push_back(program.clone());
  return module;
}

/// What a run of the scheduled program would take.
static FailureOr<int64_t> measureRun(func::FuncOp program) {
  OwningOpRef<ModuleOp> module = copyIntoModule(program);
  // The real run of these passes will say it all again.
  ScopedDiagnosticHandler quiet(program.getContext(), [](Diagnostic &said) {
    return success(said.getSeverity() != DiagnosticSeverity::Error);
  });
  auto passes = PassManager::on<ModuleOp>(program.getContext());
  passes.enableVerifier(false);
  buildUncheckedLowering(passes);
  if (failed(passes.run(*module)))
    return failure();
  return PackedMemory(*findProgram(*module)).getTotal();
}

static LogicalResult fitMemory(func::FuncOp program, int64_t limit) {
  int64_t budget = limit;
  for (int misses = 0;; ++misses) {
    OwningOpRef<ModuleOp> module = copyIntoModule(program);
    auto trial = cast<func::FuncOp>(module->getBody()->front());
    FailureOr<int64_t> modelled = recompute(trial, budget);
    FailureOr<int64_t> real = failed(modelled) ? modelled : measureRun(trial);
    if (failed(real))
      return failure();
    if (*real <= limit) {
      program.getBody().takeBody(trial.getBody());
      return success();
    }
    if (*modelled > budget || budget == 0)
      return emitError(program.getLoc(), "lap.memory_limit is ")
             << limit << ", but the least that can be met is " << *real
             << " bytes";
    // The gaps change with each plan, so it aims lower each time.
    budget = *modelled - (*real - limit) * std::max(misses, 1);
    budget = misses + 1 < kMostMisses ? std::max<int64_t>(budget, 0) : 0;
  }
}

namespace {
struct FitMemory : shiplap::impl::FitMemoryBase<FitMemory> {
  void getDependentDialects(DialectRegistry &registry) const override {
    OpPassManager passes(ModuleOp::getOperationName());
    buildUncheckedLowering(passes);
    passes.getDependentDialects(registry);
  }

  void runOnOperation() override {
    for (auto program : llvm::to_vector(getOperation().getOps<func::FuncOp>()))
      if (std::optional<int64_t> limit = lap::getMemoryLimit(program);
          limit && program.isPublic() && failed(fitMemory(program, *limit)))
        signalPassFailure();
  }
};
} // namespace
