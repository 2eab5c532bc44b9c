#include "lowering/plan/Requirements.h"

#include "dialects/lap/Origin.h"
#include "dialects/plan/Plan.h"
#include "passes/analysis/Strides.h"
#include "passes/layout/Layouts.h"

#include <map>

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

using Require = function_ref<void(const Size &, const Twine &)>;

/// The tensors in a shared buffer stay in it, and stay apart if they are so at
/// the typical sizes.
static void requireRoomInStorage(func::FuncOp program, Require require) {
  std::map<int64_t, std::map<int64_t, Size>> ends;
  for (auto [i, type] : llvm::enumerate(program.getResultTypes())) {
    auto storage =
        program.getResultAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr);
    auto strides = program.getResultAttrOfType<SizesAttr>(i, kStridesAttr);
    if (Sizes sizes = getSizes(type); storage)
      ends[storage[0]][storage[1]] =
          Span(storage[1], sizes,
               strides ? strides.getValues() : rowMajorStrides(sizes))
              .end;
  }
  for (auto [i, argument] : llvm::enumerate(program.getArguments()))
    if (auto storage =
            program.getArgAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr))
      for (auto &[begin, end] : ends[storage[0]])
        require(
            getExtent(getSizes(argument), getArgumentLayout(argument).strides) -
                end,
            "a result does not fit in argument " + Twine(i));
  for (auto &[buffer, spans] : ends)
    for (auto [span, next] :
         llvm::zip(spans, llvm::drop_begin(spans, !spans.empty())))
      if (Size room = next.first - span.second;
          room.evaluate(getTypicalSymbols(program)) >= 0)
        require(room, "two results overlap in storage " + Twine(buffer));
}

void shiplap::buildRequirements(OpBuilder &builder, func::FuncOp program) {
  if (auto given = program->getAttrOfType<ArrayAttr>(kRequiresAttr))
    for (auto requirement : given.getAsRange<RequirementAttr>())
      plan::RequireOp::create(builder, program.getLoc(), requirement.getValue(),
                              requirement.getMessage());
  DenseSet<Attribute> seen;
  program.walk([&](Operation *op) {
    auto require = [&](const Size &value, const Twine &problem) {
      auto attr = builder.getAttr<SizeAttr>(value);
      if (value.isNonNegative() || !seen.insert(attr).second)
        return;
      std::string line = getOriginLine(op->getLoc());
      plan::RequireOp::create(
          builder, op->getLoc(), attr,
          builder.getStringAttr(line + (line.empty() ? "" : ": ") + problem));
    };

    if (op == program) {
      requireRoomInStorage(program, require);
    } else if (auto slice = dyn_cast<SliceOp>(op)) {
      Size start = slice.getStart().getValue();
      Size count = getSizes(slice.getType())[slice.getDim()];
      Size size = getSizes(slice.getSource())[slice.getDim()];
      Size last = start + (count - 1) * static_cast<int64_t>(slice.getStep());
      for (const Size &room : {start, size - 1 - last, count})
        require(room.isNonNegative() ? room
                                     : room * count.max(0 - count).min(1),
                "a slice from " + start.str() + " to " + last.str() +
                    " leaves a dimension of size " + size.str());
    } else if (auto reshape = dyn_cast<ReshapeOp>(op)) {
      Sizes from = getSizes(reshape.getSource());
      Sizes to = getSizes(reshape.getType());
      Size excess = product(to) - product(from);
      require(excess.min(0 - excess),
              "cannot reshape " + describe(from) + " to " + describe(to));
    } else if (auto scatter = dyn_cast<ScatterOp>(op)) {
      Sizes base = getSizes(scatter.getBase());
      Sizes updates = getSizes(scatter.getUpdates());
      for (auto [dim, size] : llvm::zip(scatter.getDims(), base))
        if (dim >= 0)
          require(size - updates[dim], "updates of shape " + describe(updates) +
                                           " do not fit in " + describe(base));
    } else if (auto sort = dyn_cast<SortOp>(op)) {
      Size length = getSizes(sort.getSource())[sort.getDim()];
      Size count = getSizes(sort.getValues())[sort.getDim()];
      require(length - count, "cannot keep the first " + count.str() + " of " +
                                  length.str() + " elements");
      require(INT32_MAX - length,
              "cannot sort more than 2^31 - 1 elements along a dimension");
    } else if (auto attention = dyn_cast<AttentionOpInterface>(op);
               attention && attention.getBlockMap()) {
      Sizes map = getSizes(attention.getBlockMap());
      Sizes q = getSizes(attention.getQuery());
      ArrayRef<int64_t> block = *attention.getBlockSize();
      Sizes needed = {q[0], q[1], q[2].ceilDiv(block[0]),
                      getSizes(attention.getKey())[2].ceilDiv(block[1])};
      for (int dim = 0; dim < 4; ++dim)
        if (dim >= 2 || map[dim] != 1)
          require(map[dim] - needed[dim],
                  "a block map of shape " + describe(map) + " does not cover " +
                      describe(needed));
    }
  });
}
