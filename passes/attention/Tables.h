// Builds tensors from scalar code, such as the tables of masks and messages.
#ifndef SHIPLAP_PASSES_ATTENTION_TABLES_H
#define SHIPLAP_PASSES_ATTENTION_TABLES_H

#include "dialects/lap/Generics.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace shiplap {

using ScalarBuilder = mlir::ImplicitLocOpBuilder;

mlir::Value getInteger(ScalarBuilder &builder, int64_t value, mlir::Type type);

/// An `index`.
mlir::Value getSize(ScalarBuilder &builder, const Size &size);

/// A tensor whose elements `body` computes from their positions, and then from
/// an element of each input.
mlir::Value tabulate(
    ScalarBuilder &builder, const Sizes &sizes, mlir::Type element,
    mlir::ValueRange inputs,
    llvm::function_ref<mlir::Value(ScalarBuilder &, mlir::ValueRange)> body);

/// An element of a tensor whose dimensions of size 1 repeat.
mlir::Value readElement(ScalarBuilder &builder, mlir::Value tensor,
                        mlir::ValueRange place);

/// Combines `count` dimensions from `dim` on, with the `arith` op of that name.
mlir::Value reduce(ScalarBuilder &builder, llvm::StringRef combine,
                   mlir::Value source, unsigned dim, int64_t initial,
                   unsigned count);

template <typename Combine>
mlir::Value reduce(ScalarBuilder &builder, mlir::Value source, unsigned dim,
                   int64_t initial, unsigned count = 1) {
  return reduce(builder, Combine::getOperationName(), source, dim, initial,
                count);
}

mlir::Value convertFloat(ScalarBuilder &builder, mlir::Value value,
                         mlir::Type type);

/// Adds floats in f32, in their order, and gives the type of the first.
mlir::Value buildWideSum(ScalarBuilder &builder, mlir::ValueRange terms);

/// An `index` of scalar code, with operators that build it.
class Index {
public:
  /// `value` may be any integer.
  Index(ScalarBuilder &builder, mlir::Value value)
      : builder(&builder),
        value(value.getType().isIndex()
                  ? value
                  : mlir::arith::IndexCastOp::create(
                        builder, builder.getIndexType(), value)) {}
  operator mlir::Value() const { return value; }
  mlir::Value to(mlir::Type type) const {
    return mlir::arith::IndexCastOp::create(*builder, type, value);
  }

  /// The other operand is a `Value`, an `Index` or a `Size`.
  Index operator+(const auto &rhs) const {
    return apply<mlir::arith::AddIOp>(rhs);
  }
  Index operator-(const auto &rhs) const {
    return apply<mlir::arith::SubIOp>(rhs);
  }
  Index operator*(const auto &rhs) const {
    return apply<mlir::arith::MulIOp>(rhs);
  }
  /// These two take no negative number.
  Index operator/(const auto &rhs) const {
    return apply<mlir::arith::DivSIOp>(rhs);
  }
  Index operator%(const auto &rhs) const {
    return apply<mlir::arith::RemSIOp>(rhs);
  }
  Index min(const auto &rhs) const { return apply<mlir::arith::MinSIOp>(rhs); }
  Index max(const auto &rhs) const { return apply<mlir::arith::MaxSIOp>(rhs); }

  mlir::Value isBelow(const auto &rhs) const {
    return compare(mlir::arith::CmpIPredicate::slt, rhs);
  }
  mlir::Value isAtLeast(const auto &rhs) const {
    return compare(mlir::arith::CmpIPredicate::sge, rhs);
  }
  mlir::Value is(const auto &rhs) const {
    return compare(mlir::arith::CmpIPredicate::eq, rhs);
  }
  /// Itself if `condition` holds.
  Index orElse(mlir::Value condition, const auto &other) const {
    return {*builder, mlir::arith::SelectOp::create(*builder, condition, value,
                                                    lift(other))};
  }

private:
  mlir::Value lift(mlir::Value other) const { return other; }
  mlir::Value lift(const Size &other) const { return getSize(*builder, other); }
  template <typename Op>
  Index apply(const auto &rhs) const {
    return {*builder, builder->createOrFold<Op>(value, lift(rhs))};
  }
  mlir::Value compare(mlir::arith::CmpIPredicate test, const auto &rhs) const {
    return mlir::arith::CmpIOp::create(*builder, test, value, lift(rhs));
  }

  ScalarBuilder *builder;
  mlir::Value value;
};

inline mlir::Value buildAnd(ScalarBuilder &builder, mlir::Value lhs,
                            mlir::Value rhs) {
  return builder.createOrFold<mlir::arith::AndIOp>(lhs, rhs);
}
inline mlir::Value buildOr(ScalarBuilder &builder, mlir::Value lhs,
                           mlir::Value rhs) {
  return builder.createOrFold<mlir::arith::OrIOp>(lhs, rhs);
}

} // namespace shiplap

#endif // SHIPLAP_PASSES_ATTENTION_TABLES_H
