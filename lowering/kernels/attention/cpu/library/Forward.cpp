// The forward pass. A task takes a few tiles of one head's queries past all the
// keys, with a running softmax.
#include "lowering/kernels/attention/cpu/library/Multiply.h"
#include "lowering/kernels/attention/cpu/library/Softmax.h"

namespace shiplap::cpu {
namespace {

class ForwardTask {
public:
  ForwardTask(const Head &head, int64_t chunk, float *scratch)
      : head(head), arguments(head.arguments), variant(head.variant),
        layout(variant.width, variant.valueWidth), scratch(scratch),
        keyHead(head.h / (arguments.heads / arguments.keyHeads)),
        queries{chunk * arguments.span * kTile,
                min((chunk + 1) * arguments.span * kTile, arguments.queries)},
        tiles(roundUp(queries.size(), kTile) / kTile),
        keyTiles(roundUp(arguments.keys, kTile) / kTile) {}

  void run() {
    sweep();
    if (variant.dropsPairs() && !isOutputFinite()) {
      isCareful = true;
      sweep();
    }
    for (int64_t i = 0; i < tiles; ++i)
      finish(i);
  }

private:
  void sweep() {
    for (int64_t i = 0; i < tiles; ++i)
      start(i);
    for (int64_t step = findStep(0), next; step < keyTiles; step = next) {
      next = findStep(step + 1);
      prefetcher.clear();
      if (next < keyTiles) {
        prefetcher.add(getKeyRows(getKeys(next)));
        prefetcher.add(getValueRows(getKeys(next)));
      }
      visitKeys(getKeys(step));
    }
  }

  bool isOutputFinite() const {
    for (int64_t i = 0; i < tiles; ++i)
      if (!isFinite(getOutputPanel(i), getQueries(i).size(),
                    variant.valueWidth))
        return false;
    return true;
  }

  /// Scores are often largest near the diagonal. Going outwards from there, the
  /// maximum soon settles, and far tiles can be seen to weigh nothing.
  Range getKeys(int64_t step) const {
    int64_t diagonal = min(queries.begin / kTile & -kMaxSpan, keyTiles);
    int64_t index =
        diagonal + step < keyTiles ? diagonal + step : keyTiles - 1 - step;
    return getTileRows(index * kTile, arguments.keys);
  }

  /// The first step from this one on that may have work.
  int64_t findStep(int64_t step) const {
    while (step < keyTiles && !mayKeep(head, queries, getKeys(step)))
      ++step;
    return step;
  }

  Rows getKeyRows(Range keys) const {
    return {arguments.key, variant.element, variant.width,
            head.b,        keyHead,         keys};
  }
  Rows getValueRows(Range keys) const {
    return {arguments.value, variant.element, variant.valueWidth,
            head.b,          keyHead,         keys};
  }
  uint32_t *getWords(int64_t offset) const {
    return reinterpret_cast<uint32_t *>(scratch + offset);
  }

  // These take the position of a tile of queries in the task.
  Range getQueries(int64_t i) const {
    return getTileRows(queries.begin + i * kTile, queries.end);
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
                                head.b, head.h, rows});
    clear(getOutputPanel(i), rows.size(), variant.valueWidth);
    getSoftmax(i).start(rows.size());
    hashQueries(head, getQueryDraws(i), rows);
  }

  void visitKeys(Range keys) {
    float *scores = scratch + layout.scores, *values = scratch + layout.values;
    float *keyColumns = scratch + layout.keyColumns;
    float *factors = scratch + layout.factors;
    uint32_t *keyDraws = getWords(layout.keyDraws);
    bool hasKeys = false, hasValues = false, skipsZeros = false;
    for (int64_t i = 0; i < tiles; ++i) {
      if (!tile.find(head, getQueries(i).begin, keys.begin))
        continue;
      if (!hasKeys) {
        packColumns(keyColumns, getKeyRows(keys), variant.scale);
        hashKeys(head, keyDraws, keys);
        hasKeys = true;
      }
      multiplyPairs(tile, scores, getQueryPanel(i), keyColumns, variant.width,
                    {inBf16, 1, variant.scale}, prefetcher);
      if (variant.applyScore)
        variant.applyScore(head, tile, scores, scores);
      if (!getSoftmax(i).weigh(
              tile, scores, factors,
              {getQueryDraws(i), keyDraws, variant.dropoutThreshold}))
        continue;
      if (!hasValues) {
        packRows(values, getValueRows(keys));
        hasValues = true;
        skipsZeros =
            isCareful && !isFinite(values, keys.size(), variant.valueWidth);
      }
      if (skipsZeros) {
        sumOverNonzeroKeys(tile, getOutputPanel(i), factors, scores, values,
                           variant.valueWidth);
        continue;
      }
      if (isCareful)
        clearOutweighedRows(i, factors);
      sumOverKeys(tile, getOutputPanel(i), factors, scores, values,
                  variant.valueWidth, {inBf16}, prefetcher);
    }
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
        (head.b * arguments.heads + head.h) * arguments.queries + rows.begin;
    float *factors = scratch + layout.factors;
    getSoftmax(i).finish(rows.size(), arguments.rowMax + first,
                         arguments.logSum + first, factors, variant.keptScale);
    unpackRows({arguments.output, variant.element, variant.valueWidth, head.b,
                head.h, rows},
               getOutputPanel(i), factors, 1);
  }

  Head head;
  const Arguments &arguments;
  const Variant &variant;
  ForwardLayout layout;
  float *scratch;
  int64_t keyHead;
  Range queries;
  int64_t tiles, keyTiles;
  bool inBf16 = prefersBf16(variant.element);
  /// A product has spoilt the output, perhaps with a value that has no weight.
  bool isCareful = false;
  Tile tile;
  Prefetcher prefetcher;
};

} // namespace

void runForward(const Arguments &arguments, const Variant &variant, Range tasks,
                float *scratch) {
  FlushDenormals flush;
  const auto *environment = reinterpret_cast<const int64_t *>(&arguments + 1);
  for (int64_t task = tasks.begin; task < tasks.end; ++task) {
    int64_t head = task / arguments.chunks;
    // Under a causal mask, this puts the longest tasks first.
    int64_t chunk = arguments.chunks - 1 - task % arguments.chunks;
    ForwardTask({arguments, variant, environment, head / arguments.heads,
                 head % arguments.heads},
                chunk, scratch)
        .run();
  }
}

} // namespace shiplap::cpu
