// Symbolic integers: the sizes, strides and offsets of a program whose batch
// and lengths are known only when it runs.
#ifndef SHIPLAP_DIALECTS_SIZE_SIZE_H
#define SHIPLAP_DIALECTS_SIZE_SIZE_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/Hashing.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/raw_ostream.h"

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shiplap {

/// A polynomial in the symbols s0, s1, ..., which are never negative. It is
/// kept in a normal form, so `==` is true of polynomials that are equal for
/// all values of the symbols. Arithmetic wraps around at 64 bits.
class Size {
public:
  enum class Kind { Symbol, FloorDiv, Mod, Min, Max };
  /// A factor that is no polynomial: a symbol, or a function of two sizes.
  struct Atom;
  struct Term {
    int64_t coefficient;
    std::vector<std::shared_ptr<const Atom>> factors;
  };

  Size(int64_t constant = 0);
  static Size symbol(unsigned index);
  /// Any kind but Symbol. Division rounds down, and gives 0 for a zero divisor.
  static Size apply(Kind kind, const Size &lhs, const Size &rhs);

  friend Size operator+(const Size &lhs, const Size &rhs);
  friend Size operator*(const Size &lhs, const Size &rhs);
  friend Size operator-(const Size &lhs, const Size &rhs) {
    return lhs + rhs * -1;
  }
  Size &operator+=(const Size &rhs) { return *this = *this + rhs; }
  Size &operator*=(const Size &rhs) { return *this = *this * rhs; }
  Size floorDiv(const Size &rhs) const {
    return apply(Kind::FloorDiv, *this, rhs);
  }
  Size ceilDiv(const Size &rhs) const {
    return (*this + rhs - 1).floorDiv(rhs);
  }
  Size mod(const Size &rhs) const { return apply(Kind::Mod, *this, rhs); }
  Size min(const Size &rhs) const { return apply(Kind::Min, *this, rhs); }
  Size max(const Size &rhs) const { return apply(Kind::Max, *this, rhs); }

  bool operator==(const Size &rhs) const { return compare(rhs) == 0; }
  /// An arbitrary total order on forms, for containers. It is not numeric.
  int compare(const Size &rhs) const;

  std::optional<int64_t> getConstant() const;
  bool isConstant() const { return getConstant().has_value(); }
  /// The quotient, if it or the divisor has one term, and nothing remains.
  std::optional<Size> divideExactly(const Size &divisor) const;
  /// These two answer false when they cannot prove it.
  bool isMultipleOf(int64_t factor) const;
  bool isNonNegative() const;

  /// One more than the highest symbol that it mentions.
  unsigned getSymbolCount() const;
  int64_t evaluate(llvm::ArrayRef<int64_t> symbols) const;
  llvm::ArrayRef<Term> getTerms() const { return terms; }
  std::string str() const;

private:
  static Size fromTerms(std::vector<Term> terms);
  std::vector<Term> terms;
};

struct Size::Atom {
  Kind kind;
  unsigned symbol;
  Size lhs, rhs;
};

using Sizes = llvm::SmallVector<Size, 4>;

Size product(llvm::ArrayRef<Size> sizes);
/// The strides of a dense tensor whose last dimension is the fastest.
Sizes rowMajorStrides(llvm::ArrayRef<Size> sizes);
/// The name by which `kind` is printed and parsed.
llvm::StringRef getName(Size::Kind kind);

llvm::raw_ostream &operator<<(llvm::raw_ostream &os, const Size &size);
llvm::hash_code hash_value(const Size &size);
inline llvm::hash_code hash_value(const Sizes &sizes) {
  return llvm::hash_combine_range(sizes);
}

} // namespace shiplap

#endif // SHIPLAP_DIALECTS_SIZE_SIZE_H
