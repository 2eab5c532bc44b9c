// Reads a lap.fusion, a lap.scatter or a lap.scan into a LoopNest.
#include "dialects/lap/Generics.h"
#include "lowering/kernels/loops/LoopNest.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

#include <unordered_map>

using namespace mlir;
using linalg::GenericOp;

namespace shiplap::loops {

/// A LoopSet has room for these, and for the loops that schedules add.
static constexpr size_t kMaxLoops = 24;

namespace {
/// The position along each of a tensor's dimensions, or of a generic's loops.
using Positions = SmallVector<Linear>;

class NestBuilder {
public:
  explicit NestBuilder(const KernelRequest &request) : request(request) {
    nest.typicalSymbols = lap::getTypicalSymbols(request.op);
  }

  LogicalResult read(lap::FusionOp fusion);
  void read(lap::ScatterOp scatter);
  void read(lap::ScanOp scan);
  LoopNest take() {
    nest.simplify();
    return std::move(nest);
  }

private:
  /// A generic at one point of its loops.
  struct Instance {
    GenericOp op;
    Positions loops;
    DenseMap<Value, NodeId> values{0};
  };

  Linear at(const Size &offset) const {
    return {offset, Sizes(nest.loops.size(), 0)};
  }
  Linear along(unsigned loop) const;
  Linear locate(unsigned tensor, const Positions &positions) const;
  Positions apply(AffineMap map, const Positions &loops) const;
  Positions getSourcePositions(Operation *view, const Positions &result) const;
  std::optional<Positions> fitRoot(GenericOp op) const;
  FailureOr<Positions> placeRoot(GenericOp op) const;

  NodeId add(Node node);
  NodeId addLoad(unsigned tensor, const Positions &positions);
  std::optional<Linear> foldIndex(Value value, ArrayRef<NodeId> operands) const;
  FailureOr<NodeId> readScalar(Value value, Instance &instance);
  FailureOr<NodeId> readTerm(GenericOp reduction, const Positions &loops);
  FailureOr<NodeId> readReduction(GenericOp op, const Positions &positions);
  LogicalResult readResult(lap::FusionOp fusion, OpOperand &yielded);
  LogicalResult findColumnSums(lap::FusionOp fusion);
  LogicalResult readColumnSums(lap::FusionOp fusion,
                               ArrayRef<OpOperand *> results);
  FailureOr<NodeId> readElement(Value tensor, const Positions &positions);
  FailureOr<NodeId> computeElement(Value tensor, const Positions &positions);

  const KernelRequest &request;
  LoopNest nest;
  SmallVector<GenericOp> columnSums;
  /// If this nest adds up the parts of those: where each part lies in scratch.
  std::optional<Linear> partPosition;
  std::unordered_multimap<size_t, NodeId> byHash;
  DenseMap<Value, SmallVector<std::pair<Positions, NodeId>, 1>> elements;
};
} // namespace

Linear NestBuilder::along(unsigned loop) const {
  Linear position = at(0);
  if (nest.loops[loop].size != 1)
    position.strides[loop] = 1;
  return position;
}

Linear NestBuilder::locate(unsigned tensor, const Positions &positions) const {
  Linear sum = at(0);
  for (auto [position, stride] :
       llvm::zip_equal(positions, request.tensors[tensor].strides))
    sum = sum + position * stride;
  return sum;
}

Positions NestBuilder::apply(AffineMap map, const Positions &loops) const {
  return llvm::map_to_vector(map.getResults(), [&](AffineExpr expr) {
    auto loop = dyn_cast<AffineDimExpr>(expr);
    return loop ? loops[loop.getPosition()] : at(0);
  });
}

/// Empty for a reshape that does more than add or drop dimensions of size 1.
Positions NestBuilder::getSourcePositions(Operation *view,
                                          const Positions &result) const {
  Sizes from = lap::getSizes(view->getOperand(0));
  Positions source(from.size(), at(0));
  if (auto permute = dyn_cast<lap::PermuteOp>(view)) {
    for (auto [dim, position] : llvm::zip(permute.getOrder(), result))
      source[dim] = position;
  } else if (auto slice = dyn_cast<lap::SliceOp>(view)) {
    source = result;
    source[slice.getDim()] =
        result[slice.getDim()] * static_cast<int64_t>(slice.getStep()) +
        at(slice.getStart().getValue());
  } else if (isa<lap::BroadcastOp>(view)) {
    for (auto [dim, size] : llvm::enumerate(from))
      if (size != 1)
        source[dim] = result[dim];
  } else {
    size_t next = 0;
    for (auto [size, position] :
         llvm::zip(lap::getSizes(view->getResult(0)), result)) {
      if (size == 1)
        continue;
      while (next < from.size() && from[next] == 1)
        ++next;
      if (next == from.size() || from[next] != size)
        return {};
      source[next++] = position;
    }
  }
  return source;
}

/// Where the loops of a reduction or a yielded generic stand in the domain.
std::optional<Positions> NestBuilder::fitRoot(GenericOp op) const {
  Sizes sizes = lap::getLoopSizes(op);
  SmallVector<utils::IteratorType> kinds = op.getIteratorTypesArray();
  bool reduces = op.getNumReductionLoops();
  for (bool whole : {true, false}) {
    SmallVector<unsigned> left;
    for (unsigned loop = nest.loops.size(); loop--;)
      if (nest.loops[loop].size != 1 && (whole || !nest.loops[loop].reduced))
        left.push_back(loop);
    Positions positions;
    for (auto [size, kind] : llvm::zip(sizes, kinds)) {
      if (size == 1) {
        positions.push_back(at(0));
        continue;
      }
      if (left.empty() || nest.loops[left.back()].size != size ||
          (reduces && nest.loops[left.back()].reduced !=
                          (kind == utils::IteratorType::reduction)))
        break;
      positions.push_back(along(left.pop_back_val()));
    }
    if (left.empty() && positions.size() == sizes.size() && (whole || !reduces))
      return positions;
  }
  return std::nullopt;
}

FailureOr<Positions> NestBuilder::placeRoot(GenericOp op) const {
  if (std::optional<Positions> positions = fitRoot(op))
    return *positions;
  return op.emitOpError("has loops ") << lap::describe(lap::getLoopSizes(op))
                                      << " that do not fit its fusion's domain";
}

static bool isSameOp(Value a, Value b) {
  if (a == b)
    return true;
  Operation *first = a.getDefiningOp(), *second = b.getDefiningOp();
  return first->getName() == second->getName() &&
         cast<OpResult>(a).getResultNumber() ==
             cast<OpResult>(b).getResultNumber() &&
         llvm::equal(first->getOperandTypes(), second->getOperandTypes()) &&
         first->getPropertiesAsAttribute() ==
             second->getPropertiesAsAttribute();
}

/// Gives an equal node instead, if there is one.
NodeId NestBuilder::add(Node node) {
  size_t hash = llvm::hash_combine(
      node.kind, node.type, llvm::hash_combine_range(node.operands),
      node.buffer.index, node.position.offset,
      node.source ? node.source.getDefiningOp()->hashProperties()
                  : llvm::hash_code(0));
  for (auto [_, id] : llvm::make_range(byHash.equal_range(hash))) {
    const Node &known = nest.nodes[id];
    if (known.kind == node.kind && known.type == node.type &&
        known.operands == node.operands && known.buffer == node.buffer &&
        known.position == node.position && known.combiner == node.combiner &&
        known.initial == node.initial && isSameOp(known.source, node.source))
      return id;
  }
  nest.nodes.push_back(std::move(node));
  return byHash.emplace(hash, nest.nodes.size() - 1)->second;
}

NodeId NestBuilder::addLoad(unsigned tensor, const Positions &positions) {
  Linear position = locate(tensor, positions);
  // An empty tensor has no memory, so whatever its strides, the load must stay
  // inside the loop that never runs.
  if (llvm::is_contained(request.tensors[tensor].sizes, 0))
    for (auto [loop, stride] : llvm::zip(nest.loops, position.strides))
      if (loop.size == 0)
        stride = 1;
  return add({.kind = Node::Kind::Load,
              .type = request.tensors[tensor].element,
              .buffer = {tensor},
              .position = position});
}

/// A hash's arithmetic wraps around, but the runtime refuses a size that does.
static std::optional<Linear> ifSmall(Linear linear) {
  auto isSmall = [](const Size &size) {
    return llvm::all_of(size.getTerms(), [](const Size::Term &term) {
      return llvm::isInt<32>(term.coefficient);
    });
  };
  if (isSmall(linear.offset) && llvm::all_of(linear.strides, isSmall))
    return linear;
  return std::nullopt;
}

/// Arithmetic on positions stays linear where it can, since an index that is
/// flat does not keep the loops that it spans from merging.
std::optional<Linear> NestBuilder::foldIndex(Value value,
                                             ArrayRef<NodeId> operands) const {
  if (!value.getType().isIndex() && !value.getType().isInteger(64))
    return std::nullopt;
  Operation *op = value.getDefiningOp();
  if (APInt known; matchPattern(value, m_ConstantInt(&known)))
    return ifSmall(at(known.getSExtValue()));
  if (auto size = dyn_cast<lap::SizeOp>(op))
    return at(size.getValue().getValue());
  if (operands.empty() || llvm::any_of(operands, [&](NodeId id) {
        return nest.nodes[id].kind != Node::Kind::Index;
      }))
    return std::nullopt;
  const Linear &lhs = nest.nodes[operands.front()].position;
  const Linear &rhs = nest.nodes[operands.back()].position;
  if (isa<arith::IndexCastOp, arith::IndexCastUIOp>(op))
    return lhs;
  if (isa<arith::AddIOp>(op))
    return lhs + rhs;
  if (isa<arith::SubIOp>(op))
    return lhs + rhs * -1;
  // Products of sums would grow without bound.
  auto isFactor = [](const Linear &linear) {
    return !linear.getLoops() && linear.offset.getTerms().size() <= 1;
  };
  if (isa<arith::MulIOp>(op) && (isFactor(lhs) || isFactor(rhs)))
    return ifSmall(isFactor(rhs) ? lhs * rhs.offset : rhs * lhs.offset);
  return std::nullopt;
}

FailureOr<NodeId> NestBuilder::readScalar(Value value, Instance &instance) {
  if (auto known = instance.values.find(value); known != instance.values.end())
    return known->second;
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    OpOperand *operand = instance.op.getMatchingOpOperand(argument);
    if (!isa<TensorType>(operand->get().getType()))
      return readScalar(operand->get(), instance);
    return readElement(
        operand->get(),
        apply(instance.op.getMatchingIndexingMap(operand), instance.loops));
  }

  Operation *op = value.getDefiningOp();
  Node node{.kind = Node::Kind::Scalar, .type = value.getType()};
  for (Value operand : op->getOperands()) {
    if (!isa<TensorType>(operand.getType())) {
      FailureOr<NodeId> id = readScalar(operand, instance);
      if (failed(id))
        return failure();
      node.operands.push_back(*id);
    } else if (auto argument = dyn_cast<BlockArgument>(operand)) {
      node.buffer = {argument.getArgNumber()};
    } else {
      return op->emitOpError("may only read an operand of its fusion");
    }
  }
  auto index = dyn_cast<linalg::IndexOp>(op);
  if (std::optional<Linear> linear = index ? instance.loops[index.getDim()]
                                           : foldIndex(value, node.operands))
    node = {.kind = Node::Kind::Index,
            .type = IntegerType::get(op->getContext(), 64),
            .position = *linear};
  else
    node.source = value;
  return instance.values[value] = add(std::move(node));
}

/// -lap-verify-input has checked the form of the reduction.
static Operation *getCombiningOp(GenericOp reduction) {
  return *reduction.getRegionOutputArgs()[0].user_begin();
}

FailureOr<NodeId> NestBuilder::readTerm(GenericOp reduction,
                                        const Positions &loops) {
  if (partPosition) {
    auto number = static_cast<unsigned>(llvm::find(columnSums, reduction) -
                                        columnSums.begin());
    return add({.kind = Node::Kind::Load,
                .type = getElementTypeOrSelf(reduction.getType(0)),
                .buffer = {number, /*isScratch=*/true},
                .position = *partPosition});
  }
  Operation *last = getCombiningOp(reduction);
  Instance instance{reduction, loops};
  return readScalar(last->getOperand(last->getOperand(0) ==
                                     reduction.getRegionOutputArgs()[0]),
                    instance);
}

FailureOr<NodeId> NestBuilder::readReduction(GenericOp op,
                                             const Positions &positions) {
  FailureOr<Positions> loops = placeRoot(op);
  if (failed(loops))
    return failure();
  if (apply(op.getIndexingMapsArray().back(), *loops) != positions)
    return op.emitOpError("is a reduction that its fusion reads at another "
                          "position than the reader's own");
  FailureOr<NodeId> step = readTerm(op, *loops);
  if (failed(step))
    return failure();
  TypedAttr initial;
  matchPattern(op.getOutputs()[0].getDefiningOp()->getOperand(0),
               m_Constant(&initial));
  return add({.kind = Node::Kind::Reduce,
              .type = initial.getType(),
              .operands = {*step},
              .combiner = *getCombiner(getCombiningOp(op)),
              .initial = initial});
}

FailureOr<NodeId> NestBuilder::computeElement(Value tensor,
                                              const Positions &positions) {
  if (auto argument = dyn_cast<BlockArgument>(tensor))
    return addLoad(argument.getArgNumber(), positions);
  Operation *op = tensor.getDefiningOp();
  if (auto view = dyn_cast<lap::ViewOpInterface>(op)) {
    Positions source = getSourcePositions(op, positions);
    if (source.size() != lap::getSizes(view.getSource()).size())
      return op->emitOpError("in a fusion may only add or drop dimensions of "
                             "size 1");
    return readElement(view.getSource(), source);
  }
  auto generic = dyn_cast<GenericOp>(op);
  if (!generic)
    return op->emitOpError("cannot be read inside a fusion");
  if (generic.getNumReductionLoops())
    return readReduction(generic, positions);

  Instance instance{generic, Positions(generic.getNumLoops(), at(0))};
  for (auto [expr, position] :
       llvm::zip(generic.getIndexingMapsArray().back().getResults(), positions))
    if (auto loop = dyn_cast<AffineDimExpr>(expr))
      instance.loops[loop.getPosition()] = position;
  // Taking the ops in order keeps the recursion shallow.
  for (Operation &scalar : generic.getBody()->without_terminator())
    for (Value result : scalar.getResults())
      if (failed(readScalar(result, instance)))
        return failure();
  return readScalar(generic.getBody()->getTerminator()->getOperand(0),
                    instance);
}

FailureOr<NodeId> NestBuilder::readElement(Value tensor,
                                           const Positions &positions) {
  for (auto &[known, id] : elements[tensor])
    if (known == positions)
      return id;
  FailureOr<NodeId> id = computeElement(tensor, positions);
  if (succeeded(id))
    elements[tensor].emplace_back(positions, *id);
  return id;
}

LogicalResult NestBuilder::readResult(lap::FusionOp fusion,
                                      OpOperand &yielded) {
  auto root = yielded.get().getDefiningOp<GenericOp>();
  if (!root)
    return fusion.emitOpError("may only yield results of linalg.generic");
  FailureOr<Positions> loops = placeRoot(root);
  if (failed(loops))
    return failure();
  Positions positions = apply(root.getIndexingMapsArray().back(), *loops);
  FailureOr<NodeId> value = readElement(yielded.get(), positions);
  if (failed(value))
    return failure();
  unsigned tensor = fusion->getNumOperands() + yielded.getOperandNumber();
  bool everyStep = llvm::any_of(positions, [&](const Linear &position) {
    return position.getLoops() & nest.getReduced();
  });
  if (everyStep && partPosition)
    return root.emitOpError("reads a column sum, so it must loop as that does");
  nest.stores.push_back(
      {{tensor}, locate(tensor, positions), *value, everyStep});
  return success();
}

LogicalResult NestBuilder::findColumnSums(lap::FusionOp fusion) {
  for (GenericOp op : fusion.getBody()->getOps<GenericOp>()) {
    if (!op.getNumReductionLoops() || fitRoot(op))
      continue;
    if (!llvm::is_sorted(
            llvm::map_range(nest.loops, std::mem_fn(&Loop::reduced))) ||
        !nest.getKept() || !nest.getReduced() ||
        nest.getRowLength().getConstant().value_or(0) < 2 ||
        !isa<arith::AddFOp>(getCombiningOp(op)) ||
        lap::getElementBytes(op.getType(0)) < 4)
      return placeRoot(op);
    columnSums.push_back(op);
  }
  return success();
}

/// This nest stores their terms. One in which rows and columns change roles
/// adds those up, and gives the `results`.
LogicalResult NestBuilder::readColumnSums(lap::FusionOp fusion,
                                          ArrayRef<OpOperand *> results) {
  NestBuilder totals(request);
  Linear inRow = at(0);
  Size length = 1;
  totals.nest.loops = nest.loops;
  for (unsigned loop = nest.loops.size(); loop--;) {
    totals.nest.loops[loop].reduced = !nest.loops[loop].reduced;
    if (nest.loops[loop].reduced) {
      inRow = inRow + along(loop) * length;
      length *= nest.loops[loop].size;
    }
  }
  totals.columnSums = columnSums;
  totals.partPosition = inRow;
  totals.partPosition->strides.front() = length;

  for (auto [number, sum] : llvm::enumerate(columnSums)) {
    FailureOr<Positions> loops = totals.placeRoot(sum);
    if (failed(loops))
      return failure();
    FailureOr<NodeId> term = readTerm(sum, *loops);
    if (failed(term))
      return failure();
    nest.stores.push_back({.buffer = {unsigned(number), /*isScratch=*/true},
                           .position = inRow,
                           .value = *term,
                           .everyStep = true,
                           .sumsRows = true});
  }
  for (OpOperand *yielded : results)
    if (failed(totals.readResult(fusion, *yielded)))
      return failure();
  nest.columnTotals = std::make_shared<LoopNest>(std::move(totals.nest));
  return success();
}

LogicalResult NestBuilder::read(lap::FusionOp fusion) {
  for (const Size &size : fusion.getDomain().getValues())
    nest.loops.push_back({size});
  if (nest.loops.size() > kMaxLoops)
    return fusion.emitOpError("has more than ") << kMaxLoops << " loops";
  for (int64_t loop : fusion.getReduced())
    nest.loops[loop].reduced = true;
  if (failed(findColumnSums(fusion)))
    return failure();

  DenseSet<Operation *> last(columnSums.begin(), columnSums.end());
  auto isLast = [&](Value value) {
    return last.contains(value.getDefiningOp());
  };
  for (Operation &op : *fusion.getBody())
    if (llvm::any_of(op.getOperands(), isLast))
      last.insert(&op);
  SmallVector<OpOperand *> totals;
  for (OpOperand &yielded :
       fusion.getBody()->getTerminator()->getOpOperands()) {
    if (isLast(yielded.get()))
      totals.push_back(&yielded);
    else if (failed(readResult(fusion, yielded)))
      return failure();
  }
  return totals.empty() ? success() : readColumnSums(fusion, totals);
}

void NestBuilder::read(lap::ScatterOp scatter) {
  constexpr unsigned kUpdates = 1;
  // Updates that differ along a dimension of the result never collide.
  for (auto [dim, size] : llvm::enumerate(request.tensors[kUpdates].sizes))
    nest.loops.push_back(
        {size, !llvm::is_contained(scatter.getDims(), int64_t(dim))});
  Positions positions;
  for (unsigned loop = 0; loop < nest.loops.size(); ++loop)
    positions.push_back(along(loop));

  unsigned result = scatter->getNumOperands(), nextIndices = kUpdates + 1;
  Store store{.buffer = {result},
              .position = at(0),
              .value = addLoad(kUpdates, positions),
              .everyStep = true,
              .accumulates = scatter.getAccumulate()};
  for (auto [dim, size, stride] :
       llvm::zip_equal(scatter.getDims(), request.tensors[result].sizes,
                       request.tensors[result].strides)) {
    if (dim < 0)
      store.subscripts.push_back(
          {addLoad(nextIndices++, positions), size, stride});
    else
      store.position = store.position + positions[dim] * stride;
  }
  // A store with subscripts is what marks a scatter.
  if (store.subscripts.empty())
    store.subscripts.push_back(
        {add({.kind = Node::Kind::Index,
              .type = IntegerType::get(scatter.getContext(), 64),
              .position = at(0)}),
         1, 0});
  nest.stores.push_back(std::move(store));
}

void NestBuilder::read(lap::ScanOp scan) {
  for (auto [dim, size] : llvm::enumerate(request.tensors[0].sizes))
    nest.loops.push_back({size, dim == scan.getDim()});
  Positions positions;
  for (unsigned loop = 0; loop < nest.loops.size(); ++loop)
    positions.push_back(along(loop));
  nest.stores.push_back(
      {{1}, locate(1, positions), addLoad(0, positions), /*everyStep=*/true});
}

FailureOr<LoopNest> buildNest(const KernelRequest &request) {
  NestBuilder builder(request);
  if (auto scatter = dyn_cast<lap::ScatterOp>(request.op))
    builder.read(scatter);
  else if (auto scan = dyn_cast<lap::ScanOp>(request.op))
    builder.read(scan);
  else if (failed(builder.read(cast<lap::FusionOp>(request.op))))
    return failure();
  return builder.take();
}

} // namespace shiplap::loops
