#include "passes/distributed/TokenShares.h"

#include "passes/analysis/Groups.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

TokenShares TokenShares::ofRank(int64_t rank) const {
  MLIRContext *context = group.getContext();
  return {GroupAttr::get(context, group.getName(), group.getSize(),
                         SizeAttr::get(context, rank), group.getLink()),
          length, block, shifts};
}

Axis TokenShares::getAxis(const Size &rank) const {
  // `max` also makes a count one factor, which reshapes can divide by.
  auto between = [](const Size &begin, const Size &end) {
    return (end - begin).max(0);
  };
  if (!block) {
    Size chunk = getLargestShare(), begin = (chunk * rank).min(length);
    return {length,
            {{begin, between(begin, (chunk * (rank + 1)).min(length))}}};
  }
  int64_t chunks = 2 * getRanks();
  auto countBlocks = [&](const Size &chunk) {
    if (!shifts)
      return getBorder(chunk);
    int64_t number = *chunk.getConstant(),
            border = std::min({number, chunks - number, getRanks() - 1});
    return getBorder(chunk) +
           (border ? shifts.getValues()[border - 1] : Size());
  };
  Size head = countBlocks(rank), tail = countBlocks(Size(chunks - 1) - rank);
  Size end = (countBlocks(Size(chunks) - rank) * block).min(length);
  return {length,
          {{head * block, between(head, countBlocks(rank + 1)) * block},
           {tail * block, between(tail * block, end)}}};
}

Size TokenShares::getOwnCount() const {
  Axis own = getOwn();
  return Cut(own, 0).getCount();
}

Size TokenShares::getLargestShare() const {
  return block ? length.ceilDiv(2 * getRanks() * block) * block * 2
               : length.ceilDiv(getRanks());
}

bool TokenShares::isAlignedTo(int64_t size) const {
  if (!block)
    return getLargestShare().isMultipleOf(size);
  return block % size == 0 ||
         (!shifts && length.isMultipleOf(2 * getRanks() * block * size));
}

Value TokenShares::buildTable(ScalarBuilder &builder) const {
  Type i64 = builder.getI64Type();
  return tabulate(builder, {getRanks(), getRangesOfRank(), 2}, i64, {},
                  [&](ScalarBuilder &inner, ValueRange at) {
                    Index entry =
                        (Index(inner, at[0]) * getRangesOfRank() + at[1]) * 2 +
                        at[2];
                    Index chosen = entry;
                    int64_t number = 0;
                    for (int64_t rank = 0; rank < getRanks(); ++rank)
                      for (const Interval &range : getAxis(rank).own)
                        for (const Size &value : {range.begin, range.count})
                          chosen = Index(inner, getSize(inner, value))
                                       .orElse(entry.is(number++), chosen);
                    return chosen.to(i64);
                  });
}

GroupAttr shiplap::findGroupOfSequence(Operation *op, StringRef name) {
  GroupAttr group =
      findGroup(isa<func::FuncOp>(op) ? op : op->getParentOp(), name);
  if (group && group.getSize().getValue().isConstant())
    return group;
  emitError(op->getLoc(), "the sequence is spread over \"")
      << name << "\", which lap.groups must list with a constant size";
  return {};
}
