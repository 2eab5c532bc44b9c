#include "lowering/kernels/Kernel.h"

#include "dialects/lap/Lap.h"
#include "passes/analysis/CostModel.h"

double shiplap::KernelTensor::getBytes(llvm::ArrayRef<int64_t> symbols) const {
  auto bytes = static_cast<double>(lap::getElementBytes(element));
  for (auto [size, stride] : llvm::zip_equal(sizes, strides))
    if (int64_t count = size.evaluate(symbols); stride != 0 || count <= 0)
      bytes *= static_cast<double>(std::max<int64_t>(count, 0));
  return bytes;
}

double
shiplap::KernelRequest::getBytes(llvm::ArrayRef<unsigned> indices) const {
  double bytes = 0;
  for (unsigned index : indices)
    bytes += tensors[index].getBytes(lap::getTypicalSymbols(op));
  return bytes;
}

double shiplap::KernelRequest::getBytes() const {
  return getBytes(llvm::to_vector(llvm::seq<unsigned>(tensors.size())));
}

double shiplap::KernelRequest::getFlops() const {
  return CostModel({}, lap::getTypicalSymbols(op)).getFlops(op);
}
