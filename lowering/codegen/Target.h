// The machines that Shiplap generates code for.
#ifndef SHIPLAP_LOWERING_CODEGEN_TARGET_H
#define SHIPLAP_LOWERING_CODEGEN_TARGET_H

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <string>
#include <vector>

namespace shiplap {

struct Target {
  enum class Kind { Cpu, Sm80, Sm90a };
  Kind kind;
  /// LLVM's name for the processor.
  std::string processor;
  /// What CPU code may use, in LLVM's spelling without the '+'.
  std::vector<std::string> cpuFeatures;
  /// The f32 lanes in a CPU vector register.
  unsigned lanes = 1;

  bool isGpu() const { return kind != Kind::Cpu; }
  /// The name in a module file: "cpu", "sm_80" or "sm_90a".
  llvm::StringRef getName() const;

  /// Takes "cpu" for this machine's, "cpu-avx2", "cpu-avx512", "sm_80" or
  /// "sm_90a".
  static llvm::Expected<Target> parse(llvm::StringRef name);
};

} // namespace shiplap

#endif // SHIPLAP_LOWERING_CODEGEN_TARGET_H
