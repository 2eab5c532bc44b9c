// Serialises a plan as a module file.
#ifndef SHIPLAP_LOWERING_MODULE_MODULEWRITER_H
#define SHIPLAP_LOWERING_MODULE_MODULEWRITER_H

#include "lowering/codegen/Target.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/Support/JSON.h"

namespace shiplap {

/// Each command op of a plan whose kernels are selected becomes one command.
std::string writeModule(mlir::func::FuncOp plan, const Target &target,
                        llvm::StringRef code);

/// A module that this compiler wrote, with each "file:line" among the keys of
/// `moves` replaced.
std::string moveLines(llvm::StringRef file,
                      const llvm::StringMap<llvm::StringRef> &moves);

/// What `explain` shows of such a plan: "commands" and "buckets".
llvm::json::Object describePlan(mlir::func::FuncOp plan);

/// The name by which profiles and errors know a command.
llvm::StringRef getCommandName(mlir::Operation *command);

llvm::StringRef getCompilerVersion();

} // namespace shiplap

#endif // SHIPLAP_LOWERING_MODULE_MODULEWRITER_H
