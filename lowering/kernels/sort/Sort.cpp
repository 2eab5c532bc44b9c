// The first launch cuts each row into tiles, and
// makes a sorted run of each. Each later launch merges pairs of
// runs. A run holds no more items than the op keeps, and the launch that is
// left with one run writes the results.
#include "lowering/kernels/sort/Sort.h"

#include "lowering/kernels/loops/GpuSchedule.h"
#include "lowering/kernels/loops/GpuThreads.h"
#include "lowering/kernels/sort/Radix.h"
#include "lowering/kernels/sort/Row.h"

#include <cmath>

using namespace mlir;
using namespace shiplap;
using namespace shiplap::emit;
using namespace shiplap::loops;
using namespace shiplap::sorting;

/// The most items that are sorted in local memory.
static constexpr int64_t kCpuWindow = 8192, kGpuWindow = 2048;
/// A CPU that keeps few items passes over most without sorting them, so its
/// tiles are longer than its window. That has room for at least `kLeastWindow`.
static constexpr int64_t kSelectingTile = 1 << 16, kLeastWindow = 64;
/// The items of a merged run that one thread writes.
static constexpr int64_t kCpuPiece = 4096, kGpuPiece = 8;
/// A CPU's task has at least this many items.
static constexpr int64_t kTaskItems = 4096;

namespace {

struct Shape {
  explicit Shape(const KernelRequest &request);

  /// A CPU leaves long rows of which it keeps much to a radix sort. So one of
  /// these two is 0.
  Size rows = 1, radixRows = 0;
  Size length, kept;
  /// The elements of a tile, and the tiles of a row.
  Size tile, tiles;
  /// The items that all runs have room for. Scratch holds two such arrays for
  /// each word, which the launches read and write in turns.
  Size room;
};

/// One launch.
class Sorter {
public:
  Sorter(const Shape &shape, KernelDraft &draft)
      : shape(shape), request(draft.request), op(cast<lap::SortOp>(request.op)),
        words(countWords(op)), entry(draft), builder(entry.builder),
        length(entry.getSize(shape.length)), kept(entry.getSize(shape.kept)),
        tile(entry.getSize(shape.tile)), tiles(entry.getSize(shape.tiles)) {}

  void sortTilesOnCpu();
  void sortTilesOnGpu();
  void mergeRuns(int rounds);

private:
  /// The runs of a row after that many merges.
  ItemArray getRuns(Expr row, Expr merges);
  /// Hands on the item at that place of a tile's run.
  void putInRun(Expr unit, const Row &row, Expr at, const Item &item);
  Expr selectInTile(const Row &row, Expr begin, Expr end,
                    const ItemArray &window, unsigned lanes);
  void mergePiece(Expr unit, Expr round);

  Size countUnitsInTask(const Size &items) const;
  Size countTasks(const Size &units, const Size &items) const {
    return units.ceilDiv(countUnitsInTask(items));
  }
  /// Each unit has about that many items, and one thread.
  void forEachUnit(Expr units, const Size &items,
                   function_ref<void(Expr)> body);
  double getTypical(const Size &size) const {
    return static_cast<double>(size.evaluate(lap::getTypicalSymbols(op)));
  }
  double getRunBytes(const Size &items) const {
    return getTypical(items * (8 * words));
  }
  double getTileBytes() const {
    return request.getBytes() + getRunBytes(shape.room);
  }

  const Shape &shape;
  const KernelRequest &request;
  lap::SortOp op;
  int64_t words;
  Entry entry;
  OpBuilder &builder;
  Expr length, kept, tile, tiles;
};

} // namespace

Shape::Shape(const KernelRequest &request) {
  size_t along = cast<lap::SortOp>(request.op).getDim();
  for (auto [dim, size] : llvm::enumerate(request.tensors[0].sizes))
    rows *= dim == along ? 1 : size;
  length = request.tensors[0].sizes[along];
  kept = request.tensors[1].sizes[along];
  tile = request.target.isGpu() ? kGpuWindow : kSelectingTile;
  // Wide integers mostly differ in few bits, and take a network twice as long.
  int64_t longest =
      request.tensors[0].element.isInteger(64) ? kCpuWindow / 8 : kCpuWindow;
  if (!request.target.isGpu())
    radixRows = rows * kept.floorDiv(longest / 2 + 1).min(1) *
                length.floorDiv(longest + 1).min(1);
  rows = rows - radixRows;
  tiles = length.ceilDiv(tile);
  room = rows * tiles * kept.min(tile) * (tiles - 1).max(0).min(1);
}

ItemArray Sorter::getRuns(Expr row, Expr merges) {
  Expr room = entry.getSize(shape.room);
  TensorMemory scratch =
      entry.getMemory({0, /*isScratch=*/true}, builder.getI64Type());
  ItemArray runs{&entry};
  for (int64_t word = 0; word < words; ++word)
    runs.words.push_back(
        ItemArray{&entry, {scratch}}.from(room * (2 * word)).words[0]);
  return runs.from((merges & 1) * room + row * tiles * min(kept, tile));
}

void Sorter::putInRun(Expr unit, const Row &row, Expr at, const Item &item) {
  emitIf(tiles == 1, [&] { row.write(at, item); });
  emitIf(tiles != 1, [&] {
    Expr none = int64(builder, 0);
    getRuns(none, none).store(unit * min(kept, tile) + at, item);
  });
}

Size Sorter::countUnitsInTask(const Size &items) const {
  return entry.target.isGpu() ? Size(kBlockThreads)
                              : Size(kTaskItems).floorDiv(items.max(1)).max(1);
}

void Sorter::forEachUnit(Expr units, const Size &items,
                         function_ref<void(Expr)> body) {
  Expr each = entry.getSize(countUnitsInTask(items));
  if (!entry.target.isGpu())
    return emitFor(entry.getFirstTask() * each,
                   min(entry.getEndTask() * each, units), 1, body);
  Expr unit = gpu::getBlock(builder).to(each.getType()) * each +
              gpu::getThread(builder).to(each.getType());
  emitIf(unit < units, [&] { body(unit); });
}

/// Leaves the tile's run in `window`, and gives its length. Whenever the window
/// is full it is sorted and cut down, and from then on it takes only the items
/// that precede the last one kept.
Expr Sorter::selectInTile(const Row &row, Expr begin, Expr end,
                          const ItemArray &window, unsigned lanes) {
  Expr capacity = roundUpToPowerOfTwo(min(kept * 2, kCpuWindow), kLeastWindow);
  Item padding = makePadding(builder, words);
  auto readVector = [&](Expr at) {
    auto readTail = [&] {
      LaneValue mask = getFirstLanes(end - at, lanes);
      return choose({builder, mask.value}, row.read(at, lanes, mask), padding);
    };
    return emitIf(
        at + lanes <= end, [&] { return row.read(at, lanes); }, readTail);
  };
  auto append = [&](const Item &items, Expr wanted, Expr count) {
    auto whole = [&] {
      window.store(count, items, lanes);
      return Exprs{count + lanes};
    };
    auto oneByOne = [&] {
      Expr next = count;
      for (unsigned lane = 0; lane < lanes; ++lane) {
        window.store(next, llvm::map_to_vector(items, [&](Expr word) {
                       return getLane(word, lane);
                     }));
        next = next + getLane(wanted, lane).to(next.getType());
      }
      return Exprs{next};
    };
    return emitIf(
        anyLane(wanted),
        [&] { return emitIf(allLanes(wanted), whole, oneByOne); },
        [&] { return Exprs{count}; })[0];
  };

  // Both loops carry the next position, and the items in the window.
  auto fillAndSort = [&](const Exprs &before) {
    Item bound = emitIf(
        before[1] == 0, [&] { return padding; },
        [&] { return window.load(before[1] - 1); });
    Exprs after = emitWhile(
        before,
        [&](const Exprs &now) {
          return (now[0] < end) & (now[1] + lanes <= capacity);
        },
        [&](const Exprs &now) {
          Item items = readVector(now[0]);
          return Exprs{now[0] + lanes,
                       append(items, precedes(items, bound), now[1])};
        });
    Expr size = roundUpToPowerOfTwo(after[1], lanes);
    emitFor(after[1], size, lanes,
            [&](Expr at) { window.store(at, padding, lanes); });
    sortWithVectors(window, size, lanes);
    return Exprs{after[0], min(after[1], kept)};
  };
  return emitWhile(
      {begin, int64(builder, 0)},
      [&](const Exprs &now) { return now[0] < end; }, fillAndSort)[1];
}

void Sorter::sortTilesOnCpu() {
  unsigned lanes = entry.target.lanes / 2;
  ItemArray window = ItemArray::allocateLocal(entry, words, kCpuWindow + lanes);
  Size units = shape.rows * shape.tiles * shape.kept.min(1);
  Size items = shape.length.min(shape.tile);
  forEachUnit(entry.getSize(units), items, [&](Expr unit) {
    Expr number = unit, begin = gpu::takeDigit(number, tiles) * tile;
    Row row(entry, number);
    Expr count =
        selectInTile(row, begin, min(begin + tile, length), window, lanes);
    emitFor(0, count, 1,
            [&](Expr at) { putInRun(unit, row, at, window.load(at)); });
  });
  entry.finish(countTasks(units, items), 1, getTileBytes());
}

/// A block takes one tile, or enough short rows to give each thread a pair.
void Sorter::sortTilesOnGpu() {
  int64_t most = llvm::PowerOf2Ceil(
      std::min(shape.length.getConstant().value_or(kGpuWindow), kGpuWindow));
  int64_t each = std::max<int64_t>(1, 2 * kBlockThreads / most);
  ItemArray window = ItemArray::allocateLocal(entry, words, each * most);
  Size units = shape.rows * shape.tiles * shape.kept.min(1);
  Expr size = roundUpToPowerOfTwo(min(length, tile), 1), count = size * each;

  // `body` gets a slot of the window, its place in a tile, and that tile's
  // unit, row and first position.
  auto forEachSlot =
      [&](function_ref<void(Expr, Expr, Expr, Expr, Expr)> body) {
        Type i64 = builder.getI64Type();
        emitFor(gpu::getThread(builder).to(i64), count, kBlockThreads,
                [&](Expr slot) {
                  Expr unit = gpu::getBlock(builder).to(i64) * each +
                              (slot >> llvm::Log2_64(most));
                  Expr number = unit,
                       begin = gpu::takeDigit(number, tiles) * tile;
                  body(slot, slot & (size - 1), unit, number, begin);
                });
      };
  auto exists = [&](Expr unit, Expr position) {
    return (unit < entry.getSize(units)) & (position < length);
  };
  forEachSlot([&](Expr slot, Expr at, Expr unit, Expr row, Expr begin) {
    window.store(slot, emitIf(
                           exists(unit, begin + at),
                           [&] { return Row(entry, row).read(begin + at, 1); },
                           [&] { return makePadding(builder, words); }));
  });
  sortWithThreads(window, size, count);
  forEachSlot([&](Expr slot, Expr at, Expr unit, Expr row, Expr begin) {
    emitIf(exists(unit, begin + at) & (at < kept),
           [&] { putInRun(unit, Row(entry, row), at, window.load(slot)); });
  });
  // The network's comparisons.
  double depth =
      std::ceil(std::log2(getTypical(shape.length.min(shape.tile).max(1))));
  entry.addWork(getTypical(units) * std::exp2(depth) * depth * (depth + 1) / 4);
  entry.finish(units.ceilDiv(each), kBlockThreads, getTileBytes());
}

static int64_t getPiece(const Target &target) {
  return target.isGpu() ? kGpuPiece : kCpuPiece;
}

/// For a Size or an Expr: the pairs of a row's runs that each come from `span`
/// elements, and the pieces of a merged run.
template <typename Count>
static std::pair<Count, Count> countPieces(Count length, Count kept, Count span,
                                           int64_t piece) {
  if constexpr (std::is_same_v<Count, Size>)
    return {length.ceilDiv(span * 2), kept.min(span * 2).ceilDiv(piece)};
  else
    return {(length - 1) / (span * 2) + 1,
            (min(kept, span * 2) - 1) / piece + 1};
}

void Sorter::mergePiece(Expr unit, Expr round) {
  int64_t piece = getPiece(entry.target);
  Expr span = tile << round, stride = min(kept, span);
  auto [pairs, pieces] = countPieces(length, kept, span, piece);
  Expr begin = gpu::takeDigit(unit, pieces) * piece;
  Expr pair = gpu::takeDigit(unit, pairs);
  Expr left = length - pair * span * 2;
  Expr inA = min(left, stride), inB = clamp(left - span, 0, stride);
  Expr end = min(begin + piece, min(inA + inB, kept));
  ItemArray a = getRuns(unit, round).from(pair * stride * 2),
            b = a.from(stride);
  ItemArray merged = getRuns(unit, round + 1).from(pair * min(kept, span * 2));
  Row row(entry, unit);

  // How many of the items before `begin` come from `a`.
  Expr fromA = emitWhile(
      {max(begin - inB, 0), min(begin, inA)},
      [&](const Exprs &range) { return range[0] < range[1]; },
      [&](const Exprs &range) {
        Expr middle = (range[0] + range[1]) >> 1;
        Expr isBefore = precedes(a.load(middle), b.load(begin - 1 - middle));
        return Exprs{select(isBefore, middle + 1, range[0]),
                     select(isBefore, range[1], middle)};
      })[0];
  auto merge = [&](function_ref<void(Expr, const Item &)> put) {
    emitFor(begin, end, 1, {fromA}, [&](Expr at, const Exprs &taken) {
      Expr i = taken[0], j = at - i, hasA = i < inA, hasB = j < inB;
      // A run that has ended is read at the first item of `a`.
      Item first = a.load(select(hasA, i, 0));
      Item second = a.load(select(hasB, stride + j, 0));
      Expr takesA = ~hasB | (hasA & precedes(first, second));
      put(at, choose(takesA, first, second));
      return Exprs{i + takesA.to(i.getType())};
    });
  };
  emitIf(pairs == 1, [&] {
    merge([&](Expr at, const Item &item) { row.write(at, item); });
  });
  emitIf(pairs != 1, [&] {
    merge([&](Expr at, const Item &item) { merged.store(at, item); });
  });
}

void Sorter::mergeRuns(int rounds) {
  int64_t piece = getPiece(entry.target);
  Size items = shape.kept.min(piece);
  Expr round = entry.getRound();
  auto [pairs, pieces] = countPieces(length, kept, tile << round, piece);
  forEachUnit(entry.getSize(shape.rows) * pairs * pieces, items,
              [&](Expr unit) { mergePiece(unit, round); });
  for (int number = 0; number < rounds; ++number) {
    Size span = shape.tile * (int64_t(1) << number);
    auto [pairs, pieces] = countPieces(shape.length, shape.kept, span, piece);
    Size isNeeded = (shape.length - 1).max(0).floorDiv(span).min(1);
    Size rows = shape.rows * isNeeded;
    Size tasks = countTasks(rows * pairs * pieces, items);
    Size merged = rows * pairs * shape.kept.min(span * 2);
    double bytes = 2 * getRunBytes(merged);
    // Each piece begins with a binary search.
    double comparisons = getTypical(merged) +
                         getTypical(rows * pairs * pieces) *
                             std::log2(getTypical(shape.kept.min(span).max(1)));
    if (number > 0) {
      entry.addRound(tasks, bytes, comparisons);
      continue;
    }
    entry.addWork(comparisons);
    entry.finish(tasks, entry.target.isGpu() ? kBlockThreads : 1, bytes);
  }
}

static void emitMergeSort(Shape shape, KernelDraft &draft) {
  // A row of symbolic length gets the launches that the longest needs. Those
  // that it does not need have empty grids.
  int rounds = static_cast<int>(llvm::Log2_64_Ceil(
      llvm::divideCeil(shape.length.getConstant().value_or(INT32_MAX),
                       *shape.tile.getConstant())));
  if (rounds == 0) {
    shape.tiles = 1;
    shape.room = 0;
  } else {
    draft.kernel.scratch.push_back(
        {shape.room *
         (2 * 8 * countWords(cast<lap::SortOp>(draft.request.op)))});
  }
  Sorter first(shape, draft);
  draft.request.target.isGpu() ? first.sortTilesOnGpu()
                               : first.sortTilesOnCpu();
  if (rounds > 0)
    Sorter(shape, draft).mergeRuns(rounds);
}

Kernel shiplap::emitSort(const KernelRequest &request) {
  KernelDraft draft{request, ModuleOp::create(request.op->getLoc())};
  draft.kernel.variant = "sort";
  if (request.target.isGpu())
    draft.kernel.candidates = {
        lap::KernelAttr::get(request.op->getContext(), "loops")};
  Shape shape(request);
  if (shape.rows + shape.radixRows == 0 || shape.kept == 0)
    return std::move(draft.kernel);
  if (shape.rows != 0)
    emitMergeSort(shape, draft);
  if (shape.radixRows != 0)
    emitRadixSort(draft, shape.radixRows);
  defineTables(*draft.module);
  draft.kernel.loops = std::move(draft.module);
  return std::move(draft.kernel);
}
