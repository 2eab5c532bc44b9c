#include "passes/graph/RowRegion.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// A vocabulary is this wide, and this many times as wide as its model. A
/// feed-forward layer seldom is.
static constexpr int64_t kLeastSplitColumns = 4096, kLeastWidening = 6;
/// A fixed number of rows is split if it takes this much memory.
static constexpr int64_t kLeastBytes = 64 << 20;
/// A slice of the vocabulary is wide down to one part in this many.
static constexpr int64_t kNarrowing = 16;

bool shiplap::isWideMatmul(MatmulOp op) {
  Sizes sizes = getSizes(op);
  if (sizes.size() != 2 || op.getAccumulate() ||
      (!sizes[1].getConstant() && sizes[0] == sizes[1]))
    return false;
  ArrayRef<int64_t> typical = getTypicalSymbols(op);
  Size depth = getSizes(op.getLhs())[1];
  int64_t columns = sizes[1].evaluate(typical);
  std::optional<int64_t> rows = sizes[0].getConstant();
  // A weight's gradient has the tokens as its depth.
  return columns >= kLeastSplitColumns &&
         (depth.getConstant() || !sizes[1].getConstant()) &&
         columns / kLeastWidening >= depth.evaluate(typical) &&
         (!rows ||
          *rows >= kLeastBytes / columns / getElementBytes(op.getType()));
}

/// Whether the chunks' results combine with no more rounding than the whole's.
static bool canCombine(Operation *op, const Form &form) {
  if (auto matmul = dyn_cast<MatmulOp>(op))
    return !matmul.getBias() && !matmul.getDivisor();
  Type element = getElementTypeOrSelf(op->getResult(0));
  return isa<linalg::GenericOp>(op) &&
         (form.kind == Form::Extreme || !isa<FloatType>(element) ||
          getElementBytes(element) >= 4);
}

/// How `op` works on the rows that the region has so far. Nothing if it needs
/// some of its tensors whole.
static std::optional<Split> follow(const RowRegion &region, Operation *op) {
  if (isa<SavedOp>(op))
    return std::nullopt;
  std::optional<Split> split;
  for (auto [index, tensor] : llvm::enumerate(getReads(op))) {
    std::optional<Cut> cut = region.getCut(tensor);
    if (cut && !split)
      split = splitRead(op, index, *cut);
    if (cut && (!split || split->reads[index] != *cut))
      return std::nullopt;
  }
  if (!split || llvm::any_of(split->results, [&](const Form &form) {
        return !form.cut && !canCombine(op, form);
      }))
    return std::nullopt;
  return split;
}

/// Whether `op`, or scalar code within it, reads a value that passes the test.
static bool reads(Operation *op, function_ref<bool(Value)> test) {
  return op
      ->walk([&](Operation *inner) {
        return llvm::any_of(inner->getOperands(), test)
                   ? WalkResult::interrupt()
                   : WalkResult::advance();
      })
      .wasInterrupted();
}

static void sortInBlock(llvm::SetVector<Operation *> &ops) {
  SmallVector<Operation *> sorted = ops.takeVector();
  llvm::sort(sorted, std::mem_fn(&Operation::isBeforeInBlock));
  ops.insert_range(sorted);
}

std::optional<Cut> RowRegion::getCut(Value tensor) const {
  auto split = splits.find(tensor.getDefiningOp());
  if (split == splits.end())
    return std::nullopt;
  return split->second.results[cast<OpResult>(tensor).getResultNumber()].cut;
}

bool RowRegion::isWide(Value tensor, const Cut &cut) const {
  Sizes row = getSizes(tensor);
  row.erase(row.begin() + cut.dim);
  // What a matmul makes of the logits is as wide as the model.
  int64_t narrowing = tensor.getDefiningOp<MatmulOp>() ? 2 : kNarrowing;
  return narrowing * product(row).evaluate(typical) >= width;
}

void RowRegion::block(Operation *op) {
  if (!obstacle || op->isBeforeInBlock(obstacle))
    obstacle = op;
}

void RowRegion::add(Operation *op, const Split &split, bool isDerived) {
  splits[op] = split;
  if (isDerived && derived.insert(op).second)
    for (auto [result, form] : llvm::zip(op->getResults(), split.results))
      if (form.cut && isWide(result, *form.cut))
        wide.insert(result);
  if (!members.insert(op) || isa<MatmulOp>(op))
    return;
  for (auto [read, form] : llvm::zip(getReads(op), split.reads))
    if (form.cut && isWide(read, *form.cut))
      addProducer(op, read, *form.cut);
}

/// A wide tensor that comes from elsewhere, such as a second head, is made in
/// chunks too if it can be.
void RowRegion::addProducer(Operation *reader, Value tensor, const Cut &cut) {
  Operation *op = tensor.getDefiningOp();
  if (members.contains(op)) {
    if (getCut(tensor) != cut)
      block(reader);
    return;
  }
  auto matmul = dyn_cast_if_present<MatmulOp>(op);
  if (!op || isa<SavedOp, AttentionOpInterface>(op) ||
      (matmul && !isWideMatmul(matmul)))
    return;
  if (std::optional<Split> split = splitResult(cast<OpResult>(tensor), cut);
      split && llvm::all_of(split->results, [](const Form &form) {
        return form.cut.has_value();
      }))
    add(op, *split, /*isDerived=*/bool(matmul));
}

void RowRegion::addReader(Operation *op, Value tensor) {
  std::optional<Split> split = follow(*this, op);
  if (!split || !llvm::is_contained(getReads(op), tensor) ||
      (members.contains(op) && splits.at(op).results != split->results))
    return block(op);
  add(op, *split, /*isDerived=*/true);
}

/// Goes on through the narrow ops, such as a row's maximum, and so finds what
/// is late.
void RowRegion::followNarrowOps() {
  DenseSet<Value> late;
  auto isOwn = [&](Value value) {
    Operation *producer = value.getDefiningOp();
    return getCut(value) &&
           (derived.contains(producer) || !members.contains(producer));
  };
  bool hasLateEffect = false;
  for (Operation *op = members.front(), *end = members.back()->getNextNode();
       op != end; op = op->getNextNode()) {
    // Effects keep their order.
    bool hasEffect = !isMemoryEffectFree(op);
    bool isLate = (hasEffect && hasLateEffect) ||
                  reads(op, [&](Value value) { return late.contains(value); });
    if (members.contains(op)) {
      for (auto [read, form] : llvm::zip(getReads(op), splits.at(op).reads))
        isLate |= isOwn(read) && form != *getCut(read);
      if (isLate)
        lateMembers.insert(op);
      // A shared member that has come to read the rows is shared no more.
      if (!isLate && !derived.contains(op) && reads(op, isOwn))
        derived.insert(op);
    } else if (!isLate && reads(op, isOwn)) {
      std::optional<Split> split = follow(*this, op);
      if (isLate = !split; split)
        splits[op] = *split;
    } else if (!isLate) {
      // Or a row's sum of a shared tensor would need that whole.
      std::optional<Split> split = follow(*this, op);
      if (split && split->results[0].cut &&
          !isWide(op->getResult(0), *split->results[0].cut))
        splits[op] = *split;
      continue;
    }
    hasLateEffect |= hasEffect;
    for (Value result : op->getResults())
      if (isLate || !getCut(result))
        late.insert(result);
  }
}

/// Adds the narrow ops between members, and finds the followers.
void RowRegion::complete() {
  for (size_t next = 0; next < members.size(); ++next)
    for (Value operand : getReads(members[next]))
      if (getCut(operand) && members.insert(operand.getDefiningOp()))
        derived.insert(operand.getDefiningOp());
  sortInBlock(members);

  DenseSet<Operation *> dependent = derived;
  bool movesEffects = false;
  for (Operation *op = members.front(); op != members.back();
       op = op->getNextNode()) {
    bool hasEffect = !isMemoryEffectFree(op);
    if (members.contains(op) ||
        !((hasEffect && movesEffects) || reads(op, [&](Value value) {
            return dependent.contains(value.getDefiningOp());
          })))
      continue;
    movesEffects |= hasEffect;
    dependent.insert(op);
    followers.push_back(op);
  }
}

RowRegion::RowRegion(MatmulOp matmul, const Cut &rows)
    : typical(getTypicalSymbols(matmul)),
      width(getSizes(matmul).back().evaluate(typical)) {
  add(matmul, *splitResult(matmul->getResult(0), rows), /*isDerived=*/true);
  Block *body = matmul->getBlock();
  for (size_t next = 0; next < wide.size(); ++next)
    for (Operation *user : wide[next].getUsers())
      addReader(body->findAncestorOpInBlock(*user), wide[next]);
  sortInBlock(members);
  if (!obstacle)
    followNarrowOps();
  if (!obstacle && lateMembers.empty())
    complete();
}

bool RowRegion::isHead() const {
  if (isa_and_present<AttentionOpInterface>(obstacle))
    return false;
  for (Operation *op : members)
    if (derived.contains(op) && !wide.contains(op->getResult(0)))
      return !isa<MatmulOp>(op) || (obstacle && obstacle->isBeforeInBlock(op));
  return true;
}

bool RowRegion::hasOneSource() const {
  int sources = 0;
  for (Operation *op : members) {
    if (isa<MatmulOp>(op)) {
      sources += wide.contains(op->getResult(0));
      continue;
    }
    for (auto [read, form] : llvm::zip(getReads(op), splits.at(op).reads))
      sources += form.cut && isWide(read, *form.cut) &&
                 !members.contains(read.getDefiningOp());
  }
  return sources == 1;
}

SmallVector<MatmulOp> RowRegion::separateLateMembers() {
  SmallVector<MatmulOp> matmuls;
  DenseMap<Operation *, Operation *> copies;
  OpBuilder builder(members.front());
  std::function<void(Operation *)> readCopies = [&](Operation *reader) {
    SmallVector<Value> reads = getReads(reader);
    for (Value &read : reads) {
      Operation *op = read.getDefiningOp();
      if (!wide.contains(read) || lateMembers.contains(op))
        continue;
      if (!copies.contains(op)) {
        OpBuilder::InsertionGuard guard(builder);
        builder.setInsertionPoint(reader);
        Operation *copy = copies[op] = builder.clone(*op);
        readCopies(copy);
        if (auto matmul = dyn_cast<MatmulOp>(copy)) {
          // Or the two would be merged again.
          builder.setInsertionPoint(copy);
          Value lhs = matmul.getLhs();
          matmul.getLhsMutable().assign(
              SavedOp::create(builder, lhs.getLoc(), lhs.getType(), lhs));
          matmuls.push_back(matmul);
        }
      }
      read = copies[op]->getResult(cast<OpResult>(read).getResultNumber());
    }
    setReads(reader, reads);
  };
  llvm::for_each(lateMembers, readCopies);
  return matmuls;
}
