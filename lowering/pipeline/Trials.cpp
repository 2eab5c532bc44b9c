#include "lowering/pipeline/Trials.h"

#include "dialects/lap/Captures.h"
#include "runtime/format/KernelAbi.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
namespace json = llvm::json;

/// Stands for each typical size where those decide nothing, so that the text is
/// the same for all of them.
static constexpr int64_t kAnyTypicalSize = 256;

/// Strides in the same order as `model`'s, and as aligned. A kernel's code
/// depends on no more than that.
static Sizes getLikeStrides(const KernelTensor &model, const Sizes &sizes,
                            ArrayRef<int64_t> typical) {
  if (llvm::is_contained(model.sizes, Size(0)))
    return rowMajorStrides(sizes);
  int64_t bytes = lap::getElementBytes(model.element);
  int64_t unit = model.alignment / bytes;
  SmallVector<unsigned> order;
  for (unsigned dim : llvm::reverse(llvm::seq<unsigned>(sizes.size()))) {
    if (sizes[dim] == 1 || (model.strides[dim] == 0 && model.sizes[dim] != 1))
      continue;
    order.push_back(dim);
    while (model.sizes[dim] != 1 && model.strides[dim] != 1 &&
           !model.strides[dim].isMultipleOf(unit))
      unit /= 2;
  }
  auto getKey = [&](unsigned dim) {
    return std::tuple(model.sizes[dim] == 1,
                      model.strides[dim].evaluate(typical), ~dim);
  };
  llvm::sort(order, [&](unsigned lhs, unsigned rhs) {
    return getKey(lhs) < getKey(rhs);
  });
  Sizes strides(sizes.size(), 0);
  Size span = 1;
  for (unsigned dim : order) {
    strides[dim] = span;
    span *= sizes[dim];
    if (dim != order.front())
      continue;
    // Rows are padded to the alignment, and away from any greater one.
    span = span.ceilDiv(unit) * unit;
    if (unit * bytes < abi::kGpuBufferAlignment && span.isMultipleOf(2 * unit))
      span += unit;
  }
  for (auto [size, stride] : llvm::zip(sizes, strides))
    if (size == 1)
      stride = &stride == &strides.back() ? 1 : span;
  return strides;
}

namespace {
/// One op, with the layout and the name of each operand and result.
class Program {
public:
  Program(Operation *op, ArrayRef<KernelTensor> tensors, bool offersCall)
      : builder(op->getContext()), typical(lap::getTypicalSymbols(op)),
        tensors(tensors), names(tensors.size()), op(op),
        offersCall(offersCall) {
    for (unsigned symbol = 0; symbol < typical.size(); ++symbol)
      values.push_back(Size::symbol(symbol));
    for (auto [index, name] : llvm::enumerate(names))
      name = "tensor" + std::to_string(index);
  }

  json::Object describeLoops();
  json::Object describeGroupedMatmul();
  json::Object describeAttention();

private:
  Size loosen(const Size &size, StringRef role, bool sharesSymbol);
  void resize(unsigned tensor, const Sizes &sizes, bool isRowMajor = false);
  std::string print(Operation *source, ArrayRef<unsigned> indices,
                    bool keepsTypical = false);
  json::Object finish(json::Object fields);

  OpBuilder builder;
  ArrayRef<int64_t> typical;
  std::vector<KernelTensor> tensors;
  std::vector<std::string> names;
  Operation *op;
  bool offersCall;
  /// What each of the program's symbols is, in the module's own.
  Sizes values;
  json::Object roles;
};
} // namespace

/// A symbol for `size`. With `sharesSymbol` one that is a symbol stays that, so
/// that the captures and the regions which use it change with it.
Size Program::loosen(const Size &size, StringRef role, bool sharesSymbol) {
  if (size == 1 && role != "batch")
    return size;
  Size *found = sharesSymbol ? llvm::find(values, size) : values.end();
  if (found == values.end())
    found = &values.emplace_back(size);
  unsigned symbol = found - values.begin();
  roles[role] = symbol;
  return Size::symbol(symbol);
}

void Program::resize(unsigned index, const Sizes &sizes, bool isRowMajor) {
  KernelTensor &tensor = tensors[index];
  tensor.strides = isRowMajor ? rowMajorStrides(sizes)
                              : getLikeStrides(tensor, sizes, typical);
  tensor.sizes = sizes;
}

/// `indices` has the tensor for each operand and result of `source`.
std::string Program::print(Operation *source, ArrayRef<unsigned> indices,
                           bool keepsTypical) {
  SmallVector<Type> types;
  SmallVector<DictionaryAttr> ports;
  for (unsigned index : indices) {
    const KernelTensor &tensor = tensors[index];
    types.push_back(lap::getTensorType(tensor.sizes, tensor.element));
    ports.push_back(builder.getDictionaryAttr(
        {{lap::kNameAttr, builder.getStringAttr(names[index])},
         {lap::kStridesAttr,
          builder.getAttr<lap::SizesAttr>(tensor.strides)}}));
  }
  unsigned count = source->getNumOperands();
  OwningOpRef<func::FuncOp> function = func::FuncOp::create(
      builder.getUnknownLoc(), "trial",
      builder.getFunctionType(ArrayRef(types).take_front(count),
                              ArrayRef(types).drop_front(count)));
  function->setAllArgAttrs(ArrayRef(ports).take_front(count));
  function->setAllResultAttrs(ArrayRef(ports).drop_front(count));
  SmallVector<int64_t> symbols(values.size(), kAnyTypicalSize);
  (*function)->setAttr(
      lap::kSymbolsAttr,
      builder.getDenseI64ArrayAttr(keepsTypical ? typical : symbols));

  builder.setInsertionPointToEnd(function->addEntryBlock());
  Operation *clone = builder.clone(*source);
  clone->setOperands(function->getArguments());
  clone->setDiscardableAttrs(builder.getDictionaryAttr({}));
  if (offersCall)
    clone->setAttr(lap::kCallAttr, builder.getI64IntegerAttr(0));
  for (auto [result, type] :
       llvm::zip_equal(clone->getResults(), function->getResultTypes()))
    result.setType(type);
  func::ReturnOp::create(builder, builder.getUnknownLoc(), clone->getResults());
  builder.clearInsertionPoint();

  std::string text;
  llvm::raw_string_ostream stream(text);
  function->print(stream, OpPrintingFlags().assumeVerified());
  return text;
}

json::Object Program::finish(json::Object fields) {
  json::Array symbols;
  for (const Size &value : values)
    symbols.push_back(value.str());
  fields["symbols"] = std::move(symbols);
  fields["roles"] = std::move(roles);
  return fields;
}

static SmallVector<unsigned> getIndices(size_t count) {
  return llvm::to_vector(llvm::seq<unsigned>(count));
}

json::Object Program::describeLoops() {
  for (unsigned index = op->getNumOperands(); index < tensors.size(); ++index)
    resize(index, tensors[index].sizes);
  return finish(json::Object{{"program", print(op, getIndices(tensors.size()),
                                               /*keepsTypical=*/true)}});
}

json::Object Program::describeGroupedMatmul() {
  Size rows = loosen(tensors[0].sizes[0], "rows", false);
  Size depth = loosen(tensors[0].sizes[1], "depth", false);
  Size columns = loosen(tensors[1].sizes.back(), "columns", false);
  Size groups = loosen(tensors[2].sizes[0], "groups", false);
  bool groupsDepth = cast<lap::GroupedMatmulOp>(op).groupsDepth();
  resize(0, {rows, depth});
  resize(1,
         groupsDepth ? Sizes{depth, columns} : Sizes{groups, depth, columns});
  resize(2, {groups}, /*isRowMajor=*/true);
  resize(3, groupsDepth ? Sizes{groups, rows, columns} : Sizes{rows, columns});
  names = {"lhs", "rhs", "ends", "result"};
  return finish(
      json::Object{{"program", print(op, getIndices(tensors.size()))}});
}

/// The op without its regions, and the operands and results that serve those.
static OwningOpRef<Operation *> buildPlain(Operation *op,
                                           SmallVectorImpl<unsigned> &indices) {
  auto attention = cast<lap::AttentionOpInterface>(op);
  unsigned first = lap::countOperandsBeforeCaptures(attention);
  unsigned last = op->getNumOperands() - bool(attention.getSeed());
  indices.resize(op->getNumOperands() + 3);
  indices.erase(indices.begin() + first, indices.begin() + last);

  NamedAttrList attributes(op->getAttrDictionary());
  attributes.erase("block_size");
  attributes.erase("learned");
  auto segments = llvm::to_vector(
      cast<DenseI32ArrayAttr>(attributes.get("operandSegmentSizes"))
          .asArrayRef());
  std::fill(segments.end() - 3, segments.end() - 1, 0);
  attributes.set("operandSegmentSizes",
                 DenseI32ArrayAttr::get(op->getContext(), segments));
  SmallVector<Value> operands(op->getOperands());
  operands.erase(operands.begin() + first, operands.begin() + last);
  OperationState state(op->getLoc(), op->getName(), operands,
                       op->getResults().take_front(3).getTypes(), attributes);
  for (unsigned i = 0; i < op->getNumRegions(); ++i)
    state.addRegion();
  return Operation::create(state);
}

/// The forward op whose results `backward` takes.
static OwningOpRef<Operation *>
buildForward(lap::AttentionBackwardOp backward,
             SmallVectorImpl<unsigned> &indices) {
  unsigned options = 7 + bool(backward.getLseGrad());
  indices.resize(backward->getNumOperands());
  indices.append({indices[3], indices[4], indices[5]});
  indices.erase(indices.begin() + 3, indices.begin() + options);
  OpBuilder builder(backward.getContext());
  auto forward = lap::AttentionOp::create(
      builder, backward.getLoc(),
      backward->getOperands().slice(3, 3).getTypes(), backward.getQuery(),
      backward.getKey(), backward.getValue(), backward.getCaptures(),
      backward.getBlockMap(), backward.getSeed(), backward.getScaleAttr(),
      backward.getBlockSizeAttr(), backward.getDropoutAttr(),
      backward.getAllowTf32Attr());
  for (auto [from, to] :
       llvm::zip(backward->getRegions(), forward->getRegions())) {
    IRMapping mapping;
    from.cloneInto(&to, mapping);
  }
  return forward.getOperation();
}

json::Object Program::describeAttention() {
  auto attention = cast<lap::AttentionOpInterface>(op);
  auto backward = dyn_cast<lap::AttentionBackwardOp>(op);
  Sizes q = tensors[0].sizes, k = tensors[1].sizes, v = tensors[2].sizes;
  bool batchIsLength = q[0] == q[2] || q[0] == k[2];
  q[2] = loosen(q[2], "queries", true);
  k[2] = v[2] = loosen(k[2], "keys", true);
  q[0] = k[0] = v[0] = loosen(q[0], "batch", !batchIsLength);
  Sizes rows(q.begin(), q.end() - 1), output = rows;
  output.push_back(v[3]);

  unsigned next = 0;
  auto add = [&](const Twine &name, const Sizes &sizes, bool isRowMajor) {
    names[next] = name.str();
    resize(next++, sizes, isRowMajor);
  };
  auto addHeads = [&](StringRef suffix) {
    add("query" + suffix, q, false);
    add("key" + suffix, k, false);
    add("value" + suffix, v, false);
  };
  auto addResults = [&] {
    add("output", output, false);
    add("row_max", rows, true);
    add("log_sum", rows, true);
  };
  addHeads("");
  if (backward) {
    addResults();
    add("output_grad", output, false);
    if (backward.getLseGrad())
      add("lse_grad", rows, true);
  }
  for (size_t i = 0; i < attention.getCaptures().size(); ++i)
    add("capture" + Twine(i), tensors[next].sizes, false);
  if (attention.getBlockMap()) {
    ArrayRef<int64_t> block = *attention.getBlockSize();
    const Sizes &map = tensors[next].sizes;
    add("block_map",
        {map[0] == 1 ? 1 : q[0], map[1] == 1 ? 1 : q[1], q[2].ceilDiv(block[0]),
         k[2].ceilDiv(block[1])},
        true);
  }
  if (attention.getSeed())
    add("seed", tensors[next].sizes, true);
  backward ? addHeads("_grad") : addResults();
  for (size_t i = 0; next < tensors.size(); ++i)
    add("capture_grad" + Twine(i), tensors[next].sizes, true);

  auto describe = [&](Operation *source, SmallVector<unsigned> indices) {
    json::Object texts{{"program", print(source, indices)}};
    if (auto gradients = dyn_cast<lap::AttentionBackwardOp>(source)) {
      OwningOpRef<Operation *> forward = buildForward(gradients, indices);
      texts["forward"] = print(*forward, indices);
    }
    return texts;
  };
  SmallVector<unsigned> indices = getIndices(tensors.size());
  json::Object fields = describe(op, indices);
  OwningOpRef<Operation *> plain = buildPlain(op, indices);
  fields["plain"] = describe(*plain, indices);
  return finish(std::move(fields));
}

json::Object shiplap::describeAsProgram(Operation *op,
                                        ArrayRef<KernelTensor> tensors,
                                        bool offersCall) {
  Program program(op, tensors, offersCall);
  if (isa<lap::AttentionOpInterface>(op))
    return program.describeAttention();
  return isa<lap::GroupedMatmulOp>(op) ? program.describeGroupedMatmul()
                                       : program.describeLoops();
}

json::Object shiplap::describeEpilogue(plan::MatmulOp matmul) {
  auto lhs = matmul.getLhs().getDefiningOp<plan::ViewOp>();
  auto rhs = matmul.getRhs().getDefiningOp<plan::ViewOp>();
  auto isTransposed = [](plan::ViewOp view) {
    return view.getStrides().getValues().back() != 1;
  };
  Sizes left = lhs.getSizes().getValues();
  return json::Object{
      {"family", plan::stringifyEpilogue(matmul.getEpilogue())},
      {"symbols", json::Array{left[0].str(), left[1].str(),
                              rhs.getSizes().getValues()[1].str()}},
      {"matmul", json::Object{{"is_bf16", lhs.getElement().isBF16()},
                              {"has_bias", bool(matmul.getBias())},
                              {"transposes_lhs", isTransposed(lhs)},
                              {"transposes_rhs", isTransposed(rhs)}}}};
}
