#include "passes/layout/InPlaceUpdates.h"

#include "dialects/lap/Generics.h"
#include "passes/analysis/Strides.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// Whether `value` leads to the fusion's result at the same position, and all
/// that is computed from it on the way is too. So it is read before that store.
static bool leadsOnlyTo(Value value, Value target, FusionOp fusion) {
  if (value == target)
    return true;
  // A kernel that reduces may go over a row several times.
  if (!fusion.getReduced().empty() && !value.hasOneUse())
    return false;
  bool goesOn = false;
  for (OpOperand &use : value.getUses()) {
    if (isa<YieldOp>(use.getOwner()))
      continue;
    auto generic = dyn_cast<linalg::GenericOp>(use.getOwner());
    if (!generic ||
        generic.getMatchingIndexingMap(&use) !=
            generic.getIndexingMapsArray().back() ||
        !leadsOnlyTo(generic.getResult(0), target, fusion))
      return false;
    goesOn = true;
  }
  return goesOn;
}

/// Whether each element of the operand is read only to give the same element of
/// the result.
static bool isUpdatedInPlace(OpOperand &use, unsigned result) {
  Operation *op = use.getOwner();
  unsigned operand = use.getOperandNumber();
  if (isa<ScatterOp, MatmulOp>(op))
    return operand == (isa<ScatterOp>(op) ? 0 : 2);
  auto fusion = dyn_cast<FusionOp>(op);
  if (!fusion)
    return isa<StartOpInterface>(op) && operand == result;
  Block *body = fusion.getBody();
  return leadsOnlyTo(body->getArgument(operand),
                     body->getTerminator()->getOperand(result), fusion);
}

/// The tensors that `op` writes.
static ValueRange getWritten(Operation &op) {
  if (isa<StartOpInterface>(op))
    return op.user_begin()->getResults();
  return isa<WaitOp>(op) ? ValueRange() : op.getResults();
}

/// The ops that put `value` in its place.
static void findWriters(Value value, SmallVectorImpl<Operation *> &writers) {
  auto result = dyn_cast<OpResult>(skipViews(value));
  if (!result)
    return;
  Operation *op = result.getOwner();
  if (isa<ConcatOp>(op)) {
    for (Value part : op->getOperands())
      findWriters(part, writers);
    return;
  }
  if (auto wait = dyn_cast<WaitOp>(op))
    op = wait.getFuture().getDefiningOp();
  writers.push_back(op);
  if (isa<AllReduceStartOp, BroadcastStartOp>(op))
    findWriters(op->getOperand(result.getResultNumber()), writers);
}

/// For each result, the argument that it overwrites, or null.
static SmallVector<BlockArgument> findTiedArguments(func::FuncOp function) {
  DenseMap<int64_t, BlockArgument> shared;
  for (auto [i, argument] : llvm::enumerate(function.getArguments()))
    if (auto storage =
            function.getArgAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr))
      shared[storage[0]] = argument;
  SmallVector<BlockArgument> tied(function.getNumResults());
  for (auto [i, argument] : llvm::enumerate(tied))
    if (auto storage =
            function.getResultAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr))
      argument = shared.lookup(storage[0]);
  return tied;
}

static Span getResultSpan(func::FuncOp function, unsigned i) {
  Sizes sizes = getSizes(function.getResultTypes()[i]);
  auto strides = function.getResultAttrOfType<SizesAttr>(i, kStridesAttr);
  return {function.getResultAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr)[1],
          sizes, strides ? strides.getValues() : rowMajorStrides(sizes)};
}

using Reads = SmallVector<std::pair<Operation *, Span>>;

/// `value` is an argument, or a view of one.
static void findReads(Value value, const Span &outer, Block &block,
                      Reads &reads) {
  std::optional<Layout> layout = findInArgument(value);
  Span span =
      layout ? Span(layout->offset, getSizes(value), layout->strides) : outer;
  for (Operation *user : value.getUsers())
    if (isa<ViewOpInterface, ConcatOp>(user))
      findReads(user->getResult(0), span, block, reads);
    else
      reads.emplace_back(block.findAncestorOpInBlock(*user), span);
}

Overwrites shiplap::findOverwrites(func::FuncOp function) {
  Block &block = function.front();
  Overwrites overwrites;
  DenseMap<Value, Reads> reads;
  for (auto [i, argument] : llvm::enumerate(findTiedArguments(function))) {
    if (!argument)
      continue;
    Span written = getResultSpan(function, i);
    if (!reads.contains(argument))
      findReads(argument, written, block, reads[argument]);
    SmallVector<Operation *> writers;
    findWriters(block.getTerminator()->getOperand(i), writers);
    for (auto &[reader, span] : reads[argument])
      for (Operation *writer : writers)
        if (reader->isBeforeInBlock(writer) && !span.isApartFrom(written))
          overwrites[writer].push_back(reader);
  }
  return overwrites;
}

/// For each argument, the parts that are overwritten before they are read.
static std::vector<std::vector<Span>> findEarlyWrites(func::FuncOp function,
                                                      const Layouts &layouts) {
  struct Write {
    Operation *op;
    unsigned result;
    const Layout &layout;
    Span span;
  };
  std::vector<std::vector<Write>> writes(function.getNumArguments());
  std::vector<std::vector<Span>> early(writes.size());
  for (Operation &op : function.front()) {
    // What is returned where it lies is not read, even if it may overlap.
    if (isa<ViewOpInterface, ConcatOp, func::ReturnOp>(op))
      continue;
    for (auto [i, tensor] : llvm::enumerate(getWritten(op)))
      if (auto found = layouts.tensors.find(tensor);
          found != layouts.tensors.end() &&
          found->second.buffer < writes.size())
        writes[found->second.buffer].push_back(
            {&op,
             unsigned(i),
             found->second,
             {found->second.offset, getSizes(tensor), found->second.strides}});

    for (OpOperand &use : op.getOpOperands()) {
      auto argument = dyn_cast<BlockArgument>(skipViews(use.get()));
      if (!argument || writes[argument.getArgNumber()].empty())
        continue;
      const Layout &layout = layouts.tensors.at(use.get());
      Sizes sizes = getSizes(use.get());
      Span read(layout.offset, sizes, layout.strides);
      for (const Write &write : writes[argument.getArgNumber()])
        if (!read.isApartFrom(write.span) &&
            !(write.op == &op && layout.coincides(write.layout, sizes) &&
              isUpdatedInPlace(use, write.result)))
          early[argument.getArgNumber()].push_back(write.span);
    }
  }
  return early;
}

bool shiplap::putOffEarlyWrites(func::FuncOp function, const Layouts &layouts) {
  std::vector<std::vector<Span>> early = findEarlyWrites(function, layouts);
  Operation *terminator = function.front().getTerminator();
  OpBuilder builder(terminator);
  bool hasChanged = false;
  for (auto [i, argument] : llvm::enumerate(findTiedArguments(function))) {
    auto overlaps = [&](const Span &span) {
      return !span.isApartFrom(getResultSpan(function, i));
    };
    if (!argument || llvm::none_of(early[argument.getArgNumber()], overlaps))
      continue;
    Value result = terminator->getOperand(i);
    Location loc = NameLoc::get(builder.getStringAttr("copy"), result.getLoc());
    terminator->setOperand(i, buildCopy(builder, loc, result));
    hasChanged = true;
  }
  return hasChanged;
}
