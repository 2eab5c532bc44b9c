// Plans the launches of one attention op on a GPU.
#include "lowering/kernels/attention/gpu/GpuAttention.h"

#include "lowering/kernels/Dropout.h"
#include "lowering/kernels/attention/gpu/Regions.h"
#include "lowering/kernels/attention/gpu/ScoreArithmetic.h"
#include "lowering/kernels/attention/gpu/Tiling.h"
#include "lowering/kernels/tiles/Specializer.h"
#include "runtime/format/KernelAbi.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/IR/InstIterator.h"

using namespace mlir;
using namespace shiplap;
using namespace shiplap::gpu;
using Kind = LaunchArgument::Kind;

/// A block this large covers any length, and its size still fits an int.
static constexpr int64_t kMaxBlockSize = int64_t{1} << 30;
static constexpr StringLiteral kWgmma = "wgmma", kMmaSync = "mma.sync";

namespace {

/// One launch of a function of the skeleton.
struct Step {
  StringRef function, name;
  Tiling tiling;
  bool rowsAreKeys = false;
  CaptureMode captureMode = CaptureMode::Ignore;
  /// The tensors that TMA loads, and the rows of each copy.
  SmallVector<std::pair<unsigned, uint32_t>> sheets;
  /// As in KernelLaunch.
  double bytes = 0, flops = 0;
};

/// All that a `#lap.kernel` decides.
struct Tuning {
  bool usesWgmma;
  Tiling tiling;
  bool drawsTickets;
  int sectionMiB;

  bool operator==(const Tuning &) const = default;
};

class Planner {
public:
  Planner(const KernelRequest &request, RowSums rowSums,
          ArrayRef<LaunchArgument> environment, Specializer &specializer);

  LogicalResult planForward(lap::AttentionOp forward);
  LogicalResult planBackward();
  Kernel kernel;

private:
  int64_t getAlignment(ArrayRef<unsigned> tensors) const;
  bool suitsTma() const;
  std::optional<Tuning> tune(lap::KernelAttr choice) const;
  LogicalResult chooseTuning();
  Size countTasks(const Step &step) const;
  void countWork(Step &prepare, Step &keys, Step &queries,
                 const Size &statisticBytes, const Size &sumBytes) const;
  void describeOp(Skeleton &skeleton) const;
  void describeStep(Skeleton &skeleton, const Step &step) const;
  LogicalResult launch(const Step &step, const Size &blocks);

  void add(const Size &value) {
    arguments.push_back({Kind::Integer, 0, value});
  }
  void addPointer(unsigned tensor) {
    arguments.push_back({Kind::Tensor, tensor});
  }
  void addOptional(MutableOperandRange operand);
  void addScratch(bool needed, const Size &bytes, bool zeroed);
  void addStrided(unsigned tensor, unsigned strides = 3);
  void addBlockMap(MutableOperandRange operand);
  template <typename Op>
  void addCommon(Op concrete, unsigned output);

  const KernelRequest &request;
  lap::AttentionOpInterface op;
  /// Null for a forward op.
  lap::AttentionBackwardOp backward;
  RowSums rowSums;
  ArrayRef<LaunchArgument> environment;
  Specializer &specializer;
  Sizes q, k;
  Problem problem;
  Tuning tuning{};
  /// The tensors of [batch, head, row, width] that are read, and written.
  SmallVector<unsigned> inputs = {0, 1, 2}, results;
  /// All launches take these, and then the environment.
  std::vector<LaunchArgument> arguments;
};

} // namespace

static Precision getPrecision(lap::AttentionOpInterface op) {
  Type type = op.getQuery().getType().getElementType();
  if (type.isF32())
    return op.getAllowTf32() ? Precision::TF32 : Precision::F32;
  return type.isF16() ? Precision::F16 : Precision::BF16;
}

static double getDropoutRate(lap::AttentionOpInterface op) {
  return op.getDropoutAttr() ? op.getDropoutAttr().getValueAsDouble() : 0;
}

Planner::Planner(const KernelRequest &request, RowSums rowSums,
                 ArrayRef<LaunchArgument> environment, Specializer &specializer)
    : request(request), op(cast<lap::AttentionOpInterface>(request.op)),
      backward(dyn_cast<lap::AttentionBackwardOp>(request.op)),
      rowSums(rowSums), environment(environment), specializer(specializer),
      q(lap::getSizes(op.getQuery())), k(lap::getSizes(op.getKey())),
      problem{getPrecision(op),
              static_cast<int>(*q[3].getConstant()),
              static_cast<int>(*lap::getSizes(op.getValue())[3].getConstant()),
              backward != nullptr,
              !op.getScore().empty() || op.getSeed() ||
                  !op.getCaptures().empty(),
              backward && backward.getDeterministic()} {}

/// A power of two, in bytes, that divides the address of every row.
int64_t Planner::getAlignment(ArrayRef<unsigned> tensors) const {
  int64_t alignment = abi::kGpuBufferAlignment;
  for (unsigned index : tensors) {
    const KernelTensor &tensor = request.tensors[index];
    alignment = std::min(alignment, tensor.alignment);
    for (auto [size, stride] :
         llvm::zip(ArrayRef(tensor.sizes).drop_back(), tensor.strides))
      while (size != 1 &&
             !(stride * problem.getElementBytes()).isMultipleOf(alignment))
        alignment /= 2;
  }
  return alignment;
}

bool Planner::suitsTma() const {
  auto repeats = [&](unsigned index) {
    const KernelTensor &tensor = request.tensors[index];
    return llvm::any_of(llvm::zip(tensor.sizes, tensor.strides), [](auto dim) {
      return std::get<0>(dim) != 1 && std::get<1>(dim) == 0;
    });
  };
  return request.target.gpu->hasWgmma &&
         getAlignment(inputs) >= abi::kGpuBufferAlignment &&
         llvm::none_of(inputs, repeats) && q[2] != 0 && k[2] != 0;
}

/// Nothing if that family does not take the op.
std::optional<Tuning> Planner::tune(lap::KernelAttr choice) const {
  int sectionMiB = choice.lookup("section_mib", 16);
  if (choice.getFamily() == kMmaSync)
    return Tuning{
        false,
        tileForWarps(problem, choice, request.target.gpu->getBlockSharedKiB()),
        false, sectionMiB};
  std::optional<Tiling> tiling = tileForGroups(problem, choice);
  if (choice.getFamily() != kWgmma || !tiling || !suitsTma() ||
      problem.isRepeatable)
    return std::nullopt;
  // Without a mask all tasks are equally long.
  lap::AttentionOpInterface op = this->op;
  bool drawsTickets = !problem.isBackward && choice.lookup("tickets", 1) &&
                      (!op.getMask().empty() || op.getBlockMap());
  return Tuning{true, *tiling, drawsTickets, sectionMiB};
}

/// Also lists the candidates: each family as it is, and with one other setting.
LogicalResult Planner::chooseTuning() {
  const std::pair<StringRef, int> others[] = {
      {"columns", 64},
      {"columns", 32},
      {"stages", 2},
      {"warps", 8},
      {"tickets", 0},
      {"five_matmuls", 0},
      {"split_tiles", 0},
      {"shared_kib", request.target.gpu->getBlockSharedKiB()},
      {"section_mib", 4},
      {"section_mib", 64},
      {"warps", 2}};
  SmallVector<Tuning> seen;
  auto offer = [&](lap::KernelAttr candidate) {
    std::optional<Tuning> made = tune(candidate);
    if (made && !llvm::is_contained(seen, *made)) {
      seen.push_back(*made);
      kernel.candidates.push_back(candidate);
    }
  };
  for (StringRef family : {kWgmma, kMmaSync}) {
    auto plain = lap::KernelAttr::get(op.getContext(), family);
    offer(plain);
    for (auto [name, value] : others)
      offer(plain.with(name, value));
  }
  std::optional<Tuning> chosen =
      tune(request.choice ? request.choice : kernel.candidates[0]);
  if (!chosen)
    return op.emitOpError("has no kernel ")
           << request.choice << " for these types and strides on "
           << request.target.getName();
  tuning = *chosen;
  kernel.variant = ("fused, " + (tuning.usesWgmma ? kWgmma : kMmaSync)).str();
  return success();
}

Size Planner::countTasks(const Step &step) const {
  const Sizes &rows = step.rowsAreKeys ? k : q;
  return rows[0] * rows[1] * rows[2].ceilDiv(step.tiling.rows);
}

void Planner::describeOp(Skeleton &skeleton) const {
  lap::AttentionOpInterface op = this->op;
  skeleton.setInteger("shiplap_precision",
                      static_cast<int64_t>(problem.precision));
  skeleton.setInteger("shiplap_width", problem.width);
  skeleton.setInteger("shiplap_value_width", problem.valueWidth);
  skeleton.setFloat("shiplap_scale", op.getScaleAttr().getValueAsDouble());
  skeleton.setFloat("shiplap_score_unit", getScoreUnit(op));
  skeleton.setInteger("shiplap_draws_tickets", tuning.drawsTickets);
  skeleton.setInteger("shiplap_input_alignment", getAlignment(inputs));
  skeleton.setInteger("shiplap_result_alignment", getAlignment(results));
  skeleton.setInteger("shiplap_has_score", !op.getScore().empty());
  skeleton.setInteger("shiplap_drops_pairs", !op.getScore().empty() ||
                                                 !op.getMask().empty() ||
                                                 op.getBlockMap());
  // Its first four arguments are a position.
  skeleton.setInteger(
      "shiplap_mask_reads_memory",
      llvm::any_of(op.getMask().getArguments(), [](BlockArgument argument) {
        return argument.getArgNumber() >= 4 && !argument.use_empty();
      }));

  auto getBlockSize = [&](unsigned dimension) -> int64_t {
    return op.getBlockMap()
               ? std::min((*op.getBlockSize())[dimension], kMaxBlockSize)
               : 0;
  };
  skeleton.setInteger("shiplap_block_queries", getBlockSize(0));
  skeleton.setInteger("shiplap_block_keys", getBlockSize(1));

  double rate = getDropoutRate(op);
  bool readsRate = op.getSeed() && !op.getDropoutAttr();
  skeleton.setInteger("shiplap_has_dropout", rate > 0 || readsRate);
  skeleton.setInteger("shiplap_reads_rate", readsRate);
  skeleton.setInteger("shiplap_reads_part", hasSeedOfPart(op));
  skeleton.setInteger("shiplap_dropout_threshold", dropout::threshold(rate));
  skeleton.setFloat("shiplap_kept_scale", dropout::keptScale(rate));

  lap::AttentionBackwardOp backward = this->backward;
  Block *derivative = backward && !backward.getDerivative().empty()
                          ? &backward.getDerivative().front()
                          : nullptr;
  skeleton.setInteger("shiplap_is_backward", problem.isBackward);
  skeleton.setInteger("shiplap_has_lse_grad",
                      backward && backward.getLseGrad());
  skeleton.setInteger("shiplap_learned",
                      backward ? std::ssize(backward.getLearned()) : 0);
  skeleton.setInteger("shiplap_derivative_reads_score",
                      derivative && !derivative->getArgument(1).use_empty());
  skeleton.setInteger("shiplap_derivative_is_identity",
                      !derivative || derivative->getTerminator()->getOperand(
                                         0) == derivative->getArgument(0));
}

void Planner::describeStep(Skeleton &skeleton, const Step &step) const {
  bool adds = step.captureMode == CaptureMode::Add ||
              step.captureMode == CaptureMode::AddFixed;
  const Tiling &tiling = step.tiling;
  for (auto [name, value] : std::initializer_list<std::pair<StringRef, int>>{
           {"shiplap_rows_are_keys", step.rowsAreKeys},
           {"shiplap_capture_mode", static_cast<int>(step.captureMode)},
           {"shiplap_row_sums", !adds              ? 0
                                : step.rowsAreKeys ? rowSums.ofKeys
                                                   : rowSums.ofQueries},
           {"shiplap_threads", tiling.threads},
           {"shiplap_rows", tiling.rows},
           {"shiplap_columns", tiling.columns},
           {"shiplap_strips", tiling.strips},
           {"shiplap_step", tiling.step},
           {"shiplap_stages", tiling.stages},
           {"shiplap_slices", tiling.slices},
           {"shiplap_query_sums", static_cast<int>(tiling.querySums)},
           {"shiplap_query_slice", tiling.querySlice},
           {"shiplap_splits_tiles", tiling.splitsTiles},
           {"shiplap_slice", tiling.slice},
           {"shiplap_value_slice", tiling.valueSlice}})
    skeleton.setInteger(name, value);
}

LogicalResult Planner::launch(const Step &step, const Size &blocks) {
  KernelLaunch &launch = kernel.launches.emplace_back();
  launch.grid[0] = blocks;
  launch.threads = step.tiling.threads;
  launch.localBytes = step.tiling.sharedBytes;
  launch.bytes = step.bytes;
  launch.flops = step.flops;
  launch.persistent = !step.sheets.empty() && !problem.isBackward;
  for (auto [tensor, rows] : step.sheets)
    launch.arguments.push_back(
        {Kind::TensorMap, tensor, 0, {1, 1, rows, kSheetColumns}, kSheetPitch});
  llvm::append_range(launch.arguments, arguments);
  llvm::append_range(launch.arguments, environment);
  return specializer.add(launch, step.function, step.name,
                         [&](Skeleton &skeleton) {
                           describeOp(skeleton);
                           describeStep(skeleton, step);
                         });
}

void Planner::addOptional(MutableOperandRange operand) {
  if (operand.empty())
    add(0);
  else
    addPointer(getTensorIndex(operand[0]));
}

void Planner::addScratch(bool needed, const Size &bytes, bool zeroed) {
  if (!needed)
    return add(0);
  arguments.push_back(
      {Kind::Scratch, static_cast<unsigned>(kernel.scratch.size())});
  kernel.scratch.push_back({bytes, zeroed});
}

void Planner::addStrided(unsigned tensor, unsigned strides) {
  addPointer(tensor);
  const KernelTensor &layout = request.tensors[tensor];
  for (unsigned i = 0; i < strides; ++i)
    add(layout.sizes[i] == 1
            ? 0
            : layout.strides[i] * lap::getElementBytes(layout.element));
}

void Planner::addBlockMap(MutableOperandRange operand) {
  if (operand.empty()) {
    arguments.insert(arguments.end(), sizeof(BlockMap) / sizeof(int64_t),
                     {Kind::Integer});
    return;
  }
  addStrided(getTensorIndex(operand[0]), 4);
}

/// Adds an Arguments. The tensors of row_max and log_sum follow `output`.
template <typename Op>
void Planner::addCommon(Op concrete, unsigned output) {
  for (const Size &value : {q[0], q[1], k[1], q[2], k[2]})
    add(value);
  // The backward pass also streams the f32 sums of the query's gradient.
  int64_t rowBytes =
      (problem.width + problem.valueWidth) * problem.getElementBytes() +
      (problem.isBackward ? 4 * problem.width : 0);
  add(Size(int64_t{tuning.sectionMiB} << 20)
          .floorDiv(q[2].max(k[2]) * rowBytes)
          .min(q[0] * k[1])
          .max(1));
  for (unsigned tensor : {inputs[0], inputs[1], inputs[2], output})
    addStrided(tensor);
  addPointer(output + 1);
  addPointer(output + 2);
  addBlockMap(concrete.getBlockMapMutable());
  addOptional(concrete.getSeedMutable());
  arguments.push_back({Kind::Fault});
  addScratch(tuning.drawsTickets, sizeof(uint32_t), true);
}

LogicalResult Planner::planForward(lap::AttentionOp forward) {
  results = {getTensorIndex(forward->getOpResult(0))};
  if (failed(chooseTuning()))
    return failure();
  const Tiling &tiling = tuning.tiling;
  Step step{"forward", "forward", tiling};
  if (tuning.usesWgmma) {
    step.function = "group_forward";
    step.sheets = {{0, tiling.rows}, {1, tiling.columns}, {2, tiling.columns}};
  }
  addCommon(forward, results[0]);
  assert(arguments.size() * sizeof(int64_t) == sizeof(Arguments));
  step.bytes = request.getBytes();
  step.flops = request.getFlops();
  return launch(step, countTasks(step));
}

void Planner::countWork(Step &prepare, Step &keys, Step &queries,
                        const Size &statisticBytes,
                        const Size &sumBytes) const {
  auto evaluate = [&](const Size &size) {
    return static_cast<double>(
        size.evaluate(lap::getTypicalSymbols(request.op)));
  };
  unsigned outputGrad = inputs[3], output = inputs[4];
  double statistics = evaluate(statisticBytes);
  double rows = request.getBytes({output, output + 1, output + 2});
  prepare.bytes = rows + request.getBytes(outputGrad) + statistics;
  keys.bytes =
      request.getBytes() - rows - request.getBytes(results[0]) + statistics;
  queries.bytes = request.getBytes(results[0]);

  // Each slice of a launch computes the scores and the weights' gradients.
  double perColumn =
      request.getFlops() / (3 * problem.width + 2 * problem.valueWidth);
  double both = perColumn * (problem.width + problem.valueWidth);
  keys.flops = both * (keys.tiling.slices + 1);
  if (keys.tiling.querySums == QuerySums::None) {
    queries.bytes +=
        request.getBytes(ArrayRef(inputs).drop_back()) + statistics;
    queries.flops = both * queries.tiling.slices + perColumn * problem.width;
    return;
  }
  keys.bytes += evaluate(sumBytes);
  queries.bytes += evaluate(sumBytes);
  keys.flops += perColumn * problem.width;
}

LogicalResult Planner::planBackward() {
  unsigned outputGrad = getTensorIndex(backward.getOutputGradMutable());
  unsigned output = getTensorIndex(backward.getOutputMutable());
  inputs.append({outputGrad, output});
  for (OpResult gradient : backward->getOpResults().take_front(3))
    results.push_back(getTensorIndex(gradient));

  if (failed(chooseTuning()))
    return failure();
  const Tiling &tiling = tuning.tiling;

  bool learns = !backward.getLearned().empty();
  bool fixed = learns && problem.isRepeatable;
  Step keys{"backward", "keys", tiling, /*rowsAreKeys=*/true};
  Step queries{"backward", "queries", tiling};
  if (learns)
    keys.captureMode = fixed ? CaptureMode::Measure : CaptureMode::Add;
  if (fixed)
    queries.captureMode = CaptureMode::AddFixed;
  if (tuning.usesWgmma) {
    keys.function = "group_backward";
    keys.sheets = {{0, tiling.columns},
                   {1, tiling.rows},
                   {2, tiling.rows},
                   {outputGrad, tiling.columns}};
  }
  QuerySums sums = keys.tiling.querySums;
  int sumWidth = keys.tiling.slices * keys.tiling.slice;
  if (sums != QuerySums::None)
    queries = {sums == QuerySums::Bulk ? "stage_queries" : "convert_queries",
               "queries",
               {.rows = kStatisticsPadding,
                .slice = sumWidth,
                .querySums = sums,
                .sharedBytes = sums == QuerySums::Bulk
                                   ? kHelperThreads / kWarp * kStagingBytes
                                   : 0}};

  addCommon(backward, output);
  for (unsigned tensor : {outputGrad, results[0], results[1], results[2]})
    addStrided(tensor);
  addOptional(backward.getLseGradMutable());
  Size padded =
      q[0] * q[1] * q[2].ceilDiv(kStatisticsPadding) * kStatisticsPadding;
  Size prepared = padded.floorDiv(kPreparedRows);
  addScratch(true, padded * kStatisticsBytes, false);
  addScratch(true, prepared, false);
  Size sumBytes = padded * sumWidth * sizeof(float);
  addScratch(sums != QuerySums::None, sumBytes, true);
  addScratch(fixed, kFormats * sizeof(float), true);
  add(countTasks(keys) * keys.tiling.threads);
  assert(arguments.size() * sizeof(int64_t) == sizeof(BackwardArguments));

  Size mostElements = 0;
  for (Value gradient : backward.getCaptureGrads()) {
    unsigned tensor = getTensorIndex(cast<OpResult>(gradient));
    Size elements = product(lap::getSizes(gradient));
    if (!fixed)
      kernel.zeroedTensors.push_back(tensor);
    addPointer(tensor);
    addScratch(fixed, elements * sizeof(int64_t), true);
    add(elements);
    mostElements = mostElements.max(elements);
  }

  Step prepare{"prepare", "prepare"};
  countWork(prepare, keys, queries, padded * kStatisticsBytes, sumBytes);
  return success(
      succeeded(launch(prepare, prepared)) &&
      succeeded(launch(keys, countTasks(keys))) &&
      succeeded(launch(queries, countTasks(queries))) &&
      (!fixed || succeeded(launch({"convert_captures", "captures"},
                                  mostElements.ceilDiv(kHelperThreads)))));
}

/// Whether a quotient is rounded or compared, as in T5's buckets of distances.
/// The least error in it could then give a very different score.
static bool needsExactDivisions(Operation *op) {
  DenseSet<Operation *> follows;
  auto isStep = llvm::IsaPred<arith::FPToSIOp, arith::FPToUIOp, arith::CmpFOp,
                              math::FloorOp, math::CeilOp, math::TruncOp,
                              math::RoundOp, math::RoundEvenOp>;
  op->walk([&](Operation *inner) {
    if (isa<arith::DivFOp>(inner) ||
        llvm::any_of(inner->getOperands(), [&](Value operand) {
          return follows.contains(operand.getDefiningOp());
        }))
      follows.insert(inner);
  });
  return llvm::any_of(follows, isStep);
}

/// An exact division is a call, and takes longer than the rest of a score. This
/// one is off by at most two units in the last place.
static void approximateDivisions(llvm::Module &module) {
  for (llvm::Function &function : module)
    for (llvm::Instruction &instruction : llvm::instructions(function))
      if (instruction.getOpcode() == llvm::Instruction::FDiv &&
          instruction.getType()->isFloatTy()) {
        instruction.setHasAllowReciprocal(true);
        instruction.setHasApproxFunc(true);
      }
}

FailureOr<Kernel> shiplap::emitGpuAttention(const KernelRequest &request) {
  RegionFunctions functions(request);
  FailureOr<RowSums> rowSums =
      defineRegions(functions, cast<lap::AttentionOpInterface>(request.op));
  if (failed(rowSums))
    return failure();
  auto regions = functions.lower();
  if (failed(regions))
    return failure();

  if (!needsExactDivisions(request.op))
    approximateDivisions(**regions);
  Specializer specializer(request, std::move(*regions));
  Planner planner(request, *rowSums, functions.getEnvironment(), specializer);
  auto forward = dyn_cast<lap::AttentionOp>(request.op);
  if (failed(forward ? planner.planForward(forward) : planner.planBackward()))
    return failure();
  planner.kernel.code = specializer.takeCode();
  return std::move(planner.kernel);
}
