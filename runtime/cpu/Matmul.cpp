// Batches, biases and 16-bit floats, on top of a library's gemm.
#include "runtime/cpu/Cpu.h"
#include "runtime/cpu/Gemm.h"
#include "runtime/cpu/Halves.h"
#include "runtime/cpu/MatmulTasks.h"
#include "runtime/cpu/Threads.h"

#include <algorithm>

using namespace shiplap::runtime;
using namespace shiplap::runtime::cpu;

/// Calls `body(row)` for each row, on several threads if there is enough to do.
template <typename Body>
static void forRows(int threads, int64_t rows, int64_t columns, Body body) {
  constexpr int64_t kParallelElements = 1 << 15;
  parallelFor(rows * columns < kParallelElements ? 1 : threads, rows,
              [&](int64_t begin, int64_t end) {
                for (int64_t row = begin; row < end; ++row)
                  body(row);
              });
}

namespace {

/// `T` holds an operand's element; `Wide` is what the library computes in.
template <typename T, typename Wide, typename Result = T>
class Matmul final : public Operation {
public:
  Matmul(const BoundMatmul &matmul, GemmFunction<Wide> *multiply)
      : matmul(matmul), multiply(multiply) {}

  void run(const shiplap_run_state &state) const override {
    constexpr double kParallelWork = 1 << 17;
    int64_t batch = matmul.batch;
    int threads = getWork(matmul) * double(batch) < kParallelWork
                      ? 1
                      : threadCount(state.threads);
    auto [whole, blocks] = cutBatch(matmul, batch, threads);
    parallelFor(threads, whole, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item)
        runRows(item, 0, matmul.m, state.buffers, 1);
    });
    if (blocks == 0) {
      for (int64_t item = whole; item < batch; ++item)
        runRows(item, 0, matmul.m, state.buffers, threads);
      return;
    }
    parallelFor(
        threads, (batch - whole) * blocks, [&](int64_t begin, int64_t end) {
          for (int64_t task = begin; task < end; ++task)
            runRows(whole + task / blocks, matmul.m * (task % blocks) / blocks,
                    matmul.m * (task % blocks + 1) / blocks, state.buffers, 1);
        });
  }

private:
  void runRows(int64_t item, int64_t first, int64_t end, void *const *buffers,
               int threads) const {
    auto locate = [&](const Matrix &matrix) {
      return reinterpret_cast<T *>(matrix.address.in(buffers)) +
             item * matrix.batchStride;
    };
    Gemm<T, Result> gemm{
        end - first,
        matmul.n,
        matmul.k,
        {locate(matmul.lhs), matmul.lhs.columnMajor, matmul.lhs.leading},
        {locate(matmul.rhs), matmul.rhs.columnMajor, matmul.rhs.leading},
        reinterpret_cast<Result *>(matmul.result.address.in(buffers)) +
            item * matmul.result.batchStride,
        matmul.result.leading,
        matmul.alpha,
        matmul.bias ? 1 : matmul.beta};
    gemm.lhs.data = gemm.lhs.at(first, 0);
    gemm.result += first * gemm.resultLeading;
    const T *bias =
        matmul.bias ? reinterpret_cast<T *>(matmul.bias->in(buffers)) : nullptr;
    std::vector<T> zeros;
    if (gemm.k == 0) { // An empty sum is one product of zeros.
      zeros.resize(std::max(gemm.m, gemm.n));
      gemm.k = 1;
      gemm.lhs = {zeros.data(), false, 1};
      gemm.rhs = {zeros.data(), false, gemm.n};
    }
    if (bias && std::is_same_v<T, Wide>)
      forRows(threads, gemm.m, gemm.n, [&](int64_t row) {
        std::copy_n(bias, gemm.n, gemm.result + row * gemm.resultLeading);
      });
    if constexpr (std::is_same_v<T, Wide>)
      multiply(gemm, threads);
    else
      multiplyWidened(gemm, bias, threads);
  }

  /// Works in tiles, so that its fp32 copies take little memory.
  void multiplyWidened(const Gemm<T, Result> &gemm, const T *bias,
                       int threads) const {
    auto evenTile = [](int64_t size, int64_t most) {
      int64_t tiles = (size + most - 1) / most;
      return ((size + tiles - 1) / tiles + 15) / 16 * 16;
    };
    int64_t tileM = evenTile(gemm.m, 1024), tileN = evenTile(gemm.n, 1024);
    int64_t tileK = evenTile(gemm.k, 512);
    auto *lhs = static_cast<float *>(threadScratch(
        sizeof(float) * ((tileM + tileN) * tileK + tileM * tileN)));
    float *rhs = lhs + tileM * tileK, *sums = rhs + tileK * tileN;
    auto widenTile = [&](const Operand<T> &operand, int64_t row, int64_t column,
                         int64_t rows, int64_t columns, float *to) {
      if (operand.columnMajor)
        std::swap(rows, columns);
      forRows(threads, rows, columns, [&](int64_t line) {
        widen(matmul.dtype, operand.at(row, column) + line * operand.leading,
              to + line * columns, columns);
      });
      return Operand<float>{to, operand.columnMajor, columns};
    };

    for (int64_t i = 0; i < gemm.m; i += tileM) {
      for (int64_t j = 0; j < gemm.n; j += tileN) {
        int64_t m = std::min(tileM, gemm.m - i),
                n = std::min(tileN, gemm.n - j);
        auto multiplyInto = [&](float *tile, int64_t leading) {
          for (int64_t p = 0; p < gemm.k; p += tileK) {
            int64_t k = std::min(tileK, gemm.k - p);
            multiply({m, n, k, widenTile(gemm.lhs, i, p, m, k, lhs),
                      widenTile(gemm.rhs, p, j, k, n, rhs), tile, leading,
                      gemm.alpha, p > 0 ? 1 : gemm.beta},
                     threads);
          }
        };
        Result *corner = gemm.result + i * gemm.resultLeading + j;
        if constexpr (std::is_same_v<Result, float>) {
          multiplyInto(corner, gemm.resultLeading);
        } else {
          if (bias)
            widenTile({bias, false, 0}, 0, j, m, n, sums);
          else if (gemm.beta != 0)
            widenTile({corner, false, gemm.resultLeading}, 0, 0, m, n, sums);
          multiplyInto(sums, n);
          forRows(threads, m, n, [&](int64_t row) {
            narrow(matmul.dtype, sums + row * n,
                   corner + row * gemm.resultLeading, n);
          });
        }
      }
    }
  }

  BoundMatmul matmul;
  GemmFunction<Wide> *multiply;
};

} // namespace

std::unique_ptr<Operation> cpu::prepareMatmul(const BoundMatmul &matmul) {
  if (std::unique_ptr<Operation> own = prepareBf16Gemm(matmul))
    return own;
  if (std::unique_ptr<Operation> primitive = prepareOneDnn(matmul))
    return primitive;
  if (matmul.dtype == SHIPLAP_F64)
    return std::make_unique<Matmul<double, double>>(matmul, findDoubleGemm());
  GemmFunction<float> *multiply = findSmallGemm(matmul);
  if (!multiply)
    multiply = findSingleGemm();
  if (matmul.dtype == SHIPLAP_F32)
    return std::make_unique<Matmul<float, float>>(matmul, multiply);
  if (matmul.resultDtype == SHIPLAP_F32)
    return std::make_unique<Matmul<uint16_t, float, float>>(matmul, multiply);
  return std::make_unique<Matmul<uint16_t, float>>(matmul, multiply);
}
