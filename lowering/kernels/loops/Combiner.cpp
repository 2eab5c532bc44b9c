#include "lowering/kernels/loops/Combiner.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

std::optional<Combiner> getCombiner(Operation *op) {
  if (isa<arith::AddFOp, arith::AddIOp>(op))
    return Combiner::Add;
  if (isa<arith::MulFOp, arith::MulIOp>(op))
    return Combiner::Mul;
  if (isa<arith::MaximumFOp, arith::MaxSIOp>(op))
    return Combiner::Max;
  if (isa<arith::MinimumFOp, arith::MinSIOp>(op))
    return Combiner::Min;
  if (isa<arith::MaxUIOp>(op))
    return Combiner::MaxUnsigned;
  if (isa<arith::MinUIOp>(op))
    return Combiner::MinUnsigned;
  if (isa<arith::AndIOp>(op))
    return Combiner::And;
  if (isa<arith::OrIOp>(op))
    return Combiner::Or;
  return std::nullopt;
}

Expr getIdentity(OpBuilder &builder, Combiner combiner, Type type) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  bool isFloat = isa<FloatType>(type);
  unsigned width = type.getIntOrFloatBitWidth();
  switch (combiner) {
  case Combiner::Mul:
    return constant(builder, type, 1);
  case Combiner::Max:
  case Combiner::LogAddExp:
    return constant(builder, type,
                    isFloat ? Expr(-kInfinity) : Expr(llvm::minIntN(width)));
  case Combiner::Min:
    return constant(builder, type,
                    isFloat ? Expr(kInfinity) : Expr(llvm::maxIntN(width)));
  case Combiner::MinUnsigned:
  case Combiner::And:
    return constant(builder, type, -1);
  default:
    return constant(builder, type, 0);
  }
}

Expr combine(Combiner combiner, Expr a, Expr b) {
  a = b.like(a);
  switch (combiner) {
  case Combiner::Add:
    return a + b;
  case Combiner::Mul:
    return a * b;
  case Combiner::Max:
    return a.isFloat() ? a.apply<arith::MaximumFOp>(b) : max(a, b);
  case Combiner::Min:
    return a.isFloat() ? a.apply<arith::MinimumFOp>(b) : min(a, b);
  case Combiner::MaxUnsigned:
    return a.apply<arith::MaxUIOp>(b);
  case Combiner::MinUnsigned:
    return a.apply<arith::MinUIOp>(b);
  case Combiner::And:
    return a & b;
  case Combiner::Or:
    return a | b;
  case Combiner::LogAddExp: {
    // The difference of equal infinities would be NaN.
    Expr gap = select(a == b, 0, -abs(a - b));
    return max(a, b) + gap.apply<math::ExpOp>().apply<math::Log1pOp>();
  }
  }
  llvm_unreachable("the switch covers every combiner");
}

Expr foldLanes(Combiner combiner, Expr vector, unsigned lanes) {
  while (vector.getLanes() > lanes)
    vector = combine(combiner, getHalf(vector, 0), getHalf(vector, 1));
  return vector;
}

Expr combineRuns(Combiner combiner, ArrayRef<Expr> vectors) {
  if (vectors.size() == 1)
    return vectors[0];
  Expr first = combineRuns(combiner, vectors.take_front(vectors.size() / 2));
  Expr second = combineRuns(combiner, vectors.drop_front(vectors.size() / 2));
  auto pick = [&](int64_t parity) {
    return pickLanes(
        first, second,
        llvm::map_to_vector(llvm::seq<int64_t>(first.getLanes()),
                            [&](int64_t lane) { return 2 * lane + parity; }));
  };
  return combine(combiner, pick(0), pick(1));
}

Expr combineLanes(Combiner combiner, Expr vector) {
  vector = foldLanes(combiner, vector, 2);
  if (vector.getLanes() < 2)
    return getLane(vector, 0);
  return combine(combiner, getLane(vector, 0), getLane(vector, 1));
}

} // namespace shiplap::loops
