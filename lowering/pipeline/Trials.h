// What a frontend needs to check a module's GPU kernels on a card, to time
// their candidates there, and to say which it has chosen.
#ifndef SHIPLAP_LOWERING_PIPELINE_TRIALS_H
#define SHIPLAP_LOWERING_PIPELINE_TRIALS_H

#include "dialects/plan/Plan.h"
#include "lowering/kernels/Kernel.h"

#include "llvm/Support/JSON.h"

namespace shiplap {

/// A *trial* stands for the commands that share one kernel, or one matmul with
/// an epilogue. Trials have the same numbers whatever is chosen.
struct Trials {
  /// By the trial's number. These take the place of the ops' `lap.kernel`.
  llvm::DenseMap<int64_t, lap::KernelAttr> choices;
  /// For every other trial that has it as a candidate.
  lap::KernelAttr preferred;
  /// Filled by -plan-select-kernels. python/shiplap/_programs/trials/trial.py
  /// gives the meaning of each field.
  llvm::json::Array descriptions;
};

/// The fields that hold `op` as a program of its own, in which the kernel is
/// the same but the sizes are free.
llvm::json::Object describeAsProgram(mlir::Operation *op,
                                     llvm::ArrayRef<KernelTensor> tensors,
                                     bool offersCall);

/// The fields for a matmul that has an epilogue.
llvm::json::Object describeEpilogue(plan::MatmulOp matmul);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_PIPELINE_TRIALS_H
