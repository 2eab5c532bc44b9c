#include "passes/distributed/Routing.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

/// Skips the views that keep every element, in its order.
static Value skipReshapes(Value tensor) {
  while (
      isa_and_present<ReshapeOp, BroadcastOp, SavedOp>(tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor;
}

/// What `op` yields, if that depends on nothing but the elements of its inputs,
/// of which it must have this many.
static Value getMapped(Operation *op, int64_t inputs) {
  auto generic = dyn_cast_if_present<GenericOp>(op);
  if (!generic || generic.getNumDpsInputs() != inputs ||
      std::ssize(getReads(op)) != inputs || generic.getNumReductionLoops() ||
      generic.hasIndexSemantics())
    return {};
  return generic.getBody()->getTerminator()->getOperand(0);
}

/// The tensor whose elements `counts` is a histogram of. `steps` gets the ops
/// in between, which change no count.
static Value findCounted(Value counts, SmallVectorImpl<Operation *> &steps) {
  auto keepsCounts = [](Operation *op) {
    if (auto slice = dyn_cast_if_present<SliceOp>(op))
      return slice.getStart().getValue() == 0 && slice.getStep() == 1;
    Value cast = getMapped(op, 1);
    while (cast && isa_and_present<CastOpInterface>(cast.getDefiningOp()))
      cast = cast.getDefiningOp()->getOperand(0);
    return cast && isa<BlockArgument>(cast);
  };
  while (keepsCounts(counts.getDefiningOp()))
    counts = steps.emplace_back(counts.getDefiningOp())->getOperand(0);
  auto scatter = counts.getDefiningOp<ScatterOp>();
  if (!scatter || !scatter.getAccumulate() || scatter.getIndices().size() != 1)
    return {};
  Value zero = getMapped(skipReshapes(scatter.getBase()).getDefiningOp(), 0);
  Value one = getMapped(skipReshapes(scatter.getUpdates()).getDefiningOp(), 0);
  if (!zero || !one ||
      !(matchPattern(zero, m_Zero()) || matchPattern(zero, m_AnyZeroFloat())) ||
      !(matchPattern(one, m_One()) || matchPattern(one, m_OneFloat())))
    return {};
  Value bins = skipReshapes(scatter.getIndices()[0]);
  while (getMapped(bins.getDefiningOp(), 1))
    bins = skipReshapes(bins.getDefiningOp()->getOperand(0));
  return bins;
}

Routing::Routing(func::FuncOp function) {
  for (auto matmul : function.getOps<GroupedMatmulOp>()) {
    auto scan = skipReshapes(matmul.getEnds()).getDefiningOp<ScanOp>();
    if (!scan || scan.getKind() != ScanKind::Sum || scan.getReverse())
      continue;
    SmallVector<Operation *> steps{scan};
    Value experts = findCounted(scan.getSource(), steps);
    for (auto sort : function.getOps<SortOp>())
      if (!sort.getDescending() && getSizes(sort.getSource()).size() == 1 &&
          sort.getSource().getType() == sort.getValues().getType() &&
          (experts == sort.getValues() ||
           experts == skipReshapes(sort.getSource()))) {
        counted[matmul] = sort;
        summing.insert_range(steps);
        for (Value ends = matmul.getEnds(); ends != scan.getResult();
             ends = ends.getDefiningOp()->getOperand(0))
          summing.insert(ends.getDefiningOp());
      }
  }
}

/// The number that scalar code divides its one input by, if that is all that it
/// does to an index.
static std::optional<int64_t> findDivisor(Value index) {
  Operation *op = (index = skipIntegerCasts(index)).getDefiningOp();
  APInt divisor;
  if (!op)
    return 1;
  if (isa<arith::FloorDivSIOp, arith::DivSIOp>(op) &&
      matchPattern(op->getOperand(1), m_ConstantInt(&divisor)) &&
      divisor.isStrictlyPositive() && findDivisor(op->getOperand(0)) == 1)
    return divisor.getSExtValue();
  // A negative index counts from the end, and a sort gives none.
  auto select = dyn_cast<arith::SelectOp>(op);
  auto test =
      select ? select.getCondition().getDefiningOp<arith::CmpIOp>() : nullptr;
  if (test && test.getPredicate() == arith::CmpIPredicate::slt &&
      matchPattern(test.getRhs(), m_Zero()) &&
      test.getLhs() == select.getFalseValue())
    return findDivisor(test.getLhs());
  return std::nullopt;
}

std::optional<Cut> Routing::findTarget(Value indices, Value tensor,
                                       unsigned dim) const {
  Size divisor = 1;
  for (indices = skipReshapes(indices);
       Value mapped = getMapped(indices.getDefiningOp(), 1);
       indices = skipReshapes(indices.getDefiningOp()->getOperand(0))) {
    std::optional<int64_t> own = findDivisor(mapped);
    if (!own)
      return std::nullopt;
    divisor = divisor * *own;
  }
  auto sort = sorts.find(indices.getDefiningOp());
  if (sort == sorts.end() || indices != sort->first->getResult(1))
    return std::nullopt;
  Cut target = sort->second.source.along(dim);
  std::optional<Size> inner = target.inner.divideExactly(divisor);
  if (!inner || getSizes(tensor)[dim] != target.outer * target.extent * *inner)
    return std::nullopt;
  target.inner = *inner;
  return target;
}

using IndexMove = Value (*)(OpBuilder &, Location, Value, const Cut &);

static Value buildAllMoved(OpBuilder &builder, Value indices, const Cut &cut,
                           IndexMove move) {
  Location loc = indices.getLoc();
  return buildPointwise(builder, loc, indices.getType(), indices,
                        [&](OpBuilder &inner, ValueRange elements) {
                          Value index = arith::IndexCastOp::create(
                              inner, loc, inner.getIndexType(), elements[0]);
                          return arith::IndexCastOp::create(
                              inner, loc, elements[0].getType(),
                              move(inner, loc, index, cut));
                        });
}

void Routing::adviseSort(Partition &partition, SortOp op) {
  std::optional<Cut> source = partition.getForm(op.getSource()).cut;
  if (!source || source->axis->isShuffled ||
      source->extent != source->axis->extent ||
      !llvm::is_contained(llvm::make_second_range(counted), op.getOperation()))
    return;
  Sorted &sorted = sorts.try_emplace(op, *source, *source->axis).first->second;
  sorted.axis.isShuffled = true;
  Cut cut = *source;
  cut.axis = &sorted.axis;
  Split split{{*source}, {cut, cut}};
  partition.impose(op, split, [=](OpBuilder &builder, ValueRange reads) {
    Operation *part = cloneAsPart(builder, op, split, reads);
    return SmallVector<Value>{
        part->getResult(0),
        buildAllMoved(builder, part->getResult(1), cut, buildWholeIndex)};
  });
}

void Routing::adviseGather(Partition &partition, GenericOp op) const {
  SmallVector<Value> reads = getReads(op);
  if (op.getNumDpsInputs() != 1 || reads.size() != 2)
    return;
  std::optional<Cut> sorted = partition.getForm(reads[0]).cut;
  std::optional<unsigned> dim =
      findIndexedDim(op.getRegion(), reads[1], [&](Value index) {
        return index == op.getRegionInputArgs()[0];
      });
  std::optional<Cut> target =
      sorted && dim ? findTarget(reads[0], reads[1], *dim) : std::nullopt;
  std::optional<Split> plain =
      target ? splitRead(op, 0, *sorted) : std::nullopt;
  if (!plain || partition.getForm(reads[1]) != *target)
    return;
  Split split = *plain;
  split.reads[1] = *target;
  partition.impose(
      op, split,
      [=, plain = *plain, target = *target](OpBuilder &builder,
                                            ValueRange parts) {
        Operation *part =
            cast<Splittable>(*op).buildPart(builder, plain, parts);
        for (auto extract : part->getRegion(0).getOps<tensor::ExtractOp>()) {
          OpBuilder inner(extract);
          OpOperand &index = extract.getIndicesMutable()[target.dim];
          index.set(
              buildOwnIndex(inner, extract.getLoc(), index.get(), target));
        }
        return SmallVector<Value>(part->getResults());
      });
}

void Routing::adviseScatter(Partition &partition, ScatterOp op) const {
  if (op.getIndices().size() != 1)
    return;
  std::optional<Cut> sorted = partition.getForm(op.getIndices()[0]).cut;
  std::optional<Cut> target =
      findTarget(op.getIndices()[0], op.getBase(),
                 llvm::find(op.getDims(), -1) - op.getDims().begin());
  if (!sorted || !target || llvm::is_contained(op.getDims(), sorted->dim))
    return;
  Split split{{*target, *sorted, *sorted}, {*target}};
  partition.impose(
      op, split, [=, target = *target](OpBuilder &builder, ValueRange reads) {
        Value places = buildAllMoved(builder, reads[2], target, buildOwnIndex);
        return SmallVector<Value>(
            cloneAsPart(builder, op, split, {reads[0], reads[1], places})
                ->getResults());
      });
}

void Routing::adviseMatmul(Partition &partition, GroupedMatmulOp op) const {
  auto sort = sorts.find(counted.lookup(op));
  if (sort == sorts.end() || partition.getForm(op.getEnds()) != Form::Term)
    return;
  Cut rows = sort->second.source;
  rows.axis = &sort->second.axis;
  if (getSizes(op.getLhs())[op.groupsDepth()] !=
      rows.outer * rows.extent * rows.inner)
    return;
  Split split = op.groupsDepth()
                    ? Split{{rows.along(1), rows, Form::Term}, {Form::Term}}
                    : Split{{rows, Form::Whole, Form::Term}, {rows}};
  partition.impose(op, split, [=](OpBuilder &builder, ValueRange reads) {
    return SmallVector<Value>(
        cloneAsPart(builder, op, split, reads)->getResults());
  });
}

void Routing::advise(Partition &partition, Operation *op) {
  if (summing.contains(op)) {
    if (partition.getForm(op->getOperand(0)) == Form::Term)
      partition.impose(op, {{Form::Term}, {Form::Term}});
  } else if (auto sort = dyn_cast<SortOp>(op)) {
    adviseSort(partition, sort);
  } else if (auto generic = dyn_cast<GenericOp>(op)) {
    adviseGather(partition, generic);
  } else if (auto scatter = dyn_cast<ScatterOp>(op)) {
    adviseScatter(partition, scatter);
  } else if (auto matmul = dyn_cast<GroupedMatmulOp>(op)) {
    adviseMatmul(partition, matmul);
  }
}
