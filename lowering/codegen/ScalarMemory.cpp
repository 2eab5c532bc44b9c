// The scalar emitter's reads and writes.
#include "lowering/codegen/ScalarEmitter.h"

#include "dialects/lap/Lap.h"
#include "runtime/format/IndexFault.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::emit;

/// The type in which an element moves to and from memory.
static Type getStoredType(Type element) {
  if (element.isF32() || element.isF64())
    return element;
  return IntegerType::get(element.getContext(),
                          8 * lap::getElementBytes(element));
}

static Expr reverse(Expr vector) {
  if (!vector.getLanes())
    return vector;
  return permuteLanes(vector, llvm::to_vector(llvm::reverse(
                                  llvm::seq<int64_t>(vector.getLanes()))));
}

static void prefetchBytes(Expr address, int64_t begin, int64_t count) {
  constexpr int64_t kLine = 64;
  OpBuilder &builder = address.getBuilder();
  for (int64_t at = begin; at < begin + count; at += kLine)
    LLVM::Prefetch::create(builder, builder.getUnknownLoc(),
                           advance(address, builder.getI8Type(), at),
                           /*rw=*/0, /*hint=*/3, /*cache=*/1);
}

void ScalarEmitter::prefetch(const TensorMemory &tensor, Value offset) {
  prefetchBytes(wrap(getAddress(tensor, offset)), 0,
                lanes * lap::getElementBytes(tensor.element));
}

/// AMD's prefetchers do not follow masked loads and stores, so a loop of those
/// would wait for each line of memory.
void ScalarEmitter::prefetchAhead(Expr address, Type vector) {
  constexpr int64_t kAhead = 512;
  if (!target.isGpu())
    prefetchBytes(address, kAhead,
                  cast<VectorType>(vector).getNumElements() *
                      lap::getElementBytes(vector));
}

Expr ScalarEmitter::readMasked(Expr address, Type type, Expr mask) {
  prefetchAhead(address, type);
  return wrap(LLVM::MaskedLoadOp::create(
      builder, builder.getUnknownLoc(), type, address, mask,
      constant(builder, type, 0),
      static_cast<uint32_t>(lap::getElementBytes(type))));
}

void ScalarEmitter::writeMasked(Expr address, Expr bits, Expr mask) {
  prefetchAhead(address, bits.getType());
  LLVM::MaskedStoreOp::create(builder, builder.getUnknownLoc(), bits, address,
                              mask, bits.getWidth() / 8);
}

Expr ScalarEmitter::pack(Expr value, Type element) {
  Type stored = getStoredType(element);
  if (element.isBF16() && !target.isGpu())
    return (value.toBits() >> 16).to(stored);
  return value.isFloat() ? value.to(element).as(stored) : value.to(stored);
}

Expr ScalarEmitter::unpack(Expr bits, Type element) {
  Type held = getRegisterType(element);
  if (element.isInteger(1))
    return bits != 0;
  if (element.isBF16() && !target.isGpu())
    return (bits.convert<arith::ExtUIOp>(builder.getI32Type()) << 16).as(held);
  return bits.isFloat() || element.isIntOrIndex() ? bits
                                                  : bits.as(element).to(held);
}

LaneValue ScalarEmitter::getOffset(const TensorMemory &tensor,
                                   ArrayRef<LaneValue> indices) {
  Expr first = int64(builder, 0);
  uint64_t step = 0;
  Exprs varying;
  for (auto [index, size, stride] :
       llvm::zip_equal(indices, tensor.sizes, tensor.strides)) {
    if (size == 1 || stride == 0)
      continue;
    Expr scale = wrap(emitSize(stride));
    if (lanes > 1 &&
        (index.isVarying() || (index.step && !stride.isConstant()))) {
      varying.push_back(wrap(spread(index)) * scale);
      continue;
    }
    first = wrap(index.value) * scale + first;
    if (lanes > 1 && index.step)
      step += static_cast<uint64_t>(index.step) * *stride.getConstant();
  }
  LaneValue offset(first, static_cast<int64_t>(step));
  for (Expr part : varying)
    offset = {part + wrap(spread(offset))};
  return offset;
}

ScalarEmitter::Location ScalarEmitter::locate(const TensorMemory &tensor,
                                              ArrayRef<LaneValue> indices) {
  LaneValue inRange;
  SmallVector<std::pair<Expr, Expr>> checked;
  for (auto [index, size] : llvm::zip_equal(indices, tensor.sizes)) {
    if (index.min >= 0 && index.max < size.getConstant().value_or(0))
      continue;
    Expr limit = wrap(emitSize(size));
    Type narrow;
    if (index.min > INT32_MIN && index.max < INT32_MAX) {
      narrow = builder.getI32Type();
      limit = min(limit, INT32_MAX).to(narrow);
    }
    checked.emplace_back(align(index, narrow)[0], limit);
    inRange = intersect(inRange, {isBelow(checked.back().first, limit)});
  }
  auto describe = [&] {
    Type i32 = builder.getI32Type();
    Expr bits = constant(builder, i32, 0);
    for (auto [index, limit] : checked) {
      Expr fits = (limit < abi::kFaultSizes) &
                  isBelow(index + abi::kFaultIndices, 2 * abi::kFaultIndices);
      bits = select(fits & ~isBelow(index, limit),
                    (index.to(i32) << abi::kFaultIndexShift) |
                        (limit.to(i32) << abi::kFaultSizeShift),
                    bits);
    }
    return bits;
  };
  if (inRange)
    reportFault(~wrap(inRange.value), abi::Fault::IndexOutOfRange, describe);
  return {getOffset(tensor, indices), inRange};
}

Value ScalarEmitter::getAddress(const TensorMemory &tensor, Value offset) {
  return advance(wrap(tensor.pointer), getStoredType(tensor.element),
                 wrap(offset));
}

/// The tensor's address, or that of a stand-in if it has no elements.
Expr ScalarEmitter::getReadableBase(const TensorMemory &tensor) {
  Expr base = wrap(tensor.pointer);
  Size count = product(tensor.sizes);
  if (count.getConstant().value_or(0) > 0)
    return base;
  Expr standIn = getTable(builder, "shiplap_nothing", 0.0, target.isGpu());
  if (standIn.getType() != base.getType())
    standIn = wrap(LLVM::AddrSpaceCastOp::create(
        builder, builder.getUnknownLoc(), base.getType(), Value(standIn)));
  return wrap(LLVM::SelectOp::create(builder, builder.getUnknownLoc(),
                                     wrap(emitSize(count)) != 0, base,
                                     standIn));
}

LaneValue ScalarEmitter::emitExtract(Operation *op) {
  auto extract = cast<tensor::ExtractOp>(op);
  TensorMemory tensor = lookupTensor(extract.getTensor());
  SmallVector<LaneValue> indices = llvm::map_to_vector(
      extract.getIndices(), [&](Value index) { return lookup(index); });
  auto [offset, inRange] = locate(tensor, indices);
  if (inRange && offset.isUniform()) {
    // With no branch around it, the read can leave a loop.
    tensor.pointer = getReadableBase(tensor);
    offset = {select(wrap(any(inRange)), wrap(offset.value), 0)};
  }
  auto varies = std::not_fn(std::mem_fn(&LaneValue::isUniform));
  size_t dim = llvm::find_if(indices, varies) - indices.begin();
  int64_t bytes = lap::getElementBytes(tensor.element);
  // AVX2 shuffles only words.
  bool canShuffle = !target.isGpu() && lanes >= 8 && lanes <= target.lanes &&
                    bytes >= (target.lanes == 16 ? 2 : 4) && bytes <= 4;
  if (!canShuffle || llvm::count_if(indices, varies) != 1 ||
      !offset.isVarying() || tensor.strides[dim] != 1)
    return read(tensor, offset, inRange, 1, /*invariant=*/true);

  LaneValue index = std::exchange(indices[dim], {int64(builder, 0)});
  Expr row = wrap(getAddress(tensor, getOffset(tensor, indices).value));
  Expr bits = readIfNear(row, getStoredType(tensor.element), tensor.sizes[dim],
                         index, intersect(inRange, active), [&] {
                           return Exprs{readAnywhere(tensor, offset, inRange)};
                         });
  return {unpack(bits, tensor.element)};
}

LaneValue ScalarEmitter::load(const TensorMemory &tensor, LaneValue offset,
                              LaneValue mask, unsigned alignment) {
  return read(tensor, offset, mask, alignment, /*invariant=*/false);
}

LaneValue ScalarEmitter::read(const TensorMemory &tensor, LaneValue offset,
                              LaneValue mask, unsigned alignment,
                              bool invariant) {
  mlir::Location loc = builder.getUnknownLoc();
  Type stored = getStoredType(tensor.element);
  unsigned bytes = lap::getElementBytes(stored);
  alignment = std::max(alignment, bytes);
  Expr first = wrap(offset.value), bits;
  if (lanes == 1 || offset.isUniform()) {
    bits = wrap(LLVM::LoadOp::create(builder, loc, stored,
                                     getAddress(tensor, first), alignment,
                                     false, false, invariant));
  } else if (offset.step == 1) {
    bits = readConsecutive(wrap(getAddress(tensor, first)), stored, mask,
                           alignment, invariant);
  } else if (offset.step == -1) {
    bits = reverse(readConsecutive(
        wrap(getAddress(tensor, first - (lanes - 1))), stored,
        mask ? LaneValue(reverse(wrap(mask.value))) : mask, bytes, invariant));
  } else if (!target.isGpu() && offset.step > 1 && offset.step <= kMostStep) {
    bits =
        readSpaced(wrap(getAddress(tensor, first)), stored, offset.step, mask);
  } else {
    bits = readAnywhere(tensor, offset, mask);
  }
  return {unpack(bits, tensor.element)};
}

Expr ScalarEmitter::readAnywhere(const TensorMemory &tensor, LaneValue offset,
                                 LaneValue mask) {
  Type stored = getStoredType(tensor.element);
  // Without a mask, a gather that becomes scalar loads needs no branches.
  Expr base = mask ? getReadableBase(tensor) : wrap(tensor.pointer);
  Expr offsets = wrap(spread(offset));
  if (mask)
    offsets = select(wrap(mask.value), offsets, 0);
  return wrap(LLVM::masked_gather::create(
      builder, builder.getUnknownLoc(), offsets.withElement(stored),
      advance(base, stored, offsets),
      constant(builder, offsets.withElement(builder.getI1Type()), 1),
      ValueRange(), lap::getElementBytes(stored)));
}

/// The vector whose lane i is the lane of `window` that the lowest bits of
/// `places[i]` give. LLVM makes one instruction of it.
static Expr shuffle(Expr window, Expr places) {
  OpBuilder &builder = window.getBuilder();
  mlir::Location loc = builder.getUnknownLoc();
  Expr order = places.to(builder.getIntegerType(window.getWidth())) &
               (window.getLanes() - 1);
  Value result = window;
  for (unsigned lane = 0; lane < window.getLanes(); ++lane)
    result = LLVM::InsertElementOp::create(
        builder, loc, result,
        LLVM::ExtractElementOp::create(builder, loc, window,
                                       getLane(order, lane)),
        constant(builder, builder.getI32Type(), lane));
  return {builder, result};
}

/// Where the lanes that count lie within two vectors of a row, as in resizing
/// and pooling, loading and shuffling those takes a fraction of a gather's
/// time.
Expr ScalarEmitter::readIfNear(Expr row, Type stored, const Size &size,
                               LaneValue index, LaneValue counts,
                               function_ref<Exprs()> gather) {
  Type i32 = builder.getI32Type();
  int64_t known = size.getConstant().value_or(-1), span = int64_t(2) * lanes;
  Expr length = wrap(emitSize(size)), places = spreadAs(index, i32);
  Expr start = int64(builder, 0), isNear = wrap(any(counts));
  if (known < 0 || known > span) {
    Expr first = getLane(places, 0);
    if (counts)
      places = select(wrap(counts.value), places, first);
    // Neighbours that swap places reach one before either end.
    Expr lowest = min(first, getLane(places, lanes - 1)) - 1;
    start = max(min(lowest.to(start.getType()), length - span), 0);
    places = places - start.to(i32);
    isNear = isNear & (length <= INT32_MAX) & allLanes(isBelow(places, span));
  }
  auto readWindow = [&](int64_t from) {
    LaneValue inside;
    if (known < from + lanes)
      inside = {iota(builder, i32, lanes) < min(length - from, lanes).to(i32)};
    return shuffle(readConsecutive(advance(row, stored, start + from), stored,
                                   inside, 1, /*invariant=*/false),
                   places);
  };
  auto readBoth = [&] {
    Expr lower = readWindow(0);
    return Exprs{known >= 0 && known <= lanes
                     ? lower
                     : select(places < lanes, lower, readWindow(lanes))};
  };
  return emitIf(isNear, readBoth, gather)[0];
}

Expr ScalarEmitter::readConsecutive(Expr address, Type stored, LaneValue mask,
                                    unsigned alignment, bool invariant) {
  mlir::Location loc = builder.getUnknownLoc();
  auto type = VectorType::get(lanes, stored);
  auto whole = [&] {
    return Exprs{wrap(LLVM::LoadOp::create(
        builder, loc, type, address, alignment, false, false, invariant))};
  };
  auto part = [&] {
    return Exprs{mask.isUniform()
                     ? constant(builder, type, 0)
                     : readMasked(address, type, wrap(mask.value))};
  };
  if (!mask)
    return whole()[0];
  // Only a tail is masked for sure. Elsewhere a whole vector is the rule, and
  // AVX2 has no masked loads of small elements.
  if (mask.isUniform() || (invariant && stored.getIntOrFloatBitWidth() < 32))
    return emitIf(allLanes(wrap(mask.value)), whole, part)[0];
  return part()[0];
}

/// The elements that spaced lanes span. It is a power of two, since LLVM takes
/// any other mask apart, and on AVX2 may then read a lane that is off.
static int64_t getSpan(int64_t lanes, int64_t step) {
  return llvm::PowerOf2Ceil(lanes * step);
}

/// Each lane that many times in a row, and the last to the end of the span.
static Expr stretch(Expr vector, int64_t step) {
  int64_t lanes = vector.getLanes();
  return permuteLanes(
      vector,
      llvm::map_to_vector(llvm::seq(getSpan(lanes, step)), [&](int64_t at) {
        return std::min(at / step, lanes - 1);
      }));
}

/// Of the elements that the lanes span, those that are lanes in `mask`.
Expr ScalarEmitter::getSpacedMask(int64_t step, LaneValue mask) {
  Expr at = iota(builder, builder.getI32Type(), getSpan(lanes, step));
  Expr wanted = (at % step == 0) & (at < lanes * step);
  return mask ? wanted & stretch(wrap(spread(mask)), step) : wanted;
}

Expr ScalarEmitter::readSpaced(Expr address, Type stored, int64_t step,
                               LaneValue mask) {
  Expr all = readMasked(address, VectorType::get(getSpan(lanes, step), stored),
                        getSpacedMask(step, mask));
  return permuteLanes(
      all, llvm::map_to_vector(llvm::seq<int64_t>(lanes),
                               [&](int64_t lane) { return lane * step; }));
}

void ScalarEmitter::store(const TensorMemory &tensor, LaneValue offset,
                          LaneValue value, LaneValue mask, unsigned alignment) {
  mlir::Location loc = builder.getUnknownLoc();
  uint32_t bytes = lap::getElementBytes(tensor.element);
  if (lanes > 1 && offset.step == -1)
    return store(tensor,
                 LaneValue::consecutive(wrap(offset.value) - (lanes - 1)),
                 {reverse(wrap(spread(value)))},
                 mask ? LaneValue(reverse(wrap(mask.value))) : mask);
  bool scalar = lanes == 1 || (offset.isUniform() && value.isUniform());
  Expr bits = pack(wrap(scalar ? value.value : spread(value)), tensor.element);
  if (scalar || (offset.step == 1 && (!mask || mask.isUniform()))) {
    emitIf(wrap(any(mask)), [&] {
      LLVM::StoreOp::create(builder, loc, bits,
                            getAddress(tensor, offset.value),
                            std::max(alignment, bytes));
    });
    return;
  }
  if (target.lanes == 16 && offset.step > 1 && offset.step <= kMostStep)
    return writeMasked(wrap(getAddress(tensor, offset.value)),
                       stretch(bits, offset.step),
                       getSpacedMask(offset.step, mask));
  Value lanesSet = spread(mask ? mask : LaneValue(any(mask)));
  if (offset.step == 1)
    writeMasked(wrap(getAddress(tensor, offset.value)), bits, wrap(lanesSet));
  else
    LLVM::masked_scatter::create(builder, loc, bits,
                                 getAddress(tensor, spread(offset)), lanesSet,
                                 bytes);
}
