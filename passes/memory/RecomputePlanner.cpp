// A *drop* ends a buffer's life at some op, and whatever needs the buffer later
// begins a new life by refilling it. A refill needs the buffer's inputs in
// turn, so any set of drops is a valid plan. The planner adds drops at the peak
// until that is low enough, and then takes back those that it can do without.
#include "passes/memory/RecomputePlanner.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <utility>

using namespace shiplap;

/// A move may also refill the inputs of its buffer, and theirs, so many deep.
static constexpr int kDepths[] = {0, 1, 2, 3, 5, 8};
/// An input that is this many times smaller than the buffer is simply kept.
static constexpr int64_t kSmallInput = 16;
/// A move must free one part in this many of the peak.
static constexpr int64_t kFinestMove = 8192;
/// The best of so many moves that help is taken, if none is as good as hoped.
static constexpr int kMostRivals = 6;
/// It gives up after so many detours in a row that lead no lower.
static constexpr int kMostDetours = 12;
/// When nothing is worth its time, time is made this much cheaper.
static constexpr double kPriceStep = 0.7;
/// No move is taken that costs more than so many times what the worst promises.
static constexpr double kMostSurprise = 64;
/// Free work counts for this share, so that the least of it is done.
static constexpr double kShareOfFreeWork = 1e-3;
static constexpr int kNever = INT_MAX;

namespace {
struct Drop {
  int buffer, after;
  /// The refill runs here at the latest: at a wait that hides it.
  int refillAt = kNever;
  bool operator==(const Drop &) const = default;
};

struct Move {
  /// The first is the point of it, and the others are of its inputs.
  std::vector<Drop> drops;
  int64_t freed = 0;
  double seconds = 0;
  double getWorth() const { return static_cast<double>(freed) / seconds; }
};

using MoveName = std::tuple<int, int, size_t>;

/// Before the op at `position`, by `lead` refills. That op itself has 0.
struct Moment {
  int position = -1, lead = 0;
};

/// A buffer's first life, or that after one of its drops.
struct Life {
  int after = -1, refillAt = kNever;
  int firstNeed = kNever;
  Moment begin, end;
  bool isLived() const { return end.position >= 0; }
};

/// What follows from a set of drops.
struct Outcome {
  /// A buffer's lives are those from `firstLife[buffer]` up to the next's.
  std::vector<Life> lives;
  std::vector<int> firstLife;
  std::vector<RecomputePlan::Refill> refills;
  /// For each op: the most that is alive during it and the refills before it,
  /// and the seconds of those refills.
  std::vector<int64_t> bytes;
  std::vector<double> work;
  int64_t peak = 0;
  int peakAt = 0, peaks = 0;
  double seconds = 0;

  bool isLowerThan(const Outcome &other) const {
    return std::pair(peak, peaks) < std::pair(other.peak, other.peaks);
  }
  /// The life that serves a need at that position.
  int findLife(int buffer, int position) const {
    int life = firstLife[buffer], end = firstLife[buffer + 1];
    while (life + 1 < end && lives[life + 1].after < position)
      ++life;
    return life;
  }
  void need(int buffer, Moment when) {
    Life &life = lives[findLife(buffer, when.position)];
    life.firstNeed = std::min(life.firstNeed, when.position);
    if (when.position > life.end.position)
      life.end = when;
  }
};

class Planner {
public:
  /// A refill may make memory rise elsewhere, which later moves must undo. With
  /// `isWary`, a move counts as dearer for that.
  Planner(const RecomputeProblem &problem, bool isWary)
      : problem(problem), isWary(isWary), buffers(problem.buffers),
        drops(buffers.size()), now(evaluate()) {}

  Outcome run(int64_t limit);

private:
  Outcome evaluate() const;
  void addUpBytes(Outcome &outcome, const std::vector<int> &refillCounts) const;
  void apply(const Move &move);
  void undo(const Move &move);

  std::vector<int> findNextNeeds() const;
  Move estimate(int buffer, int need, int depth) const;
  std::vector<Move> listMoves() const;
  double getSurprise(const Move &move) const;
  bool lowerPeak(double leastWorth);
  bool takeDetour(double leastWorth);
  void takeBackSpareMoves(int64_t most);

  const RecomputeProblem &problem;
  bool isWary;
  const std::vector<RecomputeProblem::Buffer> &buffers;
  /// For each buffer, in the order of their positions.
  std::vector<std::vector<Drop>> drops;
  Outcome now;
  std::vector<Move> moves;
  /// Moves that have not helped, by `identify`.
  std::set<MoveName> refused;
  /// How many times its estimate a move has cost when it was last tried.
  std::map<MoveName, double> surprises;
};
} // namespace

static MoveName identify(const Move &move) {
  return {move.drops[0].buffer, move.drops[0].refillAt, move.drops.size()};
}

static double getCost(double work, double idle) {
  return std::max(work - idle, 0.0) + kShareOfFreeWork * work;
}

Outcome Planner::evaluate() const {
  Outcome outcome;
  int count = static_cast<int>(buffers.size());
  outcome.lives.reserve(2 * buffers.size());
  for (const std::vector<Drop> &own : drops) {
    outcome.firstLife.push_back(static_cast<int>(outcome.lives.size()));
    outcome.lives.emplace_back();
    for (const Drop &drop : own)
      outcome.lives.push_back({drop.after, drop.refillAt});
  }
  outcome.firstLife.push_back(static_cast<int>(outcome.lives.size()));
  for (int number = 0; number < count; ++number)
    for (int reader : buffers[number].readers)
      outcome.need(number, {reader});

  // Readers come before their inputs, so each buffer's needs are all known.
  outcome.work.resize(problem.idle.size());
  std::vector<int> refillCounts(problem.idle.size());
  for (int number = count; number-- > 0;) {
    const RecomputeProblem::Buffer &buffer = buffers[number];
    int first = outcome.firstLife[number], end = outcome.firstLife[number + 1];
    outcome.lives[first].begin = {buffer.begun};
    if (first + 1 == end || !buffer.canSkip)
      outcome.need(number, {buffer.filled});
    for (int later = first + 1; later < end; ++later) {
      Life &life = outcome.lives[later];
      if (!life.isLived())
        continue;
      int position = std::min(life.firstNeed, life.refillAt);
      life.begin = {position, ++refillCounts[position]};
      outcome.refills.push_back({number, position});
      outcome.work[position] += buffer.seconds;
      for (int input : buffer.inputs)
        outcome.need(input, life.begin);
    }
  }
  for (size_t position = 0; position < problem.idle.size(); ++position)
    if (refillCounts[position])
      outcome.seconds +=
          getCost(outcome.work[position], problem.idle[position]);
  addUpBytes(outcome, refillCounts);
  return outcome;
}

void Planner::addUpBytes(Outcome &outcome,
                         const std::vector<int> &refillCounts) const {
  // Each op and each refill has a slot, in the order in which they run.
  std::vector<int> slotOf(refillCounts.size());
  int slots = 0;
  for (size_t position = 0; position < slotOf.size(); ++position) {
    slots += refillCounts[position];
    slotOf[position] = slots++;
  }
  std::vector<int64_t> changes(slots + 1);
  for (size_t number = 0; number < buffers.size(); ++number)
    for (int at = outcome.firstLife[number]; at < outcome.firstLife[number + 1];
         ++at)
      if (const Life &life = outcome.lives[at]; life.isLived()) {
        int64_t bytes = buffers[number].bytes;
        changes[slotOf[life.begin.position] - life.begin.lead] += bytes;
        changes[slotOf[life.end.position] - life.end.lead + 1] -= bytes;
      }
  outcome.bytes.resize(slotOf.size());
  int64_t alive = 0;
  for (int position = 0, slot = 0; slot < slots; ++position) {
    int64_t &most = outcome.bytes[position];
    while (slot <= slotOf[position]) {
      alive += changes[slot++];
      most = std::max(most, alive);
    }
    if (most > outcome.peak) {
      outcome.peak = most;
      outcome.peakAt = position;
      outcome.peaks = 0;
    }
    outcome.peaks += most == outcome.peak;
  }
}

void Planner::apply(const Move &move) {
  for (const Drop &drop : move.drops) {
    std::vector<Drop> &own = drops[drop.buffer];
    own.insert(std::ranges::upper_bound(own, drop.after, {}, &Drop::after),
               drop);
  }
}

void Planner::undo(const Move &move) {
  for (const Drop &drop : move.drops) {
    std::vector<Drop> &own = drops[drop.buffer];
    own.erase(std::ranges::find(own, drop));
  }
}

/// For each buffer, the first position after the peak's that needs it. That is
/// the peak's own if the op there reads it.
std::vector<int> Planner::findNextNeeds() const {
  std::vector<int> next(buffers.size(), kNever);
  for (size_t number = 0; number < buffers.size(); ++number) {
    const std::vector<int> &readers = buffers[number].readers;
    if (auto reader = std::ranges::lower_bound(readers, now.peakAt);
        reader != readers.end())
      next[number] = *reader;
  }
  for (auto [buffer, position] : now.refills)
    if (position > now.peakAt)
      for (int input : buffers[buffer].inputs)
        next[input] = std::min(next[input], position);
  return next;
}

/// What dropping the buffer at the peak would free and cost, by a look at its
/// inputs alone.
Move Planner::estimate(int buffer, int need, int depth) const {
  Move move{{{buffer, now.peakAt}}, buffers[buffer].bytes};
  std::vector<std::pair<int, int>> seen{{buffer, depth}};
  for (size_t next = 0; next < seen.size(); ++next) {
    auto [own, depthLeft] = seen[next];
    if (depthLeft < 0)
      continue;
    move.seconds += buffers[own].seconds;
    for (int input : buffers[own].inputs) {
      const Life &life = now.lives[now.findLife(input, need)];
      if (life.end.position >= now.peakAt ||
          std::ranges::count(seen, input, &std::pair<int, int>::first))
        continue;
      bool isDropped = life.after >= 0 && !life.isLived();
      bool drop = !isDropped && depthLeft > 0 && buffers[input].canRefill &&
                  buffers[input].bytes > buffers[buffer].bytes / kSmallInput;
      seen.emplace_back(input, isDropped ? depthLeft
                               : drop    ? depthLeft - 1
                                         : -1);
      if (drop)
        move.drops.push_back({input, now.peakAt});
      else if (!isDropped)
        move.freed -= buffers[input].bytes;
    }
  }
  return move;
}

double Planner::getSurprise(const Move &move) const {
  auto known = surprises.find(identify(move));
  return known == surprises.end() ? 1 : known->second;
}

/// The most promising comes first.
std::vector<Move> Planner::listMoves() const {
  std::vector<int> needs = findNextNeeds();
  // For each op, the last wait up to it that has time to spare.
  std::vector<int> lastWaits(problem.idle.size(), -1);
  for (int at = now.peakAt + 1; at < std::ssize(lastWaits); ++at)
    lastWaits[at] = problem.idle[at] > now.work[at] ? at : lastWaits[at - 1];

  std::vector<Move> found;
  for (int number = 0; number < std::ssize(buffers); ++number) {
    const RecomputeProblem::Buffer &buffer = buffers[number];
    int need = needs[number];
    if (!buffer.canRefill || need == now.peakAt || need >= problem.end ||
        buffer.bytes <= now.peak / kFinestMove ||
        buffer.filled >= now.peakAt + buffer.canSkip ||
        now.lives[now.findLife(number, need)].begin.position > now.peakAt)
      continue;
    size_t size = 0;
    for (int depth : kDepths) {
      Move move = estimate(number, need, depth);
      if (std::exchange(size, move.drops.size()) == move.drops.size())
        break;
      if (move.freed <= 0)
        continue;
      if (int wait = lastWaits[need]; wait >= 0) {
        Move &hidden = found.emplace_back(move);
        hidden.drops[0].refillAt = wait;
        hidden.seconds =
            getCost(move.seconds, problem.idle[wait] - now.work[wait]);
      }
      move.seconds = getCost(move.seconds, 0);
      found.push_back(std::move(move));
    }
  }
  // Of equal moves, that of the earliest buffer frees it for the longest.
  std::vector<std::pair<double, size_t>> order;
  for (size_t at = 0; at < found.size(); ++at)
    if (!refused.contains(identify(found[at]))) {
      found[at].seconds *= getSurprise(found[at]);
      order.emplace_back(-found[at].getWorth(), at);
    }
  std::ranges::sort(order);
  std::vector<Move> sorted;
  sorted.reserve(order.size());
  for (auto [worth, at] : order)
    sorted.push_back(std::move(found[at]));
  return sorted;
}

static int64_t findGreatestRise(const Outcome &from, const Outcome &to) {
  int64_t rise = 0;
  for (size_t at = 0; at < from.bytes.size(); ++at)
    rise = std::max(rise, to.bytes[at] - from.bytes[at]);
  return rise;
}

/// Makes the best move, if it frees so many bytes a second.
bool Planner::lowerPeak(double leastWorth) {
  std::optional<std::pair<Move, Outcome>> best;
  int rivals = 0;
  for (Move &move : listMoves()) {
    if (rivals == kMostRivals || move.getWorth() < leastWorth ||
        (best && best->first.getWorth() >= 0.99 * move.getWorth()))
      break;
    double estimated = move.seconds / getSurprise(move);
    apply(move);
    Outcome outcome = evaluate();
    undo(move);
    move.freed = now.peak - outcome.bytes[now.peakAt];
    move.seconds = std::max(outcome.seconds - now.seconds,
                            kShareOfFreeWork * move.seconds);
    if (move.freed <= now.peak / kFinestMove ||
        outcome.seconds > problem.mostSeconds || !outcome.isLowerThan(now)) {
      refused.insert(identify(move));
      continue;
    }
    if (isWary)
      move.seconds *=
          1 + double(findGreatestRise(now, outcome)) / double(move.freed);
    surprises[identify(move)] = move.seconds / estimated;
    if (move.getWorth() < leastWorth)
      continue;
    ++rivals;
    if (!best || move.getWorth() > best->first.getWorth())
      best.emplace(std::move(move), std::move(outcome));
  }
  if (!best)
    return false;
  apply(moves.emplace_back(std::move(best->first)));
  now = std::move(best->second);
  return true;
}

/// Where no move lowers the peak, one that raises another may still lead lower.
bool Planner::takeDetour(double leastWorth) {
  Outcome start = now;
  size_t count = moves.size();
  int detours = 0;
  refused.clear();
  for (const Move &move : listMoves()) {
    if (move.getWorth() < leastWorth)
      break;
    apply(moves.emplace_back(move));
    now = evaluate();
    if (now.bytes[start.peakAt] < start.peak &&
        now.seconds <= problem.mostSeconds) {
      ++detours;
      refused.clear();
      auto isWorthIt = [&] {
        return double(start.peak - now.bytes[start.peakAt]) >=
               leastWorth * (now.seconds - start.seconds);
      };
      while (!now.isLowerThan(start) && isWorthIt() && lowerPeak(leastWorth)) {
      }
      if (now.isLowerThan(start) && isWorthIt())
        return true;
    }
    for (; moves.size() > count; moves.pop_back())
      undo(moves.back());
    if (detours == kMostDetours)
      break;
  }
  now = std::move(start);
  return false;
}

/// A large late move may have made earlier ones needless, or some of their
/// drops.
void Planner::takeBackSpareMoves(int64_t most) {
  auto takeBack = [&](const Move &move) {
    undo(move);
    Outcome outcome = evaluate();
    bool isSpare = outcome.peak <= most && outcome.seconds <= now.seconds;
    if (isSpare)
      now = std::move(outcome);
    else
      apply(move);
    return isSpare;
  };
  std::ranges::sort(moves, std::greater(), [](const Move &move) {
    return std::pair(move.seconds, move.drops[0].buffer);
  });
  for (const Move &move : moves)
    if (!takeBack(move) && move.drops.size() > 1)
      for (const Drop &drop : move.drops)
        takeBack({{drop}});
}

Outcome Planner::run(int64_t limit) {
  // All that is worth so many bytes a second is done before anything dearer.
  double leastWorth = INFINITY;
  while (now.peak > limit) {
    if (lowerPeak(leastWorth))
      continue;
    // What did not help at an earlier peak may help at this one.
    refused.clear();
    surprises.clear();
    if (lowerPeak(leastWorth) || takeDetour(leastWorth))
      continue;
    refused.clear();
    std::vector<Move> left = listMoves();
    if (left.empty() || leastWorth * kMostSurprise < left.back().getWorth())
      break;
    leastWorth = std::min(kPriceStep * leastWorth, left.front().getWorth());
  }
  takeBackSpareMoves(std::max(limit, now.peak));
  return std::move(now);
}

RecomputePlan shiplap::planRecomputation(const RecomputeProblem &problem,
                                         int64_t limit) {
  // Boldness pays while there is room to spare, and wariness near the least.
  Outcome bold = Planner(problem, /*isWary=*/false).run(limit),
          wary = Planner(problem, /*isWary=*/true).run(limit);
  auto rank = [&](const Outcome &outcome) {
    return std::pair(std::max(outcome.peak, limit), outcome.seconds);
  };
  Outcome &best = rank(bold) <= rank(wary) ? bold : wary;
  return {std::move(best.refills), best.peak};
}
