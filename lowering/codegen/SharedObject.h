// Runs the system's linker.
#ifndef SHIPLAP_LOWERING_CODEGEN_SHAREDOBJECT_H
#define SHIPLAP_LOWERING_CODEGEN_SHAREDOBJECT_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Error.h"

#include <string>

namespace shiplap {

/// Notes that a CPU kernel's code must be linked with this object file.
void requireObject(llvm::Module &code, llvm::StringRef object);
/// Moves the object files that a kernel requires to `objects`, each once.
void takeRequiredObjects(llvm::Module &code, std::vector<std::string> &objects);

/// The bytes of a shared object made of these object files and no library.
llvm::Expected<std::string>
linkSharedObject(llvm::ArrayRef<std::string> objects);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_CODEGEN_SHAREDOBJECT_H
