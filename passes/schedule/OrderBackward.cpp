#include "passes/analysis/GradientSync.h"
#include "passes/analysis/Settings.h"
#include "passes/schedule/Passes.h"
#include "passes/schedule/Schedule.h"

namespace shiplap {
#define GEN_PASS_DEF_ORDERBACKWARD
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

/// The chain is the ops that several gradients need, such as the gradients of
/// activations. Every other op belongs to one job. This owns the chain's ops.
static constexpr int kChain = -1;
/// The trigger of an op that needs nothing from the chain.
static constexpr int kAtOnce = -1;
/// Gradients that are held back keep at most this share of the arguments' bytes
/// alive. Those are mostly saved activations, which are dead by then.
static constexpr double kHeldShare = 0.25;
static constexpr size_t kMaxHeld = 256;
/// The least share of the backward's time that holding back must save.
static constexpr double kMinGain = 0.002;

namespace {

/// One all-reduce, with the ops that serve it alone.
struct Job {
  int start;
  double compute = 0, transfer = 0;
  /// The bytes of the chain's results that it reads.
  int64_t reads = 0;
  /// Its first bucket in a fixed plan.
  unsigned bucket = 0;
  /// It is some rows of a large gradient.
  bool piece = false;
  /// It is held back, to run beside the last transfer.
  bool held = false;
};

class BackwardOrder {
public:
  BackwardOrder(func::FuncOp function, const ScheduleSettings &settings)
      : function(function), settings(settings),
        schedule(function.front(), keepsOrderBesideGradients) {}

  void run() {
    findOwners();
    findTriggers();
    describeJobs();
    holdBack();
    place();
  }

private:
  void findOwners();
  void findTriggers();
  void describeJobs();
  void holdBack();
  void place();
  int64_t getBytesRead(int position, bool chainOnly) const;
  double estimateFinish(ArrayRef<Job *> order) const;
  SmallVector<Job *> sortJobs();
  int getTrigger(const Job &job) const { return triggers[job.start]; }

  func::FuncOp function;
  const ScheduleSettings &settings;
  Schedule schedule;
  std::vector<Job> jobs;
  /// For each op: its job, or kChain.
  std::vector<int> owners;
  /// For each op: the last op of the chain that it must follow.
  std::vector<int> triggers;
  /// The seconds of the chain before each position.
  std::vector<double> chainSeconds;
};

} // namespace

void BackwardOrder::findOwners() {
  owners.assign(schedule.size(), kChain);
  // Whether an op is a gradient's start, or a view that only leads to such.
  std::vector<bool> delivers(schedule.size());
  for (int position = schedule.size(); position-- > 0;) {
    const Schedule::Node &node = schedule[position];
    if (isGradientStart(node.op)) {
      owners[position] = jobs.size();
      jobs.push_back({position});
      delivers[position] = true;
      continue;
    }
    // What the forward pass saves is made there, whichever gradient it serves.
    if (node.returned || node.users.empty() || !isMemoryEffectFree(node.op) ||
        isa<lap::SavedOp>(node.op))
      continue;
    // One kernel may make several gradients, as a norm's weight and bias.
    bool last = llvm::all_of(node.users, [&](int u) { return delivers[u]; });
    int owner = owners[node.users[0]];
    if (last ||
        llvm::all_of(node.users, [&](int u) { return owners[u] == owner; }))
      owners[position] = owner;
    delivers[position] = last && isFree(node.op);
  }
}

void BackwardOrder::findTriggers() {
  triggers.assign(schedule.size(), kAtOnce);
  chainSeconds.assign(1, 0);
  SmallVector<int> chain;
  for (int position = 0; position < schedule.size(); ++position) {
    Operation *op = schedule[position].op;
    bool inChain = owners[position] == kChain && !isFree(op);
    for (int need : schedule[position].needs)
      triggers[position] = std::max(triggers[position], triggers[need]);
    if (inChain) {
      triggers[position] = position;
      chain.push_back(position);
    }
    chainSeconds.push_back(chainSeconds.back() +
                           (inChain ? settings.costs.getSeconds(op) : 0));
  }
  // If the chain is about to start a collective of its own, a weight gradient
  // does better to run beside it than before it.
  for (const Job &job : jobs) {
    ArrayRef<int> next(llvm::upper_bound(chain, getTrigger(job)), chain.end());
    for (int position : next.take_front(2)) {
      Operation *op = schedule[position].op;
      if (isa<lap::StartOpInterface>(op))
        triggers[job.start] = position;
      // The gradient cannot pass a lap.faulted.
      if (isa<lap::StartOpInterface, lap::FaultedOp>(op))
        break;
    }
  }
}

/// The bytes of the temporaries that an op reads, directly or through views.
int64_t BackwardOrder::getBytesRead(int position, bool chainOnly) const {
  int64_t bytes = 0;
  for (Value operand : schedule[position].op->getOperands()) {
    Value whole = operand;
    while (auto view = whole.getDefiningOp<lap::ViewOpInterface>())
      whole = view.getSource();
    Operation *producer = whole.getDefiningOp();
    if (producer && !isa<tensor::EmptyOp, linalg::FillOp>(producer) &&
        (!chainOnly || owners[schedule.getPosition(producer)] == kChain))
      bytes += settings.costs.getBytes(whole);
  }
  return bytes;
}

void BackwardOrder::describeJobs() {
  for (int position = 0; position < schedule.size(); ++position) {
    Operation *op = schedule[position].op;
    if (owners[position] == kChain || isFree(op))
      continue;
    Job &job = jobs[owners[position]];
    if (position != job.start) {
      job.compute += settings.costs.getSeconds(op);
      job.reads += getBytesRead(position, /*chainOnly=*/true);
      continue;
    }
    job.transfer =
        settings.costs.getBytes(op->getOperands()) / settings.link.bandwidth;
    job.piece = op->hasAttr(lap::kPieceAttr);
    if (settings.plan)
      job.bucket =
          settings.plan->placements.at(getParameter(op)).buckets.front();
  }
}

SmallVector<Job *> BackwardOrder::sortJobs() {
  SmallVector<Job *> order(llvm::make_pointer_range(jobs));
  // Of the jobs that one op of the chain sets free, those that give the link
  // more work than they take to compute go first.
  auto key = [&](const Job *job) {
    return std::tuple(job->held, job->held ? job->bucket : 0, getTrigger(*job),
                      job->bucket, job->piece || job->compute > job->transfer,
                      job->start);
  };
  llvm::sort(order, [&](Job *lhs, Job *rhs) { return key(lhs) < key(rhs); });
  return order;
}

/// When the last op or transfer ends, leaving latencies to the planner.
double BackwardOrder::estimateFinish(ArrayRef<Job *> order) const {
  double chain = 0, computed = 0, arrived = 0;
  for (bool held : {false, true})
    for (const Job *job : order) {
      if (job->held != held)
        continue;
      chain = std::max(chain, chainSeconds[getTrigger(*job) + 1]);
      computed += job->compute;
      arrived = std::max(arrived, chain + computed) + job->transfer;
    }
  return std::max(arrived, chainSeconds.back() + computed);
}

void BackwardOrder::holdBack() {
  SmallVector<Job *> order = sortJobs();
  const Job &last = *order.back();
  double budget = kHeldShare * settings.costs.getBytes(function.getArguments());
  double best = estimateFinish(order), threshold = kMinGain * best;
  SmallVector<Job *> held;
  size_t keep = 0;
  for (Job *job : llvm::reverse(order)) {
    if (job->piece || getTrigger(*job) == getTrigger(last) ||
        (settings.plan ? job->bucket <= last.bucket
                       : job->compute <= job->transfer + settings.link.latency))
      continue;
    budget -= job->reads;
    if (budget < 0 || held.size() == kMaxHeld)
      break;
    job->held = true;
    held.push_back(job);
    if (double finish = estimateFinish(order);
        settings.plan || finish < best - threshold) {
      best = finish;
      keep = held.size();
    }
  }
  for (Job *job : llvm::drop_begin(held, keep))
    job->held = false;
}

void BackwardOrder::place() {
  // What to place before each position of the chain.
  std::vector<SmallVector<int, 2>> before(schedule.size() + 1);
  int trigger = kAtOnce;
  for (const Job *job : sortJobs()) {
    trigger = std::max(trigger, getTrigger(*job));
    before[trigger + 1].push_back(job->start);
  }
  // An op that needs only arguments and saved tensors waits until it is wanted.
  // Its trigger lies in the forward pass.
  std::vector<bool> canWait(schedule.size());
  for (int position = 0; position < schedule.size(); ++position) {
    Operation *op = schedule[position].op;
    canWait[position] =
        isa<lap::SavedOp>(op) ||
        (triggers[position] != position &&
         llvm::all_of(schedule[position].needs,
                      [&](int need) -> bool { return canWait[need]; }));
    if (owners[position] == kChain || isFree(op))
      continue;
    const Job &job = jobs[owners[position]];
    if (!job.piece && !job.held && !canWait[position] &&
        triggers[position] < getTrigger(job) &&
        settings.costs.getBytes(op->getResults()) <=
            getBytesRead(position, /*chainOnly=*/false))
      before[triggers[position] + 1].push_back(position);
  }
  for (int position = 0; position <= schedule.size(); ++position) {
    for (int early : before[position])
      schedule.place(early);
    if (position < schedule.size() && triggers[position] == position)
      schedule.place(position);
  }
  schedule.apply();
}

namespace {
struct OrderBackward : shiplap::impl::OrderBackwardBase<OrderBackward> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (getGradientStarts(function).empty())
      return;
    FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
    if (failed(settings))
      return signalPassFailure();
    BackwardOrder(function, *settings).run();
    if (settings->plan)
      startBucketsInTime(function, *settings->plan);
  }
};
} // namespace
