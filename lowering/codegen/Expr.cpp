#include "lowering/codegen/Expr.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace shiplap::emit {

static constexpr StringLiteral kTableAttr = "shiplap.table";

Type Expr::getElementType() const { return getElementTypeOrSelf(value); }

unsigned Expr::getLanes() const {
  auto vector = value ? dyn_cast<VectorType>(getType()) : nullptr;
  return vector ? vector.getNumElements() : 0;
}

std::optional<int64_t> Expr::getConstant() const {
  if (isLiteral())
    return integer;
  APInt bits;
  if (!matchPattern(value, m_ConstantInt(&bits)))
    return std::nullopt;
  return bits.getSExtValue();
}

Type Expr::withElement(Type element) const {
  return getLanes() ? VectorType::get(getLanes(), element) : element;
}

Expr Expr::like(Expr other) const {
  return other.isLiteral() ? constant(*builder, getType(), other)
                           : other.repeat(getLanes());
}

Expr Expr::repeat(unsigned lanes) const {
  if (getLanes() || !lanes)
    return *this;
  return {*builder, builder->createOrFold<vector::BroadcastOp>(
                        builder->getUnknownLoc(),
                        VectorType::get(lanes, getType()), value)};
}

Expr Expr::to(Type element) const {
  if (getElementType() == element)
    return *this;
  bool widens = element.getIntOrFloatBitWidth() > getWidth();
  bool toFloat = isa<FloatType>(element);
  if (isFloat())
    return !toFloat ? convert<arith::FPToSIOp>(element)
           : widens ? convert<arith::ExtFOp>(element)
                    : convert<arith::TruncFOp>(element);
  if (getWidth() == 1)
    return toFloat ? convert<arith::UIToFPOp>(element)
                   : convert<arith::ExtUIOp>(element);
  return toFloat  ? convert<arith::SIToFPOp>(element)
         : widens ? convert<arith::ExtSIOp>(element)
                  : convert<arith::TruncIOp>(element);
}

Expr Expr::as(Type element) const {
  return getElementType() == element ? *this
                                     : convert<arith::BitcastOp>(element);
}

Expr constant(OpBuilder &builder, Type type, Expr literal) {
  Type element = getElementTypeOrSelf(type);
  TypedAttr attr;
  if (isa<FloatType>(element))
    attr = builder.getFloatAttr(element, literal.real);
  else
    attr = builder.getIntegerAttr(
        element,
        APInt(64, literal.integer).trunc(element.getIntOrFloatBitWidth()));
  if (auto vector = dyn_cast<VectorType>(type))
    attr = DenseElementsAttr::get(vector, Attribute(attr));
  return {builder,
          arith::ConstantOp::create(builder, builder.getUnknownLoc(), attr)};
}

Expr iota(OpBuilder &builder, Type element, unsigned lanes, int64_t step) {
  SmallVector<APInt> values;
  for (uint64_t lane = 0; lane < lanes; ++lane)
    values.push_back(
        APInt(64, lane * step).trunc(element.getIntOrFloatBitWidth()));
  return {builder,
          arith::ConstantOp::create(
              builder, builder.getUnknownLoc(),
              DenseElementsAttr::get(VectorType::get(lanes, element), values))};
}

/// Gives two operands one type.
static void unify(Expr &a, Expr &b) {
  if (!b.isLiteral())
    a = b.like(a);
  b = a.like(b);
}

template <typename IntegerOp, typename FloatOp = IntegerOp>
static Expr binary(Expr a, Expr b) {
  unify(a, b);
  return a.isFloat() ? a.apply<FloatOp>(b) : a.apply<IntegerOp>(b);
}

static Expr compare(Expr a, Expr b, arith::CmpIPredicate integers,
                    arith::CmpFPredicate floats) {
  unify(a, b);
  OpBuilder &builder = a.getBuilder();
  Location loc = builder.getUnknownLoc();
  if (a.isFloat())
    return {builder, builder.createOrFold<arith::CmpFOp>(loc, floats, a, b)};
  return {builder, builder.createOrFold<arith::CmpIOp>(loc, integers, a, b)};
}

using CmpI = arith::CmpIPredicate;
using CmpF = arith::CmpFPredicate;

// clang-format off
Expr operator+(Expr a, Expr b) { return binary<arith::AddIOp, arith::AddFOp>(a, b); }
Expr operator-(Expr a, Expr b) { return binary<arith::SubIOp, arith::SubFOp>(a, b); }
Expr operator-(Expr a) { return a.isFloat() ? a.apply<arith::NegFOp>() : 0 - a; }
Expr operator*(Expr a, Expr b) { return binary<arith::MulIOp, arith::MulFOp>(a, b); }
Expr operator/(Expr a, Expr b) { return binary<arith::DivSIOp, arith::DivFOp>(a, b); }
Expr operator%(Expr a, Expr b) { return binary<arith::RemSIOp>(a, b); }
Expr operator&(Expr a, Expr b) { return binary<arith::AndIOp>(a, b); }
Expr operator|(Expr a, Expr b) { return binary<arith::OrIOp>(a, b); }
Expr operator^(Expr a, Expr b) { return binary<arith::XOrIOp>(a, b); }
Expr operator~(Expr a) { return a ^ -1; }
Expr operator<<(Expr a, Expr b) { return binary<arith::ShLIOp>(a, b); }
Expr operator>>(Expr a, Expr b) { return binary<arith::ShRSIOp>(a, b); }
Expr operator<(Expr a, Expr b) { return compare(a, b, CmpI::slt, CmpF::OLT); }
Expr operator<=(Expr a, Expr b) { return compare(a, b, CmpI::sle, CmpF::OLE); }
Expr operator>(Expr a, Expr b) { return compare(a, b, CmpI::sgt, CmpF::OGT); }
Expr operator>=(Expr a, Expr b) { return compare(a, b, CmpI::sge, CmpF::OGE); }
Expr operator==(Expr a, Expr b) { return compare(a, b, CmpI::eq, CmpF::OEQ); }
Expr operator!=(Expr a, Expr b) { return compare(a, b, CmpI::ne, CmpF::UNE); }
// clang-format on

Expr isBelow(Expr a, Expr b) { return compare(a, b, CmpI::ult, CmpF::OLT); }
Expr isNan(Expr a) { return compare(a, a, CmpI::ne, CmpF::UNO); }

Expr select(Expr condition, Expr a, Expr b) {
  unify(a, b);
  OpBuilder &builder = a.getBuilder();
  return {builder, builder.createOrFold<arith::SelectOp>(
                       builder.getUnknownLoc(), condition, condition.like(a),
                       condition.like(b))};
}

Expr min(Expr a, Expr b) {
  unify(a, b);
  return a.isFloat() ? select(a < b, a, b) : a.apply<arith::MinSIOp>(b);
}

Expr max(Expr a, Expr b) {
  unify(a, b);
  return a.isFloat() ? select(a > b, a, b) : a.apply<arith::MaxSIOp>(b);
}

Expr clamp(Expr a, Expr low, Expr high) { return min(high, max(low, a)); }

Expr fma(Expr a, Expr b, Expr c) {
  unify(a, b);
  return a.apply<math::FmaOp>(b, c);
}

Expr abs(Expr a) { return a.apply<math::AbsFOp>(); }

Expr copySign(Expr magnitude, Expr sign) {
  return binary<math::CopySignOp>(magnitude, sign);
}

static Expr reduceMask(Expr mask, vector::CombiningKind kind) {
  if (!mask.getLanes())
    return mask;
  OpBuilder &builder = mask.getBuilder();
  return {builder, vector::ReductionOp::create(builder, builder.getUnknownLoc(),
                                               kind, mask)};
}

Expr anyLane(Expr mask) { return reduceMask(mask, vector::CombiningKind::OR); }
Expr allLanes(Expr mask) {
  return reduceMask(mask, vector::CombiningKind::AND);
}

Expr getLane(Expr vector, unsigned lane) {
  if (!vector.getLanes())
    return vector;
  OpBuilder &builder = vector.getBuilder();
  return {builder,
          vector::ExtractOp::create(builder, builder.getUnknownLoc(), vector,
                                    static_cast<int64_t>(lane))};
}

Expr pickLanes(Expr first, Expr second, ArrayRef<int64_t> order) {
  OpBuilder &builder = first.getBuilder();
  return {builder, vector::ShuffleOp::create(builder, builder.getUnknownLoc(),
                                             first, second, order)};
}

Expr permuteLanes(Expr vector, ArrayRef<int64_t> order) {
  return pickLanes(vector, vector, order);
}

Expr getHalf(Expr vector, int64_t which) {
  int64_t count = vector.getLanes() / 2;
  return permuteLanes(
      vector, llvm::to_vector(llvm::seq(which * count, (which + 1) * count)));
}

Expr joinLanes(Expr first, Expr second) {
  return pickLanes(first, second,
                   llvm::to_vector(llvm::seq(int64_t(2) * first.getLanes())));
}

static Exprs wrap(OpBuilder &builder, ValueRange values) {
  Exprs wrapped;
  for (Value value : values)
    wrapped.emplace_back(builder, value);
  return wrapped;
}

static SmallVector<Value> unwrap(const Exprs &values) {
  return {values.begin(), values.end()};
}

void emitIf(Expr condition, function_ref<void()> then) {
  emitIf(
      condition,
      [&] {
        then();
        return Exprs();
      },
      [] { return Exprs(); });
}

Exprs emitIf(Expr condition, function_ref<Exprs()> then,
             function_ref<Exprs()> otherwise) {
  if (std::optional<int64_t> known = condition.getConstant())
    return *known ? then() : otherwise();
  OpBuilder &builder = condition.getBuilder();
  auto fill = [&](function_ref<Exprs()> body) {
    return [&builder, body](OpBuilder &, Location loc) {
      scf::YieldOp::create(builder, loc, unwrap(body()));
    };
  };
  return wrap(builder, scf::IfOp::create(builder, builder.getUnknownLoc(),
                                         condition, fill(then), fill(otherwise))
                           .getResults());
}

Exprs emitFor(Expr begin, Expr end, Expr step, const Exprs &initial,
              function_ref<Exprs(Expr, const Exprs &)> body) {
  unify(begin, end);
  std::optional<int64_t> first = begin.getConstant(), last = end.getConstant(),
                         stride = step.getConstant();
  if (first && last && *first >= *last)
    return initial;
  if (first && last && stride && *last - *first <= *stride)
    return body(begin, initial);
  OpBuilder &builder = begin.getBuilder();
  auto loop = scf::ForOp::create(
      builder, builder.getUnknownLoc(), begin, end, begin.like(step),
      unwrap(initial),
      [&](OpBuilder &, Location loc, Value index, ValueRange carried) {
        scf::YieldOp::create(
            builder, loc,
            unwrap(body({builder, index}, wrap(builder, carried))));
      });
  return wrap(builder, loop.getResults());
}

void emitFor(Expr begin, Expr end, Expr step, function_ref<void(Expr)> body) {
  emitFor(begin, end, step, {}, [&](Expr index, const Exprs &) {
    body(index);
    return Exprs();
  });
}

Exprs emitWhile(const Exprs &initial,
                function_ref<Expr(const Exprs &)> condition,
                function_ref<Exprs(const Exprs &)> body) {
  OpBuilder &builder = initial.front().getBuilder();
  SmallVector<Value> values = unwrap(initial);
  auto loop = scf::WhileOp::create(
      builder, builder.getUnknownLoc(), ValueRange(values).getTypes(), values,
      [&](OpBuilder &, Location loc, ValueRange carried) {
        scf::ConditionOp::create(builder, loc,
                                 condition(wrap(builder, carried)), carried);
      },
      [&](OpBuilder &, Location loc, ValueRange carried) {
        scf::YieldOp::create(builder, loc,
                             unwrap(body(wrap(builder, carried))));
      });
  return wrap(builder, loop.getResults());
}

Expr advance(Expr pointer, Type element, Expr offset) {
  OpBuilder &builder = pointer.getBuilder();
  if (offset.isLiteral())
    offset = constant(builder, builder.getI64Type(), offset);
  return {builder, LLVM::GEPOp::create(builder, builder.getUnknownLoc(),
                                       offset.withElement(pointer.getType()),
                                       element, pointer, Value(offset))};
}

Expr getTable(OpBuilder &builder, StringRef name, ArrayRef<double> values,
              unsigned addressSpace) {
  // Ops whose regions are being built have no parent yet, so the table is only
  // named here, and defined later.
  auto address = LLVM::AddressOfOp::create(
      builder, builder.getUnknownLoc(),
      LLVM::LLVMPointerType::get(builder.getContext(), addressSpace),
      (name + "_" + Twine(addressSpace)).str());
  address->setAttr(
      kTableAttr,
      DenseElementsAttr::get(
          RankedTensorType::get(values.size(), builder.getF64Type()), values));
  return {builder, address};
}

void defineTables(ModuleOp module) {
  auto builder = OpBuilder::atBlockBegin(module.getBody());
  module.walk([&](LLVM::AddressOfOp address) {
    auto values =
        cast_or_null<DenseElementsAttr>(address->removeAttr(kTableAttr));
    if (!values || module.lookupSymbol(address.getGlobalName()))
      return;
    LLVM::GlobalOp::create(
        builder, address.getLoc(),
        LLVM::LLVMArrayType::get(builder.getF64Type(), values.size()),
        /*isConstant=*/true, LLVM::Linkage::Internal, address.getGlobalName(),
        values, sizeof(double), address.getType().getAddressSpace());
  });
}

} // namespace shiplap::emit
