// MLIR's parser and printer recurse on nesting and write every alias out, so
// text that would exhaust the stack or take too long is refused before parsing.
#include "lowering/pipeline/Passes.h"
#include "tools/compiler/Tools.h"

#include "mlir/Parser/Parser.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"

using namespace llvm;

static constexpr size_t kMaxNesting = 256;
/// The affine parser recurses once for each operator. It also searches its list
/// of dimensions for each one, so an affine map's commas count as operators.
static constexpr size_t kMaxOperators = 1024;
/// Long numbers, and shapes such as 1x1x1x..., take quadratic time.
static constexpr size_t kMaxWordLength = 4096;
static constexpr uint64_t kMaxGrowth = 64, kFreeBytes = 4 << 20;

static std::string describeDepth() {
  return formatv("its aliases and brackets nest deeper than {0}", kMaxNesting);
}

static std::string describeGrowth() {
  return formatv(
      "with its aliases written out, it is more than {0} times as large",
      kMaxGrowth);
}

static bool isInWord(char c) {
  return isAlnum(c) || c == '_' || c == '$' || c == '.';
}

/// A string, a word with its sigil, an arrow, a comment or one character.
static StringRef firstToken(StringRef text) {
  size_t end = 1;
  if (text[0] == '"') {
    for (; end < text.size() && text[end] != '"' && text[end] != '\n'; ++end)
      end += text[end] == '\\';
    ++end;
  } else if (text.starts_with("//")) {
    end = text.find_first_of("\r\n");
  } else if (text.starts_with("->")) {
    end = 2;
  } else if (StringRef("#!%^").contains(text[0])) {
    end = text.find_if_not([](char c) { return isInWord(c) || c == '-'; }, 1);
  } else if (isInWord(text[0])) {
    end = text.find_if_not(isInWord);
  }
  return text.take_front(end);
}

/// Drops white space and comments.
static StringRef skipBlanks(StringRef text) {
  for (text = text.ltrim(); text.starts_with("//"); text = text.ltrim())
    text = text.drop_front(firstToken(text).size());
  return text;
}

namespace {
/// An alias, with those that it names written out.
struct Alias {
  uint64_t bytes = 0;
  size_t depth = 0;
  /// A location may be used before its definition.
  uint64_t earlyUses = 0;
};

class Scanner {
public:
  explicit Scanner(size_t size)
      : allowedBytes(kFreeBytes + kMaxGrowth * size) {}

  /// `rest` starts at the next token.
  void read(StringRef token, StringRef rest) {
    bool isAlias = token[0] == '#' || token[0] == '!';
    if (open.empty() && isAlias && rest.starts_with("=")) {
      endDefinition();
      defined = &aliases[token];
      defined->bytes = defined->depth = 0;
      return;
    }
    if (open.empty()) {
      // A definition ends at a word that nothing joins to it, as an op's name.
      bool isWord = isInWord(token.back()) || token[0] == '"';
      if (isWord && !isJoined)
        endDefinition();
      isJoined = token == "->" || StringRef("=:-@").contains(token[0]);
    }
    count(token);
    depth = open.size();
    uint64_t bytes = token.size();
    if (isAlias) {
      Alias &alias = aliases[token];
      alias.earlyUses += !alias.bytes;
      bytes += alias.bytes;
      depth += alias.depth;
    }
    wordLength = token[0] == '"' ? 0 : token.size();
    totalBytes += bytes;
    if (defined) {
      defined->bytes += bytes;
      defined->depth = std::max(defined->depth, depth + 1);
    }
    if (rest.empty())
      endDefinition();
  }

  /// The limit that the last token has passed, or nothing.
  std::string getExcess() const {
    if (open.size() > kMaxNesting)
      return formatv("its brackets nest deeper than {0}", kMaxNesting);
    if (depth > kMaxNesting)
      return describeDepth();
    if (operators > kMaxOperators)
      return formatv("an expression has more than {0} operators",
                     kMaxOperators);
    if (wordLength > kMaxWordLength)
      return formatv("a name, a number or a shape has more than {0} characters",
                     kMaxWordLength);
    return totalBytes > allowedBytes ? describeGrowth() : "";
  }

private:
  struct Bracket {
    char kind;
    size_t operatorsOutside;
    bool isAffine;
  };

  void count(StringRef token) {
    auto isAmong = [&](StringRef marks) {
      return token.size() == 1 && marks.contains(token[0]);
    };
    bool isAffine = !open.empty() && open.back().isAffine;
    if (isAmong("([{<")) {
      isAffine |= previous == "affine_map" || previous == "affine_set";
      open.push_back({token[0], operators, isAffine});
    } else if (isAmong(")]}>")) {
      close(token[0]);
    } else if (isAmong(",=:")) {
      // "<=" is a comparison.
      if (token == "=" && previous == "<")
        close('>');
      if (isAffine)
        ++operators;
      else
        operators = open.empty() ? 0 : open.back().operatorsOutside;
    } else if (isAmong("+-*") || token == "floordiv" || token == "ceildiv" ||
               token == "mod") {
      ++operators;
    }
    previous = token;
  }

  /// A '>' with no '<' to close is a comparison.
  void close(char kind) {
    if (!open.empty() && (kind != '>' || open.back().kind == '<'))
      open.pop_back();
  }

  void endDefinition() {
    if (defined)
      totalBytes = SaturatingMultiplyAdd(std::exchange(defined->earlyUses, 0),
                                         defined->bytes, totalBytes);
    defined = nullptr;
  }

  StringMap<Alias> aliases;
  Alias *defined = nullptr;
  bool isJoined = false;
  SmallVector<Bracket> open;
  StringRef previous;
  size_t depth = 0, operators = 0, wordLength = 0;
  uint64_t totalBytes = 0, allowedBytes;
};
} // namespace

std::string shiplap::findExcess(StringRef text) {
  Scanner scanner(text.size());
  for (StringRef rest = skipBlanks(text); !rest.empty();) {
    StringRef token = firstToken(rest);
    rest = skipBlanks(rest.drop_front(token.size()));
    scanner.read(token, rest);
    if (std::string excess = scanner.getExcess(); !excess.empty())
      return formatv("{0}, at line {1}", excess,
                     text.take_front(token.data() - text.data()).count('\n') +
                         1);
  }
  return "";
}

namespace {
/// Visits every attribute and type as the printer would, until a limit is
/// passed.
struct Walker {
  template <typename Element>
  void visit(Element element, size_t depth = 0) {
    if (depth > kMaxNesting)
      excess = describeDepth();
    else if (!visitsLeft--)
      excess = describeGrowth();
    auto inner = [&](auto part) {
      if (excess.empty())
        visit(part, depth + 1);
    };
    if (excess.empty())
      element.walkImmediateSubElements(inner, inner);
  }

  uint64_t visitsLeft;
  std::string excess;
};
} // namespace

/// Bytecode stores each attribute once, as if all had aliases. Its reader does
/// not recurse or write them out, so the limits can be checked afterwards.
std::string shiplap::findExcessInBytecode(StringRef bytes) {
  using namespace mlir;
  DialectRegistry registry;
  registerAllDialects(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.allowUnregisteredDialects();
  // The caller reads it again, and reports any error.
  ScopedDiagnosticHandler silence(&context, [](Diagnostic &) {});
  Block block;
  std::ignore = parseSourceString(
      bytes, &block, ParserConfig(&context, /*verifyAfterParse=*/false));
  Walker walker{kFreeBytes + kMaxGrowth * bytes.size()};
  auto visitValues = [&](ValueRange values) {
    for (mlir::Value value : values) {
      walker.visit(value.getType());
      walker.visit<mlir::Attribute>(LocationAttr(value.getLoc()));
    }
  };
  block.walk([&](Operation *op) {
    walker.visit<mlir::Attribute>(op->getAttrDictionary());
    walker.visit<mlir::Attribute>(LocationAttr(op->getLoc()));
    visitValues(op->getResults());
    for (Region &region : op->getRegions())
      for (Block &inner : region)
        visitValues(inner.getArguments());
  });
  return walker.excess;
}
