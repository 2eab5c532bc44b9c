#include "passes/analysis/CostModel.h"
#include "passes/attention/Passes.h"
#include "passes/distributed/Partition.h"
#include "passes/distributed/Passes.h"
#include "passes/distributed/Routing.h"
#include "passes/distributed/Stages.h"
#include "passes/graph/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_SPLITBATCH
#include "passes/distributed/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// Beyond these, the batch runs whole. Each pass repeats much of the forward
/// pass.
static constexpr int kMostPasses = 3;
static constexpr double kMostWork = 3;

namespace {
/// A copy of a function, which computes one microbatch.
class Microbatch {
public:
  /// The batch is the first dimension of the marked arguments that have that
  /// size.
  Microbatch(func::FuncOp whole, const Size &rows, int64_t typicalParts,
             bool routes);

  /// Whether it must be made again without `routes`.
  bool isWrong() const { return lostPositions; }

  /// The bytes of the tensors that have been cut, at their whole sizes.
  int64_t getBytesCut() const { return bytesCut; }
  /// Where the function is mixed so much that parts do not pay, if it is.
  std::optional<Location> findObstacle() const;
  /// Without a pass, it makes the module of the last microbatch.
  OwningOpRef<func::FuncOp> finish(std::optional<int> pass);
  int getPasses() const { return passes; }

private:
  void assignPasses();
  double countWork() const;

  OwningOpRef<func::FuncOp> function;
  Axis axis;
  Routing routing;
  bool lostPositions;
  int64_t typicalParts, bytesCut = 0;
  double wholeWork = 0;
  std::vector<Join> joins;
  /// The pass over the microbatches that adds up each join's placeholder.
  DenseMap<Operation *, int> passOf;
  /// For each op that a join needs, a bit for each pass that runs it.
  DenseMap<Operation *, uint64_t> runsIn;
  int passes = 1;
  std::optional<Location> firstMixer;
};
} // namespace

Microbatch::Microbatch(func::FuncOp whole, const Size &rows,
                       int64_t typicalParts, bool routes)
    : function(whole.clone()), axis{rows}, routing(*function),
      typicalParts(typicalParts) {
  SmallVector<int64_t> typical(getTypicalSymbols(whole));
  unsigned first = typical.size();
  int64_t count = llvm::divideCeil(rows.evaluate(typical), typicalParts);
  typical.append(
      {typicalParts - 1, typicalParts, rows.evaluate(typical) - count, count});
  (*function)->setAttr(kSymbolsAttr,
                       DenseI64ArrayAttr::get(whole.getContext(), typical));
  axis.own = {{Size::symbol(first + 2), Size::symbol(first + 3)}};

  Partition partition(*function, Size::symbol(first), Size::symbol(first + 1));
  for (BlockArgument argument : function->getArguments())
    if (function->removeArgAttr(argument.getArgNumber(), kBatchAttr) &&
        !getSizes(argument).empty() && getSizes(argument)[0] == rows)
      partition.offer(argument, Cut(axis, 0));
  // A gradient is divided once, after its terms are added up.
  for (ScaledSumOp op : function->getOps<ScaledSumOp>())
    partition.keepWhole(op);
  partition.propagate([&](Operation *op) {
    if (routes)
      routing.advise(partition, op);
  });
  CostModel costs({}, typical);
  for (Operation &op : function->front()) {
    wholeWork += costs.getFlops(&op);
    for (Value result : op.getResults())
      bytesCut += partition.getForm(result).cut ? costs.getBytes(result) : 0;
  }
  partition.findNeeds();
  joins = partition.rewrite();
  lostPositions = partition.hasLostPositions();
  assignPasses();
}

/// Each join is added up as late as it can be: in the pass before the first
/// that needs it.
void Microbatch::assignPasses() {
  for (const Join &join : joins)
    passOf[join.placeholder] = 0;
  // Passes are counted from the last until the end of this function.
  for (Operation &op : llvm::reverse(function->front())) {
    uint64_t bits = runsIn.lookup(&op);
    if (auto join = passOf.find(&op); join != passOf.end()) {
      join->second = std::min(llvm::bit_width(bits), kMostPasses);
      passes = std::max(passes, join->second + 1);
      if (bits)
        firstMixer = op.getOperand(0).getType() == op.getResultTypes()[0]
                         ? op.getLoc() // a sum over the batch
                         : op.user_begin()->getLoc();
      bits = uint64_t(1) << join->second;
    } else if (bits && !isMemoryEffectFree(&op)) {
      passes = kMostPasses + 1; // It would run once for each microbatch.
      firstMixer = op.getLoc();
    }
    for (Value read : bits ? getReads(&op) : SmallVector<Value>())
      if (Operation *producer = read.getDefiningOp())
        runsIn[producer] |= bits;
  }
  for (auto &[op, pass] : passOf)
    pass = passes - 1 - pass;
}

double Microbatch::countWork() const {
  CostModel costs({}, getTypicalSymbols(*function));
  double work = 0;
  for (auto [op, bits] : runsIn)
    work += costs.getFlops(op) *
            static_cast<double>(llvm::popcount(bits) * typicalParts);
  return work;
}

std::optional<Location> Microbatch::findObstacle() const {
  if (passes > kMostPasses ||
      (passes > 1 && countWork() > kMostWork * wholeWork))
    return firstMixer;
  return std::nullopt;
}

/// Adds one microbatch's part or term to what those before it have left.
static Value buildAddition(OpBuilder &builder, const Join &join, Value earlier,
                           Type type) {
  Value own = join.getOwn();
  Location loc = own.getLoc();
  if (join.form.cut)
    return buildInserted(builder, earlier, own, *join.form.cut);
  if (isa<FloatType>(getElementTypeOrSelf(own)))
    return ScaledSumOp::create(builder, loc, type, own, earlier,
                               /*divisor=*/nullptr);
  return buildPointwise(builder, loc, type, {own, earlier},
                        [&](OpBuilder &inner, ValueRange terms) {
                          return arith::AddIOp::create(inner, loc, terms[0],
                                                       terms[1]);
                        });
}

OwningOpRef<func::FuncOp> Microbatch::finish(std::optional<int> pass) {
  OpBuilder builder(function->getContext());
  unsigned results = function->getNumResults();
  int64_t storage = 0;
  for (unsigned i = 0; i < results; ++i)
    if (auto place =
            function->getResultAttrOfType<DenseI64ArrayAttr>(i, kStorageAttr))
      storage = std::max(storage, place[0] + 1);
  for (const Join &join : joins) {
    Value whole = join.getWhole();
    Type type = whole.getType();
    // Many 16-bit terms would lose their sum's last digits.
    bool widens = !join.form.cut &&
                  isa<FloatType>(getElementTypeOrSelf(type)) &&
                  getElementBytes(type) < 4;
    Type carried =
        widens ? getTensorType(getSizes(type), builder.getF32Type()) : type;
    BlockArgument earlier = appendArgument(*function, carried);
    // Ranks that share a sequence each keep their own sum until it is read.
    bool isTerm = !join.form.cut && (*function)->hasAttr(kContextAttr);
    if (isTerm)
      function->setArgAttr(earlier.getArgNumber(), kTermAttr,
                           builder.getUnitAttr());
    builder.setInsertionPoint(join.placeholder);
    int own = passOf.at(join.placeholder);
    if (own == pass) {
      function->setArgAttr(earlier.getArgNumber(), kStorageAttr,
                           builder.getDenseI64ArrayAttr({storage++, 0}));
      appendResult(*function, buildAddition(builder, join, earlier, carried),
                   function->getArgAttrDict(earlier.getArgNumber()));
    }
    if (!pass && own == passes - 1)
      whole.replaceAllUsesWith(buildAddition(builder, join, earlier, type));
    else if (widens)
      whole.replaceAllUsesWith(ScaledSumOp::create(
          builder, whole.getLoc(), type, earlier, nullptr, nullptr));
    else
      whole.replaceAllUsesWith(earlier);
    join.placeholder->erase();
  }
  noteStage(*function, "passes", builder.getI64IntegerAttr(passes));
  if (pass) {
    for (StringRef name : {kMessagesAttr, kGathersAttr})
      (*function)->removeAttr(name);
    BitVector kept(function->getNumResults(), true);
    keepOnly(*function, kept.reset(0, results));
  }
  eraseDeadOps(function->front());
  return std::move(function);
}

static LogicalResult splitBatch(func::FuncOp function, int64_t parts,
                                std::optional<int> pass) {
  Sizes tried;
  std::unique_ptr<Microbatch> best;
  unsigned batch = 0;
  for (BlockArgument argument : function.getArguments()) {
    Sizes sizes = getSizes(argument);
    if (!function.getArgAttr(argument.getArgNumber(), kBatchAttr) ||
        sizes.empty() || llvm::is_contained(tried, sizes[0]))
      continue;
    int64_t rows = sizes[0].evaluate(getTypicalSymbols(function));
    if (rows < 2)
      continue;
    tried.push_back(sizes[0]);
    auto make = [&](bool routes) {
      return std::make_unique<Microbatch>(function, sizes[0],
                                          std::min(parts, rows), routes);
    };
    std::unique_ptr<Microbatch> part = make(true);
    if (part->isWrong())
      part = make(false);
    if (part->getBytesCut() > (best ? best->getBytesCut() : 0)) {
      best = std::move(part);
      batch = argument.getArgNumber();
    }
  }
  if (std::optional<Location> obstacle =
          best ? best->findObstacle() : std::nullopt) {
    emitWarning(*obstacle,
                "mixes the rows of the batch, which therefore runs whole");
    best.reset();
  }
  if (pass.value_or(-1) >= (best ? best->getPasses() : 0))
    return emitError(function.getLoc(), "there is no pass ")
           << *pass << " over the microbatches";
  if (!best)
    return success();
  replaceFunction(function, best->finish(pass));
  noteStage(function, "batch", Builder(function).getI64IntegerAttr(batch));
  return success();
}

namespace {
struct SplitBatch : shiplap::impl::SplitBatchBase<SplitBatch> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    auto parts =
        cast_if_present<IntegerAttr>(function->removeAttr(kMicrobatchesAttr));
    auto pass = cast_if_present<IntegerAttr>(function->removeAttr(kPassAttr));
    if (!parts)
      return;
    if (failed(normaliseInput(function)))
      return signalPassFailure();
    // That shows which captures are read at the batch's own index.
    simplifyAttention(function);
    if (failed(splitBatch(function, parts.getInt(),
                          pass ? std::optional<int>(pass.getInt())
                               : std::nullopt)))
      signalPassFailure();
  }
};
} // namespace
