// Orders the backward tasks that add to the same memory. Every sum is then
// taken in one order, however many threads there are, with no atomic
// arithmetic.
//
// Threads take tasks by ticket, and a task waits only for tasks with earlier
// tickets. Those are running or done, so no wait lasts for ever.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_ORDEREDTASKQUEUE_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_ORDEREDTASKQUEUE_H

#include "lowering/kernels/attention/cpu/library/Library.h"

extern "C" int sched_yield() noexcept;

namespace shiplap::cpu {

class OrderedTaskQueue {
public:
  OrderedTaskQueue(const BackwardArguments &arguments, int64_t learned)
      : arguments(arguments), learnedCount(learned),
        extents{arguments.batch, arguments.keyHeads, arguments.chunks} {}

  /// Takes the next task, if one is left.
  bool take() {
    int64_t ticket =
        __atomic_fetch_add(arguments.counters, 1, __ATOMIC_RELAXED);
    int64_t heads = extents[kBatch] * extents[kKeyHead];
    if (ticket >= heads * extents[kChunk])
      return false;
    // Tickets go round a group of heads, chunk by chunk. Tasks that run at once
    // then seldom share a head, and yet a head's rows stay in the cache.
    int64_t group = mayInterleaveHeads() ? 2 * arguments.processors : 1;
    int64_t first = ticket / (group * extents[kChunk]) * group;
    int64_t rest = ticket - first * extents[kChunk];
    group = min(group, heads - first);
    int64_t head = first + rest % group;
    task[kBatch] = head / extents[kKeyHead];
    task[kKeyHead] = head % extents[kKeyHead];
    task[kChunk] = rest / group;
    progress = getProgress(task);
    return true;
  }

  /// Waits until the head's earlier chunks have all taken this many steps.
  void awaitChunks(int64_t steps) const {
    for (int64_t back = 1; back <= task[kChunk]; ++back)
      await(progress - back * kCounterStep, steps);
  }

  void publish(int64_t steps) const {
    __atomic_store_n(progress, steps, __ATOMIC_RELEASE);
  }
  void finish() const { publish(kFinished); }

  /// Gives a copy of a capture's gradient that no running task adds to in the
  /// same places. The tasks that might collide use the copies in rotation.
  float *acquire(int64_t position) const {
    const Learned &learned = getLearned()[position];
    auto separates = [&](int64_t i) { return learned.separating >> i & 1; };
    int64_t turn = 0;
    for (int64_t i = 0; i < kCoordinates; ++i)
      if (!separates(i))
        turn = turn * extents[i] + task[i];

    if (int64_t earlier = turn - learned.copies; earlier >= 0) {
      int64_t previous[kCoordinates];
      for (int64_t i = kCoordinates - 1; i >= 0; --i) {
        previous[i] = separates(i) ? task[i] : earlier % extents[i];
        earlier /= separates(i) ? 1 : extents[i];
      }
      await(getProgress(previous), kFinished);
    }
    int64_t copy = turn % learned.copies;
    return copy ? learned.otherCopies + (copy - 1) * learned.elements
                : learned.gradient;
  }

  const Learned *getLearned() const {
    return reinterpret_cast<const Learned *>(&arguments + 1);
  }

  const BackwardArguments &arguments;
  int64_t task[kCoordinates];

private:
  static constexpr int64_t kFinished = INT64_MAX;

  /// Turns at a gradient must follow the order of tickets.
  bool mayInterleaveHeads() const {
    constexpr int64_t kHeads = 1 << kBatch | 1 << kKeyHead;
    for (int64_t i = 0; i < learnedCount; ++i)
      if ((getLearned()[i].separating & kHeads) != kHeads)
        return false;
    return true;
  }

  int64_t *getProgress(const int64_t *of) const {
    int64_t head = of[kBatch] * extents[kKeyHead] + of[kKeyHead];
    return arguments.counters +
           (1 + head * extents[kChunk] + of[kChunk]) * kCounterStep;
  }

  static void await(const int64_t *other, int64_t steps) {
    // The other thread may have lost its core, perhaps to this one.
    while (__atomic_load_n(other, __ATOMIC_ACQUIRE) < steps)
      sched_yield();
  }

  int64_t learnedCount;
  int64_t extents[kCoordinates];
  int64_t *progress;
};

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_ORDEREDTASKQUEUE_H
