#include "lowering/plan/PackedMemory.h"

#include "dialects/lap/MemoryLimit.h"
#include "dialects/lap/Origin.h"
#include "lowering/plan/Passes.h"
#include "runtime/core/Packing.h"
#include "runtime/format/Targets.h"

#include "llvm/ADT/MapVector.h"

#include <numeric>

namespace shiplap {
#define GEN_PASS_DEF_VERIFYMEMORY
#include "lowering/plan/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using runtime::Temporary;

static int64_t countBytes(Operation *op, const Size &count, Type element) {
  double bytes =
      static_cast<double>(count.evaluate(lap::getTypicalSymbols(op))) *
      static_cast<double>(lap::getElementBytes(element));
  return std::min(plan::toCount(bytes), runtime::kMaxBufferBytes);
}

static int64_t countBytes(plan::BufferOp buffer) {
  return countBytes(buffer, buffer.getCount().getValue(),
                    buffer.getType().getElement());
}

static plan::BufferOp getBufferOf(Value view) {
  auto op = view.getDefiningOp<plan::ViewOp>();
  return op ? op.getBuffer().getDefiningOp<plan::BufferOp>() : nullptr;
}

static int64_t countResultBytes(plan::CallOp call) {
  int64_t bytes = 0;
  for (Value output : call.getOutputs())
    if (auto view = output.getDefiningOp<plan::ViewOp>())
      bytes += countBytes(view, product(view.getSizes().getValues()),
                          view.getElement());
  return bytes;
}

static uint32_t findFullest(ArrayRef<Temporary> temporaries, size_t commands) {
  std::vector<int64_t> alive(commands + 2);
  for (const Temporary &temporary : temporaries) {
    alive[temporary.first] += temporary.bytes;
    alive[temporary.last + 1] -= temporary.bytes;
  }
  std::partial_sum(alive.begin(), alive.end(), alive.begin());
  return llvm::max_element(alive) - alive.begin();
}

PackedMemory::PackedMemory(func::FuncOp plan) {
  const GpuTarget *gpu = findGpuTarget(lap::getTargetName(plan));
  llvm::MapVector<Operation *, Temporary> lives;
  std::vector<Temporary> scratches;
  DenseSet<Operation *> used, sent;
  uint32_t commands = 0;
  for (Operation &op : plan.front()) {
    if (auto input = dyn_cast<plan::InputOp>(op))
      inputs.push_back(countBytes(getBufferOf(input.getView())));
    if (auto buffer = dyn_cast<plan::BufferOp>(op)) {
      if (buffer.getKind() == plan::BufferKind::Output)
        outputs += countBytes(buffer);
      else if (buffer.getKind() == plan::BufferKind::Temporary)
        lives[buffer] = {countBytes(buffer), 0, 0};
    }
    if (!plan::isCommand(&op))
      continue;
    // A collective uses its buffers until it is waited for.
    Operation *user =
        isa<plan::WaitOp>(op) ? op.getOperand(0).getDefiningOp() : &op;
    auto start = dyn_cast<plan::StartOp>(user);
    for (Value view : user->getOperands()) {
      auto *life = lives.find(getBufferOf(view));
      if (life == lives.end())
        continue;
      if (used.insert(life->first).second)
        life->second.first = commands;
      life->second.last = commands;
      if (start && start.getParametersAttr())
        sent.insert(life->first);
    }
    if (auto call = dyn_cast<plan::CallOp>(op))
      calls = std::max(calls, countResultBytes(call));
    if (gpu && isa<plan::MatmulOp>(op))
      scratches.push_back({runtime::getMatmulScratchBytes(gpu->capability),
                           commands, commands});
    ++commands;
  }

  std::vector<Temporary> all;
  llvm::append_range(all, llvm::make_second_range(lives));
  llvm::append_range(all, scratches);
  workspace = runtime::pack(all, {}, runtime::getTemporaryAlignment(gpu));
  uint32_t fullest = findFullest(all, commands);
  for (auto &[buffer, life] : lives)
    if (life.first <= fullest && fullest <= life.last)
      (sent.contains(buffer)
           ? gradients
           : activations[lap::getOriginModule(buffer->getLoc())]) += life.bytes;
}

int64_t PackedMemory::getTotal() const {
  return llvm::sum_of(inputs) + outputs + workspace + calls;
}

llvm::json::Object PackedMemory::describe() const {
  llvm::json::Object modules;
  for (const auto &[name, bytes] : activations)
    modules[llvm::json::fixUTF8(name)] = bytes;
  return llvm::json::Object{
      {"inputs", inputs},       {"outputs", outputs},
      {"workspace", workspace}, {"calls", calls},
      {"gradients", gradients}, {"activations", std::move(modules)}};
}

namespace {
struct VerifyMemory : shiplap::impl::VerifyMemoryBase<VerifyMemory> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    std::optional<int64_t> limit = lap::getMemoryLimit(getOperation());
    if (!limit)
      return;
    if (int64_t bytes = PackedMemory(getOperation()).getTotal();
        bytes > *limit) {
      emitError(getOperation().getLoc(), "a run takes ")
          << bytes << " bytes, but lap.memory_limit is " << *limit;
      signalPassFailure();
    }
  }
};
} // namespace
