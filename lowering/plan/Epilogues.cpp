#include "lowering/plan/Epilogues.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>
#include <numbers>

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;
using linalg::GenericOp;

/// The fusions that read `tensor`, perhaps reshaped, and nothing else.
static void findReaders(Value tensor, SmallVectorImpl<FusionOp> &readers) {
  for (Operation *user : tensor.getUsers()) {
    auto fusion = dyn_cast<FusionOp>(user);
    if (isa<ReshapeOp>(user))
      findReaders(user->getResult(0), readers);
    else if (fusion && user->getNumOperands() == 1 &&
             user->getNumResults() == 1)
      readers.push_back(fusion);
  }
}

/// What a fusion gives for one element, if it is an analytic function of that.
/// Roundings are left out. A reduction's total starts at zero.
static std::optional<double> evaluate(FusionOp fusion, double element) {
  DenseMap<Value, double> values = {
      {fusion.getBody()->getArgument(0), element}};
  auto get = [&](Value value) { return values.lookup_or(value, NAN); };
  auto compute = [&](Operation *op) -> double {
    if (APFloat known(0.0); matchPattern(op, m_ConstantFloat(&known)))
      return known.convertToDouble();
    if (!op->getNumOperands())
      return NAN;
    double a = get(op->getOperands().front()),
           b = get(op->getOperands().back());
    return TypeSwitch<Operation *, double>(op)
        .Case<arith::ExtFOp, arith::TruncFOp, linalg::FillOp, ReshapeOp>(
            [&](auto) { return a; })
        .Case([&](arith::AddFOp) { return a + b; })
        .Case([&](arith::SubFOp) { return a - b; })
        .Case([&](arith::MulFOp) { return a * b; })
        .Case([&](arith::DivFOp) { return a / b; })
        .Case([&](arith::NegFOp) { return -a; })
        .Case([&](math::ExpOp) { return std::exp(a); })
        .Case([&](math::TanhOp) { return std::tanh(a); })
        .Case([&](math::PowFOp) {
          return b == 2 || b == 3 ? std::pow(a, b) : NAN;
        })
        .Default(double{NAN});
  };
  for (Operation &op : fusion.getBody()->without_terminator()) {
    auto generic = dyn_cast<GenericOp>(op);
    if (!generic) {
      values[op.getResult(0)] = compute(&op);
      continue;
    }
    ArrayRef<Attribute> maps = generic.getIndexingMaps().getValue();
    if (!llvm::all_of(maps.drop_back(generic.getNumReductionLoops() != 0),
                      [](Attribute map) {
                        return cast<AffineMapAttr>(map).isIdentity();
                      }))
      return std::nullopt;
    for (OpOperand &operand : op.getOpOperands())
      values[generic.getMatchingBlockArgument(&operand)] = get(operand.get());
    for (Operation &scalar : generic.getBody()->without_terminator())
      values[scalar.getResult(0)] = compute(&scalar);
    values[op.getResult(0)] =
        get(generic.getBody()->getTerminator()->getOperand(0));
  }
  return get(fusion.getBody()->getTerminator()->getOperand(0));
}

/// Models spell a function in many ways. Two short analytic formulas that agree
/// from tiny to huge arguments are the same function.
static bool computes(FusionOp fusion, double (*function)(double)) {
  constexpr double kTolerance = 1e-6;
  for (int power = -24; power <= 24; ++power)
    for (double x : {std::pow(1.7, power), -std::pow(1.7, power)}) {
      std::optional<double> got = evaluate(fusion, x);
      if (!got || !(std::abs(*got - function(x)) <= kTolerance * std::abs(x)))
        return false;
    }
  return true;
}

static double gelu(double x) {
  double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return 0.5 * x * (1 + std::tanh(inner));
}

static bool hasOneReader(Value tensor) {
  return tensor.hasOneUse() &&
         (!isa<ReshapeOp>(*tensor.user_begin()) ||
          hasOneReader(tensor.user_begin()->getResult(0)));
}

static bool onlyAdds(FusionOp fusion) {
  for (GenericOp op : fusion.getBody()->getOps<GenericOp>())
    if (!llvm::all_of(
            op.getBody()->without_terminator(),
            llvm::IsaPred<arith::AddFOp, arith::ExtFOp, arith::TruncFOp>))
      return false;
  return true;
}

/// Whether it gives the f32 sum of each of that many columns.
static bool sumsColumns(FusionOp fusion, const Size &columns) {
  Sizes domain = fusion.getDomain().getValues();
  ArrayRef<int64_t> reduced = fusion.getReduced();
  auto sums = llvm::filter_to_vector(
      fusion.getBody()->getOps<GenericOp>(),
      [](GenericOp op) { return op.getNumReductionLoops() != 0; });
  return sums.size() == 1 && getElementTypeOrSelf(fusion.getType(0)).isF32() &&
         domain.back() == columns && reduced.size() + 1 == domain.size() &&
         reduced.back() + 1 == std::ssize(reduced) && onlyAdds(fusion) &&
         computes(fusion, [](double x) { return x; });
}

/// The fusion after `matmul` that sums the rows of `matrix`.
static FusionOp findColumnSums(MatmulOp matmul, Value matrix) {
  Size columns = getSizes(matrix).back();
  while (auto reshape = matrix.getDefiningOp<ReshapeOp>())
    matrix = reshape.getSource();
  SmallVector<FusionOp> readers;
  findReaders(matrix, readers);
  for (FusionOp fusion : readers)
    if (matmul->isBeforeInBlock(fusion) && sumsColumns(fusion, columns))
      return fusion;
  return nullptr;
}

std::optional<EpilogueMatch> shiplap::findEpilogue(MatmulOp matmul) {
  // The library's tanh is too coarse for f32, and it scales no sums.
  if (matmul.getType().getRank() != 2 || matmul.getAccumulate() ||
      matmul.getDivisor() || getElementBytes(matmul.getLhs().getType()) != 2)
    return std::nullopt;
  if (!matmul.getType().getElementType().isF32()) {
    SmallVector<FusionOp> readers;
    findReaders(matmul, readers);
    for (FusionOp fusion : readers)
      if (fusion.getReduced().empty() &&
          fusion.getType(0) == fusion.getOperand(0).getType() &&
          computes(fusion, gelu))
        return EpilogueMatch{hasOneReader(matmul) ? plan::Epilogue::GeluOnly
                                                  : plan::Epilogue::Gelu,
                             fusion};
    return std::nullopt;
  }
  if (auto permute = matmul.getLhs().getDefiningOp<PermuteOp>())
    if (FusionOp fusion = findColumnSums(matmul, permute.getSource()))
      return EpilogueMatch{plan::Epilogue::LhsSums, fusion};
  if (FusionOp fusion = findColumnSums(matmul, matmul.getRhs()))
    return EpilogueMatch{plan::Epilogue::RhsSums, fusion};
  return std::nullopt;
}
