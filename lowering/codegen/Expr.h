// Operators that build arith, math, vector and scf ops, so that an emitter
// reads like the code that it emits.
#ifndef SHIPLAP_LOWERING_CODEGEN_EXPR_H
#define SHIPLAP_LOWERING_CODEGEN_EXPR_H

#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"

#include <concepts>

namespace shiplap::emit {

/// A scalar or a vector in the code being built, or a literal. In an operation
/// a literal takes the other operand's type, and a scalar is repeated to match
/// a vector. Integers are signed.
class Expr {
public:
  Expr() = default;
  Expr(mlir::OpBuilder &builder, mlir::Value value)
      : builder(&builder), value(value) {}
  template <std::integral T>
  Expr(T literal)
      : real(static_cast<double>(literal)),
        integer(static_cast<int64_t>(literal)) {}
  template <std::floating_point T>
  Expr(T literal) : real(static_cast<double>(literal)) {}

  operator mlir::Value() const { return value; }
  bool isLiteral() const { return !value; }
  mlir::OpBuilder &getBuilder() const { return *builder; }
  mlir::Type getType() const { return value.getType(); }
  mlir::Type getElementType() const;
  unsigned getWidth() const { return getElementType().getIntOrFloatBitWidth(); }
  bool isFloat() const { return llvm::isa<mlir::FloatType>(getElementType()); }
  /// 0 for a scalar.
  unsigned getLanes() const;
  /// The integer that every lane holds, if that is plain from its definition.
  std::optional<int64_t> getConstant() const;

  /// `other` with this one's lanes and, if it is a literal, elements.
  Expr like(Expr other) const;
  /// A scalar repeated in a vector. A vector, or 0 lanes, changes nothing.
  Expr repeat(unsigned lanes) const;
  /// The nearest value of another element type; an i1 counts as 0 or 1.
  Expr to(mlir::Type element) const;
  /// The same bits as another element type of equal width.
  Expr as(mlir::Type element) const;
  Expr toBits() const { return as(builder->getIntegerType(getWidth())); }

  /// An op of one result, whose type is this one's.
  template <typename Op, typename... Operands>
  Expr apply(Operands... others) const {
    return {*builder, builder->createOrFold<Op>(builder->getUnknownLoc(), value,
                                                mlir::Value(like(others))...)};
  }
  /// A conversion op to another element type.
  template <typename Op>
  Expr convert(mlir::Type element) const {
    return {*builder, builder->createOrFold<Op>(builder->getUnknownLoc(),
                                                withElement(element), value)};
  }
  mlir::Type withElement(mlir::Type element) const;

private:
  friend Expr constant(mlir::OpBuilder &, mlir::Type, Expr);

  mlir::OpBuilder *builder = nullptr;
  mlir::Value value;
  double real = 0;
  int64_t integer = 0;
};

using Exprs = llvm::SmallVector<Expr>;

Expr constant(mlir::OpBuilder &builder, mlir::Type type, Expr literal);
inline Expr int64(mlir::OpBuilder &builder, int64_t literal) {
  return constant(builder, builder.getI64Type(), literal);
}
/// The vector 0, step, 2 * step, ...
Expr iota(mlir::OpBuilder &builder, mlir::Type element, unsigned lanes,
          int64_t step = 1);

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator-(Expr a);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr operator&(Expr a, Expr b);
Expr operator|(Expr a, Expr b);
Expr operator^(Expr a, Expr b);
Expr operator~(Expr a);
Expr operator<<(Expr a, Expr b);
Expr operator>>(Expr a, Expr b);
Expr operator<(Expr a, Expr b);
Expr operator<=(Expr a, Expr b);
Expr operator>(Expr a, Expr b);
Expr operator>=(Expr a, Expr b);
Expr operator==(Expr a, Expr b);
Expr operator!=(Expr a, Expr b);

/// Whether a < b as unsigned integers.
Expr isBelow(Expr a, Expr b);
Expr isNan(Expr a);
Expr select(Expr condition, Expr a, Expr b);
/// If a float operand is NaN, these give `b`.
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
/// NaN stays NaN.
Expr clamp(Expr a, Expr low, Expr high);
/// a * b + c, rounded once.
Expr fma(Expr a, Expr b, Expr c);
Expr abs(Expr a);
Expr copySign(Expr magnitude, Expr sign);
/// Whether some, or every, lane of an i1 is set.
Expr anyLane(Expr mask);
Expr allLanes(Expr mask);
Expr getLane(Expr vector, unsigned lane);
/// The vector whose lane i is lane `order[i]` of this one.
Expr permuteLanes(Expr vector, llvm::ArrayRef<int64_t> order);
/// The first half of the lanes, or with 1 the second.
Expr getHalf(Expr vector, int64_t which);
/// The lanes of one vector, and then those of another of its type.
Expr joinLanes(Expr first, Expr second);
/// The vector whose lane i is lane `order[i]` of those two together.
Expr pickLanes(Expr first, Expr second, llvm::ArrayRef<int64_t> order);

void emitIf(Expr condition, llvm::function_ref<void()> then);
Exprs emitIf(Expr condition, llvm::function_ref<Exprs()> then,
             llvm::function_ref<Exprs()> otherwise);
/// A loop that carries values from one step to the next, and gives the last.
Exprs emitFor(Expr begin, Expr end, Expr step, const Exprs &initial,
              llvm::function_ref<Exprs(Expr, const Exprs &)> body);
void emitFor(Expr begin, Expr end, Expr step,
             llvm::function_ref<void(Expr)> body);
Exprs emitWhile(const Exprs &initial,
                llvm::function_ref<Expr(const Exprs &)> condition,
                llvm::function_ref<Exprs(const Exprs &)> body);

/// The address `offset` elements after `pointer`.
Expr advance(Expr pointer, mlir::Type element, Expr offset);
/// The address of a constant array, which the module holds once for each name.
Expr getTable(mlir::OpBuilder &builder, llvm::StringRef name,
              llvm::ArrayRef<double> values, unsigned addressSpace);
/// Adds the tables that the finished module uses to it.
void defineTables(mlir::ModuleOp module);

} // namespace shiplap::emit

#endif // SHIPLAP_LOWERING_CODEGEN_EXPR_H
