#include "lowering/kernels/sort/Items.h"

#include "lowering/kernels/loops/GpuSchedule.h"
#include "lowering/kernels/loops/GpuThreads.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::sorting {

int64_t countWords(lap::SortOp op) {
  return lap::getElementBytes(op.getSource().getType()) > 4 ? 2 : 1;
}

/// A signed integer of 32 or 64 bits that rises as the sorted elements do.
static Expr makeKey(lap::SortOp op, Expr element) {
  unsigned width = element.getWidth();
  Expr key = element;
  if (element.isFloat()) {
    Expr bits = element.toBits(), magnitude = bits & llvm::maxIntN(width);
    key = select(isNan(element), llvm::maxIntN(width),
                 select(bits < 0, -magnitude, magnitude));
  } else if (op.getIsUnsigned() && width > 1) {
    key = element ^ llvm::minIntN(width);
  }
  key = key.to(element.getBuilder().getIntegerType(std::max(width, 32U)));
  return op.getDescending() ? ~key : key;
}

Item makeItem(lap::SortOp op, Expr element, Expr position) {
  Expr key = makeKey(op, element);
  if (key.getWidth() == 64)
    return {key, position};
  return {key.convert<arith::ExtUIOp>(position.getElementType()) << 32 |
          position};
}

Expr getPosition(const Item &item) { return item.back() & INT32_MAX; }

Item makePadding(OpBuilder &builder, int64_t words) {
  return Item(words, int64(builder, INT64_MAX));
}

Expr precedes(const Item &a, const Item &b) {
  if (a.size() == 1)
    return a[0] < b[0];
  return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]));
}

Item choose(Expr condition, const Item &a, const Item &b) {
  Item chosen;
  for (auto [first, second] : llvm::zip_equal(a, b))
    chosen.push_back(select(condition, first, second));
  return chosen;
}

ItemArray ItemArray::allocateLocal(loops::Entry &entry, int64_t words,
                                   int64_t count) {
  ItemArray array{&entry};
  for (int64_t word = 0; word < words; ++word)
    array.words.push_back(
        entry.allocateLocal(entry.builder.getI64Type(), count));
  return array;
}

ItemArray ItemArray::from(Expr first) const {
  ItemArray rest = *this;
  for (TensorMemory &word : rest.words)
    word.pointer = advance({entry->builder, word.pointer}, word.element, first);
  return rest;
}

Item ItemArray::load(Expr at, unsigned lanes) const {
  Item item;
  for (const TensorMemory &word : words)
    item.emplace_back(
        entry->builder,
        entry->getEmitter(lanes).load(word, {at, lanes > 1}).value);
  return item;
}

void ItemArray::store(Expr at, const Item &item, unsigned lanes) const {
  for (auto [word, value] : llvm::zip_equal(words, item))
    entry->getEmitter(lanes).store(word, {at, lanes > 1}, {value});
}

/// Calls `body` with each power of two from `first` to `last`.
static void emitDoubling(Expr first, Expr last, function_ref<void(Expr)> body) {
  emitWhile(
      {last.like(first)}, [&](const Exprs &now) { return now[0] <= last; },
      [&](const Exprs &now) {
        body(now[0]);
        return Exprs{now[0] * 2};
      });
}

/// The same, from `first` down to `last`.
static void emitHalving(Expr first, int64_t last,
                        function_ref<void(Expr)> body) {
  emitWhile(
      {first}, [&](const Exprs &now) { return now[0] >= last; },
      [&](const Exprs &now) {
        body(now[0]);
        return Exprs{now[0] >> 1};
      });
}

Expr roundUpToPowerOfTwo(Expr count, int64_t least) {
  if (std::optional<int64_t> known = count.getConstant())
    return count.like(llvm::PowerOf2Ceil(std::max(*known, least)));
  return emitWhile(
      {count.like(least)}, [&](const Exprs &now) { return now[0] < count; },
      [&](const Exprs &now) { return Exprs{now[0] * 2}; })[0];
}

/// Orders the pair of that number among those that lie `distance` apart. It
/// falls if its position has the bit `falling`.
static void orderPair(const ItemArray &items, Expr pair, Expr distance,
                      Expr falling, unsigned lanes) {
  Expr first = pair * 2 - (pair & (distance - 1)), second = first + distance;
  Item a = items.load(first, lanes), b = items.load(second, lanes);
  Expr isInOrder = precedes(a, b), falls = (first & falling) != 0;
  items.store(select(falls, second, first), choose(isInOrder, a, b), lanes);
  items.store(select(falls, first, second), choose(isInOrder, b, a), lanes);
}

/// Merges each `run` lanes of a vector, falling in the lanes where `falls`
/// holds.
static Item mergeLanes(Item item, int64_t run, Expr falls) {
  int64_t lanes = item[0].getLanes();
  Expr lane = iota(item[0].getBuilder(), item[0].getElementType(), lanes);
  for (int64_t distance = run / 2; distance > 0; distance /= 2) {
    auto order = llvm::map_to_vector(
        llvm::seq(lanes), [&](int64_t own) { return own ^ distance; });
    Item other = llvm::map_to_vector(
        item, [&](Expr word) { return permuteLanes(word, order); });
    Expr takesLater = ((lane & distance) != 0) ^ falls;
    item = choose(precedes(other, item) ^ takesLater, other, item);
  }
  return item;
}

void sortWithVectors(const ItemArray &items, Expr size, unsigned lanes) {
  Expr lane = iota(size.getBuilder(), size.getType(), lanes);
  emitFor(0, size, lanes, [&](Expr at) {
    Item item = items.load(at, lanes);
    for (int64_t run = 2; run < lanes; run *= 2)
      item = mergeLanes(item, run, (lane & run) != 0);
    items.store(at, mergeLanes(item, lanes, (at & lanes) != 0), lanes);
  });
  emitDoubling(2 * lanes, size, [&](Expr run) {
    emitHalving(run >> 1, lanes, [&](Expr distance) {
      emitFor(0, size >> 1, lanes,
              [&](Expr pair) { orderPair(items, pair, distance, run, lanes); });
    });
    emitFor(0, size, lanes, [&](Expr at) {
      items.store(at, mergeLanes(items.load(at, lanes), lanes, (at & run) != 0),
                  lanes);
    });
  });
}

void sortWithThreads(const ItemArray &items, Expr size, Expr count) {
  OpBuilder &builder = size.getBuilder();
  Expr thread = loops::gpu::getThread(builder);
  size = size.to(thread.getType());
  loops::gpu::syncBlock(builder);
  emitDoubling(2, size, [&](Expr run) {
    emitHalving(run >> 1, 1, [&](Expr distance) {
      emitFor(thread, count.to(thread.getType()) >> 1, loops::kBlockThreads,
              [&](Expr pair) {
                orderPair(items, pair, distance, run & (size - 1), 1);
              });
      loops::gpu::syncBlock(builder);
    });
  });
}

} // namespace shiplap::sorting
