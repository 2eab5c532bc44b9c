#include "passes/analysis/Groups.h"
#include "passes/analysis/Settings.h"
#include "passes/analysis/Strides.h"
#include "passes/analysis/Timeline.h"
#include "passes/schedule/Passes.h"
#include "passes/schedule/Schedule.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"

#include <set>

namespace shiplap {
#define GEN_PASS_DEF_OVERLAP
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

/// A transfer is given this many times its modelled duration, since an early
/// wait costs more than a late one.
static constexpr double kSlack = 2;
/// The ops that move up to fill one wait may hold this much memory, or this
/// many times the collective's bytes if that is more.
static constexpr int64_t kFillBytes = 64 << 20;
static constexpr int64_t kFillFactor = 8;

static bool startsReduction(Operation *op) {
  return isOnGradientGroup(op) &&
         isa<lap::AllReduceStartOp, lap::ReduceScatterStartOp>(op);
}

/// Marks the updates that no reduction needs, and all that follows them. A step
/// is done whole or not at all, so these come after everything else.
static std::vector<bool> findLastOps(const Schedule &schedule) {
  std::vector<bool> last = findUpdates(schedule);
  last.resize(schedule.size());
  std::vector<bool> isNeeded(schedule.size());
  for (int position = schedule.size(); position-- > 0;) {
    const Schedule::Node &node = schedule[position];
    isNeeded[position] = startsReduction(node.op) ||
                         llvm::any_of(node.users, [&](int user) -> bool {
                           return isNeeded[user];
                         });
    if (isNeeded[position] || isa<lap::WaitOp>(node.op))
      last[position] = false;
  }
  for (int position = 0; position < schedule.size(); ++position)
    if (llvm::any_of(schedule[position].needs,
                     [&](int need) -> bool { return last[need]; }))
      last[position] = true;
  return last;
}

/// Whether `op` only adds a tensor up, as a gradient's norm does.
static bool isSum(Operation *op) {
  auto isReduced = [](Value result) {
    auto generic = skipViews(result).getDefiningOp<linalg::GenericOp>();
    return generic && generic.getNumReductionLoops();
  };
  if (isa<lap::FusionOp>(op))
    return llvm::all_of(op->getRegion(0).front().getTerminator()->getOperands(),
                        isReduced);
  return op->getNumResults() && llvm::all_of(op->getResults(), isReduced);
}

namespace {

/// A list scheduler. Free ops and waits are placed only when something needs
/// them.
class Overlapper {
public:
  Overlapper(func::FuncOp function, const ScheduleSettings &settings)
      : settings(settings), schedule(function.front(), hasOrderedEffect),
        unmet(schedule.size()), arrivals(schedule.size()),
        isLast(findLastOps(schedule)) {}

  void run();

private:
  bool isCompute(int position) const;
  void becomeReady(int position);
  void release(int position);
  void placeWithNeeds(int position);
  void place(int position);
  void placeComputeBefore(int end);
  void fill(int wait);
  void startReadyCollectives();
  void finishForwardPass();
  void placeStarts();
  void awaitReductions();

  const ScheduleSettings &settings;
  Schedule schedule;
  /// For each op, how many of its needs are unmet. A free op counts as met as
  /// soon as its own are.
  std::vector<size_t> unmet;
  /// The compute ops that could run now, and the start that could.
  std::set<int> ready;
  std::optional<int> readyStart;
  /// For each placed start, when its transfer is taken to end.
  std::vector<double> arrivals;
  /// As `findLastOps` gives it, until the turn of those ops has come.
  std::vector<bool> isLast;
  /// Those of them that could run now.
  std::set<int> held;
  /// The waits of the parameters' gathers that have started.
  std::set<int> gathers;
  /// Likewise for exchanges of keys.
  std::set<int> exchanges;
  bool isInForward = true;
  Timeline timeline;
};

} // namespace

bool Overlapper::isCompute(int position) const {
  Operation *op = schedule[position].op;
  return !isFree(op) && !isa<lap::StartOpInterface, lap::WaitOp>(op);
}

void Overlapper::becomeReady(int position) {
  if (isLast[position])
    held.insert(position);
  else if (isCompute(position))
    ready.insert(position);
  else if (isa<lap::StartOpInterface>(schedule[position].op))
    readyStart = position;
}

/// Tells the users of an op that it is met.
void Overlapper::release(int position) {
  SmallVector<int> met{position};
  while (!met.empty())
    for (int user : schedule[met.pop_back_val()].users) {
      if (--unmet[user] > 0)
        continue;
      if (isFree(schedule[user].op))
        met.push_back(user);
      else
        becomeReady(user);
    }
}

/// Places an op whose needs are met.
void Overlapper::place(int position) {
  if (schedule[position].placed)
    return;
  Operation *op = schedule[position].op;
  // Gathers arrive in order. One that no kernel reads would otherwise be waited
  // for last, and so hold up the next step's first layer.
  if (gathers.erase(position))
    while (!gathers.empty() && *gathers.begin() < position)
      place(*gathers.begin());
  if (isOnGradientGroup(op) &&
      isa<lap::AllGatherStartOp, lap::BroadcastStartOp>(op))
    gathers.insert(schedule.getPosition(*op->user_begin()));
  exchanges.erase(position);
  if (isKeyExchange(op))
    exchanges.insert(schedule.getPosition(*op->user_begin()));
  schedule.place(position);
  ready.erase(position);
  held.erase(position);
  timeline.run(settings.costs.getSeconds(op));
  if (auto start = dyn_cast<lap::StartOpInterface>(op)) {
    readyStart.reset();
    arrivals[position] = timeline.send(kSlack * settings.getSeconds(start));
  }
  release(position);
}

void Overlapper::startReadyCollectives() {
  while (readyStart &&
         (exchanges.empty() || !isOnGradientGroup(schedule[*readyStart].op)))
    place(*readyStart);
}

/// The sums that need only some of the gradients run while the others travel.
void Overlapper::awaitReductions() {
  for (int position = 0; position < schedule.size(); ++position) {
    Operation *op = schedule[position].op;
    if (!startsReduction(op))
      continue;
    place(schedule.getPosition(*op->user_begin()));
    for (int next : llvm::to_vector(held))
      if (isSum(schedule[next].op) && !schedule[next].returned)
        place(next);
  }
}

/// Runs independent ops until the collective of `wait` should have ended.
void Overlapper::fill(int wait) {
  Operation *op = schedule[wait].op;
  double arrival = arrivals[schedule[wait].needs[0]];
  int64_t budget = std::max(
      kFillBytes, kFillFactor * settings.costs.getBytes(op->getResults()));
  while (!ready.empty()) {
    int next = *ready.begin();
    // An op that stood before the wait stays before it.
    if (next > wait) {
      budget -= settings.costs.getBytes(schedule[next].op->getResults());
      // Keys that were packed early would only take memory.
      if (timeline.getNow() >= arrival || budget < 0 ||
          exchanges.contains(wait) ||
          llvm::any_of(schedule[next].op->getUsers(), isKeyExchange))
        break;
    }
    place(next);
    startReadyCollectives();
  }
}

void Overlapper::placeWithNeeds(int position) {
  for (int missing : schedule.getMissing(position)) {
    Operation *op = schedule[missing].op;
    if (isFree(op))
      continue;
    if (isa<lap::WaitOp>(op))
      fill(missing);
    place(missing);
    startReadyCollectives();
  }
}

void Overlapper::placeComputeBefore(int end) {
  for (int position = 0; position < end; ++position)
    if (!schedule[position].placed && isCompute(position) && !isLast[position])
      placeWithNeeds(position);
}

/// Places the whole forward pass before any gradient, so that each chunk of
/// logits is freed before the next is made.
void Overlapper::finishForwardPass() {
  int end = 0;
  for (int position = 0; position < schedule.size(); ++position)
    if (auto saved = dyn_cast<lap::SavedOp>(schedule[position].op);
        saved && !isLast[position])
      if (Operation *producer = skipViews(saved).getDefiningOp())
        end = std::max(end, schedule.getPosition(producer));
  for (int position = 0; position < end; ++position)
    if (isCompute(position))
      placeWithNeeds(position);
}

void Overlapper::placeStarts() {
  for (int position = 0; position < schedule.size(); ++position) {
    if (!isa<lap::StartOpInterface>(schedule[position].op) || isLast[position])
      continue;
    if (isOnGradientGroup(schedule[position].op) &&
        std::exchange(isInForward, false))
      finishForwardPass();
    if (isKeyExchange(schedule[position].op))
      placeComputeBefore(position);
    while (isOnGradientGroup(schedule[position].op) && !exchanges.empty())
      placeWithNeeds(*exchanges.begin());
    placeWithNeeds(position);
    // The ops that this start overtook run beside it. They are not put off any
    // further, as they keep their operands alive.
    while (!ready.empty() && *ready.begin() < position) {
      place(*ready.begin());
      startReadyCollectives();
    }
  }
  placeComputeBefore(schedule.size());
}

void Overlapper::run() {
  SmallVector<int> sources;
  for (int position = 0; position < schedule.size(); ++position)
    if (unmet[position] = schedule[position].needs.size(); !unmet[position])
      sources.push_back(position);
  for (int position : sources)
    isFree(schedule[position].op) ? release(position) : becomeReady(position);
  startReadyCollectives();
  placeStarts();
  if (llvm::is_contained(isLast, true)) {
    awaitReductions();
    isLast.assign(isLast.size(), false);
    for (int position : std::exchange(held, {}))
      becomeReady(position);
    startReadyCollectives();
    placeStarts();
  }
  schedule.apply();
}

namespace {
struct Overlap : shiplap::impl::OverlapBase<Overlap> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (function.getOps<lap::WaitOp>().empty())
      return;
    FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
    if (failed(settings))
      return signalPassFailure();
    Overlapper(function, *settings).run();
  }
};
} // namespace
