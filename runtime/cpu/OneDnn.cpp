#include "runtime/core/Error.h"
#include "runtime/core/Library.h"
#include "runtime/cpu/Features.h"
#include "runtime/cpu/Gemm.h"
#include "runtime/cpu/Threads.h"

#include <dlfcn.h>
#include <map>
#include <mutex>
#include <oneapi/dnnl/dnnl.h>

static_assert(DNNL_VERSION_MAJOR == 2, "oneDNN 3 has another interface");

using namespace shiplap::runtime;
using namespace shiplap::runtime::cpu;

#define ONEDNN_FUNCTIONS(X)                                                    \
  X(dnnl_sgemm)                                                                \
  X(dnnl_engine_create)                                                        \
  X(dnnl_stream_create)                                                        \
  X(dnnl_stream_destroy)                                                       \
  X(dnnl_memory_desc_init_by_strides)                                          \
  X(dnnl_memory_desc_get_size)                                                 \
  X(dnnl_memory_create)                                                        \
  X(dnnl_memory_destroy)                                                       \
  X(dnnl_memory_set_data_handle)                                               \
  X(dnnl_matmul_desc_init)                                                     \
  X(dnnl_primitive_attr_create)                                                \
  X(dnnl_primitive_attr_destroy)                                               \
  X(dnnl_primitive_attr_set_output_scales)                                     \
  X(dnnl_primitive_attr_set_post_ops)                                          \
  X(dnnl_post_ops_create)                                                      \
  X(dnnl_post_ops_append_sum)                                                  \
  X(dnnl_post_ops_destroy)                                                     \
  X(dnnl_primitive_attr_set_scratchpad_mode)                                   \
  X(dnnl_primitive_desc_create)                                                \
  X(dnnl_primitive_desc_destroy)                                               \
  X(dnnl_primitive_desc_query)                                                 \
  X(dnnl_primitive_desc_query_md)                                              \
  X(dnnl_primitive_create)                                                     \
  X(dnnl_primitive_destroy)                                                    \
  X(dnnl_primitive_execute)

static void check(dnnl_status_t status) {
  if (status != dnnl_success)
    fail(status == dnnl_out_of_memory ? SHIPLAP_OUT_OF_MEMORY
                                      : SHIPLAP_DEVICE_ERROR,
         "oneDNN's matmul failed with status ", int(status));
}

namespace {

struct OneDnn {
  OneDnn() {
    // The wheel brings its own beside the runtime, with the loader that it
    // links.
    dlopen((Library::runtimeFolder() + "/libOpenCL.so.1").c_str(), RTLD_LAZY);
    Library library(
        "oneDNN, the matmul library",
        {Library::runtimeFolder() + "/libdnnl.so.2", "libdnnl.so.2"},
        "install libdnnl2");
    ONEDNN_FUNCTIONS(SHIPLAP_RESOLVE)
    check(dnnl_engine_create(&engine, dnnl_cpu, 0));
  }

  static const OneDnn &get() {
    static const OneDnn instance;
    return instance;
  }

  ONEDNN_FUNCTIONS(SHIPLAP_DECLARE)
  dnnl_engine_t engine;
};

/// A primitive for one number of threads, with all that one run of it needs.
class Primitive {
public:
  Primitive(const Primitive &) = delete;

  /// Null if oneDNN has only its reference code for this product.
  static std::unique_ptr<Primitive> create(const BoundMatmul &matmul) {
    std::unique_ptr<Primitive> primitive(new Primitive);
    return primitive->build(matmul) ? std::move(primitive) : nullptr;
  }

  ~Primitive() {
    for (const dnnl_exec_arg_t &argument : arguments)
      api.dnnl_memory_destroy(argument.memory);
    api.dnnl_primitive_destroy(primitive);
    api.dnnl_primitive_desc_destroy(choice);
    api.dnnl_stream_destroy(stream);
    api.dnnl_primitive_attr_destroy(attributes);
    api.dnnl_post_ops_destroy(postOps);
  }

  void run(const BoundMatmul &matmul, void *const *buffers) {
    void *data[] = {
        matmul.lhs.address.in(buffers), matmul.rhs.address.in(buffers),
        matmul.result.address.in(buffers), threadScratch(scratchBytes),
        matmul.bias ? matmul.bias->in(buffers) : nullptr};
    for (size_t i = 0; i < arguments.size(); ++i)
      check(api.dnnl_memory_set_data_handle(arguments[i].memory, data[i]));
    check(api.dnnl_primitive_execute(primitive, stream, int(arguments.size()),
                                     arguments.data()));
  }

private:
  Primitive() = default;

  void setAttributes(float alpha, float beta) {
    check(api.dnnl_primitive_attr_create(&attributes));
    check(api.dnnl_primitive_attr_set_scratchpad_mode(
        attributes, dnnl_scratchpad_mode_user));
    if (alpha != 1)
      check(
          api.dnnl_primitive_attr_set_output_scales(attributes, 1, 0, &alpha));
    if (beta == 0)
      return;
    check(api.dnnl_post_ops_create(&postOps));
    check(api.dnnl_post_ops_append_sum(postOps, beta));
    check(api.dnnl_primitive_attr_set_post_ops(attributes, postOps));
  }

  bool build(const BoundMatmul &matmul) {
    setAttributes(float(matmul.alpha), float(matmul.beta));
    auto describe = [&](const Matrix &matrix, int64_t rows, int64_t columns) {
      int64_t span = matrix.leading * (matrix.columnMajor ? columns : rows);
      dnnl_dims_t sizes = {matrix.batchStride ? matmul.batch : 1, rows,
                           columns};
      dnnl_dims_t strides = {matrix.batchStride ? matrix.batchStride : span,
                             matrix.columnMajor ? 1 : matrix.leading,
                             matrix.columnMajor ? matrix.leading : 1};
      int skip = matmul.batch == 1;
      bool isWide = matmul.dtypeOf(matrix) == SHIPLAP_F32;
      dnnl_memory_desc_t result{};
      valid &=
          api.dnnl_memory_desc_init_by_strides(&result, 3 - skip, sizes + skip,
                                               isWide ? dnnl_f32 : dnnl_bf16,
                                               strides + skip) == dnnl_success;
      return result;
    };
    dnnl_memory_desc_t lhs = describe(matmul.lhs, matmul.m, matmul.k);
    dnnl_memory_desc_t rhs = describe(matmul.rhs, matmul.k, matmul.n);
    dnnl_memory_desc_t result = describe(matmul.result, matmul.m, matmul.n);
    dnnl_memory_desc_t bias = describe({{}, false, matmul.n, 0}, 1, matmul.n);
    dnnl_matmul_desc_t operation;
    const char *implementation;
    if (!valid ||
        api.dnnl_matmul_desc_init(&operation, &lhs, &rhs,
                                  matmul.bias ? &bias : nullptr, &result) ||
        api.dnnl_primitive_desc_create(&choice, &operation, attributes,
                                       api.engine, nullptr) ||
        api.dnnl_primitive_desc_query(choice, dnnl_query_impl_info_str, 0,
                                      static_cast<void *>(&implementation)) ||
        std::string_view(implementation).starts_with("ref"))
      return false;
    check(api.dnnl_primitive_create(&primitive, choice));
    check(
        api.dnnl_stream_create(&stream, api.engine, dnnl_stream_default_flags));
    const dnnl_memory_desc_t *scratch =
        api.dnnl_primitive_desc_query_md(choice, dnnl_query_scratchpad_md, 0);
    scratchBytes = api.dnnl_memory_desc_get_size(scratch);
    addArgument(DNNL_ARG_SRC, lhs);
    addArgument(DNNL_ARG_WEIGHTS, rhs);
    addArgument(DNNL_ARG_DST, result);
    addArgument(DNNL_ARG_SCRATCHPAD, *scratch);
    if (matmul.bias)
      addArgument(DNNL_ARG_BIAS, bias);
    return true;
  }

  void addArgument(int role, const dnnl_memory_desc_t &description) {
    dnnl_memory_t memory;
    check(api.dnnl_memory_create(&memory, &description, api.engine,
                                 DNNL_MEMORY_NONE));
    arguments.push_back({role, memory});
  }

  const OneDnn &api = OneDnn::get();
  bool valid = true;
  dnnl_primitive_attr_t attributes = nullptr;
  dnnl_post_ops_t postOps = nullptr;
  dnnl_primitive_desc_t choice = nullptr;
  dnnl_primitive_t primitive = nullptr;
  dnnl_stream_t stream = nullptr;
  size_t scratchBytes = 0;
  std::vector<dnnl_exec_arg_t> arguments;
};

class Matmul final : public Operation {
public:
  Matmul(const BoundMatmul &matmul, std::unique_ptr<Primitive> first)
      : matmul(matmul) {
    idle.emplace(threadCount(0), std::move(first));
  }

  void run(const shiplap_run_state &state) const override {
    int threads = threadCount(state.threads);
    ThreadLimit limit(threads);
    std::unique_lock lock(mutex);
    auto node = idle.extract(threads);
    lock.unlock();
    if (!node) {
      Pool fresh;
      node = fresh.extract(fresh.emplace(threads, Primitive::create(matmul)));
      check(node.mapped() ? dnnl_success : dnnl_unimplemented);
    }
    node.mapped()->run(matmul, state.buffers);
    lock.lock();
    idle.insert(std::move(node));
  }

private:
  /// By number of threads. A run takes one out, so runs may be concurrent.
  using Pool = std::multimap<int, std::unique_ptr<Primitive>>;
  BoundMatmul matmul;
  mutable std::mutex mutex;
  mutable Pool idle;
};

} // namespace

static void multiply(const Gemm<float> &gemm, int threads) {
  ThreadLimit limit(threads);
  check(OneDnn::get().dnnl_sgemm(
      gemm.lhs.columnMajor ? 'T' : 'N', gemm.rhs.columnMajor ? 'T' : 'N',
      gemm.m, gemm.n, gemm.k, float(gemm.alpha), gemm.lhs.data,
      gemm.lhs.leading, gemm.rhs.data, gemm.rhs.leading, float(gemm.beta),
      gemm.result, gemm.resultLeading));
}

GemmFunction<float> *cpu::findOneDnnGemm(std::string &reason) try {
  OneDnn::get();
  return multiply;
} catch (const Error &error) {
  reason = error.what();
  return nullptr;
}

std::unique_ptr<Operation> cpu::prepareOneDnn(const BoundMatmul &matmul) {
  // Without bf16 instructions, widening to fp32 is faster than oneDNN's code.
  bool wanted = matmul.dtype == SHIPLAP_BF16 && hasFeature("avx512bf16");
  std::string reason;
  if (!wanted || matmul.k == 0 || !findOneDnnGemm(reason))
    return nullptr;
  std::unique_ptr<Primitive> first = Primitive::create(matmul);
  return first ? std::make_unique<Matmul>(matmul, std::move(first)) : nullptr;
}
