// Interval arithmetic, written out as code that runs once for each tile.
#include "passes/attention/Tiles.h"

#include "passes/attention/Masks.h"
#include "passes/attention/Regions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace shiplap;
using IntegerTest = arith::CmpIPredicate;

namespace {

class IntervalBuilder {
public:
  IntervalBuilder(const ImplicitLocOpBuilder &builder, IRMapping uniform)
      : builder(builder), uniform(std::move(uniform)) {}

  void assume(Value value, TileBounds bounds) {
    varying[value] = {widen(bounds.low), widen(bounds.high)};
  }
  TileBounds find(Value value) {
    for (Operation *op : getComputation(value))
      if (!varying.contains(op->getResult(0)))
        translate(*op);
    return get(value);
  }

private:
  void translate(Operation &op) {
    builder.setLoc(op.getLoc());
    if (llvm::all_of(op.getOperands(), [&](Value operand) {
          return uniform.contains(operand);
        })) {
      builder.clone(op, uniform);
    } else if (op.getNumResults() == 1 && isBounded(op.getResult(0)) &&
               llvm::all_of(op.getOperands(), isBounded)) {
      if (std::optional<TileBounds> result = bound(op))
        varying[op.getResult(0)] = *result;
    }
  }

  static unsigned getWidth(Type type) {
    return type.isIndex() ? 64 : type.getIntOrFloatBitWidth();
  }
  static bool isBounded(Value value) {
    return value.getType().isIntOrIndex() && getWidth(value.getType()) <= 64;
  }
  static bool isBoolean(Value value) { return value.getType().isInteger(1); }

  template <typename Op, typename... Arguments>
  Value make(Arguments... arguments) {
    return builder.createOrFold<Op>(arguments...);
  }
  Value number(int64_t value) { return make<arith::ConstantIntOp>(value, 64); }
  Value boolean(bool value) {
    return make<arith::ConstantOp>(TypedAttr(builder.getBoolAttr(value)));
  }
  Value both(Value a, Value b) { return make<arith::AndIOp>(a, b); }
  Value either(Value a, Value b) { return make<arith::OrIOp>(a, b); }
  Value negate(Value a) { return make<arith::XOrIOp>(a, boolean(true)); }
  Value compare(IntegerTest predicate, Value a, Value b) {
    return make<arith::CmpIOp>(predicate, a, b);
  }
  Value least(Value a, Value b) {
    return isBoolean(a) ? both(a, b) : make<arith::MinSIOp>(a, b);
  }
  Value most(Value a, Value b) {
    return isBoolean(a) ? either(a, b) : make<arith::MaxSIOp>(a, b);
  }
  Value widen(Value value) {
    if (value.getType().isIndex())
      return make<arith::IndexCastOp>(builder.getI64Type(), value);
    if (isBoolean(value) || value.getType().isInteger(64))
      return value;
    return make<arith::ExtSIOp>(builder.getI64Type(), value);
  }

  TileBounds anything(Type type) {
    if (type.isInteger(1))
      return {boolean(false), boolean(true)};
    return {number(llvm::minIntN(getWidth(type))),
            number(llvm::maxIntN(getWidth(type)))};
  }
  TileBounds get(Value value) {
    if (Value same = uniform.lookupOrNull(value)) {
      same = widen(same);
      return {same, same};
    }
    auto found = varying.find(value);
    return found != varying.end() ? found->second : anything(value.getType());
  }
  TileBounds choose(Value condition, TileBounds a, TileBounds b) {
    return {make<arith::SelectOp>(condition, a.low, b.low),
            make<arith::SelectOp>(condition, a.high, b.high)};
  }
  TileBounds negate(TileBounds a) { return {negate(a.high), negate(a.low)}; }
  Value isWithin(TileBounds a, int64_t low, int64_t high) {
    return both(compare(IntegerTest::sge, a.low, number(low)),
                compare(IntegerTest::sle, a.high, number(high)));
  }
  Value fitsIn(TileBounds a, unsigned bits) {
    return isWithin(a, llvm::minIntN(bits), llvm::maxIntN(bits));
  }
  /// `a` if `valid` and a value of `type` can hold it; otherwise the mask's own
  /// arithmetic may have wrapped around.
  TileBounds checked(Value valid, TileBounds a, Type type) {
    return choose(both(valid, fitsIn(a, getWidth(type))), a, anything(type));
  }

  TileBounds multiply(TileBounds a, TileBounds b, Type type) {
    Value p = make<arith::MulIOp>(a.low, b.low),
          q = make<arith::MulIOp>(a.low, b.high),
          r = make<arith::MulIOp>(a.high, b.low),
          s = make<arith::MulIOp>(a.high, b.high);
    return checked(
        both(fitsIn(a, 32), fitsIn(b, 32)),
        {least(least(p, q), least(r, s)), most(most(p, q), most(r, s))}, type);
  }

  TileBounds boundComparison(IntegerTest predicate, TileBounds a,
                             TileBounds b) {
    switch (predicate) {
    case IntegerTest::eq:
      return {both(compare(IntegerTest::sge, a.low, b.high),
                   compare(IntegerTest::sle, a.high, b.low)),
              both(compare(IntegerTest::sle, a.low, b.high),
                   compare(IntegerTest::sge, a.high, b.low))};
    case IntegerTest::ne:
      return negate(boundComparison(IntegerTest::eq, a, b));
    case IntegerTest::slt:
    case IntegerTest::sle:
      return {compare(predicate, a.high, b.low),
              compare(predicate, a.low, b.high)};
    case IntegerTest::sgt:
    case IntegerTest::sge:
      return {compare(predicate, a.low, b.high),
              compare(predicate, a.high, b.low)};
    default:
      return anything(builder.getI1Type());
    }
  }

  std::optional<TileBounds> boundLogic(Operation &op, TileBounds a,
                                       TileBounds b) {
    if (isa<arith::AndIOp>(op))
      return TileBounds{both(a.low, b.low), both(a.high, b.high)};
    if (isa<arith::OrIOp>(op))
      return TileBounds{either(a.low, b.low), either(a.high, b.high)};
    TileBounds differ = {
        either(both(a.low, negate(b.high)), both(b.low, negate(a.high))),
        either(both(a.high, negate(b.low)), both(b.high, negate(a.low)))};
    if (isa<arith::XOrIOp>(op))
      return differ;
    auto comparison = dyn_cast<arith::CmpIOp>(op);
    if (comparison && comparison.getPredicate() == IntegerTest::ne)
      return differ;
    if (comparison && comparison.getPredicate() == IntegerTest::eq)
      return negate(differ);
    return std::nullopt;
  }

  /// Division, remainder and shifts, whose right side is one number in a tile.
  std::optional<TileBounds> boundByUniform(Operation &op, TileBounds a,
                                           Value by) {
    Type type = op.getResult(0).getType();
    if (isa<arith::ShLIOp, arith::ShRSIOp>(op)) {
      Value valid = isWithin({by, by}, 0, std::min(getWidth(type) - 1, 62U));
      by = make<arith::SelectOp>(valid, by, number(0));
      if (isa<arith::ShRSIOp>(op))
        return checked(
            valid,
            {make<arith::ShRSIOp>(a.low, by), make<arith::ShRSIOp>(a.high, by)},
            type);
      Value factor = make<arith::ShLIOp>(number(1), by);
      return checked(valid, multiply(a, {factor, factor}, type), type);
    }
    Value valid = compare(IntegerTest::sgt, by, number(0));
    by = most(by, number(1));
    if (isa<arith::FloorDivSIOp>(op))
      return checked(valid,
                     {make<arith::FloorDivSIOp>(a.low, by),
                      make<arith::FloorDivSIOp>(a.high, by)},
                     type);
    TileBounds quotient = {make<arith::DivSIOp>(a.low, by),
                           make<arith::DivSIOp>(a.high, by)};
    if (isa<arith::DivSIOp>(op))
      return checked(valid, quotient, type);
    if (!isa<arith::RemSIOp>(op))
      return std::nullopt;
    // The remainder rises with the dividend while the quotient stays the same.
    Value largest = make<arith::SubIOp>(by, number(1));
    TileBounds any = {
        most(least(a.low, number(0)), make<arith::SubIOp>(number(0), largest)),
        least(most(a.high, number(0)), largest)};
    TileBounds rising = {make<arith::RemSIOp>(a.low, by),
                         make<arith::RemSIOp>(a.high, by)};
    Value steady = compare(IntegerTest::eq, quotient.low, quotient.high);
    return checked(valid, choose(steady, rising, any), type);
  }

  std::optional<TileBounds> boundBinary(Operation &op, TileBounds a,
                                        TileBounds b) {
    Type type = op.getResult(0).getType();
    if (isBoolean(op.getOperand(0)))
      return boundLogic(op, a, b);
    if (auto comparison = dyn_cast<arith::CmpIOp>(op))
      return boundComparison(comparison.getPredicate(), a, b);
    if (isa<arith::AddIOp>(op))
      return checked(both(fitsIn(a, 63), fitsIn(b, 63)),
                     {make<arith::AddIOp>(a.low, b.low),
                      make<arith::AddIOp>(a.high, b.high)},
                     type);
    if (isa<arith::SubIOp>(op))
      return checked(both(fitsIn(a, 63), fitsIn(b, 63)),
                     {make<arith::SubIOp>(a.low, b.high),
                      make<arith::SubIOp>(a.high, b.low)},
                     type);
    if (isa<arith::MulIOp>(op))
      return multiply(a, b, type);
    if (isa<arith::MinSIOp>(op))
      return TileBounds{least(a.low, b.low), least(a.high, b.high)};
    if (isa<arith::MaxSIOp>(op))
      return TileBounds{most(a.low, b.low), most(a.high, b.high)};
    if (uniform.contains(op.getOperand(1)))
      return boundByUniform(op, a, b.low);
    return std::nullopt;
  }

  std::optional<TileBounds> boundUnary(Operation &op, TileBounds a) {
    Type type = op.getResult(0).getType();
    if (type.isInteger(1))
      return std::nullopt;
    if (isBoolean(op.getOperand(0))) {
      if (!isa<arith::ExtUIOp, arith::IndexCastUIOp>(op))
        return std::nullopt;
      return TileBounds{make<arith::ExtUIOp>(builder.getI64Type(), a.low),
                        make<arith::ExtUIOp>(builder.getI64Type(), a.high)};
    }
    if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op))
      return checked(boolean(true), a, type);
    if (isa<arith::IndexCastUIOp, arith::ExtUIOp>(op))
      return checked(isWithin(a, 0, INT64_MAX), a, type);
    if (!isa<math::AbsIOp>(op))
      return std::nullopt;
    Value zero = number(0);
    return checked(fitsIn(a, 63),
                   {most(most(a.low, make<arith::SubIOp>(zero, a.high)), zero),
                    most(a.high, make<arith::SubIOp>(zero, a.low))},
                   type);
  }

  std::optional<TileBounds> bound(Operation &op) {
    SmallVector<TileBounds> in;
    for (Value operand : op.getOperands())
      in.push_back(get(operand));
    if (in.size() == 1)
      return boundUnary(op, in[0]);
    if (in.size() == 2)
      return boundBinary(op, in[0], in[1]);
    if (!isa<arith::SelectOp>(op))
      return std::nullopt;
    TileBounds hull = {least(in[1].low, in[2].low),
                       most(in[1].high, in[2].high)};
    return choose(in[0].low, in[1], choose(in[0].high, hull, in[2]));
  }

  ImplicitLocOpBuilder builder;
  /// The mask's values that depend on neither q nor k, and their copies.
  IRMapping uniform;
  DenseMap<Value, TileBounds> varying;
};

} // namespace

bool shiplap::hasTightBounds(Operation *op) {
  if (auto comparison = dyn_cast<arith::CmpIOp>(op))
    return comparison.getPredicate() <= IntegerTest::sge;
  Type type = op->getResult(0).getType();
  if (isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op))
    return type.isInteger(1);
  return type.isIntOrIndex() &&
         isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::MinSIOp,
             arith::MaxSIOp, arith::SelectOp, arith::IndexCastOp,
             arith::ExtSIOp, arith::TruncIOp, math::AbsIOp>(op);
}

TileBounds
shiplap::buildBounds(const ImplicitLocOpBuilder &builder, Value value,
                     const IRMapping &uniform,
                     ArrayRef<std::pair<Value, TileBounds>> varying) {
  IntervalBuilder intervals(builder, uniform);
  for (auto [known, bounds] : varying)
    intervals.assume(known, bounds);
  return intervals.find(value);
}

void shiplap::deriveTiles(lap::AttentionOpInterface op) {
  ValueRange pair = op.getMask().getArguments();
  Block *tiles = addFunctionBlock(op, op.getTiles(), 0, 6);
  ValueRange tile = tiles->getArguments();
  IRMapping uniform;
  uniform.map(pair.take_front(2), tile.take_front(2));
  uniform.map(pair.drop_front(4), tile.drop_front(6));
  auto builder = ImplicitLocOpBuilder::atBlockEnd(op.getLoc(), tiles);
  TileBounds kept = buildBounds(
      builder, getYielded(op.getMask()), uniform,
      {{pair[2], {tile[2], tile[3]}}, {pair[3], {tile[4], tile[5]}}});
  lap::YieldOp::create(builder, ValueRange{kept.high, kept.low});
}
