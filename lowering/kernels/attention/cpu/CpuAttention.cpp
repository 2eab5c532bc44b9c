// Specialises the CPU skeleton for one op, and plans its launches.
#include "lowering/kernels/attention/cpu/CpuAttention.h"

#include "lowering/codegen/SharedObject.h"
#include "lowering/kernels/Dropout.h"
#include "lowering/kernels/Skeleton.h"
#include "lowering/kernels/attention/cpu/Interface.h"
#include "lowering/kernels/attention/cpu/Regions.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::cpu;
using Kind = LaunchArgument::Kind;

static constexpr char kSkeleton8[] =
#include "Skeleton8.inc"
    ;
static constexpr char kSkeleton16[] =
#include "Skeleton16.inc"
    ;
static constexpr char kLibrary8[] =
#include "Library8.inc"
    ;
static constexpr char kLibrary16[] =
#include "Library16.inc"
    ;

template <size_t N>
static StringRef getBytes(const char (&literal)[N]) {
  return {literal, N - 1};
}

/// Backward is cut finer until there are this many tasks. It is not the number
/// of threads, so that results do not depend on that.
static constexpr int64_t kEnoughTasks = 32;
/// The spare copies of a capture's gradient may hold this many elements, or as
/// many as the query if that is more.
static constexpr int64_t kSpareElements = int64_t{1} << 22;

namespace {

class Planner {
public:
  Planner(const KernelRequest &request, Skeleton &skeleton, Kernel &kernel)
      : request(request), op(cast<lap::AttentionOpInterface>(request.op)),
        skeleton(skeleton), kernel(kernel), q(lap::getSizes(op.getQuery())),
        k(lap::getSizes(op.getKey())), width(*q[3].getConstant()),
        valueWidth(*lap::getSizes(op.getValue())[3].getConstant()) {}

  void specialize();
  void planForward(lap::AttentionOp forward,
                   ArrayRef<LaunchArgument> environment);
  void planBackward(lap::AttentionBackwardOp backward,
                    const Accumulation &accumulation,
                    ArrayRef<LaunchArgument> environment);

private:
  Size countCopies(int64_t separating, const Size &elements) const;

  void add(const Size &value) {
    arguments.push_back({Kind::Integer, 0, value});
  }
  void addPointer(unsigned tensor) {
    arguments.push_back({Kind::Tensor, tensor});
  }
  void addScratch(const Size &bytes, bool zeroed);
  void addStrided(unsigned tensor, unsigned strides);
  void addMatrices(unsigned tensor) { addStrided(tensor, 3); }
  template <typename Op>
  void addCommon(Op concrete, unsigned output);
  void launch(StringRef entry, const Size &tasks, const Layout &layout);

  const KernelRequest &request;
  lap::AttentionOpInterface op;
  Skeleton &skeleton;
  Kernel &kernel;
  Sizes q, k;
  int64_t width, valueWidth;
  Size span, chunks;
  /// Of the next launch.
  std::vector<LaunchArgument> arguments;
};

} // namespace

static bool reads(Region &region, unsigned argument) {
  return !region.empty() && !region.getArgument(argument).use_empty();
}

static bool isIdentity(Region &region) {
  return region.empty() ||
         region.front().getTerminator()->getOperand(0) == region.getArgument(0);
}

void Planner::specialize() {
  Type type = op.getQuery().getType().getElementType();
  Element element = type.isF32()   ? Element::F32
                    : type.isF16() ? Element::F16
                                   : Element::BF16;
  skeleton.setInteger("shiplap_element", static_cast<int64_t>(element));
  skeleton.setInteger("shiplap_width", width);
  skeleton.setInteger("shiplap_value_width", valueWidth);
  skeleton.setFloat("shiplap_scale", op.getScaleAttr().getValueAsDouble());

  // No length is larger than this limit.
  auto getBlockSize = [&](unsigned dimension) -> int64_t {
    if (!op.getBlockMap())
      return 0;
    return std::min<int64_t>(op.getBlockSize().value()[dimension], INT32_MAX);
  };
  skeleton.setInteger("shiplap_block_queries", getBlockSize(0));
  skeleton.setInteger("shiplap_block_keys", getBlockSize(1));
  skeleton.setInteger("shiplap_has_score", !op.getScore().empty());
  skeleton.setInteger("shiplap_has_mask", !op.getMask().empty());
  skeleton.setInteger("shiplap_mask_reads_head", reads(op.getMask(), 1));
  skeleton.setInteger("shiplap_mask_reads_query", reads(op.getMask(), 2));

  FloatAttr fixedRate = op.getDropoutAttr();
  double rate = fixedRate ? fixedRate.getValueAsDouble() : 0;
  skeleton.setInteger("shiplap_reads_rate", op.getSeed() && !fixedRate);
  skeleton.setInteger("shiplap_reads_part", hasSeedOfPart(op));
  skeleton.setInteger("shiplap_dropout_threshold", dropout::threshold(rate));
  skeleton.setFloat("shiplap_kept_scale", dropout::keptScale(rate));
}

void Planner::addScratch(const Size &bytes, bool zeroed) {
  arguments.push_back(
      {Kind::Scratch, static_cast<unsigned>(kernel.scratch.size())});
  kernel.scratch.push_back({bytes, zeroed});
}

void Planner::addStrided(unsigned tensor, unsigned strides) {
  addPointer(tensor);
  const KernelTensor &layout = request.tensors[tensor];
  for (unsigned i = 0; i < strides; ++i)
    add(layout.sizes[i] == 1 ? 0 : layout.strides[i]);
}

/// Adds an Arguments. The tensors of row_max and log_sum follow `output`.
template <typename Op>
void Planner::addCommon(Op concrete, unsigned output) {
  for (const Size &value : {q[0], q[1], k[1], q[2], k[2], span, chunks})
    add(value);
  addMatrices(getTensorIndex(concrete.getQueryMutable()));
  addMatrices(getTensorIndex(concrete.getKeyMutable()));
  addMatrices(getTensorIndex(concrete.getValueMutable()));
  addMatrices(output);
  addPointer(output + 1);
  addPointer(output + 2);

  if (op.getBlockMap()) {
    addStrided(getTensorIndex(concrete.getBlockMapMutable()[0]), 4);
  } else {
    arguments.insert(arguments.end(), sizeof(BlockMap) / sizeof(int64_t),
                     {Kind::Integer});
  }
  if (op.getSeed())
    addPointer(getTensorIndex(concrete.getSeedMutable()[0]));
  else
    add(0);
  arguments.push_back({Kind::Fault});
  arguments.push_back({Kind::Processors});
  assert(arguments.size() * sizeof(int64_t) == sizeof(Arguments));
}

void Planner::launch(StringRef entry, const Size &tasks, const Layout &layout) {
  KernelLaunch &launch = kernel.launches.emplace_back();
  launch.entry = skeleton.addEntry(entry);
  launch.grid[0] = tasks;
  launch.localBytes = layout.floats * sizeof(float);
  launch.arguments = std::exchange(arguments, {});
}

void Planner::planForward(lap::AttentionOp forward,
                          ArrayRef<LaunchArgument> environment) {
  ForwardLayout layout(width, valueWidth);
  span = llvm::bit_floor<uint64_t>(layout.span);
  chunks = q[2].ceilDiv(kTile);
  addCommon(forward, getTensorIndex(forward->getOpResult(0)));
  llvm::append_range(arguments, environment);
  launch("forward", q[0] * q[1] * chunks, layout);
}

/// Enough that tasks which share a copy lie kEnoughTasks tickets apart.
Size Planner::countCopies(int64_t separating, const Size &elements) const {
  std::array<Size, kCoordinates> extents = {q[0], k[1], chunks};
  Size sharers = 1, apart = 1;
  bool innermost = true;
  for (int64_t i = kCoordinates - 1; i >= 0; --i) {
    bool separates = separating >> i & 1;
    innermost &= separates;
    sharers *= separates ? 1 : extents[i];
    apart *= innermost ? extents[i] : 1;
  }
  Size affordable = product(q).max(kSpareElements).floorDiv(elements) + 1;
  return sharers.min(Size(kEnoughTasks).ceilDiv(apart)).min(affordable).max(1);
}

void Planner::planBackward(lap::AttentionBackwardOp backward,
                           const Accumulation &accumulation,
                           ArrayRef<LaunchArgument> environment) {
  auto learned = static_cast<int64_t>(backward.getLearned().size());
  skeleton.setInteger("shiplap_learned", learned);
  skeleton.setInteger("shiplap_row_sums", accumulation.rowSums);
  skeleton.setInteger("shiplap_has_derivative",
                      learned || !isIdentity(backward.getDerivative()));
  skeleton.setInteger("shiplap_derivative_reads_score",
                      !op.getScore().empty() &&
                          reads(backward.getDerivative(), 1));

  BackwardLayout layout(width, valueWidth);
  // Long chunks save packing, and short ones share the work more evenly.
  Size tiles = k[2].ceilDiv(kTile);
  span = (k[0] * k[1] * tiles).floorDiv(kEnoughTasks).max(1).min(layout.span);
  // Without keys, one task for each head still clears the query's gradient.
  chunks = tiles.ceilDiv(span).max(1);
  Size tasks = k[0] * k[1] * chunks;
  addCommon(backward, getTensorIndex(backward.getOutputMutable()));
  addMatrices(getTensorIndex(backward.getOutputGradMutable()));
  for (OpResult gradient : backward->getOpResults().take_front(3))
    addMatrices(getTensorIndex(gradient));
  if (backward.getLseGrad())
    addPointer(getTensorIndex(backward.getLseGradMutable()[0]));
  else
    add(0);
  if (op.getQuery().getType().getElementType().isF32()) {
    addMatrices(getTensorIndex(backward->getOpResult(0)));
  } else {
    addScratch(product(q) * sizeof(float) * (chunks - 1).min(1), false);
    Sizes strides = rowMajorStrides(q);
    for (const Size &stride : llvm::drop_end(strides))
      add(stride);
  }
  addScratch((tasks + 1) * kCounterStep * sizeof(int64_t), true);
  assert(arguments.size() * sizeof(int64_t) == sizeof(BackwardArguments));

  Size mostElements = 0;
  for (auto [gradient, separating] :
       llvm::zip_equal(backward.getCaptureGrads(), accumulation.separating)) {
    Size elements = product(lap::getSizes(gradient));
    Size copies = countCopies(separating, elements);
    kernel.zeroedTensors.push_back(getTensorIndex(cast<OpResult>(gradient)));
    addPointer(kernel.zeroedTensors.back());
    addScratch((copies - 1) * elements * sizeof(float), true);
    add(elements);
    add(copies);
    add(separating);
    mostElements = mostElements.max(elements * (copies - 1).min(1));
  }
  std::vector<LaunchArgument> gradients(
      arguments.begin() + sizeof(BackwardArguments) / sizeof(int64_t),
      arguments.end());
  llvm::append_range(arguments, environment);
  launch("backward", tasks, layout);

  if (mostElements == 0)
    return;
  arguments = std::move(gradients);
  launch("sum_copies", mostElements.ceilDiv(kSumBlock), Layout());
}

FailureOr<Kernel> shiplap::emitCpuAttention(const KernelRequest &request) {
  RegionFunctions functions(request);
  FailureOr<Accumulation> accumulation = defineRegions(functions, request);
  bool isWide = request.target.lanes == 16;
  FailureOr<Skeleton> skeleton = Skeleton::load(
      isWide ? getBytes(kSkeleton16) : getBytes(kSkeleton8), request);
  if (failed(accumulation) || failed(skeleton))
    return failure();

  Kernel kernel;
  Planner planner(request, *skeleton, kernel);
  planner.specialize();
  if (auto backward = dyn_cast<lap::AttentionBackwardOp>(request.op))
    planner.planBackward(backward, *accumulation, functions.getEnvironment());
  else
    planner.planForward(cast<lap::AttentionOp>(request.op),
                        functions.getEnvironment());
  kernel.launches.front().bytes = request.getBytes();
  kernel.launches.front().flops = request.getFlops();
  kernel.variant = "fused, " + std::to_string(request.target.lanes) + " lanes";

  auto code = functions.lower();
  if (succeeded(code))
    code = std::move(*skeleton).finish(std::move(*code));
  if (failed(code))
    return failure();
  kernel.code = std::move(*code);
  requireObject(*kernel.code,
                isWide ? getBytes(kLibrary16) : getBytes(kLibrary8));
  return kernel;
}
