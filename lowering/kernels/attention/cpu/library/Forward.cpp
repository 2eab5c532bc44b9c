// The forward pass. A task takes one tile of one head's queries past all the
// keys, with a running softmax. A thread joins neighbouring tasks that share
// their keys into a bundle, which packs those keys once.
#include "lowering/kernels/attention/cpu/library/KeyColumns.h"
#include "lowering/kernels/attention/cpu/library/Softmax.h"

namespace shiplap::cpu {
namespace {

class Bundle {
public:
  /// `tasks` count those of one head of keys: each tile of queries has one for
  /// each head of the group. They lie within one multiple of kMaxSpan.
  Bundle(const Head &firstHead, Range tasks, float *scratch)
      : firstHead(firstHead), arguments(firstHead.arguments),
        variant(firstHead.variant), layout(variant.width, variant.valueWidth),
        scratch(scratch), group(arguments.heads / arguments.keyHeads),
        keyHead(firstHead.h / group), count(tasks.size()),
        keyTiles(roundUp(arguments.keys, kTile) / kTile) {
    for (int64_t i = 0; i < count; ++i) {
      heads[i] = firstHead.h + (tasks.begin + i) % group;
      firstQueries[i] = (tasks.begin + i) / group * kTile;
      isDue[i] = true;
    }
  }

  void run() {
    sweep();
    for (int64_t i = 0; i < count && variant.dropsPairs(); ++i) {
      isDue[i] = !isFinite(getOutputPanel(i), getQueries(i).size(),
                           variant.valueWidth);
      isCareful |= isDue[i];
    }
    if (isCareful)
      sweep();
    for (int64_t i = 0; i < count; ++i)
      finish(i);
  }

private:
  void sweep() {
    for (int64_t i = 0; i < count; ++i)
      if (isDue[i])
        start(i);
    for (int64_t step = findStep(0), next; step < keyTiles; step = next) {
      next = findStep(step + 1);
      prefetcher.clear();
      if (next < keyTiles && !isOneStream()) {
        prefetcher.add(getKeyRows(getKeys(next)));
        prefetcher.add(getValueRows(getKeys(next)));
      }
      visitKeys(getKeys(step));
    }
  }

  /// The processor then fetches ahead by itself, and asking only takes time.
  bool isOneStream() const {
    return hasFewQueries(arguments) &&
           arguments.key.rowStride == variant.width &&
           arguments.value.rowStride == variant.valueWidth;
  }

  /// Scores are often largest near the diagonal. Going outwards from there, the
  /// maximum soon settles, and far tiles can be seen to weigh nothing. The
  /// order is the same in any bundle that a task may join, and so is its
  /// result.
  Range getKeys(int64_t step) const {
    int64_t diagonal = min(firstQueries[0] / kTile & -kMaxSpan, keyTiles);
    int64_t index =
        diagonal + step < keyTiles ? diagonal + step : keyTiles - 1 - step;
    return getTileRows(index * kTile, arguments.keys);
  }

  /// The first step from this one on that may have work.
  int64_t findStep(int64_t step) const {
    Range queries = {firstQueries[0], getQueries(count - 1).end};
    bool headsDiffer = variant.maskReadsHead || arguments.blockMap.headStride;
    int64_t asked = headsDiffer ? min(group, count) : 1;
    for (; step < keyTiles; ++step)
      for (int64_t i = 0; i < asked; ++i)
        if (mayKeep(getHead(i), queries, getKeys(step)))
          return step;
    return step;
  }

  Rows getKeyRows(Range keys) const {
    return {arguments.key, variant.element, variant.width,
            firstHead.b,   keyHead,         keys};
  }
  Rows getValueRows(Range keys) const {
    return {arguments.value, variant.element, variant.valueWidth,
            firstHead.b,     keyHead,         keys};
  }
  uint32_t *getWords(int64_t offset) const {
    return reinterpret_cast<uint32_t *>(scratch + offset);
  }

  // These take the position of a task in the bundle.
  Head getHead(int64_t i) const {
    Head head = firstHead;
    head.h = heads[i];
    return head;
  }
  Range getQueries(int64_t i) const {
    return getTileRows(firstQueries[i], arguments.queries);
  }
  float *getQueryPanel(int64_t i) const {
    return scratch + layout.queries + i * layout.panel;
  }
  float *getOutputPanel(int64_t i) const {
    return scratch + layout.outputs + i * layout.valuePanel;
  }
  uint32_t *getQueryDraws(int64_t i) const {
    return getWords(layout.queryDraws + i * kTile);
  }
  RunningSoftmax getSoftmax(int64_t i) const {
    return {scratch + layout.maxima + i * kTile,
            scratch + layout.sums + i * kTile * kLanes};
  }

  void start(int64_t i) {
    Range rows = getQueries(i);
    packRows(getQueryPanel(i), {arguments.query, variant.element, variant.width,
                                firstHead.b, heads[i], rows});
    if (inBf16)
      pairAsLhs(getQueryPanel(i), getQueryPanel(i), rows.size(), variant.width);
    clear(getOutputPanel(i), rows.size(), variant.valueWidth);
    getSoftmax(i).start(rows.size());
    hashQueries(getHead(i), getQueryDraws(i), rows);
  }

  void visitKeys(Range keys) {
    float *scores = scratch + layout.scores;
    float *factors = scratch + layout.factors;
    uint32_t *keyDraws = getWords(layout.keyDraws);
    KeyColumns columns;
    bool hasKeys = false, hasValues = false;
    for (int64_t i = 0; i < count; ++i) {
      Head head = getHead(i);
      if (!isDue[i] || !tile.find(head, firstQueries[i], keys.begin))
        continue;
      if (!hasKeys)
        columns.pack(head, getKeyRows(keys), scratch + layout.keyColumns);
      if (!hasKeys || group > 1)
        hashKeys(head, keyDraws, keys);
      hasKeys = true;
      columns.score(tile, scores, getQueryPanel(i), prefetcher);
      if (variant.applyScore)
        variant.applyScore(head, tile, scores, scores);
      if (!getSoftmax(i).weigh(
              tile, scores, factors,
              {getQueryDraws(i), keyDraws, variant.dropoutThreshold}))
        continue;
      if (!hasValues)
        packValues(getValueRows(keys));
      hasValues = true;
      addValues(i, scores, factors);
    }
  }

  void packValues(const Rows &rows) {
    float *panel = scratch + layout.values;
    if (hasFewQueries(arguments) && !isCareful) {
      values = viewAsFloats(rows, panel);
      return;
    }
    packRows(panel, rows);
    skipsZeros = isCareful && !isFinite(panel, rows.count, rows.width);
    if (inBf16 && !skipsZeros)
      pairAsRhs(panel, panel, rows.count, rows.width);
  }

  void addValues(int64_t i, const float *weights, const float *factors) {
    float *sums = getOutputPanel(i), *panel = scratch + layout.values;
    if (hasFewQueries(arguments) && !isCareful)
      return sumOverRows(tile, sums, factors, weights, values, prefetcher);
    if (skipsZeros)
      return sumOverNonzeroKeys(tile, sums, factors, weights, panel,
                                variant.valueWidth);
    if (isCareful)
      clearOutweighedRows(i, factors);
    sumOverKeys(tile, sums, factors, weights, panel, variant.valueWidth,
                {inBf16}, prefetcher);
  }

  /// Keys under a very negative score may have had weight until now.
  void clearOutweighedRows(int64_t i, const float *factors) {
    for (const Piece &piece : tile.byQueries)
      for (int64_t row = piece.queries.begin; row < piece.queries.end; ++row)
        if (factors[row] == 0)
          clear(getOutputPanel(i) + row * kPitch, 1, variant.valueWidth);
  }

  void finish(int64_t i) {
    Range rows = getQueries(i);
    int64_t first =
        (firstHead.b * arguments.heads + heads[i]) * arguments.queries +
        rows.begin;
    float *factors = scratch + layout.factors;
    getSoftmax(i).finish(rows.size(), arguments.rowMax + first,
                         arguments.logSum + first, factors, variant.keptScale);
    unpackRows({arguments.output, variant.element, variant.valueWidth,
                firstHead.b, heads[i], rows},
               getOutputPanel(i), factors, 1);
  }

  Head firstHead;
  const Arguments &arguments;
  const Variant &variant;
  ForwardLayout layout;
  float *scratch;
  int64_t group, keyHead, count, keyTiles;
  int64_t heads[kMaxSpan], firstQueries[kMaxSpan];
  /// Whether the next sweep takes each task.
  bool isDue[kMaxSpan];
  bool inBf16 = prefersBf16(firstHead);
  /// A product has spoilt an output, perhaps with a value that has no weight.
  bool isCareful = false;
  /// Of the values that were packed last.
  bool skipsZeros = false;
  FloatRows values;
  Tile tile;
  Prefetcher prefetcher;
};

} // namespace

/// Moves an end of a thread's range to where a bundle would end, unless so few
/// tasks are left that sharing them evenly matters more. The neighbouring range
/// moves alike.
static int64_t snap(int64_t task, int64_t tasks, int64_t threads) {
  int64_t unit = kMaxSpan;
  while (unit > 1 && tasks - task < 2 * unit * (threads - 1) + 1)
    unit /= 2;
  return task & -unit;
}

void runForward(const Arguments &arguments, const Variant &variant, Range tasks,
                float *scratch) {
  FlushDenormals flush;
  const auto *environment = reinterpret_cast<const int64_t *>(&arguments + 1);
  int64_t all = arguments.batch * arguments.heads * arguments.chunks;
  if (all == 0)
    return;
  int64_t group = arguments.heads / arguments.keyHeads;
  int64_t each = group * arguments.chunks;
  int64_t end = snap(tasks.end, all, arguments.processors);
  for (int64_t task = snap(tasks.begin, all, arguments.processors);
       task < end;) {
    int64_t keyHead = task / each;
    // Under a causal mask, counting down puts the longest tasks first.
    int64_t last = each - task % each;
    int64_t count =
        min(min(arguments.span, end - task), (last - 1) % kMaxSpan + 1);
    Bundle({arguments, variant, environment, keyHead / arguments.keyHeads,
            keyHead % arguments.keyHeads * group},
           {last - count, last}, scratch)
        .run();
    task += count;
  }
}

} // namespace shiplap::cpu
