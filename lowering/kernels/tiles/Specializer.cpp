#include "lowering/kernels/tiles/Specializer.h"

#include "llvm/IR/IRBuilder.h"
#include "llvm/Linker/Linker.h"
#include "llvm/Transforms/Utils/Cloning.h"

using namespace shiplap;
using llvm::Function;
using llvm::StringRef;

static constexpr char kBitcode[] =
#include "Kernels.inc"
    ;

/// Defines a kernel that takes the block of runtime/format/KernelAbi.h, and
/// calls `body` with the addresses of the plain arguments and the tensor maps.
static void wrap(Function &body, StringRef name, const KernelLaunch &launch) {
  constexpr uint64_t kMapBytes = 128, kMapAlignment = 64, kPlainBytes = 8;
  uint64_t maps =
      llvm::count_if(launch.arguments, [](const LaunchArgument &argument) {
        return argument.kind == LaunchArgument::Kind::TensorMap;
      });
  llvm::Align alignment(maps ? kMapAlignment : kPlainBytes);
  uint64_t bytes = llvm::alignTo(
      maps * kMapBytes + (launch.arguments.size() - maps) * kPlainBytes,
      alignment);

  llvm::LLVMContext &context = body.getContext();
  llvm::IRBuilder<> builder(context);
  Function *kernel = Function::Create(
      llvm::FunctionType::get(builder.getVoidTy(), builder.getPtrTy(), false),
      Function::ExternalLinkage, name, body.getParent());
  kernel->setCallingConv(llvm::CallingConv::PTX_Kernel);
  kernel->setConvergent();
  // setmaxnreg takes effect only if these two fix the registers at entry.
  // Without the second, ptxas may also spill to fit more blocks.
  kernel->addFnAttr("nvvm.maxntid", std::to_string(launch.threads));
  kernel->addFnAttr("nvvm.minctasm", "1");
  llvm::AttrBuilder block(context);
  block.addByValAttr(llvm::ArrayType::get(builder.getInt8Ty(), bytes))
      .addAlignmentAttr(alignment)
      .addAttribute(llvm::Attribute::ReadOnly)
      .addAttribute("nvvm.grid_constant");
  kernel->addParamAttrs(0, block);

  builder.SetInsertPoint(llvm::BasicBlock::Create(context, "", kernel));
  llvm::Value *operands[] = {
      builder.CreateConstInBoundsGEP1_64(builder.getInt8Ty(), kernel->getArg(0),
                                         maps * kMapBytes),
      kernel->getArg(0)};
  builder.CreateCall(&body, llvm::ArrayRef(operands, body.arg_size()));
  builder.CreateRetVoid();
}

mlir::LogicalResult
gpu::Specializer::add(KernelLaunch &launch, StringRef function, StringRef name,
                      llvm::function_ref<void(Skeleton &)> fill) {
  auto skeleton =
      Skeleton::load(StringRef(kBitcode, sizeof kBitcode - 1), request);
  if (mlir::failed(skeleton))
    return mlir::failure();
  fill(*skeleton);

  // Tiles stay in registers only if everything is inlined.
  llvm::Module &source = skeleton->getModule();
  for (Function &inner : source)
    if (!inner.isDeclaration())
      inner.addFnAttr(llvm::Attribute::AlwaysInline);
  Function *body = source.getFunction(function);
  body->setName("body");
  if (Function *namesake = source.getFunction(name))
    namesake->setName("unused");
  wrap(*body, name, launch);
  launch.entry = skeleton->addEntry(name);

  // Only an entry is visible to the regions while they are linked.
  std::unique_ptr<llvm::Module> functions = llvm::CloneModule(*regions);
  std::string accumulate;
  if (Function *callee = functions->getFunction(kAccumulate)) {
    accumulate = skeleton->addEntry("accumulate");
    callee->setName(accumulate);
  }
  auto linked = std::move(*skeleton).finish(std::move(functions));
  if (mlir::failed(linked))
    return mlir::failure();
  if (!accumulate.empty())
    (*linked)->getFunction(accumulate)->setLinkage(Function::InternalLinkage);

  if (!code)
    code = std::move(*linked);
  else if (llvm::Linker::linkModules(*code, std::move(*linked)))
    return request.op->emitOpError("cannot link its kernels");
  return mlir::success();
}
