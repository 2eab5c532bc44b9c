// A step may run as several modules. The function's attributes say which of
// them is being compiled, and these helpers tell the caller how to run it.
#ifndef SHIPLAP_PASSES_DISTRIBUTED_STAGES_H
#define SHIPLAP_PASSES_DISTRIBUTED_STAGES_H

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace shiplap {

/// Sets an entry of `lap.stage`.
void noteStage(mlir::func::FuncOp function, llvm::StringRef name,
               mlir::Attribute value);

/// Gives `function` the body and the attributes of a changed copy.
void replaceFunction(mlir::func::FuncOp function,
                     mlir::OwningOpRef<mlir::func::FuncOp> copy);

mlir::BlockArgument appendArgument(mlir::func::FuncOp function,
                                   mlir::Type type);

/// `attributes` may be null.
void appendResult(mlir::func::FuncOp function, mlir::Value value,
                  mlir::DictionaryAttr attributes);

/// The argument that a result overwrites as a whole, or null.
mlir::BlockArgument findOverwritten(mlir::func::FuncOp function,
                                    unsigned result);

/// Erases all that the `kept` results do not need, and then the arguments that
/// nothing reads. The entry "arguments" of `lap.stage` lists the old positions
/// of the others.
void keepOnly(mlir::func::FuncOp function, const llvm::BitVector &kept);

} // namespace shiplap

#endif // SHIPLAP_PASSES_DISTRIBUTED_STAGES_H
