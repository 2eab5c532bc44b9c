// cuBLASLt's matmul, on column-major matrices.
#include "test/emulator/machine/Machine.h"
#include "test/emulator/standins/Device.h"

#include <cmath>
#include <cstring>
#include <cublasLt.h>
#include <numbers>

using namespace shiplap::emulator;

struct cublasLtContext {
  CUcontext context = Device::currentContext();
};

namespace {

/// The opaque types have room for these.
struct Layout {
  cudaDataType type;
  uint64_t rows, columns;
  int64_t leading;
  int32_t batches = 1;
  int64_t batchStride = 0;
};

struct Description {
  cublasComputeType_t compute;
  cudaDataType scale;
  int32_t transposeA = CUBLAS_OP_N, transposeB = CUBLAS_OP_N, processors = 0;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void *bias = nullptr, *auxiliary = nullptr;
  int64_t auxiliaryLeading = 0;

  bool has(uint32_t part) const { return (epilogue & part) == part; }
};

struct Preference {
  uint64_t workspaceBytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  /// Of A, B, C and D.
  uint32_t alignment[4] = {256, 256, 256, 256};
};

/// An algorithm relies on all that the preference promised, up to these.
constexpr uint64_t kMostWorkspace = 4096;
constexpr uint32_t kMostAlignment = 16;
struct Algorithm {
  uint32_t magic = 0x6f676c41;
  Preference needs;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

template <typename T, typename Handle>
T &as(Handle handle) {
  return *reinterpret_cast<T *>(handle);
}

template <typename Handle, typename T>
cublasStatus_t create(Handle *handle, T value) {
  *handle = reinterpret_cast<Handle>(new T(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T, typename Handle>
cublasStatus_t destroy(Handle handle) {
  delete reinterpret_cast<T *>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t refuse(const std::string &reason,
                      cublasStatus_t status = CUBLAS_STATUS_INVALID_VALUE) {
  report("cuBLASLt: " + reason);
  return status;
}

template <typename T>
cublasStatus_t set(T &field, const void *value, size_t bytes) {
  if (!value || bytes != sizeof field)
    return refuse(join("the attribute has ", sizeof field, " bytes"));
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t refuseAttribute(int attribute) {
  return refuse(join("attribute ", attribute, " is not emulated"));
}

Type typeOf(cudaDataType type) {
  return type == CUDA_R_16F    ? kF16
         : type == CUDA_R_16BF ? kBF16
         : type == CUDA_R_32F  ? kF32
         : type == CUDA_R_64F  ? kF64
                               : Type{};
}

struct Problem {
  Description description;
  Layout a, b, c, d;

  uint64_t depth() const { return description.transposeA ? a.rows : a.columns; }
  cublasStatus_t validate() const;
  /// Whether the heuristic has an answer for a valid problem.
  cublasStatus_t findAlgorithm(const Preference &preference) const;
};

cublasStatus_t Problem::validate() const {
  for (const Layout &layout : {a, b, c, d}) {
    if (!layout.rows || !layout.columns || layout.batches < 1)
      return refuse("a matrix is empty");
    if (layout.leading < int64_t(layout.rows))
      return refuse(join("a leading dimension of ", layout.leading,
                         " is less than the ", layout.rows, " rows"));
    if (std::max<uint64_t>(layout.leading, layout.columns) > INT32_MAX)
      return refuse("a dimension exceeds 32 bits", CUBLAS_STATUS_NOT_SUPPORTED);
    if (layout.batches != d.batches || layout.batchStride < 0)
      return refuse("the batch counts differ, or a stride is negative");
  }
  if ((description.transposeA ? a.columns : a.rows) != d.rows ||
      (description.transposeB ? b.rows : b.columns) != d.columns ||
      (description.transposeB ? b.columns : b.rows) != depth() ||
      c.rows != d.rows || c.columns != d.columns)
    return refuse("the shapes do not agree");
  if (d.batches > 1 && d.batchStride == 0)
    return refuse("the batches of the result overlap");

  Type input = typeOf(a.type);
  bool isDouble = description.compute == CUBLAS_COMPUTE_64F;
  bool computes = isDouble ? input == kF64
                  : description.compute == CUBLAS_COMPUTE_32F
                      ? input.isFloat() && input != kF64
                      : description.compute == CUBLAS_COMPUTE_32F_FAST_TF32 &&
                            input == kF32;
  if (!computes || description.scale != (isDouble ? CUDA_R_64F : CUDA_R_32F) ||
      a.type != b.type || c.type != d.type ||
      (d.type != a.type && (input.bits != 16 || d.type != CUDA_R_32F)))
    return refuse("there is no matmul for this combination of types",
                  CUBLAS_STATUS_NOT_SUPPORTED);
  constexpr uint32_t kEmulated[] = {
      CUBLASLT_EPILOGUE_DEFAULT,  CUBLASLT_EPILOGUE_BIAS,
      CUBLASLT_EPILOGUE_GELU,     CUBLASLT_EPILOGUE_GELU_BIAS,
      CUBLASLT_EPILOGUE_GELU_AUX, CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
      CUBLASLT_EPILOGUE_BGRADA,   CUBLASLT_EPILOGUE_BGRADB};
  if (!std::ranges::count(kEmulated, description.epilogue))
    return refuse("this epilogue is not emulated", CUBLAS_STATUS_NOT_SUPPORTED);
  if (description.has(CUBLASLT_EPILOGUE_GELU_AUX) &&
      (description.auxiliaryLeading % 8 ||
       description.auxiliaryLeading < int64_t(d.rows)))
    return refuse("the auxiliary matrix's leading dimension is too small, or "
                  "no multiple of 8");
  return CUBLAS_STATUS_SUCCESS;
}

// NVIDIA promises no algorithm. The first two limits are those that PyTorch and
// XLA steer around, and the setting stands for the ones that nobody has listed.
cublasStatus_t Problem::findAlgorithm(const Preference &preference) const {
  bool hasEpilogue = description.epilogue != CUBLASLT_EPILOGUE_DEFAULT;
  if (hasEpilogue && std::min({d.rows, d.columns, depth()}) == 1)
    return CUBLAS_STATUS_INVALID_VALUE;
  if (d.batches > UINT16_MAX)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  std::string_view refused = settings::text("SHIPLAP_EMULATOR_MATMUL_REFUSES");
  bool hasOptions = hasEpilogue || description.processors ||
                    preference.reductions != CUBLASLT_REDUCTION_SCHEME_MASK;
  return refused == "all" || (refused == "options" && hasOptions)
             ? CUBLAS_STATUS_NOT_SUPPORTED
             : CUBLAS_STATUS_SUCCESS;
}

size_t offsetOf(const Layout &layout, uint64_t batch, uint64_t row,
                uint64_t column) {
  return (batch * layout.batchStride + column * layout.leading + row) *
         typeOf(layout.type).bytes();
}

double load(const void *base, size_t offset, Type type) {
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const uint8_t *>(base) + offset, type.bytes());
  return toDouble(bits, type);
}

void store(void *base, size_t offset, Type type, double value) {
  uint64_t bits = fromDouble(value, type);
  std::memcpy(static_cast<uint8_t *>(base) + offset, &bits, type.bytes());
}

double gelu(double x) {
  double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return 0.5 * x * (1 + std::tanh(inner));
}

/// One batch as a dense column-major matrix, with its transposition applied.
std::vector<double> gather(const void *base, const Layout &layout,
                           uint64_t batch, bool transposed, bool asTf32) {
  std::vector<double> values(layout.rows * layout.columns);
  for (uint64_t column = 0; column < layout.columns; ++column)
    for (uint64_t row = 0; row < layout.rows; ++row) {
      double value =
          load(base, offsetOf(layout, batch, row, column), typeOf(layout.type));
      values[transposed ? row * layout.columns + column
                        : column * layout.rows + row] =
          asTf32 ? toDouble(fromDouble(value, kTF32), kTF32) : value;
    }
  return values;
}

struct Matmul : Problem {
  double alpha, beta;
  const void *left, *right, *addend;
  void *result, *workspace;
  size_t workspaceBytes;

  bool hasBias() const { return description.has(CUBLASLT_EPILOGUE_BIAS); }
  Layout auxiliary() const {
    return {d.type, d.rows, d.columns, description.auxiliaryLeading};
  }
  /// How many sums along the depth the epilogue writes.
  uint64_t countSums() const {
    return description.has(CUBLASLT_EPILOGUE_BGRADA)   ? d.rows
           : description.has(CUBLASLT_EPILOGUE_BGRADB) ? d.columns
                                                       : 0;
  }
  /// Another count of SMs may mean another algorithm, and so other roundings.
  /// Here a count splits the depth, and each part's sum is rounded.
  bool roundsAfter(uint64_t k) const {
    return description.processors &&
           description.compute != CUBLAS_COMPUTE_64F &&
           k % (depth() / description.processors + 1) == 0;
  }
  std::vector<Use> uses() const;
  bool operator()(Footprint &) const;
};

/// The bytes between a matrix's columns may be another operation's.
void addColumns(std::vector<Use> &uses, const void *base, const Layout &layout,
                bool isWrite) {
  size_t first = uses.size(), bytes = offsetOf(layout, 0, layout.rows, 0);
  for (int32_t batch = 0; batch < layout.batches; ++batch)
    for (uint64_t column = 0; column < layout.columns; ++column) {
      auto range = ByteRange::of(static_cast<const uint8_t *>(base) +
                                     offsetOf(layout, batch, 0, column),
                                 bytes);
      if (uses.size() > first && uses.back().range.end == range.begin)
        uses.back().range.end = range.end;
      else
        uses.push_back({range, isWrite});
    }
}

std::vector<Use> Matmul::uses() const {
  std::vector<Use> uses = {Use::write(workspace, workspaceBytes)};
  addColumns(uses, left, a, false);
  addColumns(uses, right, b, false);
  addColumns(uses, result, d, true);
  if (beta != 0)
    addColumns(uses, addend, c, false);
  if (hasBias())
    uses.push_back(Use::read(description.bias, offsetOf(d, 0, d.rows, 0)));
  if (description.has(CUBLASLT_EPILOGUE_GELU_AUX))
    addColumns(uses, description.auxiliary, auxiliary(), true);
  if (countSums())
    uses.push_back(
        Use::write(description.bias, offsetOf(d, 0, countSums(), 0)));
  return uses;
}

bool Matmul::operator()(Footprint &) const {
  Type type = typeOf(d.type);
  std::fill_n(static_cast<uint8_t *>(workspace),
              std::min(workspaceBytes, kMostWorkspace), kPoisonByte);

  bool asTf32 = description.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  for (int32_t batch = 0; batch < d.batches; ++batch) {
    auto x = gather(left, a, batch, description.transposeA, asTf32);
    auto y = gather(right, b, batch, description.transposeB, asTf32);
    for (uint64_t i = 0; i < countSums(); ++i) {
      double sum = 0;
      for (uint64_t k = 0; k < depth(); ++k)
        sum += description.has(CUBLASLT_EPILOGUE_BGRADA) ? x[k * d.rows + i]
                                                         : y[i * depth() + k];
      store(description.bias, i * type.bytes(), type, sum);
    }
    for (uint64_t column = 0; column < d.columns; ++column) {
      std::vector<double> sums(d.rows);
      for (uint64_t k = 0, count = depth(); k < count; ++k) {
        double factor = y[column * count + k];
        for (uint64_t row = 0; row < d.rows; ++row)
          sums[row] += x[k * d.rows + row] * factor;
        if (roundsAfter(k))
          for (double &sum : sums)
            sum = float(sum);
      }
      for (uint64_t row = 0; row < d.rows; ++row) {
        double value = alpha * sums[row];
        if (beta != 0)
          value += beta * load(addend, offsetOf(c, batch, row, column), type);
        if (hasBias())
          value += load(description.bias, row * type.bytes(), type);
        if (description.has(CUBLASLT_EPILOGUE_GELU_AUX))
          store(description.auxiliary, offsetOf(auxiliary(), 0, row, column),
                type, value);
        if (description.has(CUBLASLT_EPILOGUE_GELU))
          value = settings::breakages().contains("gelu") ? value : gelu(value);
        store(result, offsetOf(d, batch, row, column), type, value);
      }
    }
  }
  return true;
}

} // namespace

const char *cublasLtGetStatusString(cublasStatus_t status) {
  switch (status) {
  case CUBLAS_STATUS_SUCCESS:
    return "success";
  case CUBLAS_STATUS_NOT_INITIALIZED:
    return "the library was not initialized";
  case CUBLAS_STATUS_INVALID_VALUE:
    return "an argument is invalid";
  case CUBLAS_STATUS_NOT_SUPPORTED:
    return "the operation is not supported";
  default:
    return "the operation failed on the device";
  }
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
  if (!Device::currentContext())
    return refuse("no context is current", CUBLAS_STATUS_NOT_INITIALIZED);
  return create(handle, cublasLtContext{});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return destroy<cublasLtContext>(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *handle,
                                        cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return create(handle, Description{compute, scale});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  return destroy<Description>(handle);
}

cublasStatus_t
cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                               cublasLtMatmulDescAttributes_t attribute,
                               const void *value, size_t bytes) {
  auto &description = as<Description>(handle);
  switch (attribute) {
  case CUBLASLT_MATMUL_DESC_TRANSA:
    return set(description.transposeA, value, bytes);
  case CUBLASLT_MATMUL_DESC_TRANSB:
    return set(description.transposeB, value, bytes);
  case CUBLASLT_MATMUL_DESC_EPILOGUE:
    return set(description.epilogue, value, bytes);
  case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
    return set(description.bias, value, bytes);
  case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
    return set(description.auxiliary, value, bytes);
  case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
    return set(description.auxiliaryLeading, value, bytes);
  case CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET:
    return set(description.processors, value, bytes);
  default:
    return refuseAttribute(attribute);
  }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *handle,
                                          cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return create(handle, Layout{type, rows, columns, leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  return destroy<Layout>(handle);
}

cublasStatus_t
cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                 cublasLtMatrixLayoutAttribute_t attribute,
                                 const void *value, size_t bytes) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
    return set(as<Layout>(handle).batches, value, bytes);
  if (attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)
    return set(as<Layout>(handle).batchStride, value, bytes);
  return refuseAttribute(attribute);
}

cublasStatus_t
cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *handle) {
  return create(handle, Preference{});
}

cublasStatus_t
cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  return destroy<Preference>(handle);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(
    cublasLtMatmulPreference_t handle,
    cublasLtMatmulPreferenceAttributes_t attribute, const void *value,
    size_t bytes) {
  auto &preference = as<Preference>(handle);
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return set(preference.workspaceBytes, value, bytes);
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return set(preference.reductions, value, bytes);
  unsigned operand = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (operand < 4)
    return set(preference.alignment[operand], value, bytes);
  return refuseAttribute(attribute);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t description,
    cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
    cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int wanted,
    cublasLtMatmulHeuristicResult_t results[], int *found) {
  *found = 0;
  if (wanted < 1)
    return refuse("no algorithm was asked for");
  Problem problem{as<Description>(description), as<Layout>(a), as<Layout>(b),
                  as<Layout>(c), as<Layout>(d)};
  if (cublasStatus_t status = problem.validate())
    return status;
  if (cublasStatus_t status = problem.findAlgorithm(as<Preference>(preference)))
    return status;
  Algorithm algorithm{.needs = as<Preference>(preference)};
  Preference &needs = algorithm.needs;
  needs.workspaceBytes = std::min(needs.workspaceBytes, kMostWorkspace);
  for (uint32_t &alignment : needs.alignment) {
    if (!std::has_single_bit(alignment))
      return refuse("an alignment is not a power of two");
    alignment = std::min(alignment, kMostAlignment);
  }
  results[0] = {};
  results[0].workspaceSize = needs.workspaceBytes;
  std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t
cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
               const void *alpha, const void *left, cublasLtMatrixLayout_t a,
               const void *right, cublasLtMatrixLayout_t b, const void *beta,
               const void *addend, cublasLtMatrixLayout_t c, void *result,
               cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t *chosen,
               void *workspace, size_t workspaceBytes, cudaStream_t stream) {
  Problem problem{as<Description>(description), as<Layout>(a), as<Layout>(b),
                  as<Layout>(c), as<Layout>(d)};
  if (cublasStatus_t status = problem.validate())
    return status;
  Algorithm algorithm;
  if (chosen)
    std::memcpy(&algorithm, chosen, sizeof algorithm);
  if (algorithm.magic != Algorithm().magic)
    return refuse("the algorithm is not one that the heuristic gave");
  if (workspaceBytes < algorithm.needs.workspaceBytes ||
      reinterpret_cast<uint64_t>(workspace) % 256)
    return refuse("the workspace is too small, or not aligned to 256 bytes");
  const void *operands[] = {left, right, addend, result};
  for (unsigned i = 0; i < 4; ++i)
    if (reinterpret_cast<uint64_t>(operands[i]) % algorithm.needs.alignment[i])
      return refuse(join("ABCD"[i], " is less aligned than the heuristic "
                                    "was told"),
                    CUBLAS_STATUS_NOT_SUPPORTED);

  // The bias is read with the same vector width as D is written.
  if (problem.description.has(CUBLASLT_EPILOGUE_BIAS) &&
      reinterpret_cast<uint64_t>(problem.description.bias) %
          algorithm.needs.alignment[3])
    return refuse("the bias is less aligned than the heuristic was told of D",
                  CUBLAS_STATUS_NOT_SUPPORTED);

  Device &device = Device::get();
  std::lock_guard lock(device.mutex);
  if (handle->context != Device::currentContext())
    return refuse("the handle's context is not current",
                  CUBLAS_STATUS_NOT_INITIALIZED);
  if (device.failure)
    return CUBLAS_STATUS_EXECUTION_FAILED;
  Type scale = typeOf(problem.description.scale);
  try {
    Matmul matmul{problem,
                  load(alpha, 0, scale),
                  load(beta, 0, scale),
                  left,
                  right,
                  addend,
                  result,
                  workspace,
                  workspaceBytes};
    device.enqueue(device.findOwnStream(stream),
                   {"a matmul", matmul.uses(), matmul});
  } catch (const Fault &fault) {
    return refuse(fault.what());
  }
  return CUBLAS_STATUS_SUCCESS;
}
