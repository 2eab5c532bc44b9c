#include "runtime/cuda/Elementwise.h"

#include <map>

using namespace shiplap::runtime;
using namespace shiplap::runtime::cuda;

static constexpr char kDivide[] = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry run(.param .u64 count, .param .u64 data, .param .f32 divisor,
                    .param .u32 isBf16) {
  .reg .pred %p<2>;
  .reg .b16 %h<1>;
  .reg .b32 %r<5>;
  .reg .f32 %f<2>;
  .reg .b64 %rd<5>;
  ld.param.u64 %rd0, [data];
  ld.param.u64 %rd1, [count];
  ld.param.f32 %f1, [divisor];
  ld.param.u32 %r0, [isBf16];
  setp.ne.u32 %p1, %r0, 0;
  mov.u32 %r1, %ctaid.x;
  mov.u32 %r2, %ntid.x;
  mov.u32 %r3, %tid.x;
  mov.u32 %r4, %nctaid.x;
  mad.lo.u32 %r1, %r1, %r2, %r3;
  cvt.u64.u32 %rd2, %r1;
  mul.wide.u32 %rd3, %r2, %r4;
next:
  setp.ge.u64 %p0, %rd2, %rd1;
  @%p0 bra done;
  mad.lo.u64 %rd4, %rd2, 2, %rd0;
  ld.global.b16 %h0, [%rd4];
  cvt.u32.u16 %r0, %h0;
  shl.b32 %r0, %r0, 16;
  mov.b32 %f0, %r0;
  @!%p1 cvt.f32.f16 %f0, %h0;
  div.rn.f32 %f0, %f0, %f1;
  @%p1 cvt.rn.bf16.f32 %h0, %f0;
  @!%p1 cvt.rn.f16.f32 %h0, %f0;
  st.global.b16 [%rd4], %h0;
  add.u64 %rd2, %rd2, %rd3;
  bra next;
done:
  ret;
}
)";

// Each thread writes two bytes at a time, which serves every width of float.
static constexpr char kRepeat[] = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry run(.param .u64 count, .param .u64 row, .param .u64 result,
                    .param .u64 rowBytes, .param .u64 rows,
                    .param .u64 rowStride, .param .u64 batchStride) {
  .reg .pred %isDone;
  .reg .b16 %bits;
  .reg .b32 %block, %threads, %thread, %blocks;
  .reg .b64 %count, %row, %result, %rowBytes, %rows, %rowStride, %batchStride;
  .reg .b64 %i, %step, %byte, %line, %batch, %address;
  ld.param.u64 %count, [count];
  ld.param.u64 %row, [row];
  ld.param.u64 %result, [result];
  ld.param.u64 %rowBytes, [rowBytes];
  ld.param.u64 %rows, [rows];
  ld.param.u64 %rowStride, [rowStride];
  ld.param.u64 %batchStride, [batchStride];
  mov.u32 %block, %ctaid.x;
  mov.u32 %threads, %ntid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %blocks, %nctaid.x;
  mad.lo.u32 %thread, %block, %threads, %thread;
  cvt.u64.u32 %i, %thread;
  mul.wide.u32 %step, %threads, %blocks;
next:
  setp.ge.u64 %isDone, %i, %count;
  @%isDone bra done;
  shl.b64 %byte, %i, 1;
  div.u64 %line, %byte, %rowBytes;
  rem.u64 %byte, %byte, %rowBytes;
  div.u64 %batch, %line, %rows;
  rem.u64 %line, %line, %rows;
  add.u64 %address, %row, %byte;
  ld.global.b16 %bits, [%address];
  add.u64 %address, %result, %byte;
  mad.lo.u64 %address, %line, %rowStride, %address;
  mad.lo.u64 %address, %batch, %batchStride, %address;
  st.global.b16 [%address], %bits;
  add.u64 %i, %i, %step;
  bra next;
done:
  ret;
}
)";

// One block reads the FaultWords::Table, whose word 0 counts those after it.
static constexpr char kReadFaults[] = R"(
.version 7.0
.target sm_80
.address_size 64
.visible .entry run(.param .u64 count, .param .u64 table, .param .u64 flag) {
  .reg .pred %isDone, %isSet, %isFirst, %anyIsSet;
  .reg .b32 %thread, %threads, %i, %words, %word, %all;
  .reg .b64 %table, %flag, %address;
  ld.param.u64 %table, [table];
  ld.param.u64 %flag, [flag];
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  ld.volatile.global.u32 %words, [%table];
  mov.u32 %i, %thread;
  mov.u32 %all, 0;
next:
  setp.ge.u32 %isDone, %i, %words;
  @%isDone bra done;
  mad.wide.u32 %address, %i, 4, %table;
  ld.volatile.global.u32 %word, [%address+4];
  or.b32 %all, %all, %word;
  add.u32 %i, %i, %threads;
  bra next;
done:
  bar.warp.sync -1;
  setp.ne.u32 %isSet, %all, 0;
  bar.red.or.pred %anyIsSet, 0, %isSet;
  selp.u32 %all, 1, 0, %anyIsSet;
  setp.eq.u32 %isFirst, %thread, 0;
  @%isFirst st.global.u32 [%flag], %all;
  ret;
}
)";

/// Never freed, as the GPU is not.
template <typename Kernel>
static const Kernel &loadOnce(const Gpu &gpu) {
  static std::mutex mutex;
  static auto &kernels = *new std::map<int, Kernel>;
  std::lock_guard lock(mutex);
  return kernels.try_emplace(gpu.ordinal, gpu).first->second;
}

ElementwiseKernel::ElementwiseKernel(const Gpu &gpu, const char *ptx)
    : maxBlocks(8 * gpu.processors(false)) {
  check(driver().cuModuleGetFunction(&function, gpu.loadPtx(ptx), "run"),
        "find a kernel");
}

template <typename... Arguments>
CUresult ElementwiseKernel::launch(CUstream stream, uint64_t count,
                                   Arguments... arguments) const {
  constexpr unsigned kThreads = 256;
  void *parameters[] = {&count, static_cast<void *>(&arguments)...};
  return driver().cuLaunchKernel(
      function, std::min(count / kThreads + 1, maxBlocks), 1, 1, kThreads, 1, 1,
      0, stream, parameters, nullptr);
}

Divider::Divider(const Gpu &gpu) : ElementwiseKernel(gpu, kDivide) {}

const Divider &Divider::of(const Gpu &gpu) { return loadOnce<Divider>(gpu); }

void Divider::divide(shiplap_dtype dtype, void *data, size_t count, int divisor,
                     CUstream stream) const {
  check(launch(stream, count, data, float(divisor),
               uint32_t(dtype == SHIPLAP_BF16)),
        "divide by the group's size");
}

RowRepeater::RowRepeater(const Gpu &gpu) : ElementwiseKernel(gpu, kRepeat) {}

const RowRepeater &RowRepeater::of(const Gpu &gpu) {
  return loadOnce<RowRepeater>(gpu);
}

void RowRepeater::fill(const BoundMatmul &matmul, const void *row, void *result,
                       CUstream stream) const {
  int64_t width = byteWidth(matmul.dtype), rowBytes = matmul.n * width;
  check(launch(stream, matmul.batch * matmul.m * rowBytes / 2, row, result,
               rowBytes, matmul.m, matmul.result.leading * width,
               matmul.result.batchStride * width),
        "write the bias of '", matmul.name, "'");
}

FaultReader::FaultReader(const Gpu &gpu)
    : ElementwiseKernel(gpu, kReadFaults) {}

const FaultReader &FaultReader::of(const Gpu &gpu) {
  return loadOnce<FaultReader>(gpu);
}

void FaultReader::read(CUdeviceptr table, void *flag, CUstream stream) const {
  check(launch(stream, /*count=*/1, table, flag), "look for faults");
}
