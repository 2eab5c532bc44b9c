// BLAS, which is first of all the MKL inside PyTorch.
#include "runtime/core/Error.h"
#include "runtime/core/Library.h"
#include "runtime/cpu/Features.h"
#include "runtime/cpu/Gemm.h"
#include "runtime/cpu/Threads.h"

#include <climits>

using namespace shiplap::runtime;
using namespace shiplap::runtime::cpu;

namespace {

/// The Fortran interface, with 32-bit integers and the lengths of its strings.
template <typename T>
using FortranGemm = void(const char *, const char *, const int *, const int *,
                         const int *, const T *, const T *, const int *,
                         const T *, const int *, const T *, T *, const int *,
                         size_t, size_t);

struct Blas {
  explicit Blas(const Library &library) {
    library.resolve(sgemm, "sgemm_");
    library.resolve(dgemm, "dgemm_");
    if (library.has("MKL_Set_Num_Threads_Local"))
      library.resolve(setMklThreads, "MKL_Set_Num_Threads_Local");
  }

  static const Blas &get() {
    static const Blas instance = [] {
      std::optional<Library> torch = Library::ifLoaded("libtorch_cpu.so");
      return Blas(torch && torch->has("dgemm_")
                      ? *torch
                      : Library("a BLAS library",
                                {"libopenblas.so.0", "libblas.so.3"},
                                "install libopenblas0"));
    }();
    return instance;
  }

  FortranGemm<float> *sgemm;
  FortranGemm<double> *dgemm;
  int (*setMklThreads)(int) = nullptr;
};

} // namespace

static int asInt(int64_t size) {
  if (size > INT_MAX)
    fail(SHIPLAP_INVALID_ARGUMENT, "BLAS cannot take a size or stride of ",
         size);
  return int(size);
}

/// BLAS is column-major, so it computes the transpose.
template <typename T, FortranGemm<T> *Blas::*function>
static void multiply(const Gemm<T> &gemm, int threads) {
  const Blas &blas = Blas::get();
  int m = asInt(gemm.n), n = asInt(gemm.m), k = asInt(gemm.k);
  int lda = asInt(gemm.rhs.leading), ldb = asInt(gemm.lhs.leading);
  int ldc = asInt(gemm.resultLeading);
  auto alpha = T(gemm.alpha), beta = T(gemm.beta);
  ThreadLimit limit(threads);
  int previous = blas.setMklThreads ? blas.setMklThreads(threads) : 0;
  (blas.*function)(gemm.rhs.columnMajor ? "T" : "N",
                   gemm.lhs.columnMajor ? "T" : "N", &m, &n, &k, &alpha,
                   gemm.rhs.data, &lda, gemm.lhs.data, &ldb, &beta, gemm.result,
                   &ldc, 1, 1);
  if (blas.setMklThreads)
    blas.setMklThreads(previous);
}

GemmFunction<float> *cpu::findSingleGemm() {
  static GemmFunction<float> *const found = [] {
    GemmFunction<float> *blas = multiply<float, &Blas::sgemm>;
    // MKL holds back its fastest code on other makers' processors.
    if (isIntel() && Library::ifLoaded("libtorch_cpu.so") &&
        Blas::get().setMklThreads)
      return blas;
    std::string reason;
    if (GemmFunction<float> *oneDnn = findOneDnnGemm(reason))
      return oneDnn;
    try {
      Blas::get();
    } catch (const Error &) {
      fail(SHIPLAP_UNAVAILABLE, reason);
    }
    return blas;
  }();
  return found;
}

GemmFunction<double> *cpu::findDoubleGemm() {
  Blas::get();
  return multiply<double, &Blas::dgemm>;
}
