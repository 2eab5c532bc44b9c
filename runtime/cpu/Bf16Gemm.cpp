// Large bf16 products on AMD processors. oneDNN 2 is as fast on one thread, but
// gains less from a second.
//
// A task is a tile of the result. For each stretch of the depth it packs its
// columns of `rhs`, which stay in the L2 cache, and then one panel of `lhs`
// after another. The depth is cut alike for any number of threads.
#include "runtime/cpu/Features.h"
#include "runtime/cpu/Gemm.h"
#include "runtime/cpu/Threads.h"

#include <algorithm>
#include <immintrin.h>

using namespace shiplap::runtime;
using namespace shiplap::runtime::cpu;

#define WITH_BF16                                                              \
  __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

/// A panel has this many rows of `lhs` or columns of `rhs`, its lines. For each
/// two steps of the depth, it holds a word of each line.
static constexpr int64_t kLines = 32;
/// The rows whose sums are in registers together.
static constexpr int64_t kRows = 8;
static constexpr int64_t kStretch = 512, kMostColumns = 512, kMostRows = 1024;
/// With fewer rows or columns, packing takes much of the time.
static constexpr int64_t kLeastSide = 128;

static int64_t divideUp(int64_t size, int64_t unit) {
  return (size + unit - 1) / unit;
}

/// The multiple of 32 that cuts `size` most evenly into that many parts.
static int64_t cutInto(int64_t size, int64_t parts) {
  return divideUp(divideUp(size, parts), kLines) * kLines;
}

static __mmask32 getFirst(int64_t count) {
  return (uint64_t(1) << std::clamp<int64_t>(count, 0, 32)) - 1;
}

namespace {

/// Some lines of an operand, over a stretch of the depth.
struct Lines {
  const uint16_t *data;
  /// If so, `leading` parts the lines, and otherwise the steps of the depth.
  bool isDenseInDepth;
  int64_t leading, count, depth;

  Lines take(int64_t first, int64_t most, int64_t from, int64_t steps) const {
    return {data + (isDenseInDepth ? first * leading + from
                                   : from * leading + first),
            isDenseInDepth, leading, std::min(most, count - first),
            std::min(steps, depth - from)};
  }
};

/// Asks for a panel's memory a cache line at a time, between other work.
struct PanelFetcher {
  explicit PanelFetcher(const Lines &lines)
      : run(lines.data), leading(lines.leading),
        length((lines.isDenseInDepth ? lines.depth : lines.count) + 31),
        runs(lines.count <= 0       ? 0
             : lines.isDenseInDepth ? lines.count
                                    : lines.depth) {}

  void step() {
    if (!runs)
      return;
    __builtin_prefetch(run + at, 0, 2);
    if ((at += 32) >= length) {
      at = 0;
      run += leading;
      --runs;
    }
  }

  const uint16_t *run;
  int64_t leading, length, runs, at = 0;
};

/// Where a tile's sums come from and go to.
struct Ends {
  /// Those of earlier stretches, with `kMostColumns` in a row.
  float *partial;
  bool isFirst, isLast;
  char *result;
  const uint16_t *bias;
  int64_t rows, columns;
};

} // namespace

WITH_BF16 static __m512i readHalves(const uint16_t *from, int64_t count) {
  return count >= 32 ? _mm512_loadu_si512(from)
                     : _mm512_maskz_loadu_epi16(getFirst(count), from);
}

WITH_BF16 static __m512 widenHalves(const uint16_t *from, __mmask16 mask) {
  return _mm512_cvtpbh_ps(__m256bh(_mm256_maskz_loadu_epi16(mask, from)));
}

/// Each round interleaves the first half of the rows with the second.
WITH_BF16 static inline void transposeWords(__m512i (&rows)[16]) {
  __m512i low =
      _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m512i next[16];
#pragma GCC unroll 16
    for (int row = 0; row < 16; ++row)
      next[row] = _mm512_permutex2var_epi32(rows[row / 2], row % 2 ? high : low,
                                            rows[row / 2 + 8]);
    std::ranges::copy(next, rows);
  }
}

/// Fills panels that lie `pitch` vectors apart, with zeros past the ends.
WITH_BF16 static void pack(const Lines &lines, __m512i *panels, int64_t pitch) {
  const auto [data, isDenseInDepth, leading, count, depth] = lines;
  if (isDenseInDepth) {
    for (int64_t first = 0; first < cutInto(count, 1); first += 16)
      for (int64_t step = 0; step < depth; step += 32) {
        __m512i words[16];
#pragma GCC unroll 16
        for (int64_t i = 0; i < 16; ++i) {
          const uint16_t *from = data + (first + i) * leading + step;
          if (first + 16 < count)
            __builtin_prefetch(from + 16 * leading, 0, 2);
          words[i] = readHalves(from, first + i < count ? depth - step : 0);
        }
        transposeWords(words);
        __m512i *to = panels + first / kLines * pitch + step + first / 16 % 2;
#pragma GCC unroll 16
        for (int64_t i = 0; i < 16; ++i)
          to[2 * i] = words[i];
      }
    return;
  }
  __m512i low = _mm512_add_epi32(
      _mm512_mullo_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,
                                           12, 13, 14, 15),
                         _mm512_set1_epi32(0x10001)),
      _mm512_set1_epi32(32 << 16));
  __m512i high = _mm512_add_epi16(low, _mm512_set1_epi16(16));
  for (int64_t step = 0; step < depth; step += 2)
    for (int64_t first = 0; first < count; first += kLines) {
      const uint16_t *from = data + step * leading + first;
      __builtin_prefetch(from + 8 * leading);
      __builtin_prefetch(from + 9 * leading);
      __m512i even = readHalves(from, count - first);
      __m512i odd =
          readHalves(from + leading, step + 1 < depth ? count - first : 0);
      __m512i *to = panels + first / kLines * pitch + step;
      to[0] = _mm512_permutex2var_epi16(even, low, odd);
      to[1] = _mm512_permutex2var_epi16(even, high, odd);
    }
}

namespace {

class Bf16Matmul final : public Operation {
public:
  explicit Bf16Matmul(const BoundMatmul &matmul) : matmul(matmul) {}

  void run(const shiplap_run_state &state) const override {
    int threads = threadCount(state.threads);
    int64_t down = divideUp(matmul.m, kMostRows);
    int64_t across = divideUp(matmul.n, kMostColumns);
    // A few tasks are best the same number for each thread.
    for (int64_t tasks; (tasks = matmul.batch * down * across) % threads &&
                        tasks < int64_t(8) * threads;) {
      bool cutsRows = matmul.m * across >= matmul.n * down;
      if ((cutsRows ? matmul.m / down : matmul.n / across) <= kLines)
        break;
      ++(cutsRows ? down : across);
    }
    int64_t rows = cutInto(matmul.m, down), columns = cutInto(matmul.n, across);
    down = divideUp(matmul.m, rows);
    across = divideUp(matmul.n, columns);
    parallelFor(
        threads, matmul.batch * down * across, [&](int64_t begin, int64_t end) {
          for (int64_t task = begin; task < end; ++task)
            runTile(state.buffers, task / down / across, task % down * rows,
                    rows, task / down % across * columns, columns);
        });
  }

private:
  void runTile(void *const *buffers, int64_t item, int64_t top, int64_t rows,
               int64_t left, int64_t columns) const;
  WITH_BF16 void multiplyBlock(const uint32_t *lhs, const __m512i *rhs,
                               int64_t depth, const Ends &ends, int64_t row,
                               int64_t column, PanelFetcher &fetcher) const;
  WITH_BF16 void finish(__m512 sums, char *to, const uint16_t *bias,
                        __mmask16 mask) const;

  BoundMatmul matmul;
};

} // namespace

inline void Bf16Matmul::finish(__m512 sums, char *to, const uint16_t *bias,
                               __mmask16 mask) const {
  bool isWide = matmul.resultDtype == SHIPLAP_F32;
  sums *= float(matmul.alpha);
  if (bias)
    sums += widenHalves(bias, mask);
  else if (matmul.beta != 0)
    sums += float(matmul.beta) *
            (isWide ? _mm512_maskz_loadu_ps(mask, to)
                    : widenHalves(reinterpret_cast<uint16_t *>(to), mask));
  if (isWide)
    _mm512_mask_storeu_ps(to, mask, sums);
  else
    _mm256_mask_storeu_epi16(to, mask, __m256i(_mm512_cvtneps_pbh(sums)));
}

void Bf16Matmul::multiplyBlock(const uint32_t *lhs, const __m512i *rhs,
                               int64_t depth, const Ends &ends, int64_t row,
                               int64_t column, PanelFetcher &fetcher) const {
  int64_t bytes = byteWidth(matmul.resultDtype);
  int64_t pitch = matmul.result.leading * bytes;
  float *partial = ends.partial + row * kMostColumns + column * kRows;
  char *result = ends.result + row * pitch + column * bytes;
  for (int64_t i = 0; i < 2 * kRows; ++i) {
    if (!ends.isFirst || !ends.isLast)
      __builtin_prefetch(partial + 16 * i);
    if (ends.isLast)
      __builtin_prefetch(result + i / 2 * pitch + i % 2 * (32 * bytes - 1));
  }

  __m512 sums[kRows][2] = {};
  for (int64_t step = 0; step < depth; step += 2) {
    if (step % 16 == 0)
      fetcher.step();
    auto low = __m512bh(rhs[step]), high = __m512bh(rhs[step + 1]);
#pragma GCC unroll 8
    for (int64_t i = 0; i < kRows; ++i) {
      auto pair = __m512bh(_mm512_set1_epi32(int(lhs[16 * step + i])));
      sums[i][0] = _mm512_dpbf16_ps(sums[i][0], pair, low);
      sums[i][1] = _mm512_dpbf16_ps(sums[i][1], pair, high);
    }
  }

  __mmask32 inside = getFirst(ends.columns - column);
#pragma GCC unroll 16
  for (int64_t i = 0; i < 2 * kRows; ++i) {
    __m512 total = sums[i / 2][i % 2];
    int64_t offset = i % 2 * 16;
    if (!ends.isFirst)
      total += _mm512_load_ps(partial + 16 * i);
    if (!ends.isLast)
      _mm512_store_ps(partial + 16 * i, total);
    else if (row + i / 2 < ends.rows)
      finish(total, result + i / 2 * pitch + offset * bytes,
             ends.bias ? ends.bias + column + offset : nullptr,
             inside >> offset);
  }
}

void Bf16Matmul::runTile(void *const *buffers, int64_t item, int64_t top,
                         int64_t rows, int64_t left, int64_t columns) const {
  auto getLines = [&](const Matrix &matrix, bool isRhs, int64_t count) {
    return Lines{reinterpret_cast<uint16_t *>(matrix.address.in(buffers)) +
                     item * matrix.batchStride,
                 matrix.columnMajor == isRhs, matrix.leading, count, matmul.k};
  };
  Lines lhs =
      getLines(matmul.lhs, false, matmul.m).take(top, rows, 0, matmul.k);
  Lines rhs =
      getLines(matmul.rhs, true, matmul.n).take(left, columns, 0, matmul.k);
  int64_t depth = cutInto(matmul.k, divideUp(matmul.k, kStretch));
  // Two more vectors keep the panels from sharing the cache's sets.
  int64_t pitch = depth + 2, panels = 1 + columns / kLines;
  auto *lhsPanel = static_cast<__m512i *>(threadScratch(
      sizeof(__m512i) * panels * pitch +
      (depth < matmul.k ? sizeof(float) * rows * kMostColumns : 0)));
  __m512i *rhsPanels = lhsPanel + pitch;
  Ends ends{
      .partial = reinterpret_cast<float *>(lhsPanel + panels * pitch),
      .result = reinterpret_cast<char *>(matmul.result.address.in(buffers)) +
                (item * matmul.result.batchStride +
                 top * matmul.result.leading + left) *
                    byteWidth(matmul.resultDtype),
      .bias =
          matmul.bias
              ? reinterpret_cast<uint16_t *>(matmul.bias->in(buffers)) + left
              : nullptr,
      .rows = lhs.count,
      .columns = rhs.count};

  for (int64_t from = 0; from < matmul.k; from += depth) {
    ends.isFirst = from == 0;
    ends.isLast = from + depth >= matmul.k;
    pack(rhs.take(0, columns, from, depth), rhsPanels, pitch);
    for (int64_t first = 0; first < lhs.count; first += kLines) {
      Lines own = lhs.take(first, kLines, from, depth);
      pack(own, lhsPanel, pitch);
      PanelFetcher fetcher(lhs.take(first + kLines, kLines, from, depth));
      for (int64_t row = 0; row < own.count; row += kRows)
        for (int64_t column = 0; column < rhs.count; column += kLines)
          multiplyBlock(reinterpret_cast<uint32_t *>(lhsPanel) + row,
                        rhsPanels + column / kLines * pitch, own.depth, ends,
                        first + row, column, fetcher);
    }
  }
}

std::unique_ptr<Operation> cpu::prepareBf16Gemm(const BoundMatmul &matmul) {
  // Intel's processors have AMX, or else slow bf16 instructions.
  if (matmul.dtype != SHIPLAP_BF16 || isIntel() || !hasFeature("avx512bf16") ||
      std::min({matmul.m, matmul.n, matmul.k}) < kLeastSide)
    return nullptr;
  return std::make_unique<Bf16Matmul>(matmul);
}
