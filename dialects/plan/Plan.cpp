#include "dialects/plan/Plan.h"

#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::plan;

#include "dialects/plan/Dialect.cpp.inc"
#include "dialects/plan/Enums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "dialects/plan/Attrs.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "dialects/plan/Types.cpp.inc"

#define GET_OP_CLASSES
#include "dialects/plan/Ops.cpp.inc"

void PlanDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/plan/Attrs.cpp.inc"
      >();
  addTypes<
#define GET_TYPEDEF_LIST
#include "dialects/plan/Types.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialects/plan/Ops.cpp.inc"
      >();
}

bool plan::isCommand(Operation *op) {
  return isa<LaunchOp, DispatchOp, ZeroOp, FaultedOp, MatmulOp, CallOp, StartOp,
             WaitOp>(op);
}

ValueRange plan::getWrittenViews(Operation *command) {
  return TypeSwitch<Operation *, ValueRange>(command)
      .Case<LaunchOp, DispatchOp, CallOp>(
          [](auto op) { return op.getOutputs(); })
      .Case<ZeroOp, FaultedOp>([](auto op) { return op->getOperands(); })
      .Case([](MatmulOp op) {
        return op->getOperands().take_back(op.getExtra() ? 2 : 1);
      })
      .Case([](StartOp op) {
        return op->getOperands().take_back(op.getOutput() ? 1 : 0);
      })
      .Default(ValueRange());
}

LogicalResult BufferOp::verify() {
  if ((getDonated() || getWritten()) && getKind() != BufferKind::Input)
    return emitOpError("only an input can be donated or written");
  return success();
}

LogicalResult ViewOp::verify() {
  auto buffer = getBuffer().getDefiningOp<BufferOp>();
  if (!buffer)
    return emitOpError("needs the result of a plan.buffer");
  Sizes sizes = getSizes().getValues(), strides = getStrides().getValues();
  if (sizes.size() != strides.size())
    return emitOpError("needs a stride for each size");
  Size last = getOffset().getValue();
  for (auto [size, stride] : llvm::zip(sizes, strides))
    last += (size - 1) * stride;
  Size count = buffer.getCount().getValue();
  if (product(sizes) != 0 && (last - count).isNonNegative())
    return emitOpError("reaches element ")
           << last.str() << " of a buffer of " << count.str();
  return success();
}

static LogicalResult verifyPort(Operation *port, BufferKind kind) {
  auto view = port->getOperand(0).getDefiningOp<ViewOp>();
  auto buffer = view ? view.getBuffer().getDefiningOp<BufferOp>() : nullptr;
  if (!buffer || (buffer.getKind() != kind && !buffer.getWritten()))
    return port->emitOpError("needs a view of an ")
           << stringifyBufferKind(kind) << " buffer";
  return success();
}

LogicalResult InputOp::verify() { return verifyPort(*this, BufferKind::Input); }

LogicalResult OutputOp::verify() {
  return verifyPort(*this, BufferKind::Output);
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel =
      symbols.lookupNearestSymbolFrom<func::FuncOp>(*this, getKernelAttr());
  if (!kernel)
    return emitOpError("has no kernel named ") << getKernelAttr();
  auto matches = [](Value value, Type tensor) {
    auto view = value.getDefiningOp<ViewOp>();
    return view && tensor == lap::getTensorType(view.getSizes().getValues(),
                                                view.getElement());
  };
  if (!llvm::equal(getInputs(), kernel.getArgumentTypes(), matches) ||
      !llvm::equal(getOutputs(), kernel.getResultTypes(), matches))
    return emitOpError("views do not match the kernel's type, ")
           << kernel.getFunctionType();
  return success();
}

LogicalResult DispatchOp::verify() {
  if (getGrid().getValues().size() != 3)
    return emitOpError("needs a grid of three dimensions");
  for (auto argument : getArguments().getAsRange<ArgumentAttr>())
    if (argument.getView() && *argument.getView() >= getNumOperands())
      return emitOpError("has no view ") << *argument.getView();
  return success();
}

LogicalResult MatmulOp::verify() {
  for (Value matrix : {getLhs(), getRhs(), getOutput()}) {
    auto view = matrix.getDefiningOp<ViewOp>();
    Sizes strides = view ? view.getStrides().getValues() : Sizes();
    if (strides.size() < 2 || strides.size() > 3 ||
        !llvm::is_contained(ArrayRef(strides).take_back(2), 1))
      return emitOpError("needs matrices with a stride of 1");
  }
  if (!getExtra() != (getEpilogue() == Epilogue::None))
    return emitOpError("needs both an epilogue and a view for it, or neither");
  return success();
}

LogicalResult StartOp::verify() {
  if (!getToken().hasOneUse())
    return emitOpError("token must have exactly one use");
  if (!getInput() != (getKind() == Collective::Recv) ||
      !getOutput() != (getKind() == Collective::Send))
    return emitOpError("only a recv has no input, and only a send no output");
  if (getCounts() && getKind() != Collective::AllToAll)
    return emitOpError("only an all_to_all has counts");
  return success();
}
