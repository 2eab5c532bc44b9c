// The machines that Shiplap generates code for.
#ifndef SHIPLAP_LOWERING_CODEGEN_TARGET_H
#define SHIPLAP_LOWERING_CODEGEN_TARGET_H

#include "runtime/format/Targets.h"

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <string>
#include <vector>

namespace shiplap {

struct Target {
  /// Null for a CPU.
  const GpuTarget *gpu;
  /// LLVM's name for the processor.
  std::string processor;
  /// What CPU code may use, in LLVM's spelling without the '+'.
  std::vector<std::string> cpuFeatures;
  /// The f32 lanes in a CPU vector register.
  unsigned lanes = 1;

  bool isGpu() const { return gpu; }
  /// The name in a module file.
  llvm::StringRef getName() const { return gpu ? gpu->name : "cpu"; }

  /// Takes a name from runtime/format/Targets.h. "cpu" is this machine's.
  static llvm::Expected<Target> parse(llvm::StringRef name);
};

} // namespace shiplap

#endif // SHIPLAP_LOWERING_CODEGEN_TARGET_H
