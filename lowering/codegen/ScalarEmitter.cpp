// The emitter's arithmetic. ScalarMemory.cpp has its reads and writes.
#include "lowering/codegen/ScalarEmitter.h"

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Interfaces/InferIntRangeInterface.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::emit;

static bool isHalf(Type type) { return type.isF16() || type.isBF16(); }

static bool isSupported(Type type) {
  return isHalf(type) || type.isF32() || type.isF64() || type.isIndex() ||
         (type.isSignlessInteger() &&
          llvm::is_contained({1U, 8U, 16U, 32U, 64U},
                             type.getIntOrFloatBitWidth()));
}

Type shiplap::getRegisterType(Type type) {
  if (type.isIndex())
    return IntegerType::get(type.getContext(), 64);
  return isHalf(type) ? Float32Type::get(type.getContext()) : type;
}

/// The lowest 32-bit integer is left out, so that negating is safe.
static bool fitsIn32Bits(const LaneValue &value) {
  return value.min > INT32_MIN && value.max <= INT32_MAX;
}

static std::optional<int64_t> getKnownValue(const LaneValue &value) {
  return value.min == value.max ? std::optional(value.min) : std::nullopt;
}

ScalarEmitter::ScalarEmitter(OpBuilder &builder, const Target &target,
                             unsigned lanes, Environment environment)
    : builder(builder), target(target), lanes(lanes),
      environment(std::move(environment)) {}

void ScalarEmitter::bind(Value source, LaneValue value) {
  if (lanes == 1)
    value.step = 0;
  if (Expr bits = wrap(value.value); !bits.isFloat()) {
    value.min = std::max(value.min, llvm::minIntN(bits.getWidth()));
    value.max = std::min(value.max, llvm::maxIntN(bits.getWidth()));
  }
  values[source] = value;
}

void ScalarEmitter::bind(Value source, TensorMemory tensor) {
  tensors[source] = std::move(tensor);
}

LaneValue ScalarEmitter::lookup(Value source) {
  Attribute attr;
  // A constant is made again at each use, where it surely dominates.
  if (matchPattern(source, m_Constant(&attr)) &&
      isa<IntegerAttr, FloatAttr>(attr))
    return emitConstant(attr);
  return values.lookup(source);
}

const TensorMemory &ScalarEmitter::lookupTensor(Value source) const {
  return tensors.at(source);
}

LaneValue ScalarEmitter::emitConstant(Attribute attr) {
  Type type = getRegisterType(cast<TypedAttr>(attr).getType());
  if (auto real = dyn_cast<FloatAttr>(attr))
    return {constant(builder, type, real.getValueAsDouble())};
  int64_t integer = cast<IntegerAttr>(attr).getValue().getSExtValue();
  return LaneValue(constant(builder, type, integer)).within(integer, integer);
}

Expr ScalarEmitter::spreadAs(LaneValue value, Type element) {
  Expr first = wrap(value.value).to(element);
  if (lanes == 1)
    return first;
  return value.step ? first + iota(builder, element, lanes, value.step)
                    : first.repeat(lanes);
}

Value ScalarEmitter::spread(LaneValue value) {
  Type element = wrap(value.value).getElementType();
  if (value.step && element.isInteger(64) && fitsIn32Bits(value))
    return spreadAs(value, builder.getI32Type()).to(element);
  return spreadAs(value, element);
}

Exprs ScalarEmitter::align(Operands operands, Type narrow) {
  bool uniform = llvm::all_of(operands, std::mem_fn(&LaneValue::isUniform));
  Exprs aligned;
  for (const LaneValue &operand : operands) {
    Expr value = wrap(operand.value);
    if (narrow && value.getElementType().isInteger(64))
      value = uniform ? value.to(narrow) : spreadAs(operand, narrow);
    else if (!uniform)
      value = wrap(spread(operand));
    aligned.push_back(value);
  }
  return aligned;
}

Value ScalarEmitter::emitSize(const Size &size) {
  auto emitAtom = [&](const Size::Atom &atom) {
    if (atom.kind == Size::Kind::Symbol)
      return wrap(environment.getSymbol(atom.symbol));
    Expr lhs = wrap(emitSize(atom.lhs)), rhs = wrap(emitSize(atom.rhs));
    if (atom.kind == Size::Kind::Min)
      return min(lhs, rhs);
    if (atom.kind == Size::Kind::Max)
      return max(lhs, rhs);
    Expr zero = rhs == 0;
    Expr divisor = select(zero, 1, rhs);
    Expr quotient, rest;
    if (atom.lhs.isNonNegative() && atom.rhs.isNonNegative()) {
      quotient = lhs.apply<arith::DivUIOp>(divisor);
    } else {
      quotient = lhs / divisor;
      rest = lhs - quotient * divisor;
      quotient =
          select((rest != 0) & ((rest ^ divisor) < 0), quotient - 1, quotient);
    }
    return select(zero, 0,
                  atom.kind == Size::Kind::Mod ? lhs - quotient * divisor
                                               : quotient);
  };
  Expr sum = int64(builder, 0);
  for (const Size::Term &term : size.getTerms()) {
    Expr part = int64(builder, term.coefficient);
    for (const auto &atom : term.factors)
      part = emitAtom(*atom) * part;
    sum = part + sum;
  }
  return sum;
}

LaneValue ScalarEmitter::intersect(LaneValue lhs, LaneValue rhs) {
  if (!lhs || !rhs)
    return lhs ? lhs : rhs;
  return {wrap(lhs.value) & wrap(rhs.value)};
}

Value ScalarEmitter::any(LaneValue mask) {
  return mask ? anyLane(wrap(mask.value))
              : constant(builder, builder.getI1Type(), 1);
}

void ScalarEmitter::reportFault(Expr faulty, abi::Fault fault,
                                function_ref<Expr()> describe) {
  // The mask is looked at only once something is wrong, so a check that does
  // not change in a loop costs one well-predicted branch.
  emitIf(anyLane(faulty), [&] {
    LaneValue counted = intersect({faulty}, active);
    emitIf(wrap(any(counted)), [&] {
      Expr word =
          constant(builder, builder.getI32Type(), static_cast<int32_t>(fault));
      // A GPU's kernel would pay for it in registers.
      if (describe && !target.isGpu()) {
        Expr rest = select(wrap(counted.value), describe(), 0);
        if (rest.getLanes())
          rest = wrap(vector::ReductionOp::create(
              builder, builder.getUnknownLoc(), vector::CombiningKind::MAXUI,
              Value(rest)));
        word = word | rest;
      }
      LLVM::StoreOp::create(builder, builder.getUnknownLoc(), word,
                            environment.getFaultWord());
    });
  });
}

FailureOr<SmallVector<LaneValue>> ScalarEmitter::emitBlock(Block &block,
                                                           Hook hook) {
  for (Operation &op : block.without_terminator())
    if (failed(emitOp(&op, hook)))
      return failure();
  SmallVector<LaneValue> results;
  for (Value yielded : block.getTerminator()->getOperands())
    if (!results.emplace_back(lookup(yielded)))
      return block.getTerminator()->emitOpError(
          "yields a value that a kernel cannot reach");
  return results;
}

LogicalResult ScalarEmitter::emitOp(Operation *op, Hook hook) {
  bool isArithmetic =
      isa_and_nonnull<arith::ArithDialect, math::MathDialect>(op->getDialect());
  if (!isArithmetic && !isa<lap::SizeOp, tensor::ExtractOp>(op))
    return hook ? hook(op) : op->emitOpError("cannot run inside a kernel");
  for (Type type : op->getResultTypes())
    if (!isSupported(type))
      return op->emitOpError("cannot run inside a kernel on type ") << type;
  if (isa<arith::ConstantOp>(op))
    return success();

  Value result = op->getResult(0);
  if (auto size = dyn_cast<lap::SizeOp>(op)) {
    Size value = size.getValue().getValue();
    std::optional<int64_t> known = value.getConstant();
    bind(result,
         LaneValue(emitSize(value))
             .within(known.value_or(value.isNonNegative() ? 0 : INT64_MIN),
                     known.value_or(INT64_MAX)));
    return success();
  }

  SmallVector<LaneValue> operands;
  for (Value operand : op->getOperands())
    if (!tensors.contains(operand) && (!isSupported(operand.getType()) ||
                                       !operands.emplace_back(lookup(operand))))
      return op->emitOpError("reads a value of type ")
             << operand.getType() << " that a kernel cannot reach";

  auto isInteger = [](Type type) { return type.isIntOrIndex(); };
  if (isa<tensor::ExtractOp>(op))
    bind(result, emitExtract(op));
  else if (op->getNumResults() == 1 && isInteger(result.getType()) &&
           llvm::all_of(op->getOperandTypes(), isInteger))
    bind(result, emitInteger(op, operands));
  else if (isa<CastOpInterface>(op))
    bind(result, LaneValue(emitConversion(op, operands[0])));
  else
    emitSameOp(op, operands);
  return success();
}

/// The op again, on registers.
void ScalarEmitter::emitSameOp(Operation *op, Operands operands) {
  Exprs aligned = align(operands);
  OperationState state(builder.getUnknownLoc(), op->getName());
  state.operands.assign(aligned.begin(), aligned.end());
  for (Type type : op->getResultTypes())
    state.addTypes(aligned.back().withElement(getRegisterType(type)));
  state.propertiesAttr = op->getPropertiesAsAttribute();
  bool exact = isa<arith::SelectOp, arith::NegFOp, arith::MaximumFOp,
                   arith::MinimumFOp, math::AbsFOp, math::CopySignOp>(op);
  for (auto [source, value] :
       llvm::zip(op->getResults(), builder.create(state)->getResults()))
    bind(source, exact ? value : round(value, source.getType()));
}

static LaneValue inferBounds(Operation *op, ArrayRef<LaneValue> operands) {
  LaneValue bounds;
  auto inference = dyn_cast<InferIntRangeInterface>(op);
  if (!inference)
    return bounds;
  SmallVector<IntegerValueRange> ranges;
  for (auto [operand, type] : llvm::zip(operands, op->getOperandTypes())) {
    unsigned width = ConstantIntRanges::getStorageBitwidth(type);
    ranges.emplace_back(ConstantIntRanges::fromSigned(
        APInt(width, operand.min, true), APInt(width, operand.max, true)));
  }
  inference.inferResultRangesFromOptional(
      ranges, [&](Value, const IntegerValueRange &range) {
        if (!range.isUninitialized())
          bounds = bounds.within(range.getValue().smin().getSExtValue(),
                                 range.getValue().smax().getSExtValue());
      });
  return bounds;
}

static bool isDivision(Operation *op) {
  return isa<arith::DivSIOp, arith::DivUIOp, arith::RemSIOp, arith::RemUIOp,
             arith::FloorDivSIOp, arith::CeilDivSIOp, arith::CeilDivUIOp>(op);
}

/// Null unless the result is an operand, or steps evenly across the lanes.
LaneValue ScalarEmitter::emitLinear(Operation *op, Operands operands) {
  if (isa<arith::SelectOp>(op)) {
    std::optional<int64_t> known = getKnownValue(operands[0]);
    return known ? operands[*known ? 1 : 2] : LaneValue();
  }
  const LaneValue &lhs = operands.front(), &rhs = operands.back();
  if (isa<arith::MaxSIOp, arith::MinSIOp>(op) &&
      (lhs.max <= rhs.min || rhs.max <= lhs.min))
    return (lhs.max <= rhs.min) == isa<arith::MinSIOp>(op) ? lhs : rhs;
  if (lhs.isVarying() || rhs.isVarying() || (!lhs.step && !rhs.step))
    return {};

  Expr a = wrap(lhs.value), b = wrap(rhs.value);
  Type type = getRegisterType(op->getResult(0).getType());
  // Steps wrap around as the values do.
  auto stepping = [&](Expr first, uint64_t step) {
    return LaneValue(first, llvm::SignExtend64(step, first.getWidth()));
  };
  uint64_t left = lhs.step, right = rhs.step;
  if (isa<arith::AddIOp>(op))
    return stepping(a + b, left + right);
  if (isa<arith::SubIOp>(op))
    return stepping(a - b, left - right);
  if (isa<arith::MulIOp>(op) && (getKnownValue(lhs) || getKnownValue(rhs)))
    return stepping(a * b, left * rhs.min + right * lhs.min);
  if (isa<arith::IndexCastOp, arith::TruncIOp, arith::ExtSIOp>(op) &&
      type.getIntOrFloatBitWidth() > 1 &&
      (type.getIntOrFloatBitWidth() <= a.getWidth() ||
       lhs.max - lhs.min + std::abs(lhs.step) < int64_t(1) << a.getWidth()))
    return stepping(a.to(type), left);
  return {};
}

LaneValue ScalarEmitter::emitInteger(Operation *op, Operands operands) {
  Type type = getRegisterType(op->getResult(0).getType());
  LaneValue bounds = inferBounds(op, operands);
  auto bounded = [&](LaneValue value) {
    return value.within(bounds.min, bounds.max);
  };
  if (getKnownValue(bounds) && !isDivision(op))
    return bounded({constant(builder, type, bounds.min)});
  if (LaneValue linear = emitLinear(op, operands))
    return bounded(linear);
  if (isa<arith::CmpIOp>(op))
    return {emitComparison(op, operands[0], operands[1])};
  if (isa<CastOpInterface>(op))
    return bounded({emitConversion(op, operands[0])});

  // These ops commute with sign extension as long as they do not overflow.
  bool narrows =
      type.isInteger(64) && fitsIn32Bits(bounds) &&
      llvm::all_of(operands, fitsIn32Bits) &&
      isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::DivSIOp,
          arith::RemSIOp, arith::FloorDivSIOp, arith::CeilDivSIOp,
          arith::MinSIOp, arith::MaxSIOp, arith::AndIOp, arith::OrIOp,
          arith::XOrIOp, arith::SelectOp, math::AbsIOp>(op);
  Exprs aligned = align(operands, narrows ? builder.getI32Type() : Type());
  auto rebuild = [&] {
    return wrap(builder
                    .create(builder.getUnknownLoc(),
                            op->getName().getIdentifier(),
                            SmallVector<Value>(aligned.begin(), aligned.end()),
                            aligned.back().getType())
                    ->getResult(0));
  };

  Expr result;
  int64_t width = aligned.back().getWidth();
  if (isDivision(op)) {
    result = emitDivision(op, aligned[0], aligned[1]);
  } else if (isa<arith::ShLIOp, arith::ShRUIOp, arith::ShRSIOp>(op) &&
             (operands[1].min < 0 || operands[1].max >= width)) {
    // As in PyTorch, a shift by too much moves every bit out.
    Expr fits = isBelow(aligned[1], width);
    aligned[1] = select(fits, aligned[1], width - 1);
    result = isa<arith::ShRSIOp>(op) ? rebuild() : select(fits, rebuild(), 0);
    return {result};
  } else if (isa<math::AbsIOp>(op)) {
    result = max(aligned[0], -aligned[0]);
  } else {
    result = rebuild();
  }
  return bounded({result.to(type)});
}

Expr ScalarEmitter::emitComparison(Operation *op, LaneValue lhs,
                                   LaneValue rhs) {
  arith::CmpIPredicate predicate = cast<arith::CmpIOp>(op).getPredicate();
  // A wide scalar compares with narrow lanes as its nearest narrow value does.
  auto narrow = [&](LaneValue &wide, const LaneValue &other) {
    if (wide.isUniform() && !fitsIn32Bits(wide) && !other.isUniform() &&
        wide.value.getType().isInteger(64) && other.min > -INT32_MAX &&
        other.max < INT32_MAX && predicate <= arith::CmpIPredicate::sge)
      wide = LaneValue(clamp(wrap(wide.value), -INT32_MAX, INT32_MAX))
                 .within(-INT32_MAX, INT32_MAX);
  };
  narrow(lhs, rhs);
  narrow(rhs, lhs);
  Exprs aligned = align({lhs, rhs}, fitsIn32Bits(lhs) && fitsIn32Bits(rhs)
                                        ? builder.getI32Type()
                                        : Type());
  return wrap(arith::CmpIOp::create(builder, builder.getUnknownLoc(), predicate,
                                    aligned[0], aligned[1]));
}

Expr ScalarEmitter::emitDivision(Operation *op, Expr lhs, Expr rhs) {
  Expr zero = rhs == 0;
  reportFault(zero, abi::Fault::DivisionByZero);
  rhs = select(zero, 1, rhs);
  if (isa<arith::DivUIOp>(op))
    return lhs.apply<arith::DivUIOp>(rhs);
  Expr unsignedRest = lhs.apply<arith::RemUIOp>(rhs);
  if (isa<arith::RemUIOp>(op))
    return unsignedRest;
  if (isa<arith::CeilDivUIOp>(op))
    return lhs.apply<arith::DivUIOp>(rhs) +
           (unsignedRest != 0).to(lhs.getElementType());

  // The lowest integer over -1 would trap; it wraps around instead.
  Expr negates = rhs == -1;
  Expr divisor = select(negates, 1, rhs);
  Expr quotient;
  if (!target.isGpu() && lhs.getLanes() && lhs.getWidth() <= 32 &&
      !divisor.getConstant()) {
    // x86 divides no integer vectors, and this is exact.
    Type f64 = builder.getF64Type();
    quotient = (lhs.to(f64) / divisor.to(f64)).to(lhs.getElementType());
  } else {
    quotient = lhs / divisor;
  }
  quotient = select(negates, -lhs, quotient);
  Expr rest = lhs - quotient * rhs;
  if (isa<arith::RemSIOp>(op))
    return rest;
  if (isa<arith::FloorDivSIOp>(op))
    return select((rest != 0) & ((rest ^ rhs) < 0), quotient - 1, quotient);
  if (isa<arith::CeilDivSIOp>(op))
    return select((rest != 0) & ((rest ^ rhs) >= 0), quotient + 1, quotient);
  return quotient;
}

Expr ScalarEmitter::emitConversion(Operation *op, LaneValue operand) {
  Type from = op->getOperand(0).getType(), to = op->getResult(0).getType();
  Type held = getRegisterType(to), i32 = builder.getI32Type();
  bool narrows = isa<arith::SIToFPOp>(op) && fitsIn32Bits(operand);
  Expr value = align(operand, narrows ? i32 : Type())[0];
  unsigned width = held.getIntOrFloatBitWidth();

  if (isa<arith::BitcastOp>(op)) {
    if (isHalf(from))
      value = pack(value, from);
    return isHalf(to) ? unpack(value, to) : value.as(held);
  }
  if (isa<arith::ExtFOp, arith::TruncFOp>(op))
    return isHalf(to) ? wrap(round(value, to)) : value.to(held);
  if (isa<arith::SIToFPOp, arith::UIToFPOp>(op)) {
    // Going through f32 would round a large integer twice.
    if (isHalf(to) && (operand.min < -(1 << 24) || operand.max > 1 << 24))
      held = builder.getF64Type();
    return wrap(round(isa<arith::SIToFPOp>(op)
                          ? value.convert<arith::SIToFPOp>(held)
                          : value.convert<arith::UIToFPOp>(held),
                      to));
  }
  if (isa<arith::FPToSIOp, arith::FPToUIOp>(op)) {
    // Small integers wrap around, as in PyTorch. Any other value out of range
    // is arbitrary, but must not be poison, since it may become an index.
    Expr integer = width < 32 ? value.to(i32)
                   : isa<arith::FPToSIOp>(op)
                       ? value.to(held)
                       : value.convert<arith::FPToUIOp>(held);
    return wrap(LLVM::FreezeOp::create(builder, builder.getUnknownLoc(),
                                       Value(integer)))
        .to(held);
  }
  if (width <= value.getWidth())
    return value.to(held);
  return isa<arith::ExtUIOp, arith::IndexCastUIOp>(op)
             ? value.convert<arith::ExtUIOp>(held)
             : value.convert<arith::ExtSIOp>(held);
}

/// Rounds an f64 towards zero and sets the last bit if that lost anything, so
/// that a second rounding gives what a single one would.
static Expr roundToOddF32(Expr wide) {
  Type f32 = wide.getBuilder().getF32Type();
  Type i32 = wide.getBuilder().getI32Type();
  Expr nearest = wide.to(f32);
  Expr back = nearest.to(wide.getElementType());
  Expr bits = nearest.toBits() - (abs(back) > abs(wide)).to(i32);
  return (bits | (back != wide).to(i32)).as(f32);
}

Value ScalarEmitter::round(Value value, Type type) {
  if (!isHalf(type))
    return value;
  Type f32 = builder.getF32Type();
  Expr real = wrap(value);
  if (real.getWidth() == 64)
    real = roundToOddF32(real);
  if (type.isF16() || target.isGpu())
    return real.to(type).to(f32);
  // To nearest, ties to even, without AVX-512's instruction.
  Expr bits = real.toBits();
  Expr rounded = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
  return select(isNan(real), 0x7fc00000, rounded).as(f32);
}
