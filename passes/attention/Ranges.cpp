#include "passes/attention/Ranges.h"

#include "passes/attention/Regions.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Interfaces/InferIntRangeInterface.h"

using namespace mlir;
using namespace shiplap;

/// The limit that `lap.attention` sets on B, H, Q and K.
static constexpr int64_t kMaxExtent = int64_t{1} << 30;

namespace {

/// Both ends are included.
struct Span {
  int64_t first, last;
};

/// The range of each integer in one straight-line block.
class Ranges {
public:
  /// `indices` bounds the block's index arguments, in order.
  Ranges(Block &block, ArrayRef<Span> indices,
         function_ref<std::optional<Span>(const Size &)> boundSize) {
    for (BlockArgument argument : block.getArguments())
      if (argument.getType().isIndex())
        set(argument, indices.consume_front());
    for (Operation &op : block) {
      if (auto size = dyn_cast<lap::SizeOp>(op)) {
        if (std::optional<Span> span = boundSize(size.getValue().getValue()))
          set(size, *span);
      } else if (llvm::all_of(op.getOperandTypes(), isInteger) &&
                 llvm::all_of(op.getResultTypes(), isInteger)) {
        infer(op);
      }
    }
  }

  static bool isInteger(Type type) { return type.isIntOrIndex(); }

  ConstantIntRanges get(Value value) const {
    auto found = known.find(value);
    if (found != known.end())
      return found->second;
    return ConstantIntRanges::maxRange(
        ConstantIntRanges::getStorageBitwidth(value.getType()));
  }

  bool fits(Value value, int64_t least, int64_t most) const {
    ConstantIntRanges range = get(value);
    return range.smin().sge(least) && range.smax().sle(most);
  }

private:
  void set(Value value, Span span) {
    known.try_emplace(
        value, ConstantIntRanges::fromSigned(APInt(64, span.first, true),
                                             APInt(64, span.last, true)));
  }

  void infer(Operation &op) {
    if (isa<math::AbsIOp>(op)) {
      ConstantIntRanges operand = get(op.getOperand(0));
      const APInt &low = operand.smin(), &high = operand.smax();
      if (low.isMinSignedValue())
        return;
      using llvm::APIntOps::smax;
      APInt nearest = smax(smax(low, -high), APInt::getZero(low.getBitWidth()));
      known.try_emplace(op.getResult(0), ConstantIntRanges::fromSigned(
                                             nearest, smax(-low, high)));
      return;
    }
    auto inference = dyn_cast<InferIntRangeInterface>(op);
    if (!inference || mayFault(op))
      return;
    SmallVector<IntegerValueRange> operands;
    for (Value operand : op.getOperands())
      operands.emplace_back(get(operand));
    inference.inferResultRangesFromOptional(
        operands, [&](Value result, const IntegerValueRange &range) {
          if (!range.isUninitialized())
            known.try_emplace(result, range.getValue());
        });
  }

  /// Upstream takes a zero divisor to be impossible; here it is an error that
  /// must be reported. Its bounds for negative divisors are not relied on.
  bool mayFault(Operation &op) const {
    return isa<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp,
               arith::CeilDivSIOp, arith::CeilDivUIOp, arith::RemSIOp,
               arith::RemUIOp>(op) &&
           !fits(op.getOperand(1), 1, INT64_MAX);
  }

  DenseMap<Value, ConstantIntRanges> known;
};

} // namespace

/// The sizes that b, h, q and k count to.
static Sizes getExtents(lap::AttentionOpInterface op) {
  Sizes extents = lap::getSizes(op.getQuery());
  extents[3] = lap::getSizes(op.getKey())[2];
  if (auto tokens = op->getAttrOfType<lap::TokensAttr>(lap::kTokensAttr)) {
    extents[2] = tokens.getQueries().getValue();
    if (tokens.getKeys())
      extents[3] = tokens.getKeys().getValue();
  }
  return extents;
}

/// The ranges that hold for every shape and every call of `region`.
static Ranges analyse(lap::AttentionOpInterface op, Region &region) {
  Sizes extents = getExtents(op);
  SmallVector<Span> indices;
  for (const Size &extent : extents) {
    int64_t most = extent.getConstant().value_or(kMaxExtent);
    indices.push_back({0, std::max<int64_t>(most - 1, 0)});
  }
  // A tile may reach past the end of the sequence.
  if (&region == &op.getTiles()) {
    indices.truncate(2);
    indices.append(4, {0, INT32_MAX});
  }
  return {region.front(), indices,
          [&](const Size &size) -> std::optional<Span> {
            if (std::optional<int64_t> constant = size.getConstant())
              return Span{*constant, *constant};
            if (llvm::is_contained(extents, size))
              return Span{0, kMaxExtent};
            return std::nullopt;
          }};
}

static void foldByRanges(lap::AttentionOpInterface op, Region &region) {
  if (region.empty())
    return;
  Ranges ranges = analyse(op, region);
  for (Operation &inner : region.front()) {
    if (inner.getNumResults() != 1 || isa<arith::ConstantOp>(inner))
      continue;
    Value result = inner.getResult(0);
    if (!Ranges::isInteger(result.getType()))
      continue;
    if (std::optional<APInt> value = ranges.get(result).getConstantValue()) {
      OpBuilder builder(&inner);
      result.replaceAllUsesWith(arith::ConstantOp::create(
          builder, inner.getLoc(),
          builder.getIntegerAttr(result.getType(), *value)));
    }
  }
}

void shiplap::fold(lap::AttentionOpInterface op) {
  cleanUpRegions(op);
  for (Region &region : op->getRegions())
    foldByRanges(op, region);
  cleanUpRegions(op);
}

static bool isWide(Value value) {
  return value.getType().isIndex() || value.getType().isInteger(64);
}

/// Whether `op` gives the same number in 32 bits.
static bool canNarrow(Operation &op, const Ranges &ranges) {
  // The least integer is left out, because dividing it by -1 overflows.
  auto allFit = [&](int64_t least) {
    auto fits = [&](Value value) {
      return !isWide(value) || ranges.fits(value, least, INT32_MAX);
    };
    return llvm::any_of(op.getOperands(), isWide) &&
           llvm::all_of(op.getOperands(), fits) &&
           llvm::all_of(op.getResults(), fits);
  };
  // Truncation keeps the unsigned order too, as negative numbers stay on top.
  if (isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::DivSIOp,
          arith::FloorDivSIOp, arith::CeilDivSIOp, arith::RemSIOp,
          arith::MinSIOp, arith::MaxSIOp, arith::AndIOp, arith::OrIOp,
          arith::XOrIOp, arith::SelectOp, arith::CmpIOp, arith::SIToFPOp,
          math::AbsIOp>(op))
    return allFit(-INT32_MAX);
  if (isa<arith::ShLIOp, arith::ShRSIOp>(op))
    return allFit(-INT32_MAX) && ranges.fits(op.getOperand(1), 0, 31);
  return isa<arith::DivUIOp, arith::RemUIOp, arith::UIToFPOp>(op) && allFit(0);
}

static Value castInteger(OpBuilder &builder, Value value, Type type) {
  Location loc = value.getLoc();
  if (value.getType().isIndex() || type.isIndex())
    return builder.createOrFold<arith::IndexCastOp>(loc, type, value);
  if (type.isInteger(32))
    return builder.createOrFold<arith::TruncIOp>(loc, type, value);
  return builder.createOrFold<arith::ExtSIOp>(loc, type, value);
}

void shiplap::narrowIntegers(lap::AttentionOpInterface op, Region &region) {
  if (region.empty())
    return;
  Ranges ranges = analyse(op, region);
  SmallVector<Operation *> chosen;
  for (Operation &inner : region.front())
    if (canNarrow(inner, ranges))
      chosen.push_back(&inner);

  OpBuilder builder(op.getContext());
  Type i32 = builder.getI32Type();
  auto narrow = [&](Value value) {
    // Casts between index and i64 keep the bits, so they are looked through.
    while (isWide(value) && isa_and_present<arith::IndexCastOp, arith::ExtSIOp>(
                                value.getDefiningOp())) {
      Value source = value.getDefiningOp()->getOperand(0);
      if (!isWide(source) && source.getType() != i32)
        break;
      value = source;
    }
    return isWide(value) ? castInteger(builder, value, i32) : value;
  };
  for (Operation *inner : chosen) {
    builder.setInsertionPoint(inner);
    for (OpOperand &operand : inner->getOpOperands())
      operand.set(narrow(operand.get()));
    Value result = inner->getResult(0);
    if (!isWide(result))
      continue;
    Type wide = result.getType();
    SmallVector<OpOperand *> uses(llvm::make_pointer_range(result.getUses()));
    result.setType(i32);
    builder.setInsertionPointAfter(inner);
    Value widened = castInteger(builder, result, wide);
    for (OpOperand *use : uses)
      use->set(widened);
  }
}

namespace {

/// Counts skipped tiles by halving the plane, so only a mask's edge costs time.
struct SkipCounter {
  int64_t count(Span queries, Span keys) const {
    auto positions = [&](Span tiles, int dim) {
      return Span{tiles.first * side,
                  std::min((tiles.last + 1) * side, extents[dim]) - 1};
    };
    Ranges ranges(mask.front(),
                  {{0, extents[0] - 1},
                   {0, extents[1] - 1},
                   positions(queries, 2),
                   positions(keys, 3)},
                  [&](const Size &size) {
                    int64_t value = size.evaluate(symbols);
                    return std::optional(Span{value, value});
                  });
    int64_t rows = queries.last - queries.first + 1;
    int64_t columns = keys.last - keys.first + 1;
    if (auto kept = ranges.get(getYielded(mask)).getConstantValue())
      return kept->isZero() ? rows * columns : 0;
    if (rows * columns == 1)
      return 0;
    if (rows > columns)
      return count({queries.first, queries.first + rows / 2 - 1}, keys) +
             count({queries.first + rows / 2, queries.last}, keys);
    return count(queries, {keys.first, keys.first + columns / 2 - 1}) +
           count(queries, {keys.first + columns / 2, keys.last});
  }

  Region &mask;
  ArrayRef<int64_t> symbols;
  SmallVector<int64_t> extents;
  int64_t side = 64;
};

} // namespace

/// `share` gets the counter, and how many rows and columns of tiles there are.
static double estimateOnTiles(
    lap::AttentionOpInterface op,
    function_ref<double(const SkipCounter &, int64_t, int64_t)> share) {
  // Longer sequences are counted in larger tiles, to bound the time.
  constexpr int64_t kMostTilesAcross = 32;
  SkipCounter counter{op.getMask(), lap::getTypicalSymbols(op)};
  auto isKnown = [&](const Size &size) {
    return size.getSymbolCount() <= counter.symbols.size();
  };
  for (auto size : op.getMask().getOps<lap::SizeOp>())
    if (!isKnown(size.getValue().getValue()))
      return 0;
  for (const Size &extent : getExtents(op)) {
    if (!isKnown(extent) || extent.evaluate(counter.symbols) < 1)
      return 0;
    counter.extents.push_back(extent.evaluate(counter.symbols));
  }
  while (std::max(counter.extents[2], counter.extents[3]) >
         counter.side * kMostTilesAcross)
    counter.side *= 2;
  int64_t rows = llvm::divideCeilSigned(counter.extents[2], counter.side);
  int64_t columns = llvm::divideCeilSigned(counter.extents[3], counter.side);
  return share(counter, rows, columns);
}

double shiplap::estimateSkippedShare(lap::AttentionOpInterface op) {
  return estimateOnTiles(op, [](const SkipCounter &counter, int64_t rows,
                                int64_t columns) {
    return static_cast<double>(counter.count({0, rows - 1}, {0, columns - 1})) /
           static_cast<double>(rows * columns);
  });
}

double shiplap::estimateUnreadKeys(lap::AttentionOpInterface op) {
  return estimateOnTiles(op, [](const SkipCounter &counter, int64_t rows,
                                int64_t columns) {
    auto isUnread = [&](int64_t column) {
      return counter.count({0, rows - 1}, {column, column}) == rows;
    };
    return static_cast<double>(llvm::count_if(llvm::seq(columns), isUnread)) /
           static_cast<double>(columns);
  });
}
