#include "dialects/lap/Origin.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

static constexpr size_t kMaxNameLength = 48, kMaxWords = 3;

static bool isLogic(StringRef op) {
  return llvm::is_contained({"eq", "ne", "lt", "le", "gt", "ge"}, op) ||
         op.starts_with("bitwise_") || op.starts_with("logical_");
}

/// The higher, the more an op tells a reader about the kernel that it is in.
static int getWeight(StringRef op) {
  if (llvm::is_contained({"to_copy", "copy", "clone", "scalar_tensor", "full",
                          "arange", "where"},
                         op))
    return 0;
  return llvm::is_contained({"add", "sub", "mul", "div", "neg", "pow"}, op) ? 1
                                                                            : 2;
}

/// A fused kernel may have dozens of ops. Gives the few that say what it does.
static llvm::SetVector<StringRef> summarize(llvm::SetVector<StringRef> ops) {
  if (ops.size() <= kMaxWords && llvm::count_if(ops, isLogic) < 2)
    return ops;
  auto has = [&](StringRef op) { return ops.contains(op); };
  bool isNorm = has("mean") && has("rsqrt"),
       isSoftmax = has("amax") && has("exp") && has("sum");
  llvm::SetVector<StringRef> words;
  for (StringRef op : ops)
    if (isNorm && (op == "mean" || op == "rsqrt"))
      words.insert("norm");
    else if (isSoftmax && (op == "amax" || op == "exp" || op == "sum"))
      words.insert("softmax");
    else
      words.insert(isLogic(op) ? "mask" : op);
  int weight = 0;
  for (StringRef word : words)
    weight = std::max(weight, getWeight(word));
  words.remove_if([&](StringRef word) { return getWeight(word) < weight; });
  while (words.size() > kMaxWords)
    words.pop_back();
  return words;
}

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
  for (StringRef word : summarize(words)) {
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
