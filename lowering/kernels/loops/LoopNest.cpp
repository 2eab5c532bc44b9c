#include "lowering/kernels/loops/LoopNest.h"

#include "dialects/lap/Lap.h"
#include "lowering/codegen/ScalarEmitter.h"
#include "passes/graph/FusionGroups.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace shiplap::loops {

LoopSet Linear::getLoops() const {
  LoopSet set = 0;
  for (auto [loop, stride] : llvm::enumerate(strides))
    if (!stride.getTerms().empty())
      set |= only(loop);
  return set;
}

Linear operator+(Linear sum, const Linear &other) {
  sum.offset += other.offset;
  for (auto [stride, more] : llvm::zip_equal(sum.strides, other.strides))
    stride += more;
  return sum;
}

Linear operator*(Linear product, const Size &factor) {
  product.offset *= factor;
  for (Size &stride : product.strides)
    stride *= factor;
  return product;
}

bool Node::isExtract() const {
  return source && source.getDefiningOp<tensor::ExtractOp>();
}

SmallVector<NodeId> Store::getInputs() const {
  SmallVector<NodeId> inputs = {value};
  for (const Subscript &subscript : subscripts)
    inputs.push_back(subscript.index);
  return inputs;
}

int64_t LoopNest::getTypical(const Size &size) const {
  return std::max<int64_t>(size.evaluate(typicalSymbols), 1);
}

int64_t LoopNest::countSteps(LoopSet set) const {
  // The cap leaves room for the arithmetic of those who ask.
  constexpr uint64_t kMost = uint64_t(1) << 44;
  uint64_t steps = 1;
  for (auto [index, loop] : llvm::enumerate(loops))
    if (set & only(index))
      steps = llvm::SaturatingMultiply<uint64_t>(steps, getTypical(loop.size));
  return static_cast<int64_t>(std::min(steps, kMost));
}

LoopSet LoopNest::getReduced() const {
  LoopSet set = 0;
  for (auto [index, loop] : llvm::enumerate(loops))
    if (loop.reduced)
      set |= only(index);
  return set;
}

bool LoopNest::isScatter() const {
  return !stores.empty() && !stores.front().subscripts.empty();
}

Size LoopNest::getRowLength() const {
  Size length = 1;
  for (const Loop &loop : loops)
    if (loop.reduced)
      length *= loop.size;
  return length;
}

SmallVector<const Linear *> LoopNest::getAccesses() const {
  SmallVector<const Linear *> accesses;
  for (const Store &store : stores)
    accesses.push_back(&store.position);
  for (const Node &node : nodes)
    if (node.kind == Node::Kind::Load)
      accesses.push_back(&node.position);
  return accesses;
}

SmallVector<Pass> LoopNest::getPasses() const {
  SmallVector<Pass> passes;
  auto getPass = [&](unsigned index) -> Pass & {
    passes.resize(std::max<size_t>(passes.size(), index + 1));
    return passes[index];
  };
  for (auto [id, node] : llvm::enumerate(nodes))
    if (node.kind == Node::Kind::Reduce) {
      getPass(node.passes - 1).reductions.push_back(id);
      getPass(node.passes - 1).inputs.push_back(node.operands[0]);
    }
  for (const Store &store : stores)
    if (store.everyStep) {
      Pass &pass = getPass(nodes[store.value].passes);
      pass.stores.push_back(&store);
      pass.inputs.append(store.getInputs());
    }
  return passes;
}

Pass LoopNest::getEpilogue() const {
  Pass epilogue;
  for (const Store &store : stores)
    if (!store.everyStep) {
      epilogue.stores.push_back(&store);
      epilogue.inputs.append(store.getInputs());
    }
  return epilogue;
}

SmallVector<NodeId> LoopNest::getCone(ArrayRef<NodeId> roots,
                                      function_ref<bool(NodeId)> isLeaf) const {
  std::vector<char> needed(nodes.size());
  for (NodeId root : roots)
    needed[root] = true;
  SmallVector<NodeId> cone;
  for (NodeId id = nodes.size(); id--;) {
    if (!needed[id])
      continue;
    cone.push_back(id);
    if (nodes[id].kind != Node::Kind::Reduce && !(isLeaf && isLeaf(id)))
      for (NodeId operand : nodes[id].operands)
        needed[operand] = true;
  }
  std::reverse(cone.begin(), cone.end());
  return cone;
}

SmallVector<NodeId> LoopNest::getRowResults(const Pass &pass) const {
  auto isResult = [&](NodeId id) {
    return nodes[id].passes && !(nodes[id].loops & getReduced());
  };
  return llvm::filter_to_vector(getCone(pass.inputs, isResult), isResult);
}

unsigned LoopNest::getCost(NodeId id) const {
  const Node &node = nodes[id];
  return node.kind == Node::Kind::Scalar
             ? getScalarCost(*node.source.getDefiningOp())
             : 1;
}

void LoopNest::forEachLinear(function_ref<void(Linear &)> visit) {
  for (Store &store : stores)
    visit(store.position);
  for (Node &node : nodes)
    if (node.kind == Node::Kind::Load || node.kind == Node::Kind::Index)
      visit(node.position);
}

void LoopNest::analyse() {
  std::vector<char> live(nodes.size());
  for (const Store &store : stores)
    for (NodeId input : store.getInputs())
      live[input] = true;
  for (NodeId id = nodes.size(); id--;)
    if (live[id])
      for (NodeId operand : nodes[id].operands)
        live[operand] = true;

  std::vector<NodeId> renamed(nodes.size());
  std::vector<Node> kept;
  for (auto [id, node] : llvm::enumerate(nodes)) {
    if (!live[id])
      continue;
    node.loops = node.position.getLoops();
    node.passes = 0;
    for (NodeId &operand : node.operands) {
      operand = renamed[operand];
      node.loops |= kept[operand].loops;
      node.passes = std::max(node.passes, kept[operand].passes);
    }
    if (node.kind == Node::Kind::Reduce) {
      node.loops = getKept();
      ++node.passes;
    }
    renamed[id] = kept.size();
    kept.push_back(std::move(node));
  }
  nodes = std::move(kept);
  for (Store &store : stores) {
    store.value = renamed[store.value];
    for (Subscript &subscript : store.subscripts)
      subscript.index = renamed[subscript.index];
  }
}

void LoopNest::reorder(ArrayRef<unsigned> order) {
  forEachLinear([&](Linear &linear) {
    linear.strides = llvm::map_to_vector<4>(
        order, [&](unsigned loop) { return linear.strides[loop]; });
  });
  loops =
      llvm::map_to_vector(order, [&](unsigned loop) { return loops[loop]; });
  if (chunks)
    for (unsigned *loop : {&chunks->outer, &chunks->inner})
      *loop = llvm::find(order, *loop) - order.begin();
  analyse();
}

/// Whether loop `a` takes larger strides than `b` in the first access that
/// moves with both, if there is one.
static std::optional<bool> stridesFurther(const LoopNest &nest, unsigned a,
                                          unsigned b) {
  for (const Linear *access : nest.getAccesses()) {
    int64_t first = access->strides[a].evaluate(nest.typicalSymbols);
    int64_t second = access->strides[b].evaluate(nest.typicalSymbols);
    if (first && second && first != second)
      return first > second;
  }
  return std::nullopt;
}

/// Appends the loops of one kind that take several steps, slowest first.
static void appendInMemoryOrder(const LoopNest &nest, bool reduced,
                                SmallVectorImpl<unsigned> &order) {
  size_t first = order.size();
  for (auto [index, loop] : llvm::enumerate(nest.loops)) {
    if (loop.reduced != reduced || loop.size == 1)
      continue;
    // Of a scatter's writes to one element, the last must stay the last.
    bool mayMove = !reduced || !nest.isScatter();
    size_t place = order.size();
    for (size_t other = order.size(); mayMove && other-- > first;) {
      std::optional<bool> further = stridesFurther(nest, index, order[other]);
      if (further == false)
        break;
      if (further)
        place = other;
    }
    order.insert(order.begin() + place, index);
  }
}

void LoopNest::simplify() {
  analyse();
  bool reduces = llvm::any_of(
      nodes, [](const Node &node) { return node.kind == Node::Kind::Reduce; });
  SmallVector<unsigned> order;
  appendInMemoryOrder(*this, false, order);
  size_t kept = order.size();
  appendInMemoryOrder(*this, true, order);
  if (order.size() == kept && !reduces)
    for (Store &store : stores)
      store.everyStep = false;
  if (order.empty() || (reduces && order.size() == kept)) {
    order.push_back(loops.size());
    loops.push_back({1, reduces});
    forEachLinear([](Linear &linear) { linear.strides.push_back(0); });
  }

  for (size_t place = order.size(); --place;) {
    unsigned outer = order[place - 1], inner = order[place];
    bool merges = loops[outer].reduced == loops[inner].reduced;
    forEachLinear([&](Linear &linear) {
      merges = merges && linear.strides[outer] ==
                             linear.strides[inner] * loops[inner].size;
    });
    if (!merges)
      continue;
    loops[inner].size *= loops[outer].size;
    order.erase(order.begin() + place - 1);
  }
  reorder(order);
}

bool LoopNest::canSplit() const {
  SmallVector<Pass> passes = getPasses();
  return !chunks && !columnTotals && passes.size() == 1 &&
         !passes[0].reductions.empty();
}

LoopNest LoopNest::split(unsigned loop, int64_t chunk, Kernel &kernel) {
  Size count = loops[loop].size.ceilDiv(chunk);
  // The partial results lie in the order of the kept loops, chunk by chunk.
  Linear partial{0, Sizes(loops.size(), 0)};
  Size kept = 1;
  for (unsigned index = loops.size(); index--;)
    if (!loops[index].reduced) {
      partial.strides[index] = kept;
      kept *= loops[index].size;
    }

  LoopNest rest = *this;
  for (Loop &other : rest.loops)
    if (other.reduced)
      other.size = 1;
  rest.loops[loop].size = count;
  rest.nodes.clear();
  llvm::erase_if(rest.stores, std::mem_fn(&Store::everyStep));
  llvm::erase_if(stores, std::not_fn(std::mem_fn(&Store::everyStep)));

  chunks = {0, loop + 1, loops[loop].size};
  loops[loop].size = chunk;
  loops.insert(loops.begin(), {count, false});
  std::vector<NodeId> renamed;
  SmallVector<Store> partialStores;
  for (auto [id, node] : llvm::enumerate(nodes)) {
    Node copy = node;
    for (NodeId &operand : copy.operands)
      operand = renamed[operand];
    if (node.kind == Node::Kind::Reduce) {
      node.type = getRegisterType(node.type);
      node.initial = nullptr;
      Buffer buffer{static_cast<unsigned>(kernel.scratch.size()), true};
      kernel.scratch.push_back(
          {count * kept * lap::getElementBytes(node.type)});
      Store &store = partialStores.emplace_back(
          Store{buffer, partial, static_cast<NodeId>(id)});
      store.position.strides.insert(store.position.strides.begin(), kept);

      copy.operands = {static_cast<NodeId>(rest.nodes.size())};
      rest.nodes.push_back({Node::Kind::Load, node.type, {}, buffer, partial});
      rest.nodes.back().position.strides[loop] = kept;
    }
    renamed.push_back(rest.nodes.size());
    rest.nodes.push_back(std::move(copy));
  }
  forEachLinear([&](Linear &linear) {
    linear.strides.insert(linear.strides.begin(), linear.strides[loop] * chunk);
  });
  stores.append(partialStores);
  analyse();

  for (Store &store : rest.stores)
    store.value = renamed[store.value];
  rest.simplify();
  return rest;
}

LoopNest LoopNest::finishColumnSums(const Size &parts, Kernel &kernel) const {
  for (const Store &store : stores)
    if (store.sumsRows)
      kernel.scratch.push_back({parts * getRowLength() *
                                lap::getElementBytes(nodes[store.value].type)});
  LoopNest rest = *columnTotals;
  for (Loop &loop : rest.loops)
    if (loop.reduced)
      loop.size = 1;
  rest.loops.front().size = parts;
  rest.simplify();
  return rest;
}

} // namespace shiplap::loops
