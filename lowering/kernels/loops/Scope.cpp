#include "lowering/kernels/loops/Scope.h"

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

void Scope::enter(unsigned loop, Expr position) {
  entered |= only(loop);
  positions[loop] = position.to(entry->builder.getI64Type());
}

void Scope::enterLanes(unsigned loop, Expr first, unsigned count,
                       LaneValue active) {
  enter(loop, first);
  laneLoop = loop;
  lanes = count;
  mask = active;
}

void Scope::enterFoldedLanes(unsigned loop, Expr first, unsigned count,
                             Expr steps) {
  fold = *nest->loops[loop + 1].size.getConstant();
  foldedSteps = min(steps, count / fold);
  enter(loop + 1, int64(entry->builder, 0));
  enterLanes(loop, first, count,
             foldedSteps.getConstant() == count / fold
                 ? LaneValue()
                 : getFirstLanes(foldedSteps * fold, count));
}

Expr Scope::getExtent(unsigned loop) const {
  const Size &size = nest->loops[loop].size;
  const std::optional<LoopNest::Chunks> &chunks = nest->chunks;
  Expr extent = entry->getSize(size);
  if (!chunks || chunks->inner != loop ||
      chunks->total.isMultipleOf(*size.getConstant()))
    return extent;
  return min(extent,
             entry->getSize(chunks->total) - positions[chunks->outer] * extent);
}

ScalarEmitter Scope::getEmitter() const {
  ScalarEmitter emitter = entry->getEmitter(lanes);
  emitter.setActive(mask);
  return emitter;
}

Expr Scope::getLanes(NodeId id) const {
  return {entry->builder, getEmitter().spread(values[id])};
}

/// Whether every value, and every partial sum on the way to it, fits 31 bits.
static bool isNarrow(const LoopNest &nest, const Linear &linear) {
  auto get = [](const Size &size) {
    return size.isConstant()
               ? std::abs(static_cast<double>(*size.getConstant()))
               : HUGE_VAL;
  };
  double most = get(linear.offset);
  for (auto [loop, stride] : llvm::zip_equal(nest.loops, linear.strides))
    if (stride != 0)
      most += get(stride) * (get(loop.size) + 1);
  return most < INT32_MAX;
}

Expr Scope::evaluateFirst(const Linear &linear) const {
  // A GPU's registers have 32 bits.
  Type type = entry->builder.getIntegerType(
      entry->target.isGpu() && isNarrow(*nest, linear) ? 32 : 64);
  Expr sum = entry->getSize(linear.offset).to(type);
  LoopSet moving = linear.getLoops();
  for (auto [loop, stride] : llvm::enumerate(linear.strides))
    if (moving & only(loop))
      sum = positions[loop].to(type) * entry->getSize(stride).to(type) + sum;
  return sum.to(entry->builder.getI64Type());
}

LaneValue Scope::evaluate(const Linear &linear) const {
  Expr first = evaluateFirst(linear);
  if (lanes == 1)
    return {first};
  const Size &outer = linear.strides[laneLoop];
  const Size &inner = fold > 1 ? linear.strides[laneLoop + 1] : outer;
  if (inner.isConstant() && outer == inner * fold)
    return {first, *inner.getConstant()};
  Expr lane = iota(entry->builder, first.getType(), lanes);
  if (fold == 1)
    return {first + lane * entry->getSize(outer)};
  return {first + (lane / fold * entry->getSize(outer) +
                   lane % fold * entry->getSize(inner))};
}

/// The value with bounds, which hold in the lanes past the loop's end too.
LaneValue Scope::getIndex(const Linear &linear) const {
  LaneValue index = evaluate(linear);
  // Products of numbers below this cannot overflow, nor can their sums.
  constexpr int64_t kSmall = int64_t(1) << 28;
  auto getSmall = [](const Size &size) {
    std::optional<int64_t> known = size.getConstant();
    return known && *known > -kSmall && *known < kSmall ? known : std::nullopt;
  };
  if (!linear.getLoops() && linear.offset.isConstant())
    return index.within(*linear.offset.getConstant(),
                        *linear.offset.getConstant());
  std::optional<int64_t> offset = getSmall(linear.offset);
  if (!offset)
    return index;
  int64_t low = *offset, high = *offset;
  for (auto [loop, stride] : llvm::enumerate(linear.strides)) {
    if (stride == 0)
      continue;
    std::optional<int64_t> step = getSmall(stride);
    std::optional<int64_t> size = getSmall(nest->loops[loop].size);
    if (!step || !size) {
      bool isPlain = linear.getLoops() == only(loop) && step == 1;
      return isPlain ? index.within(*offset, INT64_MAX) : index;
    }
    int64_t steps = loop == laneLoop ? llvm::alignTo(*size, lanes) : *size;
    (*step < 0 ? low : high) += *step * std::max<int64_t>(steps - 1, 0);
  }
  return index.within(low, high);
}

LaneValue getFirstLanes(Expr count, unsigned lanes) {
  Type i32 = count.getBuilder().getI32Type();
  return {iota(count.getBuilder(), i32, lanes) < min(count, lanes).to(i32)};
}

int64_t countAligned(const Linear &position, unsigned laneLoop, int64_t lanes,
                     const Linear *anchor) {
  Linear rest = anchor ? position + *anchor * -1 : position;
  rest.strides[laneLoop] = rest.offset;
  while (!llvm::all_of(rest.strides, [&](const Size &stride) {
    return stride.isMultipleOf(lanes);
  }))
    lanes /= 2;
  return lanes;
}

/// The bytes of which lane 0's address is a multiple.
unsigned Scope::getAlignment(Buffer buffer, const Linear &position,
                             Type type) const {
  int64_t bytes = lap::getElementBytes(type);
  if (!entry->target.isGpu() || lanes == 1)
    return bytes;
  return std::min(entry->getAlignment(buffer),
                  bytes * countAligned(position, laneLoop, lanes, anchor));
}

LaneValue Scope::locateInPart(const Store &sum, Expr part) const {
  LaneValue offset = evaluate(sum.position);
  offset.value = part * entry->getSize(nest->getRowLength()) +
                 Expr(entry->builder, offset.value);
  return offset;
}

/// Reads all that the lanes span, and shuffles it.
LaneValue Scope::loadFolded(const TensorMemory &memory,
                            const Linear &position) const {
  int64_t outer = *position.strides[laneLoop].getConstant();
  int64_t inner = *position.strides[laneLoop + 1].getConstant();
  auto order = llvm::map_to_vector(llvm::seq<int64_t>(lanes), [&](int64_t at) {
    return at / fold * outer + at % fold * inner;
  });
  unsigned width = llvm::PowerOf2Ceil(order.back() + 1);
  Expr span = (foldedSteps - 1) * outer + ((fold - 1) * inner + 1);
  LaneValue all = entry->getEmitter(width).load(
      memory, LaneValue::consecutive(evaluateFirst(position)),
      span.getConstant() == width ? LaneValue() : getFirstLanes(span, width));
  return {permuteLanes({entry->builder, all.value}, order)};
}

LaneValue Scope::load(Buffer buffer, const Linear &position, Type type) const {
  if (fold > 1 &&
      position.strides[laneLoop] != position.strides[laneLoop + 1] * fold)
    return loadFolded(entry->getMemory(buffer, type), position);
  return getEmitter().load(entry->getMemory(buffer, type), evaluate(position),
                           mask, getAlignment(buffer, position, type));
}

LaneValue Scope::computeScalar(const Node &node) const {
  ScalarEmitter emitter = getEmitter();
  Operation *op = node.source.getDefiningOp();
  const NodeId *next = node.operands.begin();
  for (Value operand : op->getOperands()) {
    if (!isa<TensorType>(operand.getType())) {
      emitter.bind(operand, values[*next++]);
      continue;
    }
    const KernelTensor &tensor =
        entry->draft.request.tensors[node.buffer.index];
    emitter.bind(operand,
                 TensorMemory{entry->getMemory(node.buffer, node.type).pointer,
                              tensor.element, tensor.sizes, tensor.strides});
  }
  bool &failed = entry->draft.failed;
  failed = failed || mlir::failed(emitter.emitOp(op));
  if (failed)
    return {constant(entry->builder, getRegisterType(node.type), 0)};
  return emitter.lookup(node.source);
}

LaneValue Scope::computeNode(NodeId id) const {
  const Node &node = nest->nodes[id];
  if (auto found = redirections.find(id); found != redirections.end())
    return found->second(*this);
  if (node.kind == Node::Kind::Load)
    return load(node.buffer, node.position, node.type);
  if (node.kind == Node::Kind::Index)
    return getIndex(node.position);
  assert(node.kind == Node::Kind::Scalar && "a reduction is read too early");
  return computeScalar(node);
}

void Scope::compute(ArrayRef<NodeId> roots) {
  for (NodeId id : nest->getCone(roots, [&](NodeId id) {
         return values[id] || redirections.contains(id);
       }))
    if (!values[id] && !(nest->nodes[id].loops & ~entered))
      values[id] = computeNode(id);
}

LaneValue Scope::finishReduction(NodeId id, Expr total) const {
  const Node &node = nest->nodes[id];
  if (node.initial) {
    auto real = dyn_cast<FloatAttr>(node.initial);
    Expr initial = constant(
        entry->builder, total.getElementType(),
        real ? Expr(real.getValueAsDouble())
             : Expr(cast<IntegerAttr>(node.initial).getValue().getSExtValue()));
    Expr identity =
        getIdentity(entry->builder, node.combiner, total.getElementType());
    auto getAttr = [](Value value) {
      return value.getDefiningOp<arith::ConstantOp>().getValue();
    };
    if (getAttr(initial) != getAttr(identity))
      total = combine(node.combiner, total, initial);
  }
  return getEmitter().round(total, node.type);
}

void Scope::store(const Store &store, bool atomic) const {
  if (!store.subscripts.empty())
    return scatter(store, atomic);
  Type type = nest->nodes[store.value].type;
  getEmitter().store(entry->getMemory(store.buffer, type),
                     evaluate(store.position), values[store.value], mask,
                     getAlignment(store.buffer, store.position, type));
}

static void addAtomically(OpBuilder &builder, Value address, Expr value,
                          Type element) {
  bool isBool = element.isInteger(1);
  LLVM::AtomicRMWOp::create(builder, builder.getUnknownLoc(),
                            value.isFloat() ? LLVM::AtomicBinOp::fadd
                            : isBool        ? LLVM::AtomicBinOp::_or
                                            : LLVM::AtomicBinOp::add,
                            address,
                            value.to(isBool ? builder.getI8Type() : element),
                            LLVM::AtomicOrdering::monotonic, "device");
}

void Scope::scatter(const Store &store, bool atomic) const {
  OpBuilder &builder = entry->builder;
  ScalarEmitter emitter = getEmitter();
  Type type = nest->nodes[store.value].type;
  TensorMemory memory = entry->getMemory(store.buffer, type);
  SmallVector<LaneValue> indices;
  for (const Subscript &subscript : store.subscripts) {
    // Schedules give a scatter lanes only along which its indices are equal.
    indices.emplace_back(
        Expr(builder, values[subscript.index].value).to(builder.getI64Type()));
    memory.sizes.push_back(subscript.size);
    memory.strides.push_back(subscript.stride);
  }
  ScalarEmitter::Location found = emitter.locate(memory, indices);
  emitIf({builder, emitter.any(found.inRange)}, [&] {
    LaneValue offset = evaluate(store.position);
    offset.value =
        Expr(builder, offset.value) + Expr(builder, found.offset.value);
    Expr value = getLanes(store.value);
    if (store.accumulates && atomic)
      return addAtomically(builder, emitter.getAddress(memory, offset.value),
                           value, type);
    if (store.accumulates) {
      Expr old(builder, emitter.load(memory, offset, mask).value);
      value = type.isInteger(1) ? old | value : old + value;
    }
    emitter.store(memory, offset, emitter.round(value, type), mask);
  });
}

} // namespace shiplap::loops
