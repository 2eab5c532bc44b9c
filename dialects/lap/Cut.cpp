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

Value lap::buildWholeIndex(OpBuilder &builder, Location loc, Value local,
                           const Cut &cut) {
  auto number = [&](const Size &size) { return buildSize(builder, loc, size); };
  Value run, within = local;
  if (cut.outer != 1) {
    Value length = number((cut.getCount() * cut.inner).max(1));
    run = arith::DivUIOp::create(builder, loc, local, length);
    within = arith::RemUIOp::create(builder, loc, local, length);
  }
  Value shift;
  Size before;
  for (const Interval &range : cut.getRanges()) {
    Value own = number((range.begin - before) * cut.inner);
    if (shift)
      own = arith::SelectOp::create(
          builder, loc,
          arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::sge, within,
                                number(before * cut.inner)),
          own, shift);
    shift = own;
    before += range.count;
  }
  Value position = arith::AddIOp::create(builder, loc, within, shift);
  if (!run)
    return position;
  return arith::AddIOp::create(
      builder, loc, position,
      arith::MulIOp::create(builder, loc, run, number(cut.extent * cut.inner)));
}
