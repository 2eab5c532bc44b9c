// The two tools that the compiler's one program serves as.
#ifndef SHIPLAP_TOOLS_COMPILER_TOOLS_H
#define SHIPLAP_TOOLS_COMPILER_TOOLS_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/MemoryBuffer.h"

namespace shiplap {

int runOpt(int argc, char **argv);
int runCompile(int argc, char **argv);

/// Reads an IR file, or standard input for "-". It drops a byte-order mark, and
/// refuses what is past a limit. On failure it prints why and returns null.
std::unique_ptr<llvm::MemoryBuffer> readSource(llvm::StringRef path);

/// Says which limit on nesting or growth the IR passes, or gives "".
std::string findExcess(llvm::StringRef text);
std::string findExcessInBytecode(llvm::StringRef bytes);

/// MLIR would also find its own marker inside a string, such as a layer's name.
inline constexpr llvm::StringLiteral kSplitMarker = "\n// -----";

/// In the names of outputs, "-" is standard output and "" is none.
struct NamedText {
  llvm::StringRef path, contents;
};

/// Refuses outputs that cannot be written, before any work is spent on them.
/// This and the next two return the exit status.
int checkOutputs(llvm::ArrayRef<std::string> paths);

/// Replaces all of the files or none.
int writeFiles(llvm::ArrayRef<NamedText> outputs);

inline int writeFile(llvm::StringRef path, llvm::StringRef contents) {
  return writeFiles({{path, contents}});
}

/// Prints "TOOL: error: MESSAGE", and returns the exit status for an error.
int reportError(const llvm::Twine &message);

} // namespace shiplap

#endif // SHIPLAP_TOOLS_COMPILER_TOOLS_H
