#include "dialects/lap/Origin.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

static constexpr size_t kMaxNameLength = 48;

std::string shiplap::lap::getOriginName(Location loc) {
  llvm::SetVector<StringRef> words;
  loc->walk([&](Location part) {
    auto named = dyn_cast<NameLoc>(part);
    if (!named)
      return WalkResult::advance();
    auto [space, rest] = named.getName().strref().split('.');
    words.insert((rest.empty() ? space : rest.split('.').first).trim('_'));
    return WalkResult::skip();
  });
  std::string name;
  for (StringRef word : words) {
    if (!name.empty() && name.size() + word.size() >= kMaxNameLength)
      break;
    name += (name.empty() ? "" : "_") + word.take_front(kMaxNameLength).str();
  }
  for (char &letter : name)
    if (!llvm::isAlnum(letter))
      letter = '_';
  return name.empty() || llvm::isAlpha(name[0]) ? name : "k" + name;
}

std::string shiplap::lap::getOriginLine(Location loc) {
  auto file = loc->findInstanceOf<FileLineColLoc>();
  return file
             ? (file.getFilename().strref() + ":" + Twine(file.getLine())).str()
             : "";
}

std::string shiplap::lap::getOriginModule(Location loc) {
  StringRef module;
  loc->walk([&](Location part) {
    if (auto fused = dyn_cast<FusedLocWith<StringAttr>>(part))
      module = fused.getMetadata();
    return WalkResult::advance();
  });
  return module.str();
}
