#include "lowering/codegen/TargetMachine.h"

#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

#include <mutex>

using namespace shiplap;

llvm::Triple shiplap::getTriple(const Target &target) {
  return llvm::Triple(target.isGpu() ? "nvptx64-nvidia-cuda"
                                     : "x86_64-unknown-linux-gnu");
}

std::unique_ptr<llvm::TargetMachine>
shiplap::createTargetMachine(const Target &target) {
  static std::once_flag registered;
  std::call_once(registered, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    LLVMInitializeX86AsmParser();
  });
  llvm::Triple triple = getTriple(target);
  std::string error;
  const llvm::Target *backEnd =
      llvm::TargetRegistry::lookupTarget(triple, error);
  return std::unique_ptr<llvm::TargetMachine>(backEnd->createTargetMachine(
      triple, target.processor,
      target.gpu ? "+ptx" + std::to_string(target.gpu->ptxVersion) : "",
      llvm::TargetOptions(), llvm::Reloc::PIC_));
}
