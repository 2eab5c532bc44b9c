// A matmul for each group, whose size is known only when the command runs.
#include "runtime/cpu/Cpu.h"
#include "runtime/cpu/MatmulTasks.h"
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
    cutGroups(parts, threads,
              [&](BoundMatmul &part, int64_t rows, int64_t columns) {
                advance(part.lhs, 0, rows, 0);
                advance(part.rhs, 0, 0, columns);
                advance(part.result, 0, rows, columns);
              });
    std::ranges::sort(parts, std::greater(), getWork<BoundMatmul>);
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
