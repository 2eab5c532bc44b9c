// LLVM's view of a target.
#ifndef SHIPLAP_LOWERING_CODEGEN_TARGETMACHINE_H
#define SHIPLAP_LOWERING_CODEGEN_TARGETMACHINE_H

#include "lowering/codegen/Target.h"

#include "llvm/TargetParser/Triple.h"

#include <memory>

namespace llvm {
class TargetMachine;
} // namespace llvm

namespace shiplap {

llvm::Triple getTriple(const Target &target);

/// One thread may use it at a time.
std::unique_ptr<llvm::TargetMachine> createTargetMachine(const Target &target);

} // namespace shiplap

#endif // SHIPLAP_LOWERING_CODEGEN_TARGETMACHINE_H
