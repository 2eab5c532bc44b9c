#include "passes/analysis/CostModel.h"

#include "dialects/lap/Lap.h"
#include "runtime/format/Targets.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;

/// Nothing is known of what a call does. It is priced as this many kernels,
/// which suits a CPU's convolutions, the commonest calls.
static constexpr double kKernelsInCall = 12;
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
  constexpr double kGpuLaunchSeconds = 1.5e-6, kGpuEfficiency = 0.6;
  Machine machine;
  if (const GpuTarget *gpu = findGpuTarget(lap::getTargetName(function)))
    machine = {gpu->flops, gpu->halfFlops, gpu->bandwidth, kGpuLaunchSeconds,
               kGpuEfficiency};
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

/// What a scalar op costs for each pair of a query and a key, in additions.
static double getScalarCost(Operation *op) {
  if (isa<tensor::ExtractOp>(op))
    return 64;
  if (isa<arith::DivSIOp, arith::FloorDivSIOp, arith::RemSIOp, arith::DivUIOp,
          arith::RemUIOp>(op))
    return 60;
  if (isa<arith::DivFOp, math::SqrtOp, math::RsqrtOp>(op))
    return 10;
  if (isa<math::MathDialect>(op->getDialect()) &&
      !isa<math::AbsFOp, math::AbsIOp, math::FmaOp, math::FloorOp, math::CeilOp,
           math::TruncOp, math::CopySignOp>(op))
    return 36;
  // A vector holds half as many of these.
  auto isWide = [](Type type) {
    return type.isIndex() || type.isInteger(64) || type.isF64();
  };
  return llvm::any_of(op->getOperandTypes(), isWide) ? 3 : 1;
}

/// The same, of a region whose arguments are scores, and then the batch, the
/// head, the query and the key. What depends on the query alone, or on the key
/// alone, is computed once for many pairs.
static double getPairCost(Region &region) {
  if (region.empty())
    return 0;
  constexpr unsigned kQuery = 1, kKey = 2, kPair = kQuery | kKey;
  DenseMap<Value, unsigned> varies;
  unsigned indices = 0;
  for (BlockArgument argument : region.getArguments())
    if (isa<FloatType>(argument.getType()))
      varies[argument] = kPair;
    else if (argument.getType().isIndex() && ++indices > 2 && indices <= 4)
      varies[argument] = indices == 3 ? kQuery : kKey;
  double cost = 0;
  for (Operation &op : region.front().without_terminator()) {
    unsigned own = 0;
    for (Value operand : op.getOperands())
      own |= varies.lookup(operand);
    for (Value result : op.getResults())
      varies[result] = own;
    cost += own == kPair ? getScalarCost(&op) : 0;
  }
  return cost;
}

/// The operations of attention's matmuls, for each pair that it keeps.
static double getPairFlops(lap::AttentionOpInterface op) {
  // Forward multiplies twice for each score, and backward five times.
  auto keys = static_cast<double>(op.getQuery().getType().getDimSize(3)),
       values = static_cast<double>(op.getValue().getType().getDimSize(3));
  return 2 *
         (isa<lap::AttentionOp>(op) ? keys + values : 3 * keys + 2 * values);
}

static double getAttentionRate(const Machine &machine,
                               lap::AttentionOpInterface attention) {
  double additions = getPairCost(attention.getScore());
  if (auto backward = dyn_cast<lap::AttentionBackwardOp>(*attention))
    additions += getPairCost(backward.getDerivative());
  double products = getPairFlops(attention),
         rate = machine.efficiency *
                machine.getMatmulRate(attention.getQuery().getType(),
                                      attention.getAllowTf32());
  // `flops` counts a fused multiply-add as two.
  return products / (products / rate + 2 * additions / machine.flops);
}

double Machine::getRate(Operation *op) const {
  if (auto matmul = dyn_cast<lap::MatmulOp>(op))
    return getMatmulRate(matmul.getLhs().getType(), matmul.getAllowTf32());
  if (auto grouped = dyn_cast<lap::GroupedMatmulOp>(op))
    return efficiency *
           getMatmulRate(grouped.getType(), grouped.getAllowTf32());
  if (auto attention = dyn_cast<lap::AttentionOpInterface>(op))
    return getAttentionRate(*this, attention);
  return flops;
}

double Machine::getSeconds(double bytes, double flops, double rate) const {
  return launch + std::max(bytes / bandwidth, flops / rate);
}

double Machine::getCallSeconds(double bytes) const {
  return kKernelsInCall * getSeconds(bytes, 0, flops);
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
  return scores * getPairFlops(attention);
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
  return isa<lap::CallOp>(op)
             ? machine.getCallSeconds(bytes)
             : machine.getSeconds(bytes, getFlops(op), machine.getRate(op));
}
