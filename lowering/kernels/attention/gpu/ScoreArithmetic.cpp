#include "lowering/kernels/attention/gpu/ScoreArithmetic.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"

#include <cmath>
#include <numbers>

using namespace mlir;
using namespace shiplap;
using namespace shiplap::emit;

/// With no larger terms, a distance is an integer that f32 holds exactly.
static constexpr int64_t kMostSteps = 4, kMostConstant = 1 << 20;
/// Up to this cap, an error of 2^-22 in a tanh is lost in a 16-bit probability.
static constexpr float kMostCap = 256;
/// The score is followed by the batch, the head, the query and the key.
static constexpr unsigned kToQuery = 3, kToKey = 4;

namespace {
/// queries * q + keys * k + rest.
struct Distance {
  int64_t queries = 0, keys = 0;
  Size rest;
};

/// What is known of a region's values before any is emitted.
class Analysis {
public:
  Analysis(Block &block, unsigned score);

  /// The distance of which `value` is the f32, or the f32 of the magnitude.
  const Distance *getConverted(Value value, bool &isMagnitude) const;
  /// If the result is the score plus or minus slope x distance: those two.
  std::optional<std::pair<Value, Value>> matchRamp() const;

private:
  std::optional<Distance> measure(Operation &op) const;
  bool isDistance(Value value) const;

  Block &block;
  Value score;
  DenseMap<Value, Distance> distances;
  /// They differ between the pairs of one head.
  DenseSet<Value> varying;
};
} // namespace

Analysis::Analysis(Block &block, unsigned score)
    : block(block), score(block.getArgument(score)) {
  Value query = block.getArgument(score + kToQuery);
  Value key = block.getArgument(score + kToKey);
  distances[query].queries = distances[key].keys = 1;
  varying.insert_range(block.getArguments().take_front(score + 1));
  varying.insert_range(ArrayRef{query, key});
  for (Operation &op : block.without_terminator()) {
    if (llvm::any_of(op.getOperands(),
                     [&](Value value) { return varying.contains(value); }))
      varying.insert_range(op.getResults());
    if (std::optional<Distance> distance = measure(op);
        distance && std::abs(distance->queries) <= kMostSteps &&
        std::abs(distance->keys) <= kMostSteps &&
        llvm::all_of(distance->rest.getTerms(), [](const Size::Term &term) {
          int64_t most = term.factors.empty() ? kMostConstant : kMostSteps;
          return term.factors.size() <= 1 && term.coefficient >= -most &&
                 term.coefficient <= most;
        }))
      distances[op.getResult(0)] = *distance;
  }
}

std::optional<Distance> Analysis::measure(Operation &op) const {
  Type type = op.getNumResults() == 1 ? op.getResult(0).getType() : Type();
  if (!type || !(type.isIndex() || type.isInteger(32) || type.isInteger(64)))
    return std::nullopt;
  if (APInt known; matchPattern(&op, m_ConstantInt(&known)))
    return Distance{0, 0, known.getSExtValue()};
  if (auto size = dyn_cast<lap::SizeOp>(op))
    return Distance{0, 0, size.getValue().getValue()};
  if (!op.getNumOperands() || !llvm::all_of(op.getOperands(), [&](Value value) {
        return distances.contains(value);
      }))
    return std::nullopt;
  Distance lhs = distances.at(op.getOperands().front());
  Distance rhs = distances.at(op.getOperands().back());
  if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op))
    return lhs;
  if (int64_t sign = isa<arith::SubIOp>(op) ? -1 : 1;
      isa<arith::AddIOp, arith::SubIOp>(op))
    return Distance{lhs.queries + sign * rhs.queries,
                    lhs.keys + sign * rhs.keys, lhs.rest + rhs.rest * sign};
  if (rhs.queries || rhs.keys)
    std::swap(lhs, rhs);
  std::optional<int64_t> factor = rhs.rest.getConstant();
  if (!isa<arith::MulIOp>(op) || rhs.queries || rhs.keys || !factor)
    return std::nullopt;
  return Distance{lhs.queries * *factor, lhs.keys * *factor,
                  lhs.rest * *factor};
}

const Distance *Analysis::getConverted(Value value, bool &isMagnitude) const {
  auto conversion = value.getDefiningOp<arith::SIToFPOp>();
  if (!conversion || !value.getType().isF32())
    return nullptr;
  auto magnitude = conversion.getIn().getDefiningOp<math::AbsIOp>();
  isMagnitude = magnitude != nullptr;
  auto found =
      distances.find(magnitude ? magnitude.getOperand() : conversion.getIn());
  return found == distances.end() ? nullptr : &found->second;
}

bool Analysis::isDistance(Value value) const {
  while (isa_and_present<math::AbsFOp, arith::NegFOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  bool isMagnitude = false;
  return getConverted(value, isMagnitude);
}

std::optional<std::pair<Value, Value>> Analysis::matchRamp() const {
  Operation *sum = block.getTerminator()->getOperand(0).getDefiningOp();
  if (!isa_and_present<arith::AddFOp, arith::SubFOp>(sum))
    return std::nullopt;
  unsigned side = isa<arith::AddFOp>(sum) && sum->getOperand(1) == score;
  auto ramp = sum->getOperand(1 - side).getDefiningOp<arith::MulFOp>();
  if (sum->getOperand(side) != score || !ramp)
    return std::nullopt;
  Value slope = ramp.getLhs(), distance = ramp.getRhs();
  if (varying.contains(slope))
    std::swap(slope, distance);
  if (varying.contains(slope) || !isDistance(distance))
    return std::nullopt;
  return std::pair(slope, distance);
}

static float getScale(lap::AttentionOpInterface op) {
  return static_cast<float>(op.getScaleAttr().getValueAsDouble());
}

/// Dividing a slope by a power of two rounds nothing.
double gpu::getScoreUnit(lap::AttentionOpInterface op) {
  float scale = getScale(op);
  int exponent = 0;
  bool defers = op.getScore().empty()
                    ? scale > 0
                    : std::frexp(scale, &exponent) == 0.5F &&
                          std::abs(exponent) <= 8 &&
                          Analysis(op.getScore().front(), 0).matchRamp();
  return defers ? scale : 1;
}

/// Whether the score is a small constant times a tanh, and has no other tanh.
static bool isSoftCap(lap::AttentionOpInterface op) {
  Block &block = op.getScore().front();
  auto product =
      block.getTerminator()->getOperand(0).getDefiningOp<arith::MulFOp>();
  APFloat cap(0.0F);
  return product && lap::getElementBytes(op.getQuery().getType()) == 2 &&
         llvm::hasSingleElement(block.getOps<math::TanhOp>()) &&
         llvm::any_of(product->getOperands(),
                      [](Value factor) {
                        return factor.getDefiningOp<math::TanhOp>();
                      }) &&
         llvm::any_of(product->getOperands(), [&](Value factor) {
           return matchPattern(factor, m_ConstantFloat(&cap)) &&
                  std::abs(cap.convertToFloat()) <= kMostCap;
         });
}

/// One instruction of the special function unit.
static Expr approximate(StringRef function, Expr x) {
  OpBuilder &builder = x.getBuilder();
  return {builder, LLVM::CallIntrinsicOp::create(
                       builder, builder.getUnknownLoc(), x.getType(),
                       builder.getStringAttr("llvm.nvvm." + function), Value(x))
                       .getResult(0)};
}

namespace {
class PairEmitter {
public:
  PairEmitter(RegionFunction &function, Block &block, unsigned score,
              const gpu::PairValues &pair)
      : analysis(block, score), function(function), pair(pair),
        attention(cast<lap::AttentionOpInterface>(block.getParentOp())) {
    factors[block.getArgument(score)] = getScale(attention);
  }

  /// Gives an op's result if there is a cheaper way to it.
  Expr rewrite(Operation &op);
  Expr get(Value value) const {
    return {function.builder, function.emitter.lookup(value).value};
  }

  const Analysis analysis;

private:
  Expr convert(const Distance &distance) const;
  Expr foldFactor(Operation &op);
  Expr emitCappedTanh(Value x) const;

  RegionFunction &function;
  const gpu::PairValues &pair;
  lap::AttentionOpInterface attention;
  /// The values that are the product times a constant.
  DenseMap<Value, float> factors;
};
} // namespace

Expr PairEmitter::convert(const Distance &distance) const {
  Type f32 = function.builder.getF32Type();
  Expr rest(function.builder, function.emitter.emitSize(distance.rest));
  auto along = [&](Expr query, Expr key) {
    return (query * distance.queries + key * distance.keys);
  };
  Expr first = along(pair.firstQuery, pair.firstKey);
  return (first + rest.to(first.getType())).to(f32) +
         along(pair.queryOffset, pair.keyOffset).to(f32);
}

Expr PairEmitter::foldFactor(Operation &op) {
  unsigned side = !factors.contains(op.getOperand(0));
  auto scaled = factors.find(op.getOperand(side));
  if (scaled == factors.end() || (side && isa<arith::DivFOp>(op)))
    return {};
  float factor = scaled->second;
  Expr other = get(op.getOperand(1 - side));
  if (isa<arith::AddFOp>(op))
    return fma(pair.product, factor, other);
  if (isa<arith::SubFOp>(op))
    return side ? fma(pair.product, -factor, other)
                : fma(pair.product, factor, -other);
  APFloat constant(0.0F);
  if (!matchPattern(Value(other), m_ConstantFloat(&constant)))
    return {};
  factor = isa<arith::MulFOp>(op) ? factor * constant.convertToFloat()
                                  : factor / constant.convertToFloat();
  if (!std::isnormal(factor))
    return {};
  factors[op.getResult(0)] = factor;
  return pair.product * factor;
}

Expr PairEmitter::emitCappedTanh(Value x) const {
  constexpr double kToPower = 2 * std::numbers::log2e;
  auto scaled = factors.find(x);
  Expr power = scaled == factors.end()
                   ? get(x) * kToPower
                   : pair.product * (scaled->second * kToPower);
  Expr sum = approximate("ex2.approx.ftz", power) + 1;
  return fma(approximate("rcp.approx.ftz.f", sum), -2, 1);
}

Expr PairEmitter::rewrite(Operation &op) {
  if (isa<math::TanhOp>(op) && op.getResult(0).getType().isF32() &&
      isSoftCap(attention))
    return emitCappedTanh(op.getOperand(0));
  if (isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp>(op))
    return foldFactor(op);
  bool isMagnitude = false;
  const Distance *distance =
      op.getNumResults() == 1
          ? analysis.getConverted(op.getResult(0), isMagnitude)
          : nullptr;
  if (!distance || (!distance->queries && !distance->keys))
    return {};
  return isMagnitude ? abs(convert(*distance)) : convert(*distance);
}

FailureOr<Value> gpu::emitScoreRegion(RegionFunction &function, Region &region,
                                      unsigned score, const PairValues &pair,
                                      ScalarEmitter::Hook hook) {
  Block &block = region.front();
  PairEmitter emitter(function, block, score, pair);
  for (Operation &op : block.without_terminator()) {
    // The plain form reports what is wrong with the op. LLVM drops it if
    // unused.
    if (failed(function.emitter.emitOp(&op, hook)))
      return failure();
    if (Expr cheaper = emitter.rewrite(op); !cheaper.isLiteral())
      function.emitter.bind(op.getResult(0), LaneValue(cheaper));
  }
  Value result = block.getTerminator()->getOperand(0);
  if (!function.emitter.lookup(result))
    return block.getTerminator()->emitOpError(
        "yields a value that a kernel cannot reach");
  auto op = cast<lap::AttentionOpInterface>(region.getParentOp());
  double unit = getScoreUnit(op);
  if (&region != &op.getScore() || unit == 1)
    return Value(emitter.get(result));
  auto [slope, distance] = *emitter.analysis.matchRamp();
  double sign = result.getDefiningOp<arith::SubFOp>() ? -1 : 1;
  return Value(fma(emitter.get(slope) * (sign / unit), emitter.get(distance),
                   pair.product));
}
