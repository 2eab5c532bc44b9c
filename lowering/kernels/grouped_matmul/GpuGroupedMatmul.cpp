// Plans the launch of a grouped matmul, which is made of attention's tiles.
#include "lowering/kernels/grouped_matmul/GpuGroupedMatmul.h"

#include "dialects/lap/Lap.h"
#include "lowering/kernels/tiles/Interface.h"
#include "lowering/kernels/tiles/Specializer.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::gpu;
using Kind = LaunchArgument::Kind;

static bool isRowMajor(const KernelTensor &matrix) {
  return matrix.strides.back() == 1;
}

/// The strides in bytes between matrices, and between rows or columns.
static std::array<Size, 2> getStrides(const KernelTensor &matrix) {
  size_t rank = matrix.strides.size();
  int64_t bytes = lap::getElementBytes(matrix.element);
  return {rank == 3 ? matrix.strides[0] * bytes : Size(0),
          matrix.strides[rank - (isRowMajor(matrix) ? 2 : 1)] * bytes};
}

/// `isCut`: groups start anywhere within its rows or columns.
static int64_t getAlignment(const KernelTensor &matrix, bool isCut) {
  int64_t alignment =
      isCut ? lap::getElementBytes(matrix.element) : matrix.alignment;
  for (const Size &stride : getStrides(matrix))
    while (!stride.isMultipleOf(alignment))
      alignment /= 2;
  return alignment;
}

static KernelLaunch planLaunch(const KernelRequest &request, bool groupsDepth) {
  const Sizes &lhs = request.tensors[0].sizes;
  Size groups = request.tensors[2].sizes[0];
  Size columns = request.tensors[3].sizes.back();
  Size down = lhs[0].ceilDiv(kProductSide);
  KernelLaunch launch;
  // Each group of rows may end within a square.
  launch.grid[0] = (groupsDepth ? down * groups : down + groups) *
                   columns.ceilDiv(kProductSide);
  launch.threads = kProductThreads;
  launch.localBytes = 4 * kOperandBytes;
  launch.bytes = request.getBytes();
  launch.flops = request.getFlops();
  for (const Size &size : {groups, lhs[0], columns, lhs[1]})
    launch.arguments.push_back({Kind::Integer, 0, size});
  for (unsigned index : {0, 1, 3}) {
    auto [batch, line] = getStrides(request.tensors[index]);
    launch.arguments.push_back({Kind::Tensor, index});
    for (const Size &stride : {batch, Size(0), line})
      launch.arguments.push_back({Kind::Integer, 0, stride});
  }
  launch.arguments.push_back({Kind::Tensor, 2});
  launch.arguments.push_back({Kind::Fault});
  assert(launch.arguments.size() * sizeof(int64_t) == sizeof(GroupedArguments));
  return launch;
}

FailureOr<Kernel> shiplap::emitGpuGroupedMatmul(const KernelRequest &request) {
  auto op = cast<lap::GroupedMatmulOp>(request.op);
  const KernelTensor &lhs = request.tensors[0], &rhs = request.tensors[1];
  if (!request.target.isGpu() || lhs.element.isF64())
    return op.emitOpError("has a kernel only for f32, f16 and bf16 on a GPU");
  Precision precision = lhs.element.isF16()    ? Precision::F16
                        : lhs.element.isBF16() ? Precision::BF16
                        : op.getAllowTf32()    ? Precision::TF32
                                               : Precision::F32;
  bool groupsDepth = op.groupsDepth();
  auto describe = [&](Skeleton &skeleton) {
    skeleton.setInteger("shiplap_precision", static_cast<int>(precision));
    skeleton.setInteger("shiplap_groups_depth", groupsDepth);
    skeleton.setInteger("shiplap_lhs_runs_deep", isRowMajor(lhs));
    skeleton.setInteger("shiplap_rhs_runs_deep", !isRowMajor(rhs));
    skeleton.setInteger(
        "shiplap_input_alignment",
        std::min(getAlignment(lhs, groupsDepth == isRowMajor(lhs)),
                 getAlignment(rhs, groupsDepth && !isRowMajor(rhs))));
    skeleton.setInteger("shiplap_result_alignment",
                        getAlignment(request.tensors[3], false));
    skeleton.setInteger("shiplap_threads", kProductThreads);
    skeleton.setInteger("shiplap_strips", kProductStrips);
    skeleton.setInteger("shiplap_step", kProductColumns);
    skeleton.setInteger("shiplap_slices", 1);
  };

  Kernel kernel;
  kernel.variant = "grouped, mma";
  kernel.candidates = {lap::KernelAttr::get(op.getContext(), "mma.sync")};
  Specializer specializer(request,
                          std::make_unique<llvm::Module>("", request.context));
  kernel.launches.push_back(planLaunch(request, groupsDepth));
  if (failed(specializer.add(kernel.launches.back(), "grouped_matmul", "groups",
                             describe)))
    return failure();
  kernel.code = specializer.takeCode();
  return kernel;
}
