// Two walks. The first goes backward, and hands each destination (a result, a
// bucket, a part of a concatenation) up through views to the op that computes
// its contents. The second goes forward, and gives what is left a buffer of its
// own, in the order of dimensions that needs the fewest copies.
#include "passes/layout/Layouts.h"

#include "dialects/lap/Generics.h"
#include "passes/analysis/Strides.h"
#include "passes/layout/Passes.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_FOLDLAYOUTS
#include "passes/layout/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

namespace {
struct Destination {
  Layout layout;
  /// A later op updates this memory in place, so the value that goes there can
  /// have no other reader.
  bool overwritten = false;
  /// The use that asked for it, and the layout that it asked for.
  OpOperand *use = nullptr;
  Layout requested;
};

class LayoutAssigner {
public:
  explicit LayoutAssigner(func::FuncOp function)
      : function(function), typical(getTypicalSymbols(function)) {}
  Layouts run();

private:
  unsigned addBuffer(Type tensor, const Size &count);
  /// `reader`, if given, will be able to read the new buffer with no copy.
  Layout allocate(Value value, OpOperand *reader = nullptr);
  Sizes chooseStrides(OpResult result, OpOperand *reader);
  Value copy(OpOperand &use);

  void request(OpOperand &use, const Layout &layout, bool overwritten);
  Destination getOrMakeDestination(Value value);
  void placeResults(Operation *terminator);
  void placeParts(ConcatOp concat);
  bool isSideBySide(ValueRange results);
  void packBucket(ValueRange results);
  void placeBucket(Operation *start);

  Layout resolve(Layout layout) const;
  void layOut(Operation *op);

  func::FuncOp function;
  ArrayRef<int64_t> typical;
  Layouts layouts;
  DenseMap<Value, Destination> destinations;
  /// The offsets of the results in each buffer that lap.storage names.
  DenseMap<unsigned, SmallVector<int64_t>> sharedOffsets;
  /// Results' buffers that became slots of a bucket: the bucket and the offset.
  DenseMap<unsigned, std::pair<unsigned, Size>> absorbed;
};
} // namespace

static Sizes getPortStrides(Type type, SizesAttr strides) {
  return strides ? strides.getValues() : rowMajorStrides(getSizes(type));
}

static Size alignInBucket(const Size &offset, Type tensor) {
  int64_t elements = kBucketAlignment / getElementBytes(tensor);
  return offset.ceilDiv(elements) * elements;
}

/// How many of the readers of `value`, through views, would need a copy.
static unsigned countCopies(Value value, ArrayRef<Size> strides) {
  unsigned copies = 0;
  for (OpOperand &use : value.getUses()) {
    if (!canRead(use, strides))
      ++copies;
    else if (auto view = dyn_cast<ViewOpInterface>(use.getOwner()))
      copies += countCopies(view->getResult(0), *getViewStrides(view, strides));
  }
  return copies;
}

bool Layout::coincides(const Layout &other, ArrayRef<Size> sizes) const {
  for (auto [size, own, others] : llvm::zip(sizes, strides, other.strides))
    if (size != 1 && own != others)
      return false;
  return buffer == other.buffer && offset == other.offset;
}

Layout shiplap::getArgumentLayout(BlockArgument argument) {
  return {argument.getArgNumber(), 0, getArgumentStrides(argument)};
}

static std::optional<Layout> getViewLayout(ViewOpInterface view,
                                           Layout source) {
  if (auto slice = dyn_cast<SliceOp>(*view))
    source.offset +=
        slice.getStart().getValue() * source.strides[slice.getDim()];
  std::optional<Sizes> strides = getViewStrides(view, source.strides);
  if (!strides)
    return std::nullopt;
  return Layout{source.buffer, source.offset, *strides};
}

std::optional<Layout> shiplap::findInArgument(Value value) {
  if (auto argument = dyn_cast<BlockArgument>(value))
    return getArgumentLayout(argument);
  auto view = value.getDefiningOp<ViewOpInterface>();
  std::optional<Layout> source =
      view ? findInArgument(view.getSource()) : std::nullopt;
  return source ? getViewLayout(view, *source) : std::nullopt;
}

unsigned LayoutAssigner::addBuffer(Type tensor, const Size &count) {
  layouts.buffers.push_back({getElementTypeOrSelf(tensor), count});
  return layouts.buffers.size() - 1;
}

Sizes LayoutAssigner::chooseStrides(OpResult result, OpOperand *reader) {
  Sizes sizes = getSizes(result);
  SmallVector<Sizes> candidates;
  // Like an input of the same shape, so that a kernel walks both in one order.
  for (Value input : result.getOwner()->getOperands()) {
    auto known = layouts.tensors.find(input);
    if (known == layouts.tensors.end() || getSizes(input) != sizes ||
        llvm::is_contained(known->second.strides, 0) ||
        isa<MatmulOp, GroupedMatmulOp, CallOp>(result.getOwner()))
      continue;
    auto order = llvm::to_vector(llvm::seq<int64_t>(sizes.size()));
    llvm::sort(order, [&](int64_t a, int64_t b) {
      return std::pair(known->second.strides[a].evaluate(typical), b) >
             std::pair(known->second.strides[b].evaluate(typical), a);
    });
    candidates.push_back(getDenseStrides(sizes, order));
    break;
  }
  candidates.push_back(rowMajorStrides(sizes));
  for (Operation *user : result.getUsers())
    if (auto permute = dyn_cast<PermuteOp>(user))
      candidates.push_back(getDenseStrides(sizes, permute.getOrder()));
  llvm::erase_if(candidates, [&](const Sizes &strides) {
    return !canWrite(result, strides) || (reader && !canRead(*reader, strides));
  });

  size_t best = 0;
  for (unsigned i = 0, fewest = UINT_MAX; i < candidates.size() && fewest; ++i)
    if (unsigned copies = countCopies(result, candidates[i]); copies < fewest)
      std::tie(best, fewest) = std::pair(i, copies);
  return candidates[best];
}

Layout LayoutAssigner::allocate(Value value, OpOperand *reader) {
  return {addBuffer(value.getType(), product(getSizes(value))), 0,
          chooseStrides(cast<OpResult>(value), reader)};
}

Value LayoutAssigner::copy(OpOperand &use) {
  OpBuilder builder(use.getOwner());
  use.set(buildCopy(
      builder,
      NameLoc::get(builder.getStringAttr("copy"), use.getOwner()->getLoc()),
      use.get()));
  return use.get();
}

void LayoutAssigner::request(OpOperand &use, const Layout &layout,
                             bool overwritten) {
  Value value = use.get();
  if (std::optional<Layout> given = findInArgument(value);
      given && given->coincides(layout, getSizes(value)))
    return;
  std::optional<Sizes> strides = layout.strides;
  while (strides && (!overwritten || value.hasOneUse())) {
    if (auto view = value.getDefiningOp<ViewOpInterface>()) {
      strides = getSourceStrides(view, *strides);
      value = view.getSource();
      continue;
    }
    auto result = dyn_cast<OpResult>(value);
    if (!result || destinations.contains(result) || !canWrite(result, *strides))
      break;
    destinations[result] = {
        {layout.buffer, layout.offset, *strides}, overwritten, &use, layout};
    return;
  }
  destinations[copy(use)] = {layout, overwritten};
}

Destination LayoutAssigner::getOrMakeDestination(Value value) {
  if (!destinations.contains(value))
    destinations[value] = {allocate(value)};
  return destinations[value];
}

void LayoutAssigner::placeResults(Operation *terminator) {
  DenseMap<int64_t, unsigned> shared;
  for (unsigned i = 0; i < function.getNumArguments(); ++i)
    if (auto storage =
            function.getArgAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr))
      shared[storage[0]] = i;
  SmallVector<Layout> wanted;
  for (auto [i, type] : llvm::enumerate(function.getResultTypes())) {
    Sizes strides = getPortStrides(
        type, function.getResultAttrOfType<SizesAttr>(i, kStridesAttr));
    Size extent = getExtent(getSizes(type), strides);
    auto storage =
        function.getResultAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr);
    if (!storage) {
      wanted.push_back({addBuffer(type, extent), 0, strides});
      continue;
    }
    auto [entry, isNew] = shared.try_emplace(storage[0]);
    if (isNew)
      entry->second = addBuffer(type, 0);
    Size &count = layouts.buffers[entry->second].count;
    if (entry->second >= function.getNumArguments())
      count = count.max(extent + storage[1]);
    sharedOffsets[entry->second].push_back(storage[1]);
    wanted.push_back({entry->second, storage[1], strides});
  }
  for (auto [use, layout] : llvm::zip(terminator->getOpOperands(), wanted))
    request(use, layout, false);
}

void LayoutAssigner::placeParts(ConcatOp concat) {
  Destination whole = getOrMakeDestination(concat);
  Layout part = whole.layout;
  for (OpOperand &use : concat->getOpOperands()) {
    request(use, part, whole.overwritten);
    part.offset +=
        getSizes(use.get())[concat.getDim()] * part.strides[concat.getDim()];
  }
}

/// Whether the destinations of `results` already make up a bucket.
bool LayoutAssigner::isSideBySide(ValueRange results) {
  if (!llvm::all_of(results,
                    [&](Value value) { return destinations.contains(value); }))
    return false;
  for (auto [before, after] : llvm::zip(results, results.drop_front())) {
    const Layout &first = destinations[before].layout;
    const Layout &second = destinations[after].layout;
    Size end = first.offset + product(getSizes(before));
    if (first.buffer != second.buffer)
      return false;
    if (second.offset == end)
      continue;
    // Padding travels with the bucket, so nothing else may lie in it.
    auto offsets = sharedOffsets.find(first.buffer);
    std::optional<int64_t> gap = end.getConstant();
    int64_t padding = (second.offset - end).getConstant().value_or(-1) *
                      getElementBytes(before.getType());
    if (offsets == sharedOffsets.end() || !gap || padding < 0 ||
        padding >= kBucketAlignment ||
        llvm::any_of(
            offsets->second,
            [&](int64_t offset) {
              return offset >= *gap && offset < *second.offset.getConstant();
            }))
      return false;
  }
  return true;
}

/// Gives `results` a new buffer to share. A result of the function moves into
/// its slot; any other destination is filled by a copy.
void LayoutAssigner::packBucket(ValueRange results) {
  unsigned bucket = addBuffer(results[0].getType(), 0);
  Size end;
  for (Value result : results) {
    Sizes sizes = getSizes(result);
    Size offset = alignInBucket(end, result.getType());
    end = offset + product(sizes);
    if (auto found = destinations.find(result); found != destinations.end()) {
      Destination old = found->second;
      if (isa<func::ReturnOp>(old.use->getOwner()) &&
          !sharedOffsets.contains(old.layout.buffer)) {
        absorbed[old.layout.buffer] = {bucket, offset};
      } else {
        destinations[copy(*old.use)] = {old.requested, old.overwritten};
      }
    }
    destinations[result] = {{bucket, offset, rowMajorStrides(sizes)}};
  }
  layouts.buffers[bucket].count = end;
}

void LayoutAssigner::placeBucket(Operation *start) {
  ValueRange results = start->getResult(0).user_begin()->getResults();
  if (!isSideBySide(results))
    packBucket(results);
  for (auto [use, result] : llvm::zip(start->getOpOperands(), results))
    request(use, Layout(destinations[result].layout), true);
}

Layout LayoutAssigner::resolve(Layout layout) const {
  if (auto found = absorbed.find(layout.buffer); found != absorbed.end()) {
    layout.buffer = found->second.first;
    layout.offset += found->second.second;
  }
  return layout;
}

void LayoutAssigner::layOut(Operation *op) {
  for (OpOperand &use : op->getOpOperands()) {
    auto known = layouts.tensors.find(use.get());
    if (known == layouts.tensors.end() || canRead(use, known->second.strides))
      continue;
    Value copied = copy(use);
    layouts.tensors[copied] = allocate(copied, &use);
  }
  if (auto view = dyn_cast<ViewOpInterface>(op)) {
    Layout layout = *getViewLayout(view, layouts.tensors.at(view.getSource()));
    layouts.tensors[op->getResult(0)] = layout;
    return;
  }
  // In a normalised function these make `outs` and hold no data.
  if (isa<tensor::EmptyOp, linalg::FillOp>(op))
    return;
  for (Value result : op->getResults()) {
    if (!isa<TensorType>(result.getType()))
      continue;
    auto found = destinations.find(result);
    Layout layout = found == destinations.end() ? allocate(result)
                                                : resolve(found->second.layout);
    layouts.tensors[result] = layout;
  }
}

Layouts LayoutAssigner::run() {
  for (BlockArgument argument : function.getArguments()) {
    Layout layout = layouts.tensors[argument] = getArgumentLayout(argument);
    addBuffer(argument.getType(),
              getExtent(getSizes(argument), layout.strides));
  }

  Block &block = function.front();
  for (Operation *op = block.getTerminator(); op; op = op->getPrevNode()) {
    if (isa<func::ReturnOp>(op))
      placeResults(op);
    else if (auto concat = dyn_cast<ConcatOp>(op))
      placeParts(concat);
    else if (auto scatter = dyn_cast<ScatterOp>(op))
      request(scatter.getBaseMutable(), getOrMakeDestination(scatter).layout,
              true);
    else if (auto matmul = dyn_cast<MatmulOp>(op);
             matmul && matmul.getAccumulate())
      request(matmul.getBiasMutable()[0], getOrMakeDestination(matmul).layout,
              true);
    else if (auto wait = dyn_cast<WaitOp>(op)) {
      Operation *start = wait.getFuture().getDefiningOp();
      if (isa<AllReduceStartOp, BroadcastStartOp>(start))
        placeBucket(start);
    }
  }
  for (Operation &op : block)
    layOut(&op);
  return std::move(layouts);
}

Layouts shiplap::chooseLayouts(func::FuncOp function) {
  return LayoutAssigner(function).run();
}

namespace {
struct FoldLayouts : shiplap::impl::FoldLayoutsBase<FoldLayouts> {
  void runOnOperation() override {
    if (failed(normaliseInput(getOperation())))
      return signalPassFailure();
    chooseLayouts(getOperation());
  }
};
} // namespace
