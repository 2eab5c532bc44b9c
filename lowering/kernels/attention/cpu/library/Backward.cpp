// The backward pass. A task holds a chunk of a few tiles of keys and values,
// and takes all the queries that share them past it. Each tile costs five
// products:
//
//   scores = Q K'    grads = dO V'    dV += weights' dO
//   dK += grads' Q   dQ += grads K
#include "lowering/kernels/attention/cpu/library/KeyColumns.h"
#include "lowering/kernels/attention/cpu/library/OrderedTaskQueue.h"
#include "lowering/kernels/attention/cpu/library/Softmax.h"

namespace shiplap::cpu {
namespace {

class BackwardTask {
public:
  BackwardTask(const OrderedTaskQueue &queue, const Variant &variant,
               float **gradients, float *scratch)
      : queue(queue), arguments(queue.arguments), variant(variant),
        layout(variant.width, variant.valueWidth), gradients(gradients),
        scratch(scratch), head{arguments, variant,
                               reinterpret_cast<const int64_t *>(
                                   queue.getLearned() + variant.learned),
                               queue.task[kBatch], 0},
        keyHead(queue.task[kKeyHead]),
        keys{queue.task[kChunk] * arguments.span * kTile,
             min((queue.task[kChunk] + 1) * arguments.span * kTile,
                 arguments.keys)},
        tiles(roundUp(keys.size(), kTile) / kTile) {}

  void run() {
    for (int64_t i = 0; i < variant.learned; ++i)
      gradients[i] = queue.acquire(i);
    for (int64_t i = 0; i < tiles; ++i) {
      clear(getPanel(layout.keyGrads, i), getKeys(i).size(), variant.width);
      clear(getValuePanel(layout.valueGrads, i), getKeys(i).size(),
            variant.valueWidth);
    }
    int64_t group = arguments.heads / arguments.keyHeads;
    for (head.h = keyHead * group; head.h < (keyHead + 1) * group; ++head.h)
      visitHead();
    queue.finish();

    float one = 1;
    for (int64_t i = 0; i < tiles; ++i) {
      unpackRows(getKeyRows(arguments.keyGrad, variant.width, i),
                 getPanel(layout.keyGrads, i), &variant.scale, 0);
      unpackRows(getKeyRows(arguments.valueGrad, variant.valueWidth, i),
                 getValuePanel(layout.valueGrads, i), &one, 0);
    }
  }

private:
  uint32_t *getWords(int64_t offset) const {
    return reinterpret_cast<uint32_t *>(scratch + offset);
  }

  // These take the position of a tile of keys in the chunk.
  Range getKeys(int64_t i) const {
    return getTileRows(keys.begin + i * kTile, keys.end);
  }
  float *getPanel(int64_t offset, int64_t i) const {
    return scratch + offset + i * layout.panel;
  }
  float *getValuePanel(int64_t offset, int64_t i) const {
    return scratch + offset + i * layout.valuePanel;
  }
  Rows getKeyRows(const Matrices &tensor, int64_t width, int64_t i) const {
    return {tensor, variant.element, width, head.b, keyHead, getKeys(i)};
  }

  Rows getQueryRows(const Matrices &tensor, int64_t width,
                    Range queries) const {
    return {tensor, variant.element, width, head.b, head.h, queries};
  }
  Rows getQuerySums(Range queries) const {
    return {arguments.querySums,
            Element::F32,
            variant.width,
            head.b,
            head.h,
            queries};
  }
  /// Where a query lies in a tensor of [batch, head, query].
  int64_t locate(int64_t query) const {
    return (head.b * arguments.heads + head.h) * arguments.queries + query;
  }

  bool mayHaveWork(int64_t query) const {
    return query >= 0 && tiles &&
           mayKeep(head, getTileRows(query, arguments.queries), keys);
  }

  void visitHead() {
    hashKeys(head, getWords(layout.keyDraws), keys);
    // Under a causal mask, the last queries are where every chunk has work.
    // Starting there, none waits long for the chunk before.
    int64_t query = roundUp(arguments.queries, kTile) - kTile;
    for (bool hasWork = mayHaveWork(query); query >= 0; query -= kTile) {
      Range queries = getTileRows(query, arguments.queries);
      bool nextHasWork = mayHaveWork(query - kTile);
      if (hasWork)
        prefetch(queries, nextHasWork);
      addQueryGrads(queries, hasWork && visitQueries(queries), ++steps);
      queue.publish(steps);
      hasWork = nextHasWork;
    }
  }

  void prefetch(Range queries, bool nextHasWork) {
    prefetcher.clear();
    prefetcher.add(getQuerySums(queries));
    if (!nextHasWork)
      return;
    Range next = {queries.begin - kTile, queries.begin};
    prefetcher.add(getQueryRows(arguments.query, variant.width, next));
    prefetcher.add(getQueryRows(arguments.output, variant.valueWidth, next));
    prefetcher.add(
        getQueryRows(arguments.outputGrad, variant.valueWidth, next));
  }

  /// Says whether the chunk adds anything to these queries' gradients.
  bool visitQueries(Range queries) {
    bool hasQueries = false, hasGrads = false;
    for (int64_t i = 0; i < tiles; ++i) {
      if (!tile.find(head, queries.begin, getKeys(i).begin))
        continue;
      if (!isPacked[i])
        packKeys(i);
      if (!hasQueries)
        packQueries(queries);
      isPacked[i] = hasQueries = true;
      if (!weigh(i))
        continue;
      if (!hasGrads)
        packOutputGrads(queries);
      hasGrads = true;
      differentiate(i);
    }
    return hasGrads;
  }

  void packKeys(int64_t i) {
    Rows rows = getKeyRows(arguments.key, variant.width, i);
    float *keyRows = getPanel(layout.keys, i);
    float *valueColumns = getValuePanel(layout.valueColumns, i);
    keyColumns[i].pack(head, rows, getPanel(layout.keyColumns, i));
    packRows(keyRows, rows, inBf16 ? 1 : variant.scale);
    packColumns(valueColumns,
                getKeyRows(arguments.value, variant.valueWidth, i));
    // This hides no element that a pair keeps: the query's statistics, or its
    // delta, are then NaN too.
    if (variant.dropsPairs()) {
      clearNonFinite(keyRows, rows.count, variant.width);
      clearNonFinite(valueColumns, variant.valueWidth, rows.count);
    }
    if (inBf16) {
      pairAsRhs(keyRows, keyRows, rows.count, variant.width);
      pairAsRhs(valueColumns, valueColumns, variant.valueWidth, rows.count);
    }
  }

  /// In bf16, a panel that is on both sides of products has a form for each.
  void pairForBothSides(int64_t lhs, int64_t rhs, int64_t rows, int64_t width) {
    if (!inBf16)
      return;
    pairAsRhs(scratch + rhs, scratch + lhs, rows, width);
    pairAsLhs(scratch + lhs, scratch + lhs, rows, width);
  }

  /// Calls `visit(row)` for each of the queries that keeps no key.
  template <typename Visit>
  void forEachEmptyRow(Range queries, Visit visit) const {
    const float *rowMax = arguments.rowMax + locate(queries.begin);
    int64_t count = 0;
#pragma clang loop vectorize(enable)
    for (int64_t row = 0; row < queries.size(); ++row)
      count += rowMax[row] == -kInfinity;
    for (int64_t row = 0; count && row < queries.size(); ++row)
      if (rowMax[row] == -kInfinity)
        visit(row);
  }

  void packQueries(Range queries) {
    packRows(scratch + layout.queries,
             getQueryRows(arguments.query, variant.width, queries));
    forEachEmptyRow(queries, [&](int64_t row) {
      clear(scratch + layout.queries + row * kPitch, 1, variant.width);
    });
    pairForBothSides(layout.queries, layout.pairedQueries, queries.size(),
                     variant.width);
    hashQueries(head, getWords(layout.queryDraws), queries);
  }

  void packOutputGrads(Range queries) {
    float *deltas = scratch + layout.deltas;
    packRowsAndDots(
        scratch + layout.outputGrads,
        getQueryRows(arguments.outputGrad, variant.valueWidth, queries),
        inBf16 ? 1 : variant.keptScale,
        getQueryRows(arguments.output, variant.valueWidth, queries), deltas);
    if (arguments.lseGrad)
      for (int64_t row = 0; row < queries.size(); ++row)
        deltas[row] -= arguments.lseGrad[locate(queries.begin + row)];
    forEachEmptyRow(queries, [&](int64_t row) {
      clear(scratch + layout.outputGrads + row * kPitch, 1, variant.valueWidth);
      deltas[row] = 0;
    });
    pairForBothSides(layout.outputGrads, layout.pairedOutputGrads,
                     queries.size(), variant.valueWidth);
    clear(scratch + layout.queryGrads, queries.size(), variant.width);
  }

  /// The scores become the weights in place, unless they are needed again.
  float *getScores() const {
    return scratch +
           (variant.derivativeReadsScore ? layout.scores : layout.weights);
  }

  /// Recomputes the tile's weights, and says whether any is not zero.
  bool weigh(int64_t i) {
    float *weights = scratch + layout.weights;
    keyColumns[i].score(tile, getScores(), scratch + layout.queries,
                        prefetcher);
    if (variant.applyScore)
      variant.applyScore(head, tile, getScores(), weights);
    int64_t first = locate(tile.firstQuery);
    return recomputeWeights(tile, weights, arguments.rowMax + first,
                            arguments.logSum + first);
  }

  void differentiate(int64_t i) {
    float *weights = scratch + layout.weights, *grads = scratch + layout.grads;
    float *outputGrads = scratch + layout.outputGrads;
    multiplyPairs(tile, grads, outputGrads,
                  getValuePanel(layout.valueColumns, i), variant.valueWidth,
                  {inBf16, variant.keptScale}, prefetcher);
    differentiateSoftmax(tile, weights, grads, scratch + layout.deltas,
                         {getWords(layout.queryDraws),
                          getWords(layout.keyDraws + i * kTile),
                          variant.dropoutThreshold});
    if (variant.applyDerivative)
      variant.applyDerivative(head, tile, getScores(), grads, gradients);
    sumOverQueries(tile, getValuePanel(layout.valueGrads, i), weights,
                   inBf16 ? scratch + layout.pairedOutputGrads : outputGrads,
                   variant.valueWidth, {inBf16, variant.keptScale}, prefetcher);
    sumOverQueries(tile, getPanel(layout.keyGrads, i), grads,
                   scratch + (inBf16 ? layout.pairedQueries : layout.queries),
                   variant.width, {inBf16}, prefetcher);
    sumOverKeys(tile, scratch + layout.queryGrads, nullptr, grads,
                getPanel(layout.keys, i), variant.width,
                {inBf16, variant.scale}, prefetcher);
  }

  /// The chunks of a head add to its queries' gradients in turn. The first
  /// starts each sum, and the last rounds it if the element is not f32.
  void addQueryGrads(Range queries, bool hasGrads, int64_t step) {
    bool isFirst = keys.begin == 0;
    bool rounds = variant.element != Element::F32 && keys.end == arguments.keys;
    if (!hasGrads && !isFirst && !rounds)
      return;
    queue.awaitChunks(step);
    Rows sums = getQuerySums(queries);
    addRows(rounds ? getQueryRows(arguments.queryGrad, variant.width, queries)
                   : sums,
            hasGrads ? scratch + layout.queryGrads : nullptr,
            isFirst ? nullptr : &sums);
  }

  const OrderedTaskQueue &queue;
  const BackwardArguments &arguments;
  const Variant &variant;
  BackwardLayout layout;
  float **gradients, *scratch;
  Head head;
  int64_t keyHead;
  Range keys;
  int64_t tiles, steps = 0;
  bool isPacked[kMaxSpan] = {};
  KeyColumns keyColumns[kMaxSpan];
  bool inBf16 = prefersBf16(head);
  Tile tile;
  Prefetcher prefetcher;
};

} // namespace

void runBackward(const BackwardArguments &arguments, const Variant &variant,
                 float *scratch) {
  FlushDenormals flush;
  auto **gradients = static_cast<float **>(
      __builtin_alloca(variant.learned * sizeof(float *)));
  for (OrderedTaskQueue queue(arguments, variant.learned); queue.take();)
    BackwardTask(queue, variant, gradients, scratch).run();
}

void sumCopies(const Learned &learned, Range elements) {
  int64_t end = min(elements.end, learned.elements);
  for (int64_t copy = 1; copy < learned.copies; ++copy) {
    const float *part = learned.otherCopies + (copy - 1) * learned.elements;
#pragma clang loop vectorize(assume_safety)
    for (int64_t i = elements.begin; i < end; ++i)
      learned.gradient[i] += part[i];
  }
}

} // namespace shiplap::cpu
