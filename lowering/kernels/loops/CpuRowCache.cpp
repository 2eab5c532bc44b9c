#include "lowering/kernels/loops/CpuRowCache.h"

#include "dialects/lap/Lap.h"

using namespace mlir;

namespace shiplap::loops {

/// Up to this, computing a value again beats a store and a load.
static constexpr unsigned kRepeatableCost = 8;
/// Rows that take more would fall out of the L2 cache.
static constexpr int64_t kMaxLocalBytes = 512 << 10;

/// What it costs to compute a value at each step of the last loop.
static unsigned getRepeatCost(const LoopNest &nest, NodeId root,
                              function_ref<bool(NodeId)> isCached) {
  unsigned last = nest.loops.size() - 1, cost = 0;
  for (NodeId id : nest.getCone(root, isCached)) {
    const Node &node = nest.nodes[id];
    if (!(node.loops & only(last)))
      continue;
    bool gathers =
        node.kind == Node::Kind::Load && node.position.strides[last] != 1;
    cost += isCached(id) ? 1 : gathers ? 2 * kRepeatableCost : nest.getCost(id);
  }
  return cost;
}

SmallVector<CachedValue> planRowCache(const LoopNest &nest,
                                      ArrayRef<Pass> passes) {
  unsigned last = nest.loops.size() - 1;
  SmallVector<CachedValue> cache;
  auto isCached = [&](NodeId id) {
    return llvm::is_contained(
        llvm::map_range(cache, std::mem_fn(&CachedValue::node)), id);
  };
  auto findHome = [&](const Pass &pass,
                      function_ref<bool(NodeId)> suits) -> const Store * {
    for (const Store *store : pass.stores)
      if (!store->sumsRows && store->position.strides[last] == 1 &&
          suits(store->value) &&
          llvm::none_of(cache, [&](const CachedValue &value) {
            return value.home == store;
          }))
        return store;
    return nullptr;
  };
  std::optional<int64_t> length;
  if (nest.getReduced() == only(last))
    length = nest.loops[last].size.getConstant();
  int64_t room = kMaxLocalBytes;

  DenseMap<NodeId, unsigned> computedIn;
  auto tryToCache = [&](NodeId id) {
    auto earlier = computedIn.find(id);
    if (isCached(id) || earlier == computedIn.end())
      return isCached(id);
    unsigned cost = getRepeatCost(nest, id, isCached);
    Type type = nest.nodes[id].type;
    const Store *home = findHome(passes[earlier->second],
                                 [&](NodeId stored) { return stored == id; });
    if (cost <= (home ? 1 : kRepeatableCost))
      return false;
    if (!home && length && *length <= room / lap::getElementBytes(type))
      room -= *length * lap::getElementBytes(type);
    else if (!home && !(home = findHome(passes.back(), [&](NodeId stored) {
                          return nest.nodes[stored].type == type;
                        })))
      return false;
    cache.push_back({id, earlier->second, home});
    return true;
  };
  for (auto [index, pass] : llvm::enumerate(passes))
    for (NodeId id : nest.getCone(pass.inputs, tryToCache))
      if (nest.nodes[id].loops & only(last))
        computedIn.try_emplace(id, index);
  return cache;
}

} // namespace shiplap::loops
