// A task is a tile of a row. The first launch makes the items, and finds the
// range of their keys. For each digit of that range, from the lowest, one
// launch then counts the tiles' digits, and the next moves the items to their
// places. Keys that lie close together, such as experts' numbers, take one such
// pass.
#include "lowering/kernels/sort/Radix.h"

#include "lowering/kernels/loops/Combiner.h"
#include "lowering/kernels/loops/GpuThreads.h"
#include "lowering/kernels/sort/Row.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace shiplap::emit;
using namespace shiplap::loops;

namespace shiplap::sorting {

static constexpr int64_t kMostDigitBits = 11, kMostDigits = 1 << kMostDigitBits;
/// Each tile reads the counts of all of its row's, so those must be few.
static constexpr int64_t kLeastTile = 1 << 15, kMostTiles = 256;
/// Each digit's items are a stream of stores, and the processor follows only a
/// few. So each store asks for the line that many items on.
static constexpr int64_t kAhead = 8;

namespace {

struct Tiling {
  Size rows, length, tile, tiles;
  /// The scratch buffers, from this one on: two arrays of items for each word,
  /// which the passes read in turns; each tile's range; and its counts.
  unsigned scratch;
};

/// One function.
class RadixSorter {
public:
  RadixSorter(const Tiling &tiling, KernelDraft &draft)
      : entry(draft), tiling(tiling), builder(entry.builder),
        op(cast<lap::SortOp>(draft.request.op)), words(countWords(op)),
        tiles(entry.getSize(tiling.tiles)) {}

  /// Calls one of the next two for each task.
  void forEachTile(void (RadixSorter::*visit)());
  void makeItems();
  void takeStep();

  Entry entry;

private:
  /// Those of the row, before that pass.
  ItemArray getItems(Expr pass);
  /// The least and the greatest key of one of the row's tiles.
  ItemArray getRanges();
  TensorMemory getCounts(Expr tile);
  Expr getKey(const Item &item) const {
    return words == 1 ? item[0] >> 32 : item[0];
  }
  Expr load(const TensorMemory &memory, Expr at, unsigned lanes = 1) {
    return {builder,
            entry.getEmitter(lanes).load(memory, {at, lanes > 1}).value};
  }
  void store(const TensorMemory &memory, Expr at, Expr value) {
    unsigned lanes = std::max(value.getLanes(), 1U);
    entry.getEmitter(lanes).store(memory, {at, lanes > 1}, {value});
  }
  TensorMemory findPlaces(Expr digits);

  const Tiling &tiling;
  OpBuilder &builder;
  lap::SortOp op;
  int64_t words;
  Expr tiles;
  /// Of the task: its row, its tile, and that tile's positions.
  Expr row, tile, begin, end;
};

} // namespace

void RadixSorter::forEachTile(void (RadixSorter::*visit)()) {
  emitFor(entry.getFirstTask(), entry.getEndTask(), 1, [&](Expr task) {
    row = task;
    tile = gpu::takeDigit(row, tiles);
    begin = tile * entry.getSize(tiling.tile);
    end = min(begin + entry.getSize(tiling.tile), entry.getSize(tiling.length));
    (this->*visit)();
  });
}

ItemArray RadixSorter::getItems(Expr pass) {
  Expr room = entry.getSize(tiling.rows * tiling.length);
  ItemArray all{
      &entry, {entry.getMemory({tiling.scratch, true}, builder.getI64Type())}};
  ItemArray items{&entry};
  for (int64_t word = 0; word < words; ++word)
    items.words.push_back(all.from(room * (2 * word)).words[0]);
  return items.from((pass & 1) * room + row * entry.getSize(tiling.length));
}

ItemArray RadixSorter::getRanges() {
  ItemArray lows{
      &entry,
      {entry.getMemory({tiling.scratch + 1, true}, builder.getI64Type())}};
  lows = lows.from(row * tiles * 2);
  return {&entry, {lows.words[0], lows.from(tiles).words[0]}};
}

TensorMemory RadixSorter::getCounts(Expr of) {
  TensorMemory counts =
      entry.getMemory({tiling.scratch + 2, true}, builder.getI32Type());
  counts.pointer =
      entry.getEmitter(1).getAddress(counts, (row * tiles + of) * kMostDigits);
  return counts;
}

void RadixSorter::makeItems() {
  Row source(entry, row);
  ItemArray items = getItems(int64(builder, 0));
  auto copy = [&](Expr first, Expr last, unsigned lanes, const Exprs &range) {
    return emitFor(first, last, lanes, range, [&](Expr at, const Exprs &now) {
      Item item = source.read(at, lanes);
      items.store(at, item, lanes);
      return Exprs{min(now[0], getKey(item)), max(now[1], getKey(item))};
    });
  };
  unsigned lanes = entry.target.lanes / 2;
  Expr tail = end - ((end - begin) & (lanes - 1));
  Exprs range = copy(begin, tail, lanes,
                     {int64(builder, INT64_MAX).repeat(lanes),
                      int64(builder, INT64_MIN).repeat(lanes)});
  getRanges().store(tile, copy(tail, end, 1,
                               {combineLanes(Combiner::Min, range[0]),
                                combineLanes(Combiner::Max, range[1])}));
}

/// For each digit, where the tile's first item that has it goes.
TensorMemory RadixSorter::findPlaces(Expr digits) {
  Type i32 = builder.getI32Type();
  TensorMemory places = entry.allocateLocal(i32, kMostDigits);
  TensorMemory totals = entry.allocateLocal(i32, kMostDigits);
  unsigned lanes = entry.target.lanes;
  emitFor(0, digits, lanes, [&](Expr digit) {
    auto add = [&](Expr other, const Exprs &sum) {
      return Exprs{sum[0] + load(getCounts(other), digit, lanes)};
    };
    Exprs before =
        emitFor(0, tile, 1, {constant(builder, i32, 0).repeat(lanes)}, add);
    store(places, digit, before[0]);
    store(totals, digit, emitFor(tile, tiles, 1, before, add)[0]);
  });
  emitFor(0, digits, 1, {constant(builder, i32, 0)},
          [&](Expr digit, const Exprs &lower) {
            store(places, digit, load(places, digit) + lower[0]);
            return Exprs{lower[0] + load(totals, digit)};
          });
  return places;
}

void RadixSorter::takeStep() {
  Exprs range =
      emitFor(0, tiles, 1, getRanges().load(int64(builder, 0)),
              [&](Expr other, const Exprs &now) {
                Item own = getRanges().load(other);
                return Exprs{min(now[0], own[0]), max(now[1], own[1])};
              });
  // A key of a 16-bit float is that of an f32, whose last bits do not vary.
  Type element = op.getSource().getType().getElementType();
  int64_t spare = element.isBF16() ? 16 : element.isF16() ? 13 : 0;
  auto getOffset = [&](Expr key, Expr shift) {
    return (key - range[0]).apply<arith::ShRUIOp>(shift + spare);
  };
  Expr bits = 64 - (getOffset(range[1], int64(builder, 0)) | 1)
                       .apply<math::CountLeadingZerosOp>();
  Expr passes = (bits - 1) / kMostDigitBits + 1, pass = entry.getRound() >> 1;
  Expr width = (bits - 1) / passes + 1, digits = width.like(1) << width;

  // Hands each item the count of its digit, and then adds one to that.
  auto tally = [&](const TensorMemory &counts,
                   function_ref<void(Expr, const Item &)> visit) {
    ItemArray items = getItems(pass);
    emitFor(begin, end, 1, [&](Expr at) {
      Item item = items.load(at);
      Expr digit = getOffset(getKey(item), pass * width) & (digits - 1);
      Expr count = load(counts, digit);
      store(counts, digit, count + 1);
      visit(count.to(at.getType()), item);
    });
  };
  Expr isCounting = (entry.getRound() & 1) == 0;
  emitIf((pass < passes) & isCounting, [&] {
    TensorMemory counts = getCounts(tile);
    emitFor(0, digits, entry.target.lanes, [&](Expr digit) {
      store(counts, digit,
            constant(builder, counts.element, 0).repeat(entry.target.lanes));
    });
    tally(counts, [](Expr, const Item &) {});
  });
  emitIf((pass < passes) & ~isCounting, [&] {
    TensorMemory places = findPlaces(digits);
    emitIf(pass + 1 < passes, [&] {
      ItemArray next = getItems(pass + 1);
      tally(places, [&](Expr at, const Item &item) {
        next.store(at, item);
        for (const TensorMemory &word : next.words)
          entry.getEmitter(1).prefetch(word, at + kAhead);
      });
    });
    emitIf(pass + 1 == passes, [&] {
      Row results(entry, row);
      Expr kept =
          entry.getSize(entry.draft.request.tensors[1].sizes[op.getDim()]);
      tally(places, [&](Expr at, const Item &item) {
        emitIf(at < kept, [&] {
          results.write(at, item);
          results.prefetchResults(at + kAhead);
        });
      });
    });
  });
}

void emitRadixSort(KernelDraft &draft, const Size &rows) {
  auto op = cast<lap::SortOp>(draft.request.op);
  Size length = draft.request.tensors[0].sizes[op.getDim()];
  Size tile = length.ceilDiv(kMostTiles).max(kLeastTile);
  std::vector<KernelScratch> &scratch = draft.kernel.scratch;
  Tiling tiling{rows, length, tile, length.ceilDiv(tile),
                static_cast<unsigned>(scratch.size())};
  Size tasks = rows * tiling.tiles;
  Size itemBytes = rows * length * (8 * countWords(op));
  scratch.insert(scratch.end(),
                 {{itemBytes * 2}, {tasks * 16}, {tasks * (4 * kMostDigits)}});
  auto bytes =
      static_cast<double>(itemBytes.evaluate(lap::getTypicalSymbols(op)));

  RadixSorter first(tiling, draft);
  first.forEachTile(&RadixSorter::makeItems);
  first.entry.finish(tasks, 1, 2 * bytes);
  RadixSorter rest(tiling, draft);
  rest.forEachTile(&RadixSorter::takeStep);
  rest.entry.finish(tasks, 1, bytes);
  int64_t passes = llvm::divideCeilSigned(32 * countWords(op), kMostDigitBits);
  for (int64_t round = 1; round < 2 * passes; ++round)
    rest.entry.addRound(tasks, round % 2 ? 2 * bytes : bytes);
}

} // namespace shiplap::sorting
