#include "lowering/kernels/loops/GpuThreads.h"

#include "lowering/kernels/loops/GpuSchedule.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

static Expr call(OpBuilder &builder, StringRef intrinsic, Type result,
                 ValueRange arguments = {}) {
  Location loc = builder.getUnknownLoc();
  StringAttr name = builder.getStringAttr("llvm.nvvm." + intrinsic);
  if (result)
    return {builder,
            LLVM::CallIntrinsicOp::create(builder, loc, result, name, arguments)
                .getResult(0)};
  LLVM::CallIntrinsicOp::create(builder, loc, name, arguments);
  return {};
}

static Value int32(OpBuilder &builder, int64_t number) {
  return constant(builder, builder.getI32Type(), number);
}

Type gpu::getCounterType(OpBuilder &builder, const Size &count) {
  return builder.getIntegerType(
      count.getConstant().value_or(INT64_MAX) < (1 << 30) ? 32 : 64);
}

Expr gpu::getThread(OpBuilder &builder) {
  return call(builder, "read.ptx.sreg.tid.x", builder.getI32Type());
}

Expr gpu::getBlock(OpBuilder &builder) {
  return call(builder, "read.ptx.sreg.ctaid.x", builder.getI32Type());
}

void gpu::syncBlock(OpBuilder &builder) {
  call(builder, "barrier.cta.sync.aligned.all", {}, int32(builder, 0));
}

Expr gpu::shuffle(Expr value, int64_t distance) {
  OpBuilder &builder = value.getBuilder();
  Type i32 = builder.getI32Type(), i64 = builder.getI64Type();
  auto move = [&](Expr word) {
    return call(builder, "shfl.sync.bfly.i32", i32,
                {int32(builder, -1), word.to(i32), int32(builder, distance),
                 int32(builder, kWarpThreads - 1)});
  };
  Expr bits = value.isFloat() ? value.toBits() : value, moved = move(bits);
  if (value.getWidth() == 64)
    moved = move(bits >> 32).to(i64) << 32 | moved.convert<arith::ExtUIOp>(i64);
  else if (value.getWidth() < 32)
    moved = moved.convert<arith::TruncIOp>(bits.getType());
  return value.isFloat() ? moved.as(value.getType()) : moved;
}

Expr gpu::ballot(Expr condition) {
  OpBuilder &builder = condition.getBuilder();
  return call(builder, "vote.ballot.sync", builder.getI32Type(),
              {int32(builder, -1), condition});
}

void gpu::startCopy(OpBuilder &builder, Value to, Value from) {
  static_assert(kVectorBytes == 16);
  call(builder, "cp.async.cg.shared.global.16", {}, {to, from});
}

void gpu::waitForCopies(OpBuilder &builder) {
  call(builder, "cp.async.wait.all", {});
}

SmallVector<unsigned> gpu::listLoops(const LoopNest &nest, LoopSet set) {
  SmallVector<unsigned> order;
  for (unsigned loop = nest.loops.size(); loop--;)
    if (set & only(loop))
      order.push_back(loop);
  return order;
}

Size gpu::countSteps(const LoopNest &nest, LoopSet set) {
  Size count = 1;
  for (unsigned loop : listLoops(nest, set))
    count *= nest.loops[loop].size;
  return count;
}

Expr gpu::takeDigit(Expr &index, Expr count) {
  Expr whole = index;
  count = count.to(index.getType());
  index = index.apply<arith::DivUIOp>(count);
  return whole - index * count;
}

void gpu::enterAll(Scope &scope, const LoopNest &nest, LoopSet set,
                   Expr index) {
  SmallVector<unsigned> order = listLoops(nest, set);
  for (unsigned loop : order)
    scope.enter(loop, loop == order.back()
                          ? index
                          : takeDigit(index, scope.getExtent(loop)));
}

} // namespace shiplap::loops
