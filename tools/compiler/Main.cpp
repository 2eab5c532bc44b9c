#include "tools/compiler/Tools.h"

#include "lowering/module/ModuleWriter.h"
#include "lowering/pipeline/Passes.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/PrettyStackTrace.h"
#include "llvm/Support/WithColor.h"

#include <csignal>

static llvm::StringRef toolName;

int shiplap::reportError(const llvm::Twine &message) {
  llvm::WithColor::error(llvm::errs(), toolName) << message << '\n';
  return 1;
}

int main(int argc, char **argv) {
  llvm::InitLLVM llvmProcess(argc, argv);
  // Past `ulimit -f`, a write then fails like one to a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  llvm::setBugReportMsg("This is a bug in Shiplap. Please report it with the "
                        "command below and its input file.\n");
  llvm::cl::SetVersionPrinter([](llvm::raw_ostream &os) {
    os << "shiplap " << shiplap::getCompilerVersion() << '\n';
  });
  shiplap::registerAllPasses();
  toolName = llvm::sys::path::filename(argv[0]);
  return toolName == "shiplap-opt" ? shiplap::runOpt(argc, argv)
                                   : shiplap::runCompile(argc, argv);
}
