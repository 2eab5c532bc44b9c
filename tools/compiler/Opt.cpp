// shiplap-opt: runs passes on an IR file.
#include "dialects/lap/Upgrade.h"
#include "lowering/pipeline/Passes.h"
#include "tools/compiler/Tools.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/raw_ostream.h"

using namespace mlir;

namespace {
/// Runs the passes that were asked for. Older IR is valid only once it is
/// upgraded.
class AfterUpgrade : public PassWrapper<AfterUpgrade, OperationPass<>> {
public:
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(AfterUpgrade)
  explicit AfterUpgrade(const OpPassManager &asked) : asked(asked) {}

  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<shiplap::lap::LapDialect>();
    asked.getDependentDialects(registry);
  }
  void runOnOperation() override {
    if (failed(shiplap::lap::upgrade(getOperation())) ||
        failed(runPipeline(asked, getOperation())))
      signalPassFailure();
  }

private:
  OpPassManager asked;
};
} // namespace

int shiplap::runOpt(int argc, char **argv) {
  DialectRegistry registry;
  registerAllDialects(registry);
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv, "Runs Shiplap's passes on an IR file\n", registry);
  MlirOptMainConfig config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));

  if (config.inputSplitMarker() == kDefaultSplitMarker)
    config.splitInputFile(kSplitMarker.str());
  MlirOptMainConfig given = config;
  config.verifyOnParsing(false).setPassPipelineSetupFn(
      [&](PassManager &passes) {
        if (failed(given.setupPassPipeline(passes)))
          return failure();
        auto whole = std::make_unique<AfterUpgrade>(passes);
        passes.clear();
        passes.addPass(std::move(whole));
        return success();
      });
  if (output.empty())
    return reportError("-o needs the name of a file");
  if (checkOutputs({output}))
    return 1;

  std::unique_ptr<llvm::MemoryBuffer> source = readSource(input);
  if (!source)
    return 1;
  // The output is written last, so a failure leaves an existing file as it was.
  std::string text;
  llvm::raw_string_ostream stream(text);
  if (failed(MlirOptMain(stream, std::move(source), registry, config)))
    return 1;
  return writeFile(output, text);
}
