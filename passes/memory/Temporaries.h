// Describes a scheduled function to the planner of recomputation.
#ifndef SHIPLAP_PASSES_MEMORY_TEMPORARIES_H
#define SHIPLAP_PASSES_MEMORY_TEMPORARIES_H

#include "passes/analysis/Settings.h"
#include "passes/layout/Layouts.h"
#include "passes/memory/RecomputePlanner.h"

namespace shiplap {

struct Temporaries {
  Temporaries(mlir::func::FuncOp function, const Layouts &layouts,
              const ScheduleSettings &settings);

  RecomputeProblem problem;
  /// The op at each position. Those that run nothing have none.
  std::vector<mlir::Operation *> ops;
  /// For each buffer of the problem, the results that are written into it.
  std::vector<llvm::SmallVector<mlir::Value, 1>> contents;
  /// Those of the function's arguments and results.
  int64_t otherBytes = 0;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_MEMORY_TEMPORARIES_H
