#include "lowering/codegen/SharedObject.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Program.h"

using namespace llvm;

static constexpr StringLiteral kObjects = "shiplap.objects";

void shiplap::requireObject(Module &code, StringRef object) {
  LLVMContext &context = code.getContext();
  code.getOrInsertNamedMetadata(kObjects)->addOperand(
      MDNode::get(context, MDString::get(context, object)));
}

void shiplap::takeRequiredObjects(Module &code,
                                  std::vector<std::string> &objects) {
  NamedMDNode *required = code.getNamedMetadata(kObjects);
  if (!required)
    return;
  for (MDNode *node : required->operands()) {
    StringRef object = cast<MDString>(node->getOperand(0))->getString();
    if (!is_contained(objects, object))
      objects.emplace_back(object);
  }
  required->eraseFromParent();
}

static Expected<std::string> findLinker() {
  for (StringRef name : {"ld", "ld.bfd", "ld.gold", "ld.lld"})
    if (ErrorOr<std::string> path = sys::findProgramByName(name))
      return *path;
  // A launcher may have given the process a bare PATH.
  if (ErrorOr<std::string> path = sys::findProgramByName("ld", {"/usr/bin"}))
    return *path;
  return createStringError("the CPU target needs a linker, but neither ld nor "
                           "ld.lld is on PATH: install binutils or lld");
}

static Expected<std::string> readFile(const std::string &path) {
  ErrorOr<std::unique_ptr<MemoryBuffer>> file = MemoryBuffer::getFile(path);
  if (!file)
    return createFileError(path, file.getError());
  return (*file)->getBuffer().str();
}

Expected<std::string> shiplap::linkSharedObject(ArrayRef<std::string> objects) {
  Expected<std::string> linker = findLinker();
  if (!linker)
    return linker.takeError();
  // LLVM's own function would take each '%' in TMPDIR for a random digit. The
  // path is absolute, so that the linker cannot take it for an option.
  SmallString<128> folder;
  sys::path::system_temp_directory(/*erasedOnReboot=*/true, folder);
  sys::path::append(folder, "shiplap-XXXXXX");
  if (sys::fs::make_absolute(folder) ||
      !mkdtemp(const_cast<char *>(folder.c_str())))
    return createStringError("cannot make a temporary folder for the linker "
                             "(is TMPDIR writable?): " +
                             errnoAsErrorCode().message());
  scope_exit cleanUp([&] { (void)sys::fs::remove_directories(folder); });

  std::string output = (folder + "/kernels.so").str();
  std::string log = (folder + "/log").str();
  std::vector<std::string> command = {*linker,       "-shared", "-z",
                                      "noexecstack", "-o",      output};
  for (auto [index, object] : enumerate(objects)) {
    command.push_back((folder + "/" + Twine(index) + ".o").str());
    std::error_code error;
    raw_fd_ostream file(command.back(), error);
    if (!error) {
      file << object;
      file.close();
      error = file.error();
      file.clear_error();
    }
    if (error)
      return createFileError(command.back(), error);
  }

  std::string failure;
  if (sys::ExecuteAndWait(
          *linker, SmallVector<StringRef>(command.begin(), command.end()),
          std::nullopt, {StringRef(), StringRef(log), StringRef(log)}, 0, 0,
          &failure) == 0)
    return readFile(output);
  failure += expectedToOptional(readFile(log)).value_or("");
  return createStringError("the linker " + *linker + " failed: " + failure);
}
