// What the threads of a GPU kernel know of themselves and tell each other.
#ifndef SHIPLAP_LOWERING_KERNELS_LOOPS_GPUTHREADS_H
#define SHIPLAP_LOWERING_KERNELS_LOOPS_GPUTHREADS_H

#include "lowering/kernels/loops/Scope.h"

namespace shiplap::loops::gpu {

/// An i32 if it can count a little past `count`, and otherwise an i64.
mlir::Type getCounterType(mlir::OpBuilder &builder, const Size &count);

// These two are i32.
emit::Expr getThread(mlir::OpBuilder &builder);
emit::Expr getBlock(mlir::OpBuilder &builder);

void syncBlock(mlir::OpBuilder &builder);
/// The value of the thread whose number differs in the bit `distance`.
emit::Expr shuffle(emit::Expr value, int64_t distance);
/// An i32 with a bit for each thread of the warp whose condition holds.
emit::Expr ballot(emit::Expr condition);

/// Starts to copy one vector from global to shared memory.
void startCopy(mlir::OpBuilder &builder, mlir::Value to, mlir::Value from);
/// Until this thread's copies have ended.
void waitForCopies(mlir::OpBuilder &builder);

/// The loops of a set, the innermost first.
llvm::SmallVector<unsigned> listLoops(const LoopNest &nest, LoopSet set);
Size countSteps(const LoopNest &nest, LoopSet set);
/// Takes the fastest digit off `index`, in base `count`.
emit::Expr takeDigit(emit::Expr &index, emit::Expr count);
/// Enters a set of loops at the step that has this number among all theirs.
void enterAll(Scope &scope, const LoopNest &nest, LoopSet set,
              emit::Expr index);

} // namespace shiplap::loops::gpu

#endif // SHIPLAP_LOWERING_KERNELS_LOOPS_GPUTHREADS_H
