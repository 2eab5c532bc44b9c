#include "passes/graph/FusionGroups.h"

#include "dialects/lap/Generics.h"
#include "passes/analysis/Strides.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

// Costs are in rough vector instructions for each element.
static constexpr unsigned kDivisionCost = 4;
static constexpr unsigned kTranscendentalCost = 20;
/// Up to this, computing a value again is no slower than loading it.
static constexpr unsigned kRepeatableCost = 16;
static constexpr int64_t kManyUses = 64;
// These bound a kernel's size, and so its compile time and register pressure.
static constexpr unsigned kMaxInlinedCost = 400;
static constexpr size_t kMaxInlinedReads = 24;
static constexpr size_t kMaxMembers = 24;
/// An op tries to join this many readers of its input. Thousands of updates may
/// share one, and trying all would take quadratic time.
static constexpr size_t kMaxSiblings = 8;
/// The running sums that the threads of one row can hold in registers.
static constexpr int64_t kMaxColumnSums = 16384;
/// Columns that are fewer make poor vectors. On a GPU, so do those that are no
/// multiple of this step.
static constexpr int64_t kLeastColumns = 32, kColumnStep = 8;
/// A tile of lines this long stays in a CPU's L2 cache from pass to pass.
static constexpr int64_t kLongestLine = 1024;

namespace {
/// For each dimension of a tensor, the loop that gives the position along it.
/// kNoLoop is for a dimension of size 1, and for any other position.
using Access = SmallVector<int, 4>;
constexpr int kNoLoop = -1;

/// A read of a stored tensor, in terms of the reader's loops.
struct Read {
  Value tensor;
  Access access;
  /// By tensor.extract or through an opaque view: it must come from memory.
  bool needsMemory;
  bool operator==(const Read &) const = default;
};

/// A generic, with all that is inlined into it.
struct Expression {
  SmallVector<Read> reads;
  unsigned cost = 0;
  bool mayFault = false;
};

struct Member {
  FusionGroup *group;
  /// The position in the group's domain of each dimension of the result.
  Access position;
  /// It is known only when the whole kernel is done, as a column's sum is.
  bool isLast;
};

class GroupFinder {
public:
  explicit GroupFinder(Block &block)
      : block(block), typical(getTypicalSymbols(block.getParentOp())),
        faultedOps(block.getOps<FaultedOp>()) {}
  FusionGroups run();

private:
  int64_t getBytes(Value tensor) const {
    return product(getSizes(tensor)).evaluate(typical) *
           getElementBytes(tensor.getType());
  }
  void addReads(Expression &expression, Value tensor, Access access);
  Expression describe(GenericOp op);
  bool shouldInline(GenericOp op, const Expression &expression) const;

  Operation *getPosition(Value tensor) const;
  bool readsAlongRows(const Expression &expression, GenericOp op) const;
  bool canShare(GenericOp op, const Expression &expression,
                const FusionGroup &group) const;
  bool readsLast(const Expression &expression, const FusionGroup &group) const;
  bool tryJoin(GenericOp op, const Expression &expression, FusionGroup &group);
  void addMember(GenericOp op, FusionGroup &group, const Access &loops,
                 bool readsLast);
  void assignGroup(GenericOp op, const Expression &expression);
  void noteRead(Value tensor, const FusionGroup *reader);
  void forgetReaders(Operation &longOp);

  Block &block;
  ArrayRef<int64_t> typical;
  /// No op that may fault moves past one of these.
  SmallVector<FaultedOp> faultedOps;
  FusionGroups result;
  DenseMap<Operation *, Expression> inlinedExpressions;
  DenseMap<Operation *, Member> members;
  /// The groups that read each tensor and may still take in a sibling.
  DenseMap<Value, SmallVector<FusionGroup *>> recentReaders;
};
} // namespace

static Sizes withoutOnes(Sizes sizes) {
  llvm::erase(sizes, 1);
  return sizes;
}

static bool isTransparentView(Operation *op) {
  if (auto reshape = dyn_cast_if_present<ReshapeOp>(op))
    return withoutOnes(getSizes(reshape.getSource())) ==
           withoutOnes(getSizes(reshape.getType()));
  return isa_and_present<ViewOpInterface>(op) && !isa<SavedOp>(op);
}

Value shiplap::skipTransparentViews(Value value) {
  while (isTransparentView(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

static Access getSourceAccess(Operation *view, const Access &access) {
  Sizes from = getSizes(view->getOperand(0)), to = getSizes(view->getResult(0));
  Access source(from.size(), kNoLoop);
  if (auto permute = dyn_cast<PermuteOp>(view)) {
    for (auto [dim, loop] : llvm::zip(permute.getOrder(), access))
      source[dim] = loop;
  } else if (isa<ReshapeOp>(view)) {
    for (size_t dim = 0, next = 0; dim < to.size(); ++dim) {
      if (to[dim] == 1)
        continue;
      while (from[next] == 1)
        ++next;
      source[next++] = access[dim];
    }
  } else {
    for (size_t dim = 0; dim < from.size(); ++dim)
      if (from[dim] == to[dim])
        source[dim] = access[dim];
    if (auto slice = dyn_cast<SliceOp>(view))
      source[slice.getDim()] = kNoLoop;
  }
  return source;
}

static Access getAccess(GenericOp op, OpOperand *operand) {
  Access access;
  for (auto [expr, size] :
       llvm::zip(op.getMatchingIndexingMap(operand).getResults(),
                 getSizes(operand->get())))
    access.push_back(size == 1 ? kNoLoop
                               : cast<AffineDimExpr>(expr).getPosition());
  return access;
}

static Access compose(const Access &access, const Access &loops) {
  return llvm::map_to_vector<4>(access, [&](int loop) {
    return loop == kNoLoop ? kNoLoop : loops[loop];
  });
}

unsigned shiplap::getScalarCost(Operation &op) {
  if (isa<arith::ConstantOp, SizeOp, linalg::IndexOp, linalg::YieldOp>(op))
    return 0;
  if (isa<arith::DivFOp, math::SqrtOp, math::RsqrtOp, tensor::ExtractOp>(op))
    return kDivisionCost;
  bool isSimple = isa<math::AbsFOp, math::AbsIOp, math::FmaOp, math::FloorOp,
                      math::CeilOp, math::CopySignOp, math::IsNaNOp>(op);
  if ((isa<math::MathDialect>(op.getDialect()) && !isSimple) ||
      isa<arith::DivSIOp, arith::RemSIOp, arith::FloorDivSIOp, arith::RemFOp>(
          op))
    return kTranscendentalCost;
  return 1;
}

void GroupFinder::addReads(Expression &expression, Value tensor,
                           Access access) {
  auto add = [&](const Read &read) {
    if (!llvm::is_contained(expression.reads, read))
      expression.reads.push_back(read);
  };
  while (isTransparentView(tensor.getDefiningOp())) {
    access = getSourceAccess(tensor.getDefiningOp(), access);
    tensor = tensor.getDefiningOp()->getOperand(0);
  }
  auto inner = inlinedExpressions.find(tensor.getDefiningOp());
  if (inner == inlinedExpressions.end())
    return add({skipViews(tensor), access, skipViews(tensor) != tensor});

  auto producer = tensor.getDefiningOp<GenericOp>();
  Access loops(producer.getNumLoops(), kNoLoop);
  for (auto [own, loop] :
       llvm::zip(getAccess(producer, producer.getDpsInitOperand(0)), access))
    if (own != kNoLoop)
      loops[own] = loop;
  expression.cost += inner->second.cost;
  expression.mayFault |= inner->second.mayFault;
  for (const Read &read : inner->second.reads)
    add({read.tensor, compose(read.access, loops), read.needsMemory});
}

Expression GroupFinder::describe(GenericOp op) {
  Expression expression;
  SmallVector<std::pair<Value, Access>> seen;
  for (OpOperand *input : op.getDpsInputOperands()) {
    std::pair<Value, Access> read(input->get(), getAccess(op, input));
    if (llvm::is_contained(seen, read))
      continue;
    seen.push_back(read);
    addReads(expression, read.first, read.second);
  }
  for (Operation &scalar : *op.getBody()) {
    expression.cost += getScalarCost(scalar);
    expression.mayFault |=
        isa<tensor::ExtractOp, arith::DivSIOp, arith::DivUIOp, arith::RemSIOp,
            arith::RemUIOp, arith::FloorDivSIOp, arith::CeilDivSIOp,
            arith::CeilDivUIOp>(scalar);
    if (auto extract = dyn_cast<tensor::ExtractOp>(scalar))
      expression.reads.push_back({skipViews(extract.getTensor()), {}, true});
  }
  return expression;
}

/// Finds the generics that take `value` as an input, through transparent views.
/// Fails if anything else reads it.
static bool findReaders(Value value, SmallPtrSetImpl<Operation *> &readers) {
  for (Operation *user : value.getUsers()) {
    if (isa<GenericOp>(user))
      readers.insert(user);
    else if (!isTransparentView(user) ||
             !findReaders(user->getResult(0), readers))
      return false;
  }
  return true;
}

bool GroupFinder::shouldInline(GenericOp op,
                               const Expression &expression) const {
  SmallPtrSet<Operation *, 4> readers;
  if (op.getNumReductionLoops() || !findReaders(op.getResult(0), readers) ||
      expression.cost > kMaxInlinedCost ||
      expression.reads.size() > kMaxInlinedReads)
    return false;
  for (FaultedOp faulted : faultedOps)
    if (expression.mayFault && op->isBeforeInBlock(faulted) &&
        llvm::any_of(readers, [&](Operation *reader) {
          return faulted->isBeforeInBlock(reader);
        }))
      return false;
  int64_t count = product(getLoopSizes(op)).evaluate(typical);
  int64_t uses = 0;
  for (Operation *reader : readers)
    uses += product(getLoopSizes(cast<GenericOp>(reader))).evaluate(typical);
  if (uses <= count)
    return true;
  // A small tensor stays in a CPU's cache, and costs it no launch to speak of.
  if (uses >= kManyUses * count && expression.cost >= kDivisionCost &&
      !isForGpu(block.getParentOp()))
    return false;
  // Storing costs one write and one read for each reader, so it pays once the
  // inputs are more than twice the size of the result.
  int64_t bytes = 0;
  for (const Read &read : expression.reads)
    bytes += std::min(getBytes(read.tensor),
                      count * getElementBytes(read.tensor.getType()));
  return expression.cost <= kRepeatableCost &&
         4 * bytes <= 9 * getBytes(op.getResult(0));
}

/// The op at which `tensor` will be computed, or null for an argument.
Operation *GroupFinder::getPosition(Value tensor) const {
  auto member = members.find(tensor.getDefiningOp());
  return member == members.end() ? tensor.getDefiningOp()
                                 : member->second.group->anchor;
}

/// The domain of `op` alone, and where each of its loops stands in it.
static std::pair<FusionGroup, Access> getOwnDomain(GenericOp op) {
  FusionGroup group{.anchor = op};
  Access loops;
  for (auto [size, kind] :
       llvm::zip(getLoopSizes(op), op.getIteratorTypesArray())) {
    loops.push_back(size == 1 ? kNoLoop : int(group.domain.size()));
    if (size == 1)
      continue;
    if (kind == utils::IteratorType::reduction)
      group.reduced.push_back(loops.back());
    group.domain.push_back(size);
  }
  return {group, loops};
}

/// Whether it reduces many rows, each by itself.
static bool reducesRows(const FusionGroup &group) {
  return !group.reduced.empty() && group.reduced.size() < group.domain.size() &&
         group.reduced.front() + group.reduced.size() == group.domain.size();
}

/// The same, or on a CPU short lines through a middle dimension, as an image's
/// channels are.
static bool reducesLines(const FusionGroup &group) {
  if (reducesRows(group))
    return true;
  return group.reduced.size() == 1 && group.reduced.front() > 0 &&
         !isForGpu(group.anchor->getParentOp()) &&
         group.domain[group.reduced.front()].getConstant().value_or(
             INT64_MAX) <= kLongestLine;
}

/// The length of the rows, if it reduces across them and they suit vectors.
static std::optional<int64_t> countColumns(const FusionGroup &group) {
  int64_t step = isForGpu(group.anchor->getParentOp()) ? kColumnStep : 1;
  if (group.reduced.empty() ||
      group.reduced.back() + 1 != std::ssize(group.reduced))
    return std::nullopt;
  int64_t columns =
      product(ArrayRef(group.domain).drop_front(group.reduced.size()))
          .getConstant()
          .value_or(0);
  return columns >= kLeastColumns && columns % step == 0
             ? std::optional(columns)
             : std::nullopt;
}

static bool isWideSum(GenericOp op) {
  Value total = op.getRegionOutputArgs()[0];
  return getElementBytes(total.getType()) >= 4 &&
         isa<arith::AddFOp>(*total.user_begin());
}

/// Whether the large tensors that `op` reads are expected to lie row by row.
bool GroupFinder::readsAlongRows(const Expression &expression,
                                 GenericOp op) const {
  Sizes loops = getLoopSizes(op);
  return llvm::all_of(expression.reads, [&](const Read &read) {
    if (read.access.size() < 2 ||
        product(getSizes(read.tensor)) != product(loops))
      return true;
    auto argument = dyn_cast<BlockArgument>(read.tensor);
    return read.access.back() + 1 == std::ssize(loops) &&
           (!argument || getArgumentStrides(argument).back() == 1);
  });
}

/// Whether an op over the group's whole domain can run in its loops.
bool GroupFinder::canShare(GenericOp op, const Expression &expression,
                           const FusionGroup &group) const {
  FusionGroup own = getOwnDomain(op).first;
  if (own.reduced == group.reduced)
    return true;
  // Other reductions leave a pointwise op too little parallel work.
  if (own.reduced.empty() || group.reduced.empty()) {
    const FusionGroup &reducer = own.reduced.empty() ? group : own;
    return reducesLines(reducer) || countColumns(reducer);
  }
  bool isSum = !reducesRows(own);
  const FusionGroup &rows = isSum ? group : own, &across = isSum ? own : group;
  std::optional<int64_t> columns = countColumns(across);
  return columns && reducesRows(rows) &&
         rows.reduced.front() == std::ssize(across.reduced) &&
         group.columnSums >= 0 && (!isSum || isWideSum(op)) &&
         (group.columnSums + isSum) * *columns <= kMaxColumnSums &&
         readsAlongRows(expression, op);
}

bool GroupFinder::readsLast(const Expression &expression,
                            const FusionGroup &group) const {
  return llvm::any_of(expression.reads, [&](const Read &read) {
    auto member = members.find(read.tensor.getDefiningOp());
    return member != members.end() && member->second.group == &group &&
           member->second.isLast;
  });
}

/// Where the loops of a pointwise op would stand in the group's domain, if they
/// are those that a kind of its reductions leaves.
static std::optional<Access> fitResults(GenericOp op, const FusionGroup &group,
                                        bool isLast) {
  auto [own, loops] = getOwnDomain(op);
  bool takesReduced = isLast && reducesRows(group);
  Sizes sizes;
  Access dims;
  for (auto [dim, size] : llvm::enumerate(group.domain))
    if (llvm::is_contained(group.reduced, int64_t(dim)) == takesReduced) {
      sizes.push_back(size);
      dims.push_back(dim);
    }
  if (!own.reduced.empty() || own.domain != sizes ||
      (!isLast && !reducesLines(group)))
    return std::nullopt;
  return compose(loops, dims);
}

bool GroupFinder::tryJoin(GenericOp op, const Expression &expression,
                          FusionGroup &group) {
  bool isLast = readsLast(expression, group);
  auto [own, ownLoops] = getOwnDomain(op);
  std::optional<Access> loops;
  if (own.domain != group.domain)
    loops = fitResults(op, group, isLast);
  else if (!isLast && canShare(op, expression, group))
    loops = ownLoops;
  if (!loops || group.members.size() >= kMaxMembers)
    return false;
  bool canRunEarly = true;
  for (const Read &read : expression.reads) {
    auto member = members.find(read.tensor.getDefiningOp());
    if (member == members.end() || member->second.group != &group) {
      Operation *position = getPosition(read.tensor);
      canRunEarly &= !position || position->isBeforeInBlock(group.anchor);
    } else if (read.needsMemory || member->second.isLast != isLast ||
               compose(read.access, *loops) != member->second.position) {
      return false;
    }
  }
  if (!canRunEarly && group.hasReader)
    return false;
  if (!canRunEarly)
    group.anchor = op;
  if (group.reduced.empty() || reducesRows(own))
    group.reduced = own.reduced;
  addMember(op, group, *loops, isLast);
  return true;
}

void GroupFinder::addMember(GenericOp op, FusionGroup &group,
                            const Access &loops, bool readsLast) {
  bool reducesAcross =
      op.getNumReductionLoops() && !reducesLines(getOwnDomain(op).first);
  if (reducesAcross && group.columnSums >= 0)
    group.columnSums = isWideSum(op) ? group.columnSums + 1 : -1;
  group.members.push_back(op);
  members[op] = {&group, compose(getAccess(op, op.getDpsInitOperand(0)), loops),
                 readsLast || reducesAcross};
}

void GroupFinder::assignGroup(GenericOp op, const Expression &expression) {
  SmallVector<FusionGroup *> candidates;
  for (const Read &read : expression.reads)
    if (auto found = members.find(read.tensor.getDefiningOp());
        found != members.end())
      candidates.push_back(found->second.group);
  // The last producer is the only one that is sure to have all inputs ready.
  llvm::sort(candidates, [](FusionGroup *a, FusionGroup *b) {
    return b->anchor->isBeforeInBlock(a->anchor);
  });
  int64_t count = product(getLoopSizes(op)).evaluate(typical);
  SmallVector<Value> largeInputs;
  for (const Read &read : expression.reads)
    if (product(getSizes(read.tensor)).evaluate(typical) >= count) {
      largeInputs.push_back(read.tensor);
      llvm::append_range(candidates, recentReaders[read.tensor]);
    }

  if (llvm::none_of(candidates, [&](FusionGroup *group) {
        return tryJoin(op, expression, *group);
      })) {
    auto [own, loops] = getOwnDomain(op);
    addMember(op, result.groups.emplace_back(own), loops, false);
  }
  FusionGroup *group = members[op].group;
  for (const Read &read : expression.reads)
    noteRead(read.tensor, group);
  for (Value input : largeInputs) {
    SmallVector<FusionGroup *> &readers = recentReaders[input];
    if (!llvm::is_contained(readers, group))
      readers.push_back(group);
    if (readers.size() > kMaxSiblings)
      readers.erase(readers.begin());
  }
}

void GroupFinder::noteRead(Value tensor, const FusionGroup *reader) {
  auto member = members.find(tensor.getDefiningOp());
  if (member == members.end() || member->second.group == reader)
    return;
  member->second.group->hasReader = true;
  result.escaping.insert(member->first);
}

/// Joining siblings across a long op would hold their results for long, and
/// could make a gradient late. The groups that feed it stay open: an activation
/// that is computed again for a weight's gradient shares most of its work with
/// its own derivative, which comes next.
void GroupFinder::forgetReaders(Operation &longOp) {
  SmallPtrSet<FusionGroup *, 4> feeding;
  for (Value operand : longOp.getOperands())
    if (auto member = members.find(skipViews(operand).getDefiningOp());
        member != members.end())
      feeding.insert(member->second.group);
  DenseMap<Value, SmallVector<FusionGroup *>> kept;
  for (auto &[tensor, groups] : recentReaders)
    for (FusionGroup *group : groups)
      if (feeding.contains(group))
        kept[tensor].push_back(group);
  recentReaders = std::move(kept);
}

FusionGroups GroupFinder::run() {
  for (Operation &op : block) {
    if (auto generic = dyn_cast<GenericOp>(op)) {
      Expression expression = describe(generic);
      if (!shouldInline(generic, expression)) {
        assignGroup(generic, expression);
        continue;
      }
      result.inlined.insert(generic);
      inlinedExpressions[generic] = std::move(expression);
    } else if (isa<FaultedOp>(op)) {
      for (FusionGroup &group : result.groups)
        group.hasReader = true;
    } else if (!isa<ViewOpInterface>(op)) {
      for (Value operand : op.getOperands())
        noteRead(skipViews(operand), nullptr);
      if (isa<MatmulOp, GroupedMatmulOp, AttentionOpInterface>(op))
        forgetReaders(op);
    }
  }
  return std::move(result);
}

FusionGroups shiplap::findFusionGroups(Block &block) {
  return GroupFinder(block).run();
}
