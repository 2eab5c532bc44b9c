#include "passes/memory/Temporaries.h"

#include "passes/analysis/Replay.h"
#include "passes/analysis/Strides.h"
#include "passes/memory/FusionParts.h"
#include "passes/schedule/Schedule.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

/// No buffer counts for more, so that sums of bytes cannot overflow.
static constexpr double kMostBufferBytes = 1e14;

static int64_t getBufferBytes(const Buffer &buffer, ArrayRef<int64_t> symbols) {
  double bytes = static_cast<double>(buffer.count.evaluate(symbols)) *
                 static_cast<double>(getElementBytes(buffer.element));
  return static_cast<int64_t>(std::clamp(bytes, 0.0, kMostBufferBytes));
}

static bool canRepeat(Operation *op) {
  // A user's own op may draw random numbers without saying so.
  if (auto call = dyn_cast<CallOp>(op))
    return call.getPure() && call.getCallee().starts_with("aten.");
  return isPure(op);
}

/// What computing one result of an op again would read, and its seconds.
static std::pair<SmallVector<Value>, double>
findRecipe(Value result, const CostModel &costs) {
  Operation *op = result.getDefiningOp();
  auto fusion = dyn_cast<FusionOp>(op);
  if (!fusion || op->getNumResults() == 1)
    return {op->getOperands(), costs.getSeconds(op)};
  SmallVector<Value> reads =
      FusionPart(fusion, result, /*readsResults=*/true).getReads();
  auto bytes =
      static_cast<double>(costs.getBytes(reads) + costs.getBytes(result));
  return {reads, costs.getMachine().getSeconds(bytes, 0, 1)};
}

/// The results of an op, in the order in which they may read each other.
static SmallVector<Value> sortResults(Operation *op) {
  SmallVector<Value> results(op->getResults());
  if (isa<FusionOp>(op))
    llvm::sort(results, [](Value a, Value b) {
      Operation *first = getYielded(a).getDefiningOp(),
                *second = getYielded(b).getDefiningOp();
      return second && (!first || first->isBeforeInBlock(second));
    });
  return results;
}

/// Gives a run of waits all its idle time at its first.
static void findIdleTimes(func::FuncOp function,
                          const ScheduleSettings &settings,
                          ArrayRef<Operation *> ops,
                          RecomputeProblem &problem) {
  problem.idle.resize(ops.size());
  Replay replay{Timeline(settings.backlog)};
  size_t next = 0;
  double idle = 0;
  replay.play(function, settings, [&](Operation *op, double) {
    const Timeline &timeline = replay.getTimeline();
    double earlier =
        std::exchange(idle, timeline.getNow() - timeline.getCompute());
    for (; ops[next] != op; ++next)
      if (isa<WaitOp>(ops[next]))
        problem.idle[next] = idle - std::exchange(earlier, idle);
  });
  problem.mostSeconds = replay.getTimeline().getCompute();
}

Temporaries::Temporaries(func::FuncOp function, const Layouts &layouts,
                         const ScheduleSettings &settings) {
  auto getBytes = [&](unsigned buffer) {
    return getBufferBytes(layouts.buffers[buffer], getTypicalSymbols(function));
  };
  DenseSet<unsigned> lasting;
  lasting.insert_range(llvm::seq(function.getNumArguments()));
  for (Value result : function.front().getTerminator()->getOperands())
    lasting.insert(layouts.tensors.at(result).buffer);
  for (unsigned buffer : lasting)
    otherBytes += getBytes(buffer);
  auto findTemporary = [&](Value tensor) -> std::optional<unsigned> {
    auto layout = layouts.tensors.find(tensor);
    if (layout == layouts.tensors.end() ||
        lasting.contains(layout->second.buffer))
      return std::nullopt;
    return layout->second.buffer;
  };

  // Buffers are numbered in the order of their last writes.
  SmallVector<Value> written;
  for (Operation &op : function.front().without_terminator())
    if (!isFree(&op)) {
      ops.push_back(&op);
      llvm::append_range(written, sortResults(&op));
    }
  llvm::SetVector<unsigned> lastFirst;
  for (Value tensor : llvm::reverse(written))
    if (std::optional<unsigned> buffer = findTemporary(tensor))
      lastFirst.insert(*buffer);
  DenseMap<unsigned, int> numbers;
  for (unsigned buffer : llvm::reverse(lastFirst)) {
    numbers[buffer] = static_cast<int>(problem.buffers.size());
    problem.buffers.push_back({.bytes = getBytes(buffer), .canRefill = true});
  }
  contents.resize(numbers.size());
  auto findNumbers = [&](ValueRange tensors) {
    llvm::SmallSetVector<int, 4> found;
    for (Value tensor : tensors)
      if (std::optional<unsigned> buffer = findTemporary(tensor);
          buffer && numbers.contains(*buffer))
        found.insert(numbers.at(*buffer));
    return found;
  };

  // Every rank's update must give the same bits, whatever each recomputes.
  Schedule schedule(function.front(), hasOrderedEffect);
  std::vector<bool> updates = findUpdates(schedule);
  problem.end = static_cast<int>(llvm::find_if(ops, llvm::IsaPred<FaultedOp>) -
                                 ops.begin());
  for (int position = 0; position < std::ssize(ops); ++position) {
    Operation *op = ops[position];
    // A collective has its operands and its results from its start to its wait.
    SmallVector<Value> results(op->getResults()), reads(op->getOperands());
    if (isa<StartOpInterface>(op))
      results = op->user_begin()->getResults();
    else if (auto wait = dyn_cast<WaitOp>(op))
      reads = wait.getFuture().getDefiningOp()->getOperands();
    bool repeats = canRepeat(op) &&
                   (updates.empty() || !updates[schedule.getPosition(op)]);
    for (Value result : results)
      for (int number : findNumbers(result)) {
        RecomputeProblem::Buffer &buffer = problem.buffers[number];
        if (contents[number].empty())
          buffer.begun = position;
        contents[number].push_back(result);
        buffer.filled = position;
        buffer.canSkip = buffer.begun == position &&
                         (isa<FusionOp>(op) || op->getNumResults() == 1);
        // What has read a part of it would get the next life's.
        buffer.canRefill &= repeats && buffer.readers.empty();
        if (!buffer.canRefill)
          continue;
        auto [inputs, seconds] = findRecipe(result, settings.costs);
        buffer.seconds += seconds;
        for (int input : findNumbers(inputs))
          if (input != number && !llvm::is_contained(buffer.inputs, input))
            buffer.inputs.push_back(input);
      }
    for (int number : findNumbers(reads)) {
      RecomputeProblem::Buffer &buffer = problem.buffers[number];
      buffer.canRefill &= isMemoryEffectFree(op) || isa<CallOp>(op);
      if (buffer.filled != position)
        buffer.readers.push_back(position);
    }
  }
  for (int number = 0; number < std::ssize(problem.buffers); ++number)
    for (int input : problem.buffers[number].inputs)
      problem.buffers[input].canRefill &= input < number;
  findIdleTimes(function, settings, ops, problem);
}
