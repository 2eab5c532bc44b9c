#include "lowering/kernels/Skeleton.h"

#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/IR/Constants.h"
#include "llvm/Linker/Linker.h"

using namespace shiplap;
using llvm::GlobalValue;
using llvm::StringRef;
using mlir::FailureOr;

FailureOr<Skeleton> Skeleton::load(StringRef bitcode,
                                   const KernelRequest &request) {
  auto module = llvm::getLazyBitcodeModule(
      llvm::MemoryBufferRef(bitcode, "skeleton"), request.context);
  if (!module)
    return request.op->emitOpError("cannot load its kernel: ")
           << llvm::toString(module.takeError());
  return Skeleton(std::move(*module), request);
}

void Skeleton::define(llvm::GlobalVariable &variable, llvm::Constant *value) {
  variable.setInitializer(value);
  variable.setConstant(true);
  variable.setExternallyInitialized(false);
  variable.setLinkage(GlobalValue::InternalLinkage);
}

void Skeleton::setInteger(StringRef name, int64_t value) {
  if (llvm::GlobalVariable *variable = module->getNamedGlobal(name))
    define(*variable,
           llvm::ConstantInt::get(variable->getValueType(), value,
                                  /*IsSigned=*/true, /*ImplicitTrunc=*/true));
}

void Skeleton::setFloat(StringRef name, double value) {
  if (llvm::GlobalVariable *variable = module->getNamedGlobal(name))
    define(*variable, llvm::ConstantFP::get(variable->getValueType(), value));
}

std::string Skeleton::addEntry(StringRef function) {
  llvm::Function *entry = module->getFunction(function);
  assert(entry && "the skeleton lacks the function");
  entry->setName(request.name + "_" + function);
  entry->setComdat(nullptr);
  entry->setLinkage(GlobalValue::ExternalLinkage);
  return entries.emplace_back(entry->getName());
}

FailureOr<std::unique_ptr<llvm::Module>>
Skeleton::finish(std::unique_ptr<llvm::Module> functions) && {
  for (llvm::Function &function : *functions) {
    if (function.isDeclaration())
      continue;
    function.addFnAttr(llvm::Attribute::AlwaysInline);
    llvm::Function *hole = module->getFunction(function.getName());
    if (hole && hole->getFunctionType() != function.getFunctionType())
      return request.op->emitOpError("has a kernel that expects another type "
                                     "of function ")
             << function.getName();
  }
  auto isEntry = [&](const GlobalValue &value) {
    return llvm::is_contained(entries, value.getName());
  };
  auto internalize = [&](llvm::Module &code) {
    for (llvm::GlobalObject &object : code.global_objects())
      if (!object.isDeclaration() && !isEntry(object) &&
          !object.hasAppendingLinkage()) {
        object.setComdat(nullptr);
        object.setLinkage(GlobalValue::InternalLinkage);
      }
  };
  // The linker reads an internal function only if something refers to it.
  internalize(*module);
  functions->setDataLayout(module->getDataLayout());
  functions->setTargetTriple(module->getTargetTriple());
  if (llvm::Linker::linkModules(*functions, std::move(module)))
    return request.op->emitOpError("cannot link its kernel");
  internalize(*functions);

  for (llvm::GlobalObject &object : functions->global_objects())
    if (object.isDeclaration() && object.getName().starts_with("shiplap_") &&
        !object.use_empty())
      return request.op->emitOpError("has a kernel that lacks ")
             << object.getName();
  return functions;
}
