// A CPU's reductions whose lanes lie across the rows.
#include "lowering/kernels/loops/CpuEmitter.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::loops {

/// A tile's rows lie too far apart for the processor to fetch them by itself.
static constexpr int64_t kRowsAhead = 4;

/// Computes once for each column what a pass would compute again in each row.
void CpuEmitter::keepColumnResults(Scope &scope, const Pass &pass) {
  for (NodeId id : nest.getRowResults(pass)) {
    if (nest.nodes[id].kind == Node::Kind::Reduce)
      continue;
    TensorMemory kept = entry.allocateLocal(
        getRegisterType(nest.nodes[id].type), schedule.tiles[laneLoop]);
    auto body = [&](Scope &step, const Exprs &) {
      step.getEmitter().store(kept, getOffsetInTile(step), step.get(id));
      return Exprs();
    };
    walkLanes(scope, {id, schedule.lanes, body}, {});
    scope.redirect(id, [this, kept](const Scope &step) {
      return step.getEmitter().load(kept, getOffsetInTile(step));
    });
  }
}

/// Sums run in the thread's memory, so that each row is read from end to end.
/// Those of a few columns run in registers, or each row would wait for the last
/// one's stores.
void CpuEmitter::walkColumns(Scope &scope, const Pass &pass) {
  int64_t width = nest.loops[laneLoop].size.getConstant().value_or(INT64_MAX);
  bool inRegisters = !pass.reductions.empty() && width > 1 &&
                     width <= int64_t(kAccumulators) * schedule.lanes &&
                     !gathers(pass.inputs);
  unsigned lanes = inRegisters ? llvm::PowerOf2Ceil(width) : chooseLanes(pass);
  ScalarEmitter emitter = entry.getEmitter(lanes);
  SmallVector<TensorMemory> sums;
  Exprs totals;
  for (NodeId id : pass.reductions) {
    Type type = getRegisterType(nest.nodes[id].type);
    Expr identity = getIdentity(builder, nest.nodes[id].combiner, type);
    sums.push_back(entry.allocateLocal(type, schedule.tiles[laneLoop]));
    if (inRegisters)
      totals.push_back(identity.repeat(lanes));
    else
      emitFor(int64(builder, 0), ends[laneLoop] - begins[laneLoop], lanes,
              [&](Expr first) {
                emitter.store(sums.back(), LaneValue::consecutive(first),
                              {identity});
              });
  }
  auto body = [&](Scope &step, Exprs carried) {
    LaneValue offset = getOffsetInTile(step);
    for (auto [index, id] : llvm::enumerate(pass.reductions)) {
      const Node &node = nest.nodes[id];
      auto add = [&](Value sum) {
        return combine(node.combiner, {builder, sum},
                       step.getLanes(node.operands[0]));
      };
      if (inRegisters)
        carried[index] = add(carried[index]);
      else
        emitter.store(sums[index], offset,
                      {add(emitter.load(sums[index], offset).value)});
    }
    emitStores(step, pass);
    if (&pass == &passes.front() && !nest.isScatter())
      prefetch(step, nest.loops.size() - 1, kRowsAhead);
    return carried;
  };
  totals = walkReduced(scope, laneLoop + 1, {pass.inputs, lanes, body}, totals);
  for (auto [total, sum] : llvm::zip_first(totals, sums))
    emitter.store(sum, LaneValue::consecutive(int64(builder, 0)), {total});
  for (auto [id, sum] : llvm::zip_equal(pass.reductions, sums))
    scope.redirect(id, [this, id, sum](const Scope &step) {
      return step.finishReduction(
          id,
          {builder, step.getEmitter().load(sum, getOffsetInTile(step)).value});
    });
}

} // namespace shiplap::loops
