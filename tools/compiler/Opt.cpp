// shiplap-opt: runs passes on an IR file.
#include "lowering/pipeline/Passes.h"
#include "tools/compiler/Tools.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/raw_ostream.h"

using namespace mlir;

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
