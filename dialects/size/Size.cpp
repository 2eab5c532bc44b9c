#include "dialects/size/Size.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"

using namespace shiplap;

using AtomPtr = std::shared_ptr<const Size::Atom>;

static int64_t wrappingAdd(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + b);
}

static int64_t wrappingMul(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * b);
}

static int64_t fold(Size::Kind kind, int64_t a, int64_t b) {
  if (kind == Size::Kind::Min)
    return std::min(a, b);
  if (kind == Size::Kind::Max)
    return std::max(a, b);
  if (b == 0)
    return 0;
  int64_t quotient =
      b == -1 ? wrappingMul(a, -1) : llvm::divideFloorSigned(a, b);
  return kind == Size::Kind::FloorDiv
             ? quotient
             : wrappingAdd(a, wrappingMul(wrappingMul(quotient, b), -1));
}

template <typename T>
static int threeWay(T a, T b) {
  return (b < a) - (a < b);
}

static int compareAtoms(const AtomPtr &a, const AtomPtr &b) {
  if (a == b)
    return 0;
  if (int order = threeWay(a->kind, b->kind))
    return order;
  if (int order = threeWay(a->symbol, b->symbol))
    return order;
  if (int order = a->lhs.compare(b->lhs))
    return order;
  return a->rhs.compare(b->rhs);
}

/// Higher degrees come first, so that a constant is the last term.
static int compareFactors(const Size::Term &a, const Size::Term &b) {
  if (int order = threeWay(b.factors.size(), a.factors.size()))
    return order;
  for (size_t i = 0; i < a.factors.size(); ++i)
    if (int order = compareAtoms(a.factors[i], b.factors[i]))
      return order;
  return 0;
}

Size::Size(int64_t constant) : terms(constant != 0) {
  if (constant)
    terms.front().coefficient = constant;
}

Size Size::fromTerms(std::vector<Term> terms) {
  std::sort(terms.begin(), terms.end(), [](const Term &a, const Term &b) {
    return compareFactors(a, b) < 0;
  });
  Size sum;
  for (Term &term : terms) {
    if (!sum.terms.empty() && compareFactors(sum.terms.back(), term) == 0)
      sum.terms.back().coefficient =
          wrappingAdd(sum.terms.back().coefficient, term.coefficient);
    else
      sum.terms.push_back(std::move(term));
    if (sum.terms.back().coefficient == 0)
      sum.terms.pop_back();
  }
  return sum;
}

Size Size::symbol(unsigned index) {
  return fromTerms({{1, {std::make_shared<Atom>(Atom{Kind::Symbol, index})}}});
}

Size Size::apply(Kind kind, const Size &lhs, const Size &rhs) {
  std::optional<int64_t> a = lhs.getConstant(), b = rhs.getConstant();
  if (a && b)
    return fold(kind, *a, *b);
  auto opaque = [&](const Size &x, const Size &y) {
    return fromTerms({{1, {std::make_shared<Atom>(Atom{kind, 0, x, y})}}});
  };
  if (kind == Kind::Min || kind == Kind::Max) {
    if ((lhs - rhs).isNonNegative())
      return kind == Kind::Max ? lhs : rhs;
    if ((rhs - lhs).isNonNegative())
      return kind == Kind::Max ? rhs : lhs;
    return lhs.compare(rhs) < 0 ? opaque(lhs, rhs) : opaque(rhs, lhs);
  }
  // Terms that the divisor divides leave the division.
  Size quotient, rest;
  for (const Term &term : lhs.terms) {
    Size part = fromTerms({term});
    if (std::optional<Size> whole = part.divideExactly(rhs))
      quotient += *whole;
    else
      rest += part;
  }
  Size remainder = rest == 0                ? Size()
                   : rest.isConstant() && b ? apply(kind, rest, rhs)
                                            : opaque(rest, rhs);
  return kind == Kind::Mod ? remainder : quotient + remainder;
}

namespace shiplap {

Size operator+(const Size &lhs, const Size &rhs) {
  // Most sizes are constants, which need no sorting.
  std::optional<int64_t> a = lhs.getConstant(), b = rhs.getConstant();
  if (a && b)
    return wrappingAdd(*a, *b);
  std::vector<Size::Term> terms = lhs.terms;
  terms.insert(terms.end(), rhs.terms.begin(), rhs.terms.end());
  return Size::fromTerms(std::move(terms));
}

Size operator*(const Size &lhs, const Size &rhs) {
  if (std::optional<int64_t> a = lhs.getConstant(), b = rhs.getConstant();
      a && b)
    return wrappingMul(*a, *b);
  std::vector<Size::Term> terms;
  for (const Size::Term &a : lhs.terms)
    for (const Size::Term &b : rhs.terms) {
      Size::Term term{wrappingMul(a.coefficient, b.coefficient), {}};
      std::merge(a.factors.begin(), a.factors.end(), b.factors.begin(),
                 b.factors.end(), std::back_inserter(term.factors),
                 [](const AtomPtr &x, const AtomPtr &y) {
                   return compareAtoms(x, y) < 0;
                 });
      terms.push_back(std::move(term));
    }
  return Size::fromTerms(std::move(terms));
}

} // namespace shiplap

int Size::compare(const Size &rhs) const {
  if (int order = threeWay(terms.size(), rhs.terms.size()))
    return order;
  for (size_t i = 0; i < terms.size(); ++i) {
    if (int order = compareFactors(terms[i], rhs.terms[i]))
      return order;
    if (int order = threeWay(terms[i].coefficient, rhs.terms[i].coefficient))
      return order;
  }
  return 0;
}

std::optional<int64_t> Size::getConstant() const {
  if (terms.empty())
    return 0;
  if (terms.front().factors.empty())
    return terms.front().coefficient;
  return std::nullopt;
}

std::optional<Size> Size::divideExactly(const Size &divisor) const {
  if (divisor == -1)
    return *this * -1;
  if (divisor != 0 && *this == divisor)
    return Size(1);
  auto positive = llvm::find_if(
      divisor.terms, [](const Term &term) { return term.coefficient > 0; });
  if (divisor.terms.size() > 1 && positive != divisor.terms.end()) {
    for (const Term &term : terms)
      if (auto quotient =
              fromTerms({term}).divideExactly(fromTerms({*positive}));
          quotient && *quotient * divisor == *this)
        return quotient;
    return terms.empty() ? std::optional<Size>(0) : std::nullopt;
  }
  if (divisor.terms.size() != 1 || divisor.terms[0].coefficient < 0)
    return std::nullopt;
  const Term &by = divisor.terms.front();
  std::vector<Term> quotient = terms;
  for (Term &term : quotient) {
    if (term.coefficient % by.coefficient)
      return std::nullopt;
    term.coefficient /= by.coefficient;
    for (const AtomPtr &factor : by.factors) {
      auto found = llvm::find_if(term.factors, [&](const AtomPtr &other) {
        return compareAtoms(factor, other) == 0;
      });
      if (found == term.factors.end())
        return std::nullopt;
      term.factors.erase(found);
    }
  }
  return fromTerms(std::move(quotient));
}

bool Size::isMultipleOf(int64_t factor) const {
  return divideExactly(factor).has_value();
}

bool Size::isNonNegative() const {
  auto holds = [](const AtomPtr &atom) {
    if (atom->kind == Kind::Mod)
      return atom->rhs.isNonNegative();
    if (atom->kind == Kind::Max)
      return atom->lhs.isNonNegative() || atom->rhs.isNonNegative();
    return atom->lhs.isNonNegative() && atom->rhs.isNonNegative();
  };
  return llvm::all_of(terms, [&](const Term &term) {
    return term.coefficient > 0 && llvm::all_of(term.factors, holds);
  });
}

unsigned Size::getSymbolCount() const {
  unsigned count = 0;
  for (const Term &term : terms)
    for (const AtomPtr &atom : term.factors)
      count = atom->kind == Kind::Symbol
                  ? std::max(count, atom->symbol + 1)
                  : std::max({count, atom->lhs.getSymbolCount(),
                              atom->rhs.getSymbolCount()});
  return count;
}

int64_t Size::evaluate(llvm::ArrayRef<int64_t> symbols) const {
  int64_t sum = 0;
  for (const Term &term : terms) {
    int64_t value = term.coefficient;
    for (const AtomPtr &atom : term.factors)
      value =
          wrappingMul(value, atom->kind == Kind::Symbol
                                 ? symbols[atom->symbol]
                                 : fold(atom->kind, atom->lhs.evaluate(symbols),
                                        atom->rhs.evaluate(symbols)));
    sum = wrappingAdd(sum, value);
  }
  return sum;
}

std::string Size::str() const {
  std::string text;
  llvm::raw_string_ostream(text) << *this;
  return text;
}

Size shiplap::product(llvm::ArrayRef<Size> sizes) {
  Size result = 1;
  for (const Size &size : sizes)
    result *= size;
  return result;
}

Sizes shiplap::rowMajorStrides(llvm::ArrayRef<Size> sizes) {
  Sizes strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i)
    strides[i - 2] = strides[i - 1] * sizes[i - 1];
  return strides;
}

llvm::StringRef shiplap::getName(Size::Kind kind) {
  static constexpr llvm::StringLiteral names[] = {"s", "floordiv", "mod", "min",
                                                  "max"};
  return names[static_cast<int>(kind)];
}

llvm::raw_ostream &shiplap::operator<<(llvm::raw_ostream &os,
                                       const Size &size) {
  if (std::optional<int64_t> constant = size.getConstant())
    return os << *constant;
  bool first = true;
  for (const Size::Term &term : size.getTerms()) {
    bool subtract =
        !first && term.coefficient < 0 && term.coefficient != INT64_MIN;
    int64_t shown = subtract ? -term.coefficient : term.coefficient;
    os << (first ? "" : subtract ? " - " : " + ");
    first = false;
    const char *separator = "";
    if (shown != 1 || term.factors.empty()) {
      os << shown;
      separator = " * ";
    }
    for (const AtomPtr &atom : term.factors) {
      os << std::exchange(separator, " * ") << getName(atom->kind);
      if (atom->kind == Size::Kind::Symbol)
        os << atom->symbol;
      else
        os << '(' << atom->lhs << ", " << atom->rhs << ')';
    }
  }
  return os;
}

llvm::hash_code shiplap::hash_value(const Size &size) {
  llvm::hash_code hash = 0;
  for (const Size::Term &term : size.getTerms()) {
    hash = llvm::hash_combine(hash, term.coefficient);
    for (const AtomPtr &atom : term.factors)
      hash = llvm::hash_combine(hash, atom->kind, atom->symbol, atom->lhs,
                                atom->rhs);
  }
  return hash;
}
