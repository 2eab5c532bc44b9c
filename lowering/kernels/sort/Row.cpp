#include "lowering/kernels/sort/Row.h"

#include "lowering/kernels/loops/GpuThreads.h"

using namespace mlir;
using namespace shiplap::emit;

namespace shiplap::sorting {

Row::Row(loops::Entry &entry, Expr number)
    : entry(entry), op(cast<lap::SortOp>(entry.draft.request.op)) {
  ArrayRef<KernelTensor> tensors = entry.draft.request.tensors;
  for (auto [index, tensor] : llvm::enumerate(tensors)) {
    vectors[index] = entry.getMemory({unsigned(index)}, tensor.element);
    vectors[index].sizes = {tensor.sizes[op.getDim()]};
    vectors[index].strides = {tensor.strides[op.getDim()]};
  }
  SmallVector<size_t> dims;
  for (auto [dim, size] : llvm::enumerate(tensors[0].sizes))
    if (dim != op.getDim() && size != 1)
      dims.push_back(dim);
  for (size_t dim : llvm::reverse(dims)) {
    Expr position = dim == dims.front()
                        ? number
                        : loops::gpu::takeDigit(
                              number, entry.getSize(tensors[0].sizes[dim]));
    for (auto [memory, tensor] : llvm::zip(vectors, tensors))
      memory.pointer = entry.getEmitter(1).getAddress(
          memory, position * entry.getSize(tensor.strides[dim]));
  }
}

Item Row::read(Expr first, unsigned lanes, LaneValue mask) const {
  ScalarEmitter emitter = entry.getEmitter(lanes);
  LaneValue at(first, lanes > 1);
  LaneValue element =
      emitter.load(vectors[0], emitter.getOffset(vectors[0], at), mask);
  return makeItem(op, {entry.builder, emitter.spread(element)},
                  {entry.builder, emitter.spread(at)});
}

/// A key does not tell the two zeros apart, so the value comes from the source.
void Row::write(Expr at, const Item &item) const {
  const auto &[source, values, indices] = vectors;
  ScalarEmitter emitter = entry.getEmitter(1);
  LaneValue from(getPosition(item)), to(at);
  emitter.store(values, emitter.getOffset(values, to),
                emitter.load(source, emitter.getOffset(source, from)));
  emitter.store(indices, emitter.getOffset(indices, to), from);
}

void Row::prefetchResults(Expr at) const {
  ScalarEmitter emitter = entry.getEmitter(1);
  for (const TensorMemory &result : ArrayRef(vectors).drop_front())
    emitter.prefetch(result, emitter.getOffset(result, LaneValue(at)).value);
}

} // namespace shiplap::sorting
