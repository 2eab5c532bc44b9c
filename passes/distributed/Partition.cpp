#include "passes/distributed/Partition.h"

#include "passes/graph/Passes.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

void Partition::give(Value tensor, const Form &form, Value own) {
  forms[tensor] = form;
  built[tensor].emplace_back(form, own);
}

void Partition::offer(Value argument, const Cut &cut) {
  offers[argument] = cut;
  cheap.insert(argument);
}

void Partition::impose(Operation *op, const Split &split, PartBuilder build) {
  splits[op] = split;
  if (build)
    builders[op] = std::move(build);
}

std::optional<Split> Partition::followCuts(Operation *op, ArrayRef<Value> reads,
                                           bool isCheap) const {
  auto agrees = [&](const Split &split) {
    return llvm::all_of(llvm::zip(reads, split.reads), [&](auto pair) {
      auto [read, form] = pair;
      // Summing a mixer's result over the parts would take one more join.
      if (mixed.contains(read) && form.cut && !split.results[0].cut)
        return false;
      return !getForm(read).cut || getForm(read) == form;
    });
  };
  for (const auto *cuts : {&forms, &offers}) {
    if (cuts == &offers && isCheap)
      break;
    for (auto [number, read] : llvm::enumerate(reads))
      if (std::optional<Cut> cut = cuts->lookup(read).cut)
        if (std::optional<Split> split = splitRead(op, number, *cut);
            split && agrees(*split))
          return split;
  }
  return std::nullopt;
}

void Partition::passOnOffer(Operation *op, ArrayRef<Value> reads) {
  for (auto [number, read] : llvm::enumerate(reads)) {
    std::optional<Cut> cut = offers.lookup(read).cut;
    if (!cut)
      continue;
    std::optional<Split> split = splitRead(op, number, *cut);
    for (OpResult result : op->getResults()) {
      Sizes sizes = getSizes(result);
      if (split && split->results[result.getResultNumber()].cut)
        offers.try_emplace(result, split->results[result.getResultNumber()]);
      // Rows that are shuffled or blended are still rows.
      else if (!split && cut->dim < sizes.size() &&
               sizes[cut->dim] == getSizes(read)[cut->dim])
        offers.try_emplace(result, *cut);
    }
  }
}

void Partition::propagate(Operation *op) {
  SmallVector<Value> reads = getReads(op);
  auto anyIn = [&](const DenseSet<Value> &set) {
    return llvm::any_of(reads, [&](Value read) { return set.contains(read); });
  };
  auto has = [&](Form::Kind kind) {
    return llvm::any_of(reads,
                        [&](Value read) { return getForm(read).kind == kind; });
  };
  bool isCheap =
      isMemoryEffectFree(op) && !splits.contains(op) &&
      !isa<MatmulOp, GroupedMatmulOp, AttentionOpInterface, CallOp>(op) &&
      llvm::all_of(reads, [&](Value read) { return cheap.contains(read); });
  std::optional<Split> split;
  if (splits.contains(op)) {
    split = splits[op];
  } else if (!keptWhole.contains(op)) {
    split = followCuts(op, reads, isCheap);
    // A term that waits behind a join would have to be computed again after it.
    auto isEarly = [&](Value read) {
      return getForm(read).kind == Form::Term || !joined.contains(read);
    };
    if (!split && (has(Form::Part) ? summed.contains(op) : has(Form::Term)) &&
        !has(Form::Extreme) && llvm::all_of(reads, isEarly))
      split = followTerms(op, llvm::map_to_vector(reads, [&](Value read) {
                            return getForm(read).kind != Form::Whole;
                          }));
  }

  bool joins = false;
  for (auto [number, read] : llvm::enumerate(reads)) {
    Form own = getForm(read),
         needed = split ? split->reads[number] : getWanted(op, number);
    if (own == Form::Whole || own == needed ||
        (own.cut && needed == Form::Term))
      continue;
    joins = true;
    if (own.cut)
      mixers.emplace_back(op, *own.cut);
  }
  joins &= joinsArePasses;
  if (joins || anyIn(joined))
    joined.insert_range(op->getResults());
  if (split) {
    splits[op] = *split;
    for (auto [result, form] : llvm::zip(op->getResults(), split->results))
      forms[result] = form;
    return;
  }
  bool mixes = joins && has(Form::Part) && !isa<func::ReturnOp>(op);
  if (mixes || anyIn(mixed))
    mixed.insert_range(op->getResults());
  if (isCheap)
    cheap.insert_range(op->getResults());
  if (isMemoryEffectFree(op))
    passOnOffer(op, reads);
}

void Partition::propagate(function_ref<void(Operation *)> advise) {
  // Weights are matrices. Masks, tables of integers and the like count as
  // inputs.
  for (Value argument : function.getArguments())
    if (!forms.contains(argument) &&
        (getSizes(argument).size() < 2 ||
         !isa<FloatType>(getElementTypeOrSelf(argument))))
      cheap.insert(argument);
  for (Operation &op : function.front()) {
    if (advise)
      advise(&op);
    propagate(&op);
  }
}

Form Partition::getWanted(Operation *op, unsigned read) const {
  return read < op->getNumOperands() ? wanted.lookup(&op->getOpOperand(read))
                                     : Form();
}

void Partition::need(Value tensor, const Form &form) {
  if (!llvm::is_contained(needs[tensor], form))
    needs[tensor].push_back(form);
}

void Partition::findNeeds(Operation *op) {
  SmallVector<Value> reads = getReads(op);
  auto needReads = [&](const Split &split) {
    for (auto [read, form] : llvm::zip(reads, split.reads))
      need(read, form);
  };
  bool isWhole =
      !isMemoryEffectFree(op) || op->hasTrait<OpTrait::IsTerminator>();
  if (auto split = splits.find(op); split != splits.end()) {
    if (isWhole || llvm::any_of(op->getResults(), [&](Value result) {
          return needs.contains(result);
        }))
      needReads(partsNeeded[op].emplace_back(split->second));
    return;
  }
  SmallVector<Split, 1> parts;
  for (OpResult result : op->getResults())
    for (const Form &form : needs.lookup(result)) {
      auto isBuilt = [&](const Split &part) {
        return part.results[result.getResultNumber()] == form;
      };
      if (isWhole || llvm::any_of(parts, isBuilt))
        continue;
      std::optional<Split> part = form.cut && !keptWhole.contains(op)
                                      ? splitResult(result, *form.cut)
                                      : std::nullopt;
      if (part)
        parts.push_back(*part);
      else
        isWhole = true;
    }
  if (!isWhole) {
    llvm::for_each(parts, needReads);
    partsNeeded[op] = parts;
    return;
  }
  neededWhole.insert(op);
  for (auto [number, read] : llvm::enumerate(reads))
    need(read, getWanted(op, number));
}

void Partition::findNeeds() {
  for (Operation &op : llvm::reverse(function.front()))
    findNeeds(&op);
}

Value Partition::buildJoin(OpBuilder &builder, Value own, Type whole,
                           const Form &form) {
  auto placeholder =
      UnrealizedConversionCastOp::create(builder, own.getLoc(), whole, own);
  joins.push_back({placeholder, form});
  return placeholder.getResult(0);
}

/// Scalar code: `value` if the two indices are equal, or else zero.
static Value buildOrZero(OpBuilder &builder, Location loc, Value value,
                         Value lhs, Value rhs) {
  return arith::SelectOp::create(
      builder, loc,
      arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::eq, lhs, rhs),
      value,
      arith::ConstantOp::create(builder, loc,
                                builder.getZeroAttr(value.getType())));
}

static bool isShuffled(const Form &form) {
  return form.cut && form.cut->axis->isShuffled;
}

/// Whether scalar code uses `index` only to extract along the cuts of parts.
static bool onlyReadsParts(Value index, GenericOp op, const Split &split) {
  SmallVector<Value> reads = getReads(op);
  return llvm::all_of(index.getUses(), [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (isa<arith::IndexCastOp>(user))
      return onlyReadsParts(user->getResult(0), op, split);
    if (!isa<tensor::ExtractOp>(user))
      return false;
    const Form &form =
        split.reads[llvm::find(llvm::drop_begin(reads, op.getNumDpsInputs()),
                               user->getOperand(0)) -
                    reads.begin()];
    return form.cut && form.cut->dim + 1 == use.getOperandNumber();
  });
}

/// Whether the part of `op` depends on where it lies along a shuffled axis.
static bool needsPositions(Operation *op, const Split &split) {
  auto isRange = [](const Form &form) {
    return isShuffled(form) && form.cut->extent != form.cut->axis->extent;
  };
  if (llvm::any_of(split.reads, isRange) ||
      llvm::any_of(split.results, isRange))
    return true;
  if (!split.loop || !split.loop->axis->isShuffled)
    return false;
  auto generic = dyn_cast<GenericOp>(op);
  return !generic ||
         llvm::any_of(generic.getBody()->getOps<linalg::IndexOp>(),
                      [&](linalg::IndexOp index) {
                        return index.getDim() == split.loop->dim &&
                               !onlyReadsParts(index, generic, split);
                      });
}

Value Partition::buildWhole(OpBuilder &builder, Value tensor) {
  Form form = getForm(tensor);
  if (form.kind == Form::Whole)
    return tensor;
  Value own = get(builder, tensor, form);
  if (form.kind != Form::Extreme)
    return buildJoin(builder, own, tensor.getType(), form);

  // Each part fills one row of a table of zeros, which makes that a term.
  auto reduction = tensor.getDefiningOp<GenericOp>();
  Location loc = tensor.getLoc();
  Type element = getElementTypeOrSelf(tensor);
  Type stored = element.isInteger(1) ? builder.getI32Type() : element;
  Sizes sizes = getSizes(tensor);
  sizes.insert(sizes.begin(), 1);
  Value row = buildReshape(builder, own, sizes);
  sizes[0] = count;
  Value rows =
      BroadcastOp::create(builder, loc, getTensorType(sizes, element), row);
  Value table = buildPointwise(
      builder, loc, getTensorType(sizes, stored), rows,
      [&](OpBuilder &inner, ValueRange elements) {
        Value value =
            stored == element
                ? elements[0]
                : arith::ExtUIOp::create(inner, loc, stored, elements[0]);
        return buildOrZero(inner, loc, value,
                           linalg::IndexOp::create(inner, loc, 0),
                           buildSize(inner, loc, index));
      });
  table = buildJoin(builder, table, table.getType(), Form::Term);

  AffineMap all = builder.getMultiDimIdentityMap(sizes.size());
  SmallVector<utils::IteratorType> loops(sizes.size(),
                                         utils::IteratorType::parallel);
  loops[0] = utils::IteratorType::reduction;
  auto combine = [&](OpBuilder &inner, Location, ValueRange elements) {
    Value value =
        stored == element
            ? elements[0]
            : arith::TruncIOp::create(inner, loc, element, elements[0]);
    Operation *combiner =
        inner.clone(**reduction.getRegionOutputArgs()[0].user_begin());
    combiner->setOperands({elements[1], value});
    linalg::YieldOp::create(inner, loc, combiner->getResults());
  };
  return GenericOp::create(builder, loc, tensor.getType(), table,
                           buildOuts(builder, reduction, tensor.getType()),
                           ArrayRef{all, all.dropResult(0)}, loops, combine)
      .getResult(0);
}

Value Partition::get(OpBuilder &builder, Value tensor, const Form &form) {
  for (const auto &[known, value] : built.lookup(tensor))
    if (known == form)
      return value;
  lostPositions |= isShuffled(form) || isShuffled(getForm(tensor));
  Location loc = tensor.getLoc();
  if (Form own = getForm(tensor); own.cut && form.kind == Form::Term) {
    Value term =
        buildInserted(builder, buildZeros(builder, loc, tensor.getType()),
                      get(builder, tensor, own), *own.cut);
    return built[tensor].emplace_back(form, term).second;
  }
  Value value = form.kind == Form::Whole ? buildWhole(builder, tensor)
                                         : get(builder, tensor, Form::Whole);
  if (form.cut)
    value = buildSlice(builder, value, *form.cut);
  else if (form.kind == Form::Term)
    value = buildPointwise(builder, loc, value.getType(), value,
                           [&](OpBuilder &inner, ValueRange elements) {
                             return buildOrZero(inner, loc, elements[0],
                                                buildSize(inner, loc, index),
                                                buildSize(inner, loc, 0));
                           });
  built[tensor].emplace_back(form, value);
  return value;
}

void Partition::buildPart(OpBuilder &builder, Operation *op,
                          const Split &split) {
  SmallVector<Value> reads = getReads(op);
  for (auto [read, form] : llvm::zip(reads, split.reads))
    read = get(builder, read, form);
  lostPositions |= needsPositions(op, split);
  SmallVector<Value> parts =
      builders.contains(op)
          ? builders[op](builder, reads)
          : SmallVector<Value>(cast<Splittable>(op)
                                   .buildPart(builder, split, reads)
                                   ->getResults());
  for (auto [result, form, part] :
       llvm::zip(op->getResults(), split.results, parts))
    built[result].emplace_back(form, part);
}

std::vector<Join> Partition::rewrite() {
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(function.front()))) {
    OpBuilder builder(op);
    for (const Split &split : partsNeeded.lookup(op))
      buildPart(builder, op, split);
    if (!neededWhole.contains(op))
      continue;
    SmallVector<Value> reads = getReads(op);
    for (auto [number, read] : llvm::enumerate(reads))
      read = get(builder, read, getWanted(op, number));
    setReads(op, reads);
  }
  eraseDeadOps(function.front());
  return std::move(joins);
}
