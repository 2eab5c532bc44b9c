// Writes a function's layouts into the IR, and reads them back.
#include "passes/analysis/Strides.h"
#include "passes/layout/InPlaceUpdates.h"
#include "passes/layout/Passes.h"

#include "mlir/IR/TypeUtilities.h"

namespace shiplap {
#define GEN_PASS_DEF_ASSIGNLAYOUTS
#include "passes/layout/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

static bool holdsData(Operation &op) {
  return op.getNumResults() && !isa<tensor::EmptyOp, linalg::FillOp>(op) &&
         isa<TensorType>(op.getResult(0).getType());
}

static void writeLayouts(func::FuncOp function, const Layouts &layouts) {
  Builder builder(function);
  // Buffers that no tensor uses are left out.
  DenseMap<unsigned, unsigned> numbers;
  SmallVector<Attribute> buffers;
  auto number = [&](unsigned index) {
    auto [entry, isNew] = numbers.try_emplace(index, buffers.size());
    if (const Buffer &buffer = layouts.buffers[index]; isNew)
      buffers.push_back(builder.getAttr<BufferAttr>(
          builder.getAttr<SizeAttr>(buffer.count), buffer.element));
    return entry->second;
  };
  for (unsigned i = 0; i < function.getNumArguments(); ++i)
    number(i);
  for (Operation &op : llvm::make_filter_range(function.front(), holdsData)) {
    SmallVector<Attribute> entries;
    for (Value result : op.getResults()) {
      const Layout &layout = layouts.tensors.at(result);
      entries.push_back(builder.getAttr<LayoutAttr>(
          number(layout.buffer), builder.getAttr<SizeAttr>(layout.offset),
          builder.getAttr<SizesAttr>(layout.strides)));
    }
    op.setAttr(kLayoutsAttr, builder.getArrayAttr(entries));
  }
  function->setAttr(kBuffersAttr, builder.getArrayAttr(buffers));
}

LogicalResult shiplap::assignLayouts(func::FuncOp function) {
  if (failed(normaliseInput(function)))
    return failure();
  foldScaledSums(function);
  // Fusion and bucketing change who reads what, so a few copies may be due that
  // -lap-fold-layouts could not see. A copy suits any layout, so the next round
  // needs none for it.
  auto settle = [&] {
    Layouts layouts = chooseLayouts(function);
    while (!function.getOps<linalg::GenericOp>().empty()) {
      fuse(function);
      layouts = chooseLayouts(function);
    }
    return layouts;
  };
  // A copy that is put off may itself read what another has just written, as in
  // a swap. A second one reads only the first's result.
  Layouts layouts = settle();
  while (putOffEarlyWrites(function, layouts))
    layouts = settle();
  writeLayouts(function, layouts);
  return success();
}

FailureOr<Layouts> shiplap::readLayouts(func::FuncOp function) {
  Layouts layouts;
  for (auto buffer : function->getAttrOfType<ArrayAttr>(kBuffersAttr)
                         .getAsRange<BufferAttr>())
    layouts.buffers.push_back(
        {buffer.getElement(), buffer.getCount().getValue()});
  auto add = [&](Value tensor, const Layout &layout) -> LogicalResult {
    layouts.tensors[tensor] = layout;
    auto result = dyn_cast<OpResult>(tensor);
    if (layout.buffer < layouts.buffers.size() &&
        layouts.buffers[layout.buffer].element ==
            getElementTypeOrSelf(tensor) &&
        layout.strides.size() == getSizes(tensor).size() &&
        (!result || isa<ViewOpInterface>(result.getOwner()) ||
         canWrite(result, layout.strides)))
      return success();
    return emitError(tensor.getLoc(), "the layout does not suit this tensor");
  };
  for (BlockArgument argument : function.getArguments())
    if (failed(add(argument, getArgumentLayout(argument))))
      return failure();
  for (Operation &op : function.front()) {
    for (OpOperand &use : op.getOpOperands())
      if (auto known = layouts.tensors.find(use.get());
          isa<TensorType>(use.get().getType()) &&
          (known == layouts.tensors.end() ||
           !canRead(use, known->second.strides)))
        return op.emitOpError("cannot read the layout of operand ")
               << use.getOperandNumber();
    if (!holdsData(op))
      continue;
    auto entries = op.getAttrOfType<ArrayAttr>(kLayoutsAttr);
    if (!entries || entries.size() != op.getNumResults())
      return op.emitOpError("needs an entry in lap.layouts for each result");
    for (auto [result, entry] :
         llvm::zip(op.getResults(), entries.getAsRange<LayoutAttr>()))
      if (failed(add(result, {entry.getBuffer(), entry.getOffset().getValue(),
                              entry.getStrides().getValues()})))
        return failure();
  }
  return layouts;
}

namespace {
struct AssignLayouts : shiplap::impl::AssignLayoutsBase<AssignLayouts> {
  void runOnOperation() override {
    if (failed(assignLayouts(getOperation())))
      signalPassFailure();
  }
};
} // namespace
