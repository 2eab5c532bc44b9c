#include "lowering/codegen/GenerateCode.h"

#include "dialects/plan/Plan.h"
#include "lowering/codegen/LowerToLLVM.h"
#include "lowering/codegen/SharedObject.h"
#include "lowering/codegen/TargetMachine.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/Bitcode/BitcodeReader.h"
#include "llvm/Bitcode/BitcodeWriter.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Verifier.h"
#include "llvm/Linker/Linker.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/ThreadPool.h"
#include "llvm/Target/TargetMachine.h"

using namespace shiplap;
using llvm::createStringError;
using llvm::Expected;

/// The module flag of a loop kernel.
static constexpr llvm::StringLiteral kScheduledFlag = "shiplap.scheduled";
/// Loop kernels are emitted vectorised, unrolled and with their invariants
/// hoisted, so the full pipeline would spend its time finding nothing.
static constexpr llvm::StringLiteral kShortPipeline =
    "function(early-cse,simplifycfg,instcombine<no-verify-fixpoint>,"
    "loop-mssa(loop-rotate,licm),early-cse,simplifycfg,adce),globaldce";

/// It is not the number of threads, so that the code is the same on any
/// machine.
static constexpr size_t kMostBatches = 32;

namespace {

/// Keeps LLVM's errors, on which it would otherwise end the process.
struct ErrorCollector : llvm::DiagnosticHandler {
  bool handleDiagnostics(const llvm::DiagnosticInfo &info) override {
    if (info.getSeverity() == llvm::DS_Error) {
      llvm::raw_string_ostream os(errors);
      llvm::DiagnosticPrinterRawOStream printer(os);
      info.print(printer);
    }
    return true;
  }

  std::string errors;
};

} // namespace

/// Functions inline into each other only if they agree on the processor.
static void retarget(llvm::Module &module, const Target &target,
                     llvm::TargetMachine &machine) {
  module.setTargetTriple(machine.getTargetTriple());
  module.setDataLayout(machine.createDataLayout());
  for (llvm::Function &function : module) {
    if (function.isDeclaration())
      continue;
    function.addFnAttr(llvm::Attribute::NoUnwind);
    function.addFnAttr("target-cpu", machine.getTargetCPU());
    function.addFnAttr("target-features", machine.getTargetFeatureString());
    if (target.isGpu())
      continue;
    // Otherwise LLVM splits 512-bit vectors in two.
    std::string bits = std::to_string(32 * target.lanes);
    function.addFnAttr("prefer-vector-width", bits);
    function.addFnAttr("min-legal-vector-width", bits);
  }
}

static void optimize(llvm::Module &module, llvm::TargetMachine &machine) {
  llvm::PipelineTuningOptions tuning;
  tuning.LoopVectorization = tuning.SLPVectorization = false;
  tuning.LoopInterleaving = false;
  llvm::PassBuilder builder(&machine, tuning);
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager cycles;
  llvm::ModuleAnalysisManager modules;
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(cycles);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, cycles, modules);

  llvm::ModulePassManager passes;
  if (module.getModuleFlag(kScheduledFlag))
    llvm::cantFail(builder.parsePassPipeline(passes, kShortPipeline));
  else
    passes = builder.buildPerModuleDefaultPipeline(llvm::OptimizationLevel::O3);
  passes.run(module, modules);
}

namespace {

/// Kernels that one thread compiles. LLVM's contexts cannot be shared.
class Batch {
public:
  explicit Batch(const Target &target) : target(target) {
    auto collector = std::make_unique<ErrorCollector>();
    errors = &collector->errors;
    context.setDiagnosticHandler(std::move(collector));
  }

  /// Optimises the kernels, and gives an object file or else their bitcode.
  Expected<std::string> compile(bool toObject);
  /// Gives the PTX, or the text, of other batches' bitcode.
  Expected<std::string> join(llvm::ArrayRef<std::string> parts, CodeForm form);

  llvm::LLVMContext context;
  std::vector<std::unique_ptr<llvm::Module>> kernels;

private:
  Expected<std::string> emit(llvm::Module &whole, llvm::TargetMachine &machine);

  const Target &target;
  std::string *errors;
};

} // namespace

Expected<std::string> Batch::emit(llvm::Module &whole,
                                  llvm::TargetMachine &machine) {
  llvm::SmallString<0> code;
  llvm::raw_svector_ostream os(code);
  llvm::legacy::PassManager passes;
  machine.addPassesToEmitFile(passes, os, nullptr,
                              target.isGpu()
                                  ? llvm::CodeGenFileType::AssemblyFile
                                  : llvm::CodeGenFileType::ObjectFile);
  passes.run(whole);
  if (!errors->empty())
    return createStringError("cannot generate code: " + *errors);
  return std::string(code);
}

Expected<std::string> Batch::compile(bool toObject) {
  std::unique_ptr<llvm::TargetMachine> machine = createTargetMachine(target);
  llvm::Module whole("shiplap", context);
  retarget(whole, target, *machine);
  llvm::Linker linker(whole);
  for (std::unique_ptr<llvm::Module> &kernel : kernels) {
    retarget(*kernel, target, *machine);
    llvm::raw_string_ostream os(*errors);
    if (llvm::verifyModule(*kernel, &os))
      return createStringError("a kernel is malformed: " + *errors);
    optimize(*kernel, *machine);
    if (linker.linkInModule(std::move(kernel)))
      return createStringError("cannot link the kernels: " + *errors);
  }
  if (toObject)
    return emit(whole, *machine);
  std::string bitcode;
  llvm::raw_string_ostream os(bitcode);
  llvm::WriteBitcodeToFile(whole, os, /*ShouldPreserveUseListOrder=*/true);
  return bitcode;
}

Expected<std::string> Batch::join(llvm::ArrayRef<std::string> parts,
                                  CodeForm form) {
  std::unique_ptr<llvm::TargetMachine> machine = createTargetMachine(target);
  llvm::Module whole("shiplap", context);
  retarget(whole, target, *machine);
  llvm::Linker linker(whole);
  for (const std::string &bitcode : parts) {
    auto part = llvm::parseBitcodeFile({bitcode, "kernels"}, context);
    if (!part)
      return part.takeError();
    if (linker.linkInModule(std::move(*part)))
      return createStringError("cannot link the kernels: " + *errors);
  }
  if (form == CodeForm::Llvm)
    return llvm::formatv("{0}", whole).str();
  Expected<std::string> ptx = emit(whole, *machine);
  if (ptx)
    ptx->push_back('\0');
  return ptx;
}

static mlir::FailureOr<std::unique_ptr<llvm::Module>>
readKernel(mlir::Operation &op, const Target &target,
           llvm::LLVMContext &context) {
  if (auto loops = llvm::dyn_cast<mlir::ModuleOp>(op)) {
    auto code = lowerToLLVM(loops, target, context);
    if (succeeded(code))
      (*code)->addModuleFlag(llvm::Module::Max, kScheduledFlag, 1);
    return code;
  }
  auto bitcode = llvm::cast<plan::BitcodeOp>(op);
  llvm::ArrayRef<char> bytes = bitcode.getBytes().getRawData();
  auto code = llvm::parseBitcodeFile(
      {{bytes.data(), bytes.size()}, bitcode.getKernel()}, context);
  if (!code)
    return op.emitError(llvm::toString(code.takeError()));
  return std::move(*code);
}

mlir::FailureOr<std::string> shiplap::generateCode(mlir::ModuleOp module,
                                                   const Target &target,
                                                   CodeForm form) {
  llvm::SmallVector<mlir::Operation *> ops;
  for (mlir::Operation &op : module)
    if (llvm::isa<mlir::ModuleOp, plan::BitcodeOp>(op))
      ops.push_back(&op);
  if (ops.empty())
    return std::string();

  // This thread reads each batch from MLIR while others compile those before.
  bool toObjects = form == CodeForm::Native && !target.isGpu();
  size_t count = std::min(llvm::divideCeil(ops.size(), 2), kMostBatches);
  std::vector<std::string> parts(count), errors(count), objects;
  llvm::DefaultThreadPool pool;
  for (size_t number = 0; number < count; ++number) {
    auto batch = std::make_shared<Batch>(target);
    for (size_t i = ops.size() * number / count;
         i < ops.size() * (number + 1) / count; ++i) {
      auto kernel = readKernel(*ops[i], target, batch->context);
      if (failed(kernel))
        return mlir::failure();
      takeRequiredObjects(**kernel, objects);
      batch->kernels.push_back(std::move(*kernel));
    }
    pool.async([&, number, batch = std::move(batch)] {
      if (llvm::Error error = batch->compile(toObjects).moveInto(parts[number]))
        errors[number] = llvm::toString(std::move(error));
    });
  }
  pool.wait();
  for (const std::string &error : errors)
    if (!error.empty())
      return mlir::emitError(module.getLoc(), error);

  if (toObjects)
    llvm::append_range(objects, parts);
  Expected<std::string> code =
      toObjects ? linkSharedObject(objects) : Batch(target).join(parts, form);
  if (!code)
    return mlir::emitError(module.getLoc(), llvm::toString(code.takeError()));
  return std::move(*code);
}
