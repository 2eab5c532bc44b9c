// Takes emitted code from MLIR to LLVM.
#ifndef SHIPLAP_LOWERING_CODEGEN_LOWERTOLLVM_H
#define SHIPLAP_LOWERING_CODEGEN_LOWERTOLLVM_H

#include "lowering/codegen/Target.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/IR/Module.h"

namespace shiplap {

/// Lowers a module of func.func or llvm.func ops that hold arith, math, vector,
/// scf and llvm ops, changing it on the way. Math ops take f32 or f64,
/// and become code that needs no library. The result has the target's triple
/// and data layout, and is not optimised.
mlir::FailureOr<std::unique_ptr<llvm::Module>>
lowerToLLVM(mlir::ModuleOp module, const Target &target,
            llvm::LLVMContext &context);

/// Adds what the emitters need of MLIR.
void registerKernelDialects(mlir::DialectRegistry &registry);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_CODEGEN_LOWERTOLLVM_H
