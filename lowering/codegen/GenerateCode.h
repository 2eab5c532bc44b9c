// From a plan's kernels to the code that a module file holds.
#ifndef SHIPLAP_LOWERING_CODEGEN_GENERATECODE_H
#define SHIPLAP_LOWERING_CODEGEN_GENERATECODE_H

#include "lowering/codegen/Target.h"

#include "mlir/IR/BuiltinOps.h"

namespace shiplap {

enum class CodeForm {
  /// The text of the optimised LLVM IR.
  Llvm,
  /// A shared object, or PTX with a closing NUL.
  Native
};

/// Takes a module that -plan-select-kernels made, and lowers its loop kernels
/// in place. The result is empty if there are no kernels.
mlir::FailureOr<std::string> generateCode(mlir::ModuleOp module,
                                          const Target &target, CodeForm form);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_CODEGEN_GENERATECODE_H
