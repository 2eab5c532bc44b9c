#include "dialects/lap/Origin.h"
#include "passes/analysis/Groups.h"
#include "passes/analysis/Settings.h"
#include "passes/distributed/Partition.h"
#include "passes/distributed/Passes.h"
#include "passes/distributed/Shares.h"
#include "passes/distributed/Stages.h"
#include "passes/graph/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_SHARD
#include "passes/distributed/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// Packing a tensor into a message and out again moves its bytes this many
/// times.
static constexpr double kPassesToPack = 4;
/// A message of small parameters is closed once it takes this many latencies.
static constexpr double kLatenciesInPack = 10;

namespace {
/// A result that all ranks need whole, of which they have shares or one has
/// all.
struct Gathered {
  OpOperand *result;
  std::optional<Shares::Member> share;
  int64_t owner = 0;
};

class Sharder {
public:
  Sharder(func::FuncOp function, GroupAttr group,
          const ScheduleSettings &settings)
      : function(function), terminator(function.front().getTerminator()),
        group(group), shares(group), settings(settings) {}

  void run();

private:
  void findMixingOps();
  Partition makePartition();
  void scatter(AllReduceStartOp bucket, const Partition &trial,
               Partition &partition);
  void makePortsLocal();
  void buildJoins(ArrayRef<Join> joins);
  void buildGathers();
  bool isWorthPacking(Value whole) const;
  SmallVector<Attribute> getNames(ArrayRef<OpOperand *> results);

  func::FuncOp function;
  Operation *terminator;
  GroupAttr group;
  Shares shares;
  const ScheduleSettings &settings;
  /// The ops of updates that need their whole matrix, as Muon's do.
  DenseSet<Operation *> mixing;
  /// The position of each parameter's gradient among those that leave.
  DenseMap<Attribute, size_t> order;
  std::vector<Gathered> gathered;
};
} // namespace

static ShardedAttr getMark(DictionaryAttr port) {
  auto mark = port ? port.getAs<ShardedAttr>(kShardedAttr) : nullptr;
  return mark && !mark.getOf() ? mark : nullptr;
}

bool shiplap::needsSharding(func::FuncOp function) {
  return llvm::any_of(llvm::seq(function.getNumArguments()), [&](unsigned i) {
    return getMark(function.getArgAttrDict(i));
  });
}

void Sharder::findMixingOps() {
  DenseSet<Value> fromState;
  for (BlockArgument argument : function.getArguments())
    if (getMark(function.getArgAttrDict(argument.getArgNumber())))
      fromState.insert(argument);
  auto isFromState = [&](Value tensor) { return fromState.contains(tensor); };
  auto isMixing = [&](Operation *op) { return mixing.contains(op); };
  for (Operation &op : function.front().without_terminator()) {
    SmallVector<Value> reads = getReads(&op);
    if (llvm::none_of(reads, isFromState))
      continue;
    fromState.insert_range(op.getResults());
    auto generic = dyn_cast<linalg::GenericOp>(op);
    if (isa<MatmulOp>(op) || (generic && generic.getNumReductionLoops()) ||
        llvm::any_of(
            reads, [&](Value read) { return isMixing(read.getDefiningOp()); }))
      mixing.insert(&op);
  }
  // What follows from a tensor that is gathered anyway need not travel too.
  for (Operation &op : llvm::reverse(function.front().without_terminator()))
    if (llvm::any_of(op.getResults(), isFromState) &&
        llvm::all_of(op.getUsers(), isMixing) &&
        llvm::all_of(getReads(&op), [&](Value read) {
          return !isFromState(read) || llvm::any_of(read.getUsers(), isMixing);
        }))
      mixing.insert(&op);
}

Partition Sharder::makePartition() {
  Partition partition(function, shares.getRank(), shares.getRanks());
  for (BlockArgument argument : function.getArguments())
    if (ShardedAttr mark =
            getMark(function.getArgAttrDict(argument.getArgNumber())))
      partition.give(argument, shares.getCut(argument, mark.getDim()),
                     argument);
  for (OpOperand &result : terminator->getOpOperands())
    if (ShardedAttr mark =
            getMark(function.getResultAttrDict(result.getOperandNumber())))
      partition.want(result, shares.getCut(result.get(), mark.getDim()));
  for (Operation *op : mixing)
    partition.keepWhole(op);
  return partition;
}

bool Sharder::isWorthPacking(Value whole) const {
  return kPassesToPack * static_cast<double>(settings.costs.getBytes(whole)) <
         settings.link.latency * settings.costs.getMachine().bandwidth;
}

/// Turns a bucket into reduce-scatters, as far as its updates need only shares.
void Sharder::scatter(AllReduceStartOp bucket, const Partition &trial,
                      Partition &partition) {
  lap::WaitOp wait = getWait(bucket);
  SmallVector<SmallVector<unsigned>> messages(1);
  SmallVector<unsigned> kept;
  SmallVector<unsigned> dims(bucket.getNumOperands());
  for (auto [i, sum] : llvm::enumerate(wait.getResults())) {
    order.try_emplace(getParameter(bucket, i), order.size());
    auto parts = llvm::filter_to_vector(
        trial.getNeeds(sum), [](const Form &form) { return form.cut; });
    if (parts.size() != 1 ||
        parts[0] != shares.getCut(sum, parts[0].cut->dim)) {
      kept.push_back(i);
      continue;
    }
    dims[i] = parts[0].cut->dim;
    // One that travels alone is written straight into its message.
    (isWorthPacking(sum) ? messages[0] : messages.emplace_back()).push_back(i);
  }

  OpBuilder builder(bucket), later(wait);
  auto getParameters = [&](ArrayRef<unsigned> members) {
    return llvm::map_to_vector(members, [&](unsigned i) -> Attribute {
      return getParameter(bucket, i);
    });
  };
  for (ArrayRef<unsigned> members : messages) {
    if (members.empty())
      continue;
    auto wholes = llvm::map_to_vector(members, [&](unsigned i) {
      return Shares::Member{bucket.getOperand(i),
                            getSizes(bucket.getOperand(i)), dims[i]};
    });
    for (auto [i, share] :
         llvm::zip(members, shares.buildReduceScatter(
                                builder, later, wholes, bucket.getReduction(),
                                getParameters(members)))) {
      Value sum = UnrealizedConversionCastOp::create(later, share.getLoc(),
                                                     wait.getType(i), share)
                      .getResult(0);
      wait.getResult(i).replaceAllUsesWith(sum);
      partition.impose(sum.getDefiningOp(),
                       {{Form()}, {shares.getCut(sum, dims[i])}},
                       [](OpBuilder &, ValueRange reads) {
                         return SmallVector<Value>(reads);
                       });
    }
  }
  if (!kept.empty()) {
    auto gradients = llvm::map_to_vector(
        kept, [&](unsigned i) { return bucket.getOperand(i); });
    auto start = buildGradientStart(
        builder, bucket.getLoc(), gradients, getParameters(kept),
        bucket.getReduction(),
        getBucketLabel(getParameter(bucket, kept[0]), kept.size()));
    for (auto [i, sum] : llvm::zip(
             kept,
             lap::WaitOp::create(later, bucket.getLoc(), start).getResults()))
      wait.getResult(i).replaceAllUsesWith(sum);
  }
}

void Sharder::makePortsLocal() {
  auto localMark = [&](ShardedAttr mark, Type whole) {
    return ShardedAttr::get(
        mark.getContext(), mark.getGroup(), mark.getDim(),
        SizeAttr::get(mark.getContext(), getSizes(whole)[mark.getDim()]));
  };
  for (auto [i, argument] : llvm::enumerate(function.getArguments()))
    if (ShardedAttr mark = getMark(function.getArgAttrDict(i))) {
      function.setArgAttr(i, kShardedAttr, localMark(mark, argument.getType()));
      argument.setType(
          shares.getCut(argument, mark.getDim()).getPartType(argument));
    }
  for (auto [i, whole] : llvm::enumerate(function.getResultTypes()))
    if (ShardedAttr mark = getMark(function.getResultAttrDict(i)))
      function.setResultAttr(i, kShardedAttr, localMark(mark, whole));
  function.setType(FunctionType::get(function.getContext(),
                                     function.front().getArgumentTypes(),
                                     terminator->getOperandTypes()));
}

SmallVector<Attribute> Sharder::getNames(ArrayRef<OpOperand *> results) {
  SmallVector<Attribute> names;
  for (OpOperand *result : results)
    if (Attribute name =
            function.getResultAttr(result->getOperandNumber(), kNameAttr))
      names.push_back(name);
  return names;
}

/// The one result that `tensor` leads to, if it leads to nothing else.
static OpOperand *findOnlyResult(Value tensor) {
  SetVector<Value> reached;
  reached.insert(tensor);
  OpOperand *found = nullptr;
  for (size_t next = 0; next < reached.size(); ++next)
    for (OpOperand &use : reached[next].getUses()) {
      Operation *user =
          tensor.getParentBlock()->findAncestorOpInBlock(*use.getOwner());
      if (isa<func::ReturnOp>(user) ? std::exchange(found, &use) != nullptr
                                    : !isMemoryEffectFree(user))
        return nullptr;
      reached.insert_range(user->getResults());
    }
  return found;
}

void Sharder::buildJoins(ArrayRef<Join> joins) {
  std::optional<int64_t> ranks = shares.getRanks().getConstant();
  std::vector<int64_t> loads(ranks && shares.getRank().isConstant() ? *ranks
                                                                    : 0);
  DenseMap<OpOperand *, int64_t> owners;
  for (const Join &join : joins) {
    OpBuilder builder(join.placeholder);
    Value whole = join.getWhole(), own = join.getOwn();
    if (!join.form.cut) {
      auto start = AllReduceStartOp::create(
          builder, own.getLoc(), builder.getType<FutureType>(own.getType()),
          own, Reduction::Sum, group.getName(),
          builder.getStringAttr(getOriginName(own.getLoc())));
      whole.replaceAllUsesWith(
          lap::WaitOp::create(builder, own.getLoc(), start).getResult(0));
      continue;
    }
    // The axis becomes a dimension of its own.
    const Cut &cut = *join.form.cut;
    Sizes sizes = getSizes(whole);
    sizes[cut.dim] = cut.inner;
    sizes.insert(sizes.begin() + cut.dim, {cut.outer, cut.extent});
    Sizes local = sizes;
    local[cut.dim + 1] = cut.getCount();
    Shares::Member share{buildReshape(builder, own, local), sizes, cut.dim + 1};
    OpOperand *result = findOnlyResult(whole);
    Value joined;
    if (result && result->get() == whole) {
      gathered.push_back({result, share});
      continue;
    }
    if (!result || loads.empty() ||
        function.getResultAttr(result->getOperandNumber(), kShardedAttr)) {
      joined = shares.buildAllGather(builder, share, {})[0];
    } else {
      auto [owner, isNew] =
          owners.try_emplace(result, llvm::min_element(loads) - loads.begin());
      loads[owner->second] += settings.costs.getBytes(whole);
      if (isNew)
        gathered.push_back({result, std::nullopt, owner->second});
      joined =
          shares.buildGatherTo(builder, share, owner->second, getNames(result));
    }
    whole.replaceAllUsesWith(
        joined ? buildReshape(builder, joined, getSizes(whole))
               : buildZeros(builder, whole.getLoc(), whole.getType()));
  }
}

void Sharder::buildGathers() {
  // The next forward pass needs first those whose gradients came last.
  auto getPlace = [&](const Gathered &one) {
    SmallVector<Attribute> names = getNames(one.result);
    return std::pair(names.empty() ? 0 : order.lookup(names[0]),
                     one.result->getOperandNumber());
  };
  llvm::sort(gathered, [&](const Gathered &lhs, const Gathered &rhs) {
    return getPlace(lhs) > getPlace(rhs);
  });
  std::vector<SmallVector<const Gathered *>> messages;
  // For each element type, the message that small parameters join, and its
  // bytes.
  DenseMap<Type, std::pair<size_t, int64_t>> packs;
  for (const Gathered &one : gathered) {
    Value whole = one.result->get();
    if (!one.share || !isWorthPacking(whole)) {
      messages.push_back({&one});
      continue;
    }
    auto [pack, isNew] =
        packs.try_emplace(getElementTypeOrSelf(whole), messages.size(), 0);
    if (isNew)
      messages.emplace_back();
    auto &[position, bytes] = pack->second;
    messages[position].push_back(&one);
    bytes += settings.costs.getBytes(whole);
    if (settings.link.getSeconds(bytes) >
        kLatenciesInPack * settings.link.latency)
      packs.erase(pack);
  }

  OpBuilder builder(terminator);
  for (ArrayRef<const Gathered *> members : messages) {
    auto results = llvm::map_to_vector(
        members, [](const Gathered *one) { return one->result; });
    if (const Gathered &one = *members[0]; !one.share) {
      Value own = one.result->get();
      if (shares.getRank() != one.owner) {
        Value old = findOverwritten(function, one.result->getOperandNumber());
        own = old ? old : buildZeros(builder, own.getLoc(), own.getType());
      }
      one.result->set(
          shares.buildBroadcast(builder, own, one.owner, getNames(results)));
      continue;
    }
    auto own = llvm::map_to_vector(
        members, [](const Gathered *one) { return *one->share; });
    for (auto [result, whole] : llvm::zip(
             results, shares.buildAllGather(builder, own, getNames(results))))
      result->set(buildReshape(builder, whole, getSizes(result->get())));
  }
}

void Sharder::run() {
  findMixingOps();
  // A first look shows which share of each gradient the updates read.
  Partition trial = makePartition();
  trial.propagate();
  trial.findNeeds();
  Partition partition = makePartition();
  SmallVector<AllReduceStartOp> buckets;
  if (group.getName() == kGradientGroup)
    buckets = getGradientStarts(function);
  for (AllReduceStartOp bucket : buckets)
    scatter(bucket, trial, partition);
  for (AllReduceStartOp bucket : buckets) {
    getWait(bucket).erase();
    bucket.erase();
  }
  partition.propagate();
  partition.findNeeds();
  std::vector<Join> joins = partition.rewrite();
  makePortsLocal();
  buildJoins(joins);
  buildGathers();
  eraseDeadOps(function.front());
  recordMessages(function);
}

/// Gives the group over which the marked ports are sharded.
static FailureOr<GroupAttr> checkMarks(func::FuncOp function) {
  GroupAttr group;
  for (unsigned i = 0;
       i < function.getNumArguments() + function.getNumResults(); ++i) {
    bool isArgument = i < function.getNumArguments();
    unsigned own = isArgument ? i : i - function.getNumArguments();
    DictionaryAttr port = isArgument ? function.getArgAttrDict(own)
                                     : function.getResultAttrDict(own);
    ShardedAttr mark = getMark(port);
    if (!mark)
      continue;
    auto error = [&] {
      return emitError(function.getLoc(), isArgument ? "argument " : "result ")
             << own << " is sharded";
    };
    GroupAttr named = findGroup(function, mark.getGroup());
    if (!named || (group && group != named))
      return error() << " over " << mark.getGroup()
                     << (named ? ", and others over another group"
                               : ", which lap.groups lacks");
    if (mark.getDim() >= getSizes(isArgument ? function.getArgumentTypes()[own]
                                             : function.getResultTypes()[own])
                             .size())
      return error() << " along dimension " << mark.getDim()
                     << ", which it lacks";
    if (port.contains(kStridesAttr))
      return error() << ", so it cannot have " << kStridesAttr;
    group = named;
  }
  return group;
}

namespace {
struct Shard : shiplap::impl::ShardBase<Shard> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!needsSharding(function))
      return;
    if (failed(normaliseInput(function)))
      return signalPassFailure();
    FailureOr<GroupAttr> group = checkMarks(function);
    FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
    if (failed(group) || failed(settings))
      return signalPassFailure();
    Sharder(function, *group, *settings).run();
  }
};
} // namespace
