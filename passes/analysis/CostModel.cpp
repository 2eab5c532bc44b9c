#include "passes/analysis/CostModel.h"

#include "dialects/lap/Lap.h"
#include "runtime/format/Targets.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;

/// The share of matmul's speed that Shiplap's own tensor kernels reach.
static constexpr double kKernelEfficiency = 0.6;
/// Nothing is known of what a call does. It is priced as this many kernels.
static constexpr double kKernelsInCall = 8;
/// No tensor counts for more, so that sums of bytes cannot overflow.
static constexpr double kMaxBytes = 1e14;

bool shiplap::isFree(Operation *op) {
  // The parts of a concatenation are written in place, and a fill only starts a
  // reduction.
  return isa<lap::ViewOpInterface, lap::ConcatOp, tensor::EmptyOp,
             linalg::FillOp>(op) ||
         (isPure(op) &&
          !llvm::any_of(op->getResultTypes(), llvm::IsaPred<RankedTensorType>));
}

double CostModel::getExtent(Value tensor, int dim) const {
  Size size = lap::getSizes(tensor)[dim];
  if (size.getSymbolCount() > symbols.size())
    return 1;
  return std::max<double>(0, size.evaluate(symbols));
}

int64_t CostModel::getBytes(Value value) const {
  if (!lap::isSizedTensor(value.getType()) ||
      !getElementTypeOrSelf(value).isIntOrIndexOrFloat())
    return 0;
  auto type = cast<RankedTensorType>(value.getType());
  double bytes = lap::getElementBytes(type);
  for (auto [dim, size] : llvm::enumerate(type.getShape()))
    bytes *= ShapedType::isDynamic(size) ? getExtent(value, dim) : size;
  return std::min(bytes, kMaxBytes);
}

int64_t CostModel::getBytes(ValueRange values) const {
  int64_t bytes = 0;
  for (Value value : values)
    bytes += getBytes(value);
  return bytes;
}

Machine Machine::of(Operation *function) {
  constexpr double kGpuLaunchSeconds = 1.5e-6;
  Machine machine;
  if (const GpuTarget *gpu = findGpuTarget(lap::getTargetName(function)))
    machine = {gpu->flops, gpu->halfFlops, gpu->bandwidth, kGpuLaunchSeconds};
  auto measured = function->getAttrOfType<lap::MachineAttr>(lap::kMachineAttr);
  if (!measured)
    return machine;
  auto replace = [](double &value, FloatAttr given) {
    if (given)
      value = given.getValueAsDouble();
  };
  replace(machine.flops, measured.getFlops());
  replace(machine.halfFlops, measured.getFlops());
  replace(machine.halfFlops, measured.getHalfFlops());
  replace(machine.bandwidth, measured.getBandwidth());
  replace(machine.launch, measured.getLaunch());
  return machine;
}

double Machine::getMatmulRate(Type element, bool allowTf32) const {
  switch (lap::getElementBytes(element)) {
  case 2:
    return halfFlops;
  case 8:
    return flops / 2;
  default:
    return std::max(flops, allowTf32 ? halfFlops / 2 : 0);
  }
}

double Machine::getRate(Operation *op) const {
  if (auto matmul = dyn_cast<lap::MatmulOp>(op))
    return getMatmulRate(matmul.getLhs().getType(), matmul.getAllowTf32());
  if (auto grouped = dyn_cast<lap::GroupedMatmulOp>(op))
    return kKernelEfficiency *
           getMatmulRate(grouped.getType(), grouped.getAllowTf32());
  if (auto attention = dyn_cast<lap::AttentionOpInterface>(op))
    return kKernelEfficiency * getMatmulRate(attention.getQuery().getType(),
                                             attention.getAllowTf32());
  return flops;
}

double Machine::getSeconds(double bytes, double flops, double rate) const {
  return launch + std::max(bytes / bandwidth, flops / rate);
}

double CostModel::getFlops(Operation *op) const {
  if (isa<lap::MatmulOp, lap::GroupedMatmulOp>(op)) {
    Value lhs = op->getOperand(0), rhs = op->getOperand(1);
    double flops = 2 * getExtent(rhs, lap::getSizes(rhs).size() - 1);
    for (size_t dim = 0; dim < lap::getSizes(lhs).size(); ++dim)
      flops *= getExtent(lhs, dim);
    return flops;
  }
  auto attention = dyn_cast<lap::AttentionOpInterface>(op);
  if (!attention)
    return 0;
  Value query = attention.getQuery(), value = attention.getValue();
  double scores = getExtent(query, 0) * getExtent(query, 1) *
                  getExtent(query, 2) * getExtent(value, 2);
  // -lap-simplify-attention works out the share of tiles that the mask skips.
  if (auto skipped = op->getAttrOfType<FloatAttr>(lap::kSkippedAttr))
    scores *= 1 - std::clamp(skipped.getValueAsDouble(), 0.0, 1.0);
  // Forward multiplies twice for each score, and backward five times.
  double keyWidth = getExtent(query, 3), valueWidth = getExtent(value, 3);
  double width = isa<lap::AttentionOp>(op) ? keyWidth + valueWidth
                                           : 3 * keyWidth + 2 * valueWidth;
  return 2 * scores * width;
}

double CostModel::getSeconds(Operation *op) const {
  if (auto given = op->getAttrOfType<FloatAttr>(lap::kCostAttr))
    return std::max(0.0, given.getValueAsDouble());
  if (isFree(op) || isa<lap::StartOpInterface, lap::WaitOp>(op))
    return 0;
  double bytes = 0;
  if (auto scatter = dyn_cast<lap::ScatterOp>(op)) {
    bytes = 3.0 * getBytes(scatter.getUpdates());
  } else {
    bytes = getBytes(op->getResults());
    auto generic = dyn_cast<linalg::GenericOp>(op);
    for (Value input : generic ? generic.getInputs() : op->getOperands()) {
      auto broadcast = input.getDefiningOp<lap::BroadcastOp>();
      bytes += getBytes(broadcast ? broadcast.getSource() : input);
    }
  }
  double seconds = machine.getSeconds(bytes, getFlops(op), machine.getRate(op));
  return isa<lap::CallOp>(op) ? kKernelsInCall * seconds : seconds;
}
