#include "tools/files/Files.h"
#include "tools/compiler/Tools.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/Twine.h"
#include "llvm/Support/ConvertUTF.h"
#include "llvm/Support/raw_ostream.h"

#include <csignal>
#include <deque>

using namespace llvm;
using namespace shiplap;

static constexpr size_t kMaxBytes = size_t(1) << 30;

static std::error_code readBytes(StringRef path, std::string &bytes) {
  if (path == "-")
    return files::readAll(stdin, kMaxBytes, bytes);
  files::File file(fopen(path.str().c_str(), "rb"), fclose);
  return file ? files::readAll(file.get(), kMaxBytes, bytes)
              : files::lastError();
}

std::unique_ptr<MemoryBuffer> shiplap::readSource(StringRef path) {
  auto refuse = [&](const Twine &why) {
    reportError("cannot read '" + path + "': " + why);
    return nullptr;
  };
  std::string bytes;
  if (std::error_code error = readBytes(path, bytes))
    return refuse(error == std::errc::file_too_large ? "it is larger than 1 GiB"
                                                     : error.message());
  StringRef text = bytes, name = path == "-" ? "<stdin>" : path;
  if (text.starts_with("ML\xefR")) {
    std::string excess = findExcessInBytecode(text);
    return excess.empty() ? MemoryBuffer::getMemBufferCopy(text, name)
                          : refuse(excess);
  }
  if (text.substr(4).starts_with("SLAP"))
    return refuse("it is a compiled module, not IR; shiplap-run runs it");

  std::string converted;
  if (ArrayRef<char> wide(text.data(), text.size());
      hasUTF16ByteOrderMark(wide)) {
    if (text.size() % 2 || !convertUTF16ToUTF8String(wide, converted))
      return refuse("it is not valid UTF-16");
    text = converted;
  }
  text.consume_front("\xef\xbb\xbf");
  if (std::string excess = findExcess(text); !excess.empty())
    return refuse(excess);
  return MemoryBuffer::getMemBufferCopy(text, name);
}

static int cannotWrite(StringRef path, std::error_code error) {
  return reportError("cannot write '" + path + "': " + error.message());
}

int shiplap::checkOutputs(ArrayRef<std::string> paths) {
  for (auto [index, path] : enumerate(paths)) {
    if (path.empty() || path == "-")
      continue;
    if (std::error_code error = files::Output(path).probe())
      return cannotWrite(path, error);
    for (const std::string &earlier : paths.take_front(index))
      if (files::isSameFile(path, earlier))
        return reportError("'" + path + "' is named for two outputs");
  }
  return 0;
}

static std::error_code print(StringRef contents) {
  outs() << contents;
  outs().flush();
  std::error_code error = outs().error();
  outs().clear_error();
  return error;
}

int shiplap::writeFiles(ArrayRef<NamedText> outputs) {
  // Streams go first: they may block, so a signal must be able to end them.
  SmallVector<NamedText> plain;
  for (auto [path, contents] : outputs) {
    if (path.empty())
      continue;
    std::error_code error;
    if (path == "-")
      error = print(contents);
    else if (files::Output output(path.str()); output.isStream())
      error = output.stage({{contents}});
    else
      plain.push_back({path, contents});
    if (error)
      return cannotWrite(path, error);
  }

  // A signal waits, so that it leaves neither a hidden file nor half of a set.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  scope_exit unblock([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  std::deque<files::Output> staged;
  for (auto [path, contents] : plain)
    if (std::error_code error =
            staged.emplace_back(path.str()).stage({{contents}}))
      return cannotWrite(path, error);
  for (auto [output, named] : zip(staged, plain))
    if (std::error_code error = output.commit())
      return cannotWrite(named.path, error);
  return 0;
}
