// A matmul for each group, whose size is known only when the command runs.
#include "runtime/cpu/Cpu.h"
#include "runtime/cpu/Threads.h"

#include <algorithm>
#include <atomic>
#include <cstring>

using namespace shiplap;
using namespace shiplap::runtime;
using namespace shiplap::runtime::cpu;

namespace {

class GroupedMatmul final : public Operation {
public:
  GroupedMatmul(const BoundMatmul &whole, BoundMatmul::Groups groups)
      : whole(whole), groups(groups) {}

  void run(const shiplap_run_state &state) const override {
    std::vector<BoundMatmul> parts = split(state.buffers);
    int threads = threadCount(state.threads);
    // Whole products share nothing between threads. Only one so large that the
    // others could not keep the rest busy is cut.
    double enough = 0;
    for (const BoundMatmul &part : parts)
      enough += getWork(part) / (2 * threads);
    for (size_t i = 0; threads > 1 && i < parts.size(); ++i)
      while (getWork(parts[i]) > enough &&
             std::max(parts[i].m, parts[i].n) >= 2 * kBlockSide)
        parts.push_back(cutOffHalf(parts[i]));
    std::ranges::sort(parts, std::greater(), getWork);
    shiplap_run_state alone = state;
    alone.threads = 1;
    std::atomic<size_t> next = 0;
    parallelFor(threads, threads, [&](int64_t, int64_t) {
      ThreadLimit limit(1);
      for (size_t i = next++; i < parts.size(); i = next++)
        prepareMatmul(parts[i])->run(alone);
    });
  }

private:
  static constexpr int64_t kBlockSide = 64;

  static double getWork(const BoundMatmul &part) {
    return double(part.m) * double(part.n) * double(part.k + 1);
  }

  /// Along the longer side of the result.
  BoundMatmul cutOffHalf(BoundMatmul &part) const {
    BoundMatmul rest = part;
    auto side = part.m >= part.n ? &BoundMatmul::m : &BoundMatmul::n;
    part.*side = (part.*side + kBlockSide) / (2 * kBlockSide) * kBlockSide;
    rest.*side -= part.*side;
    int64_t rows = side == &BoundMatmul::m ? part.m : 0;
    int64_t columns = rows ? 0 : part.n;
    advance(rest.lhs, 0, rows, 0);
    advance(rest.rhs, 0, 0, columns);
    advance(rest.result, 0, rows, columns);
    return rest;
  }

  void advance(Matrix &matrix, int64_t group, int64_t rows,
               int64_t columns) const {
    if (matrix.columnMajor)
      std::swap(rows, columns);
    matrix.address.offset +=
        (group * matrix.batchStride + rows * matrix.leading + columns) *
        byteWidth(whole.dtype);
    matrix.batchStride = 0;
  }

  BoundMatmul select(int64_t group, int64_t begin, int64_t end) const {
    BoundMatmul part = whole;
    part.groups.reset();
    part.batch = 1;
    (groups.ofDepth ? part.k : part.m) = end - begin;
    int64_t row = groups.ofDepth ? 0 : begin, depth = begin - row;
    advance(part.lhs, 0, row, depth);
    advance(part.rhs, group, depth, 0);
    advance(part.result, group, row, 0);
    return part;
  }

  std::vector<BoundMatmul> split(void *const *buffers) const {
    std::vector<BoundMatmul> parts;
    int64_t begin = 0, length = groups.ofDepth ? whole.k : whole.m;
    for (int64_t group = 0; group < whole.batch; ++group) {
      int32_t end;
      std::memcpy(&end, groups.ends.in(buffers) + group * sizeof end,
                  sizeof end);
      if (end < begin || end > length)
        throw describeFault(abi::Fault::IndexOutOfRange, *groups.command);
      if (end > begin || groups.ofDepth)
        parts.push_back(select(group, begin, end));
      begin = end;
    }
    if (!groups.ofDepth && begin < length) // An empty sum clears the rest.
      parts.emplace_back(select(0, begin, length)).k = 0;
    return parts;
  }

  BoundMatmul whole;
  BoundMatmul::Groups groups;
};

} // namespace

std::unique_ptr<Operation>
cpu::prepareGroupedMatmul(const BoundMatmul &matmul,
                          BoundMatmul::Groups groups) {
  return std::make_unique<GroupedMatmul>(matmul, groups);
}
