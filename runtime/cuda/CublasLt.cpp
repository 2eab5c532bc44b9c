// Matmul on a GPU. cuBLASLt is column-major, so it computes the transpose:
// its A is our rhs, and its B our lhs.
#include "runtime/core/Packing.h"
#include "runtime/cuda/Elementwise.h"

#include <cublasLt.h>
#include <list>
#include <map>
#include <numeric>

using namespace shiplap;
using namespace shiplap::runtime;
using namespace shiplap::runtime::cuda;
using format::Epilogue;

static constexpr int64_t kWorkspaceAlignment = getTemporaryAlignment(true);

static int64_t workspaceBytes(const Gpu &gpu) {
  return getCublasWorkspaceBytes(gpu.capability);
}

int64_t cuda::matmulScratchBytes(const Gpu &gpu) {
  return getMatmulScratchBytes(gpu.capability);
}

namespace {

struct CublasLt {
  CublasLt() {
    Library library =
        openLibrary("cuBLASLt", {"libcublasLt.so.13", "libcublasLt.so.12"},
                    "install cuBLAS, and put its folder on LD_LIBRARY_PATH");
    SHIPLAP_CUBLASLT_FUNCTIONS(SHIPLAP_RESOLVE)
  }

  static const CublasLt &get() {
    static const CublasLt instance;
    return instance;
  }

  SHIPLAP_CUBLASLT_FUNCTIONS(SHIPLAP_DECLARE)
};

template <typename T>
using Owned = std::unique_ptr<T, cublasStatus_t (*)(T *)>;

/// cuBLASLt promises no algorithm for any problem. Each of these asks less of
/// it than the one before.
enum class Request { Everything, OnlyBias, NoEpilogue, Bare };

/// One call of cuBLASLt.
class Matmul final : public Operation {
public:
  Matmul(const Gpu &gpu, const BoundMatmul &given)
      : matmul(given), workspaceBytes(::workspaceBytes(gpu)),
        handle(handleFor(gpu)) {
    if (matmul.k == 0) {
      // An empty sum, which cuBLASLt may refuse, is one product of zeros.
      zeroBytes = std::max(matmul.m, matmul.n) * byteWidth(matmul.dtype);
      if (zeroBytes > workspaceBytes)
        check(CUBLAS_STATUS_NOT_SUPPORTED);
      workspaceBytes = 0;
      matmul.k = 1;
      matmul.lhs = {{}, false, 1, 0};
      matmul.rhs = {{}, false, matmul.n, 0};
    }
    a = layOut(matmul.rhs, matmul.k, matmul.n);
    b = layOut(matmul.lhs, matmul.m, matmul.k);
    d = layOut(matmul.result, matmul.m, matmul.n);
    cublasStatus_t status;
    for (Request request : {Request::Everything, Request::OnlyBias,
                            Request::NoEpilogue, Request::Bare}) {
      if (request == Request::Everything && (given.k == 0 || !suitsEpilogue()))
        continue;
      if (request != Request::Everything)
        matmul.epilogue = Epilogue::None;
      if (matmul.bias && request >= Request::NoEpilogue)
        biasWriter = &RowRepeater::of(gpu);
      describe(gpu, request);
      if ((status = chooseAlgorithm(request)) == CUBLAS_STATUS_SUCCESS)
        return;
    }
    check(status);
  }

  bool hasEpilogue() const override {
    return matmul.epilogue != Epilogue::None;
  }

  void run(const shiplap_run_state &state) const override {
    char *workspace = matmul.scratch.in(state.buffers);
    workspace += -uintptr_t(workspace) % kWorkspaceAlignment;
    char *lhs = matmul.lhs.address.in(state.buffers);
    char *rhs = matmul.rhs.address.in(state.buffers);
    char *result = matmul.result.address.in(state.buffers);
    NvtxRange range(matmul.name);
    if (zeroBytes)
      cuda::check(driver().cuMemsetD8Async(onDevice(lhs = rhs = workspace), 0,
                                           zeroBytes, CUstream(state.stream)),
                  "clear a buffer");
    const double doubles[] = {matmul.alpha, biasWriter ? 1 : matmul.beta};
    const float singles[] = {float(doubles[0]), float(doubles[1])};
    auto scalar = [&](int i) -> const void * {
      if (matmul.dtype == SHIPLAP_F64)
        return doubles + i;
      return singles + i;
    };
    std::lock_guard lock(mutex); // The descriptor holds the bias's address.
    if (biasWriter)
      biasWriter->fill(matmul, matmul.bias->in(state.buffers), result,
                       CUstream(state.stream));
    else if (matmul.bias)
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, matmul.bias->in(state.buffers));
    if (matmul.epilogue == Epilogue::Gelu)
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, result);
    if (matmul.epilogue >= Epilogue::LhsSums)
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, matmul.extra.in(state.buffers));
    else if (hasEpilogue())
      result = matmul.extra.in(state.buffers);
    check(api.cublasLtMatmul(handle, descriptor.get(), scalar(0), rhs, a.get(),
                             lhs, b.get(), scalar(1), result, d.get(), result,
                             d.get(), &algorithm,
                             workspaceBytes ? workspace : nullptr,
                             workspaceBytes, cudaStream_t(state.stream)));
  }

private:
  void check(cublasStatus_t status) const {
    if (status != CUBLAS_STATUS_SUCCESS)
      fail(status == CUBLAS_STATUS_ALLOC_FAILED ? SHIPLAP_OUT_OF_MEMORY
                                                : SHIPLAP_DEVICE_ERROR,
           "cuBLASLt cannot compute '", matmul.name, "' (",
           dtypeName(matmul.dtype), ", ", matmul.batch, " x ", matmul.m, " x ",
           matmul.n, " x ", matmul.k,
           "): ", api.cublasLtGetStatusString(status));
  }

  cublasLtHandle_t handleFor(const Gpu &gpu) const {
    static std::mutex mutex;
    static auto &handles = *new std::map<int, cublasLtHandle_t>;
    std::lock_guard lock(mutex);
    if (!handles[gpu.ordinal])
      check(api.cublasLtCreate(&handles[gpu.ordinal]));
    return handles[gpu.ordinal];
  }

  template <typename T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) const {
    check(api.cublasLtMatmulDescSetAttribute(descriptor.get(), attribute,
                                             static_cast<const void *>(&value),
                                             sizeof(T)));
  }

  /// The library states no alignment for these, so they get its fullest.
  bool suitsEpilogue() const {
    return hasEpilogue() && !matmul.result.columnMajor && matmul.n % 8 == 0 &&
           (matmul.extra.offset | matmul.result.address.offset) %
                   abi::kGpuBufferAlignment ==
               0;
  }

  cublasLtEpilogue_t getEpilogue() const {
    bool addsBias = matmul.bias && !biasWriter;
    switch (matmul.epilogue) {
    case Epilogue::Gelu:
      return addsBias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS
                      : CUBLASLT_EPILOGUE_GELU_AUX;
    case Epilogue::GeluOnly:
      return addsBias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    case Epilogue::LhsSums:
      return CUBLASLT_EPILOGUE_BGRADB;
    case Epilogue::RhsSums:
      return CUBLASLT_EPILOGUE_BGRADA;
    default:
      return addsBias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    }
  }

  void describe(const Gpu &gpu, Request request) {
    bool isDouble = matmul.dtype == SHIPLAP_F64;
    bool tf32 = matmul.dtype == SHIPLAP_F32 && matmul.allowTf32;
    cublasLtMatmulDesc_t made;
    check(api.cublasLtMatmulDescCreate(&made,
                                       isDouble ? CUBLAS_COMPUTE_64F
                                       : tf32   ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                : CUBLAS_COMPUTE_32F,
                                       isDouble ? CUDA_R_64F : CUDA_R_32F));
    descriptor.reset(made);
    set(CUBLASLT_MATMUL_DESC_TRANSA,
        matmul.rhs.columnMajor ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB,
        matmul.lhs.columnMajor ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, getEpilogue());
    // The heuristic looks at the alignment of these addresses, and no further.
    constexpr size_t kAligned = abi::kGpuBufferAlignment;
    if (matmul.bias && !biasWriter)
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER,
          kAligned + matmul.bias->offset % kAligned);
    if (matmul.epilogue >= Epilogue::LhsSums)
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, kAligned);
    if (matmul.epilogue == Epilogue::Gelu) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, kAligned);
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, matmul.result.leading);
    }
    if (matmul.besideCollective && request != Request::Bare)
      set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, int32_t(gpu.processors(true)));
  }

  Owned<cublasLtMatrixLayoutOpaque_t> layOut(const Matrix &matrix, int64_t rows,
                                             int64_t columns) const {
    constexpr cudaDataType types[] = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF,
                                      CUDA_R_64F};
    if (!matrix.columnMajor)
      std::swap(rows, columns);
    cublasLtMatrixLayout_t made;
    check(api.cublasLtMatrixLayoutCreate(&made, types[matmul.dtypeOf(matrix)],
                                         rows, columns, matrix.leading));
    Owned<cublasLtMatrixLayoutOpaque_t> layout(made,
                                               api.cublasLtMatrixLayoutDestroy);
    if (auto count = int32_t(matmul.batch); count > 1) {
      check(api.cublasLtMatrixLayoutSetAttribute(
          made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count));
      check(api.cublasLtMatrixLayoutSetAttribute(
          made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
          &matrix.batchStride, sizeof matrix.batchStride));
    }
    return layout;
  }

  cublasStatus_t chooseAlgorithm(Request request) {
    cublasLtMatmulPreference_t made;
    check(api.cublasLtMatmulPreferenceCreate(&made));
    Owned<cublasLtMatmulPreferenceOpaque_t> preference(
        made, api.cublasLtMatmulPreferenceDestroy);
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute,
                      auto value) {
      check(api.cublasLtMatmulPreferenceSetAttribute(made, attribute, &value,
                                                     sizeof value));
    };
    // Unless told, the heuristic assumes 256 bytes.
    auto alignment = [&](const Matrix &matrix, size_t alsoOf = 0) {
      int64_t width = byteWidth(matmul.dtypeOf(matrix));
      return uint32_t(std::gcd(abi::kGpuBufferAlignment,
                               int64_t(matrix.address.offset | alsoOf) |
                                   matrix.leading * width |
                                   matrix.batchStride * width));
    };
    uint32_t result =
        alignment(matmul.result, matmul.bias ? matmul.bias->offset : 0);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(matmul.rhs));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(matmul.lhs));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result);
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(workspaceBytes));
    // The other schemes round partial sums to the result's type.
    if (request != Request::Bare)
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
             uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    cublasStatus_t status = api.cublasLtMatmulAlgoGetHeuristic(
        handle, descriptor.get(), a.get(), b.get(), d.get(), d.get(), made, 1,
        &best, &found);
    algorithm = best.algo;
    return status ? status : found ? best.state : CUBLAS_STATUS_NOT_SUPPORTED;
  }

  const CublasLt &api = CublasLt::get();
  BoundMatmul matmul;
  int64_t workspaceBytes, zeroBytes = 0;
  cublasLtHandle_t handle;
  Owned<cublasLtMatmulDescOpaque_t> descriptor{nullptr,
                                               api.cublasLtMatmulDescDestroy};
  Owned<cublasLtMatrixLayoutOpaque_t> a{nullptr, nullptr}, b{nullptr, nullptr},
      d{nullptr, nullptr};
  cublasLtMatmulAlgo_t algorithm;
  /// If set, the result starts as the bias, and the product is added to it.
  const RowRepeater *biasWriter = nullptr;
  mutable std::mutex mutex;
};

/// Some algorithms give each batch a place along a short axis of their grid.
class SplitMatmul final : public Operation {
public:
  static constexpr int64_t kMostBatches = UINT16_MAX;

  SplitMatmul(const Gpu &gpu, BoundMatmul rest) {
    while (rest.batch) {
      BoundMatmul part = rest;
      part.batch = std::min(rest.batch, kMostBatches);
      parts.emplace_back(gpu, part);
      rest.batch -= part.batch;
      for (Matrix *matrix : {&rest.lhs, &rest.rhs, &rest.result})
        matrix->address.offset +=
            part.batch * matrix->batchStride * byteWidth(rest.dtypeOf(*matrix));
    }
  }

  void run(const shiplap_run_state &state) const override {
    for (const Matmul &part : parts)
      part.run(state);
  }

private:
  std::list<Matmul> parts;
};

} // namespace

std::unique_ptr<Operation> cuda::prepareMatmul(Gpu &gpu,
                                               const BoundMatmul &matmul) {
  if (matmul.batch > SplitMatmul::kMostBatches)
    return std::make_unique<SplitMatmul>(gpu, matmul);
  return std::make_unique<Matmul>(gpu, matmul);
}
