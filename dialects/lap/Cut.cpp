#include "dialects/lap/Cut.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// How many positions of `range` lie below `end`. Counts are differences of
/// these, so those of neighbouring cuts add up term by term.
static Size countBelow(const Axis &axis, const Interval &range,
                       const Size &end) {
  if (end == 0)
    return 0;
  return end == axis.extent ? range.count
                            : (end - range.begin).max(0).min(range.count);
}

Cut Cut::narrow(const Size &begin, const Size &count) const {
  Cut narrowed = *this;
  narrowed.offset += begin;
  narrowed.extent = count;
  return narrowed;
}

SmallVector<Interval, 2> Cut::getRanges() const {
  SmallVector<Interval, 2> ranges;
  for (const Interval &own : axis->own) {
    Size begin = offset == 0 ? own.begin : (own.begin - offset).max(0);
    ranges.push_back(
        {offset + extent == axis->extent ? begin : begin.min(extent),
         countBelow(*axis, own, offset + extent) -
             countBelow(*axis, own, offset)});
  }
  return ranges;
}

Size Cut::getCount() const {
  Size count;
  for (const Interval &range : getRanges())
    count += range.count;
  return count;
}

RankedTensorType Cut::getPartType(Value whole) const {
  return withSize(whole, dim, outer * getCount() * inner);
}

Value lap::buildSlice(OpBuilder &builder, Value whole, const Cut &cut) {
  Value source = whole;
  unsigned dim = cut.dim;
  if (cut.outer != 1) {
    Sizes sizes = getSizes(whole);
    sizes[dim] = cut.extent * cut.inner;
    sizes.insert(sizes.begin() + dim++, cut.outer);
    source = buildReshape(builder, whole, sizes);
  }
  SmallVector<Value> slices;
  for (const Interval &range : cut.getRanges())
    slices.push_back(
        buildSlice(builder, source, dim,
                   {range.begin * cut.inner, range.count * cut.inner}));
  return buildReshape(builder,
                      buildConcat(builder, whole.getLoc(), slices, dim),
                      getSizes(cut.getPartType(whole)));
}

Value lap::buildInserted(OpBuilder &builder, Value base, Value part,
                         const Cut &cut) {
  Location loc = part.getLoc();
  Sizes sizes = getSizes(part);
  Value places = buildPointwise(
      builder, loc, getTensorType(sizes, builder.getI64Type()), {},
      [&](OpBuilder &inner, ValueRange) {
        Value place = buildWholeIndex(
            inner, loc, linalg::IndexOp::create(inner, loc, cut.dim), cut);
        return arith::IndexCastOp::create(inner, loc, inner.getI64Type(),
                                          place);
      });
  auto dims = llvm::to_vector(llvm::seq<int64_t>(std::ssize(sizes)));
  dims[cut.dim] = -1;
  return ScatterOp::create(builder, loc, base.getType(), base, part, places,
                           dims);
}

/// Scalar code: from an index in the part to one in the whole, or back.
static Value buildOtherIndex(OpBuilder &builder, Location loc, Value index,
                             const Cut &cut, bool toWhole) {
  auto number = [&](const Size &size) { return buildSize(builder, loc, size); };
  auto order = [&](const Size &part, const Size &whole) {
    return toWhole ? std::pair(part * cut.inner, whole * cut.inner)
                   : std::pair(whole * cut.inner, part * cut.inner);
  };
  auto [oldRun, newRun] = order(cut.getCount(), cut.extent);
  Value run, within = index;
  if (cut.outer != 1) {
    Value length = number(oldRun.max(1));
    run = arith::DivUIOp::create(builder, loc, index, length);
    within = arith::RemUIOp::create(builder, loc, index, length);
  }
  Value shift;
  Size before;
  for (const Interval &range : cut.getRanges()) {
    auto [from, to] = order(before, range.begin);
    Value own = number(to - from);
    if (shift)
      own = arith::SelectOp::create(
          builder, loc,
          arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::sge, within,
                                number(from)),
          own, shift);
    shift = own;
    before += range.count;
  }
  Value position = arith::AddIOp::create(builder, loc, within, shift);
  if (!run)
    return position;
  return arith::AddIOp::create(
      builder, loc, position,
      arith::MulIOp::create(builder, loc, run, number(newRun)));
}

Value lap::buildWholeIndex(OpBuilder &builder, Location loc, Value local,
                           const Cut &cut) {
  return buildOtherIndex(builder, loc, local, cut, /*toWhole=*/true);
}

Value lap::buildOwnIndex(OpBuilder &builder, Location loc, Value position,
                         const Cut &cut) {
  return buildOtherIndex(builder, loc, position, cut, /*toWhole=*/false);
}
