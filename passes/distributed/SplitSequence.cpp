#include "dialects/lap/Captures.h"
#include "dialects/lap/Origin.h"
#include "passes/analysis/GradientSync.h"
#include "passes/attention/BlockMaps.h"
#include "passes/attention/InlineMasks.h"
#include "passes/attention/Passes.h"
#include "passes/distributed/Balance.h"
#include "passes/distributed/Partition.h"
#include "passes/distributed/Passes.h"
#include "passes/distributed/Routing.h"
#include "passes/distributed/Stages.h"
#include "passes/distributed/TokenJoins.h"
#include "passes/graph/Passes.h"

#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringSet.h"

#include <deque>
#include <numeric>

namespace shiplap {
#define GEN_PASS_DEF_SPLITSEQUENCE
#include "passes/distributed/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// Larger blocks would share the tokens out too unevenly.
static constexpr int64_t kLargestBlock = 256;

namespace {
/// A copy of a function, which computes one rank's tokens.
class SequenceShare {
public:
  SequenceShare(func::FuncOp whole, GroupAttr group, int64_t block,
                SizesAttr shifts, bool routes);

  /// Whether it must be made again without `routes`.
  bool isWrong() const { return partition.hasLostPositions(); }
  OwningOpRef<func::FuncOp> finish();

private:
  const Axis *findAxis(const Size &length) const;
  void adviseAttention(AttentionOpInterface op);
  void adviseGradients(Operation *op);
  bool leavesAsGradient(OpOperand &use);
  bool leavesAsTerm(OpOperand &use);
  void findSummedOps();
  void noteMixers();

  OwningOpRef<func::FuncOp> function;
  GroupAttr group;
  int64_t block;
  SizesAttr shifts;
  Partition partition;
  Routing routing;
  /// One for each length that queries have.
  std::deque<Axis> axes;
  /// The gradients of which each rank has a term.
  SmallVector<OpOperand *> terms;
  SmallVector<Location> mixers;
  std::vector<Join> joins;
};
} // namespace

const Axis *SequenceShare::findAxis(const Size &length) const {
  auto found = llvm::find_if(
      axes, [&](const Axis &axis) { return axis.extent == length; });
  return found == axes.end() ? nullptr : &*found;
}

/// Shares are whole blocks of the masks, which then need no second look.
static int64_t chooseBlock(func::FuncOp function) {
  int64_t block = kMapBlock;
  for (auto op : function.getOps<AttentionOpInterface>())
    if (std::optional<ArrayRef<int64_t>> sides = op.getBlockSize())
      for (int64_t side : *sides)
        if (side <= kLargestBlock && std::lcm(block, side) <= kLargestBlock)
          block = std::lcm(block, side);
  return block;
}

/// Of the queries that are to be cut.
static Sizes findLengths(func::FuncOp function) {
  Sizes lengths;
  for (auto op : function.getOps<AttentionOpInterface>())
    if (Size length = getSizes(op.getQuery())[2];
        length.getConstant().value_or(2) > 1 &&
        !llvm::is_contained(lengths, length) && !op->hasAttr(kTokensAttr))
      lengths.push_back(length);
  return lengths;
}

void SequenceShare::adviseAttention(AttentionOpInterface op) {
  const Axis *queries = findAxis(getSizes(op.getQuery())[2]);
  const Axis *keys = findAxis(getSizes(op.getKey())[2]);
  // Tokens that have become its batch, as local windows do, need no exchange.
  std::optional<Cut> given = partition.getForm(op.getQuery()).cut;
  if (!queries || op->hasAttr(kTokensAttr) ||
      (given && splitRead(op, 0, *given)))
    return;
  Form rows = Cut(*queries, 2), columns = keys ? Form(Cut(*keys, 2)) : Form();
  unsigned first = countOperandsBeforeCaptures(op);
  Split split{SmallVector<Form, 3>(first, rows), {rows, rows, rows}};
  split.reads[1] = split.reads[2] = columns;
  for (auto [number, capture] : llvm::enumerate(op.getCaptures())) {
    std::optional<unsigned> dim = findQueryDim(op, number);
    bool follows = dim && getSizes(capture)[*dim] == queries->extent;
    split.reads.push_back(follows ? Form(Cut(*queries, *dim)) : Form());
  }
  split.reads.resize(op->getNumOperands());
  if (auto backward = dyn_cast<AttentionBackwardOp>(*op)) {
    auto getGradient = [](const Form &form) {
      return form.cut ? form : Form::Term;
    };
    split.results[1] = split.results[2] = getGradient(columns);
    for (int64_t capture : backward.getLearned())
      split.results.push_back(getGradient(split.reads[first + capture]));
  }
  MLIRContext *context = op.getContext();
  auto tokens = TokensAttr::get(
      context, group.getName(), SizeAttr::get(context, queries->extent),
      keys ? SizeAttr::get(context, keys->extent) : nullptr, block, shifts);
  partition.impose(op, split, [=](OpBuilder &builder, ValueRange reads) {
    auto part =
        cast<AttentionOpInterface>(cloneAsPart(builder, op, split, reads));
    part->setAttr(kTokensAttr, tokens);
    ValueRange captures = part.getCaptures();
    for (Region &region : part->getRegions())
      for (auto [argument, capture] : llvm::zip(
               region.getArguments().take_back(captures.size()), captures))
        argument.setType(capture.getType());
    return SmallVector<Value>(part->getResults());
  });
}

bool SequenceShare::leavesAsGradient(OpOperand &use) {
  return isGradientStart(use.getOwner()) ||
         (isa<func::ReturnOp>(use.getOwner()) &&
          function->getResultAttr(use.getOperandNumber(), kGradientAttr));
}

bool SequenceShare::leavesAsTerm(OpOperand &use) {
  return isa<func::ReturnOp>(use.getOwner()) &&
         function->getResultAttr(use.getOperandNumber(), kTermAttr);
}

/// The all-reduce of the gradients adds up the ranks' terms as well.
void SequenceShare::adviseGradients(Operation *op) {
  for (OpOperand &use : op->getOpOperands()) {
    bool isTerm =
        leavesAsGradient(use) && partition.getForm(use.get()) != Form::Whole;
    if (isTerm)
      terms.push_back(&use);
    if (isTerm || leavesAsTerm(use))
      partition.want(use, Form::Term);
  }
}

/// Such as those that pad the gradient of a table of positions.
void SequenceShare::findSummedOps() {
  DenseSet<Operation *> summed;
  for (Operation &op : llvm::reverse(function->front()))
    if (isa<ViewOpInterface, ConcatOp, ScaledSumOp, linalg::GenericOp>(op) &&
        llvm::all_of(op.getUses(), [&](OpOperand &use) {
          return summed.contains(use.getOwner()) || leavesAsGradient(use) ||
                 leavesAsTerm(use);
        })) {
      summed.insert(&op);
      partition.preferTerms(&op);
    }
}

/// Before the first attention, only the gradient of a mixer meets a cut. The
/// user knows the forward op, which has the same line.
static Operation *findFirstMixer(Operation *mixer, const Cut &cut) {
  std::string line = getOriginLine(mixer->getLoc());
  for (Operation &op :
       llvm::make_range(mixer->getBlock()->begin(), mixer->getIterator())) {
    if (isa<ViewOpInterface, AttentionOpInterface, WaitOp, tensor::EmptyOp>(
            op) ||
        getOriginLine(op.getLoc()) != line)
      continue;
    for (auto [number, read] : llvm::enumerate(getReads(&op)))
      for (auto [dim, size] : llvm::enumerate(getSizes(read)))
        if (size == cut.axis->extent &&
            !splitRead(&op, number, Cut(*cut.axis, dim)))
          return &op;
  }
  return mixer;
}

/// One for each line of the program. A capture or a single token is no loss.
void SequenceShare::noteMixers() {
  llvm::StringSet<> lines;
  for (auto [op, cut] : partition.getMixers())
    if (!isa<func::ReturnOp, AttentionOpInterface>(op) &&
        !isGradientStart(op) && cut.extent != 1 &&
        lines.insert(getOriginLine(op->getLoc())).second)
      mixers.push_back(findFirstMixer(op, cut)->getLoc());
}

SequenceShare::SequenceShare(func::FuncOp whole, GroupAttr group, int64_t block,
                             SizesAttr shifts, bool routes)
    : function(whole.clone()), group(group), block(block), shifts(shifts),
      partition(*function, group.getRank().getValue(),
                group.getSize().getValue(), Partition::Joins::AreMessages),
      routing(*function) {
  for (const Size &length : findLengths(*function))
    axes.push_back(TokenShares(group, length, block, shifts).getOwn());
  findSummedOps();
  for (BlockArgument argument : function->getArguments())
    if (function->removeArgAttr(argument.getArgNumber(), kTermAttr))
      partition.give(argument, Form::Term, argument);
  partition.propagate([&](Operation *op) {
    if (auto attention = dyn_cast<AttentionOpInterface>(op))
      return adviseAttention(attention);
    adviseGradients(op);
    // A single token, such as a classifier's, is gathered before it is
    // repeated.
    if (llvm::any_of(getReads(op), [&](Value read) {
          std::optional<Cut> cut = partition.getForm(read).cut;
          return cut && cut->extent == 1;
        }))
      partition.keepWhole(op);
    if (routes)
      routing.advise(partition, op);
  });
  noteMixers();
  partition.findNeeds();
  joins = partition.rewrite();
}

/// Each rank would have given the whole gradient, so its term stands for that
/// many.
static void multiplyTerm(OpOperand &use, int64_t ranks) {
  OpBuilder builder(use.getOwner());
  Value term = use.get();
  auto sum = term.getDefiningOp<ScaledSumOp>();
  if (sum && sum->hasOneUse() && sum.getDivisorAttr())
    if (auto divisor = sum.getDivisorAttr().getValue().divideExactly(ranks))
      return sum.setDivisorAttr(builder.getAttr<SizeAttr>(*divisor));
  builder.setInsertionPointAfterValue(term);
  Location loc = term.getLoc();
  use.set(buildPointwise(builder, loc, term.getType(), term,
                         [&](OpBuilder &inner, ValueRange own) {
                           auto factor = inner.getFloatAttr(
                               own[0].getType(), static_cast<double>(ranks));
                           return arith::MulFOp::create(
                               inner, loc, own[0],
                               arith::ConstantOp::create(inner, loc, factor));
                         }));
}

OwningOpRef<func::FuncOp> SequenceShare::finish() {
  for (Location loc : mixers)
    emitWarning(loc, "mixes tokens, so every rank of the context group gathers "
                     "its operands and computes all of it");
  for (const Join &join : joins)
    joinTokens(join, group, block, shifts);
  for (OpOperand *term : terms)
    multiplyTerm(*term, *group.getSize().getValue().getConstant());
  for (unsigned result = 0; result < function->getNumResults(); ++result)
    function->removeResultAttr(result,
                               StringAttr::get(group.getContext(), kTermAttr));

  for (BlockArgument argument : function->getArguments())
    if (function->removeArgAttr(argument.getArgNumber(), kDrawnAttr))
      takeFromFirstRank(argument, group);
  for (CallOp call : llvm::to_vector(function->getOps<CallOp>()))
    for (Value result : call.getPure() ? ValueRange() : call.getResults())
      takeFromFirstRank(result, group);
  eraseDeadOps(function->front());
  return std::move(function);
}

namespace {
struct SplitSequence : shiplap::impl::SplitSequenceBase<SplitSequence> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    auto name = cast_if_present<StringAttr>(function->removeAttr(kContextAttr));
    if (!name)
      return;
    GroupAttr group = findGroupOfSequence(function, name);
    if (!group || failed(normaliseInput(function)))
      return signalPassFailure();
    // A dense mask would take more memory than a rank's share of all the rest.
    inlineMasks(function);
    // Both need the whole sequence. The second shows how captures are read.
    findAttentionMasks(function);
    simplifyAttention(function);
    auto balance =
        cast_if_present<IntegerAttr>(function->removeAttr(kBalanceAttr));
    if (balance && !group.getRank().getValue().isConstant()) {
      emitError(function.getLoc(), "lap.balance needs a constant rank");
      return signalPassFailure();
    }
    int64_t block = chooseBlock(function);
    SizesAttr shifts;
    if (balance && !balance.getInt()) {
      Sizes lengths = findLengths(function);
      TokenShares shares(group, lengths.empty() ? 0 : lengths[0], block);
      return planShifts(function, lengths.size() == 1 && shares.getRanks() > 1
                                      ? &shares
                                      : nullptr);
    }
    if (balance) {
      block = balance.getInt();
      shifts =
          declareShifts(function, *group.getSize().getValue().getConstant());
    }
    auto share =
        std::make_unique<SequenceShare>(function, group, block, shifts, true);
    if (share->isWrong())
      share = std::make_unique<SequenceShare>(function, group, block, shifts,
                                              false);
    replaceFunction(function, share->finish());
  }
};
} // namespace
