// Every instruction that the skeleton names itself.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PTX_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PTX_H

#include "lowering/kernels/tiles/skeleton/Specialization.h"

extern "C"
    __attribute__((address_space(3), aligned(1024))) char attentionTiles[];

namespace shiplap::gpu::ptx {

/// An address in shared memory.
using Shared = uint32_t;
using Words2 = uint32_t __attribute__((ext_vector_type(2)));
using Words4 = uint32_t __attribute__((ext_vector_type(4)));
using Floats2 = float __attribute__((ext_vector_type(2)));
using Floats4 = float __attribute__((ext_vector_type(4)));

/// Expands to INSTRUCTION("f16") or INSTRUCTION("bf16").
#define FOR_HALF_TYPE(INSTRUCTION, ...)                                        \
  if (shiplap_precision == Precision::F16)                                     \
    INSTRUCTION("f16" __VA_OPT__(, ) __VA_ARGS__);                             \
  else                                                                         \
    INSTRUCTION("bf16" __VA_OPT__(, ) __VA_ARGS__)

//===----------------------------------------------------------------------===//
// Threads
//===----------------------------------------------------------------------===//

inline int getThread() { return __nvvm_read_ptx_sreg_tid_x(); }
/// The same, but nothing that follows from it moves out of a loop.
inline uint32_t rereadThread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread < 1024);
  return thread;
}
inline int getLane() { return getThread() % kWarp; }
inline int getBlock() { return __nvvm_read_ptx_sreg_ctaid_x(); }
inline int rereadBlock() {
  int block;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  return block;
}
inline int getBlockCount() { return __nvvm_read_ptx_sreg_nctaid_x(); }

inline uint32_t shuffle(uint32_t value, int lane) {
  return __nvvm_shfl_sync_idx_i32(~0U, value, lane, kWarp - 1);
}
inline float shuffleXor(float value, int lanes) {
  return __nvvm_shfl_sync_bfly_f32(~0U, value, lanes, kWarp - 1);
}
inline uint32_t ballot(bool vote) { return __nvvm_vote_ballot_sync(~0U, vote); }
/// The shuffle lets ptxas keep what depends on the warp in uniform registers.
inline int getWarp() { return shuffle(getThread() / kWarp, 0); }

inline void syncWarp() { __nvvm_bar_warp_sync(~0U); }
inline void syncBlock() { asm volatile("bar.sync 0;" ::: "memory"); }
inline bool syncBlockAny(bool vote) {
  uint32_t any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 0, p;"
               " selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(uint32_t{vote})
               : "memory");
  return any;
}

//===----------------------------------------------------------------------===//
// Numbers
//===----------------------------------------------------------------------===//

inline float exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
inline float log2(float x) { return __nvvm_lg2_approx_f(x); }

/// Two f16 or bf16 numbers, with `low` at the lower address.
inline uint32_t pack(float low, float high) {
  uint32_t pair;
#define PACK(TYPE)                                                             \
  asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low))
  FOR_HALF_TYPE(PACK);
#undef PACK
  return pair;
}
inline float unpack(uint16_t bits) {
  if (shiplap_precision == Precision::F16)
    return __builtin_bit_cast(_Float16, bits);
  return __builtin_bit_cast(float, uint32_t{bits} << 16);
}
inline uint32_t roundToTf32(float x) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}
/// Saturates, and gives 0 for NaN.
inline int64_t roundToInteger(float x) { return __nvvm_f2ll_rn(x); }

/// Makes LLVM compute a value here, though no instruction reads it.
inline void keep(float value) { asm volatile("" ::"f"(value)); }

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

template <typename T>
auto &global(Address address) {
  return *reinterpret_cast<__attribute__((address_space(1))) T *>(address);
}
// A predicate, unlike a branch, leaves the code around it in one basic block.
inline void atomicAddIf(bool wanted, Address address, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;"
               " @p red.global.add.f32 [%1], %2; }" ::"r"(uint32_t{wanted}),
               "l"(address), "f"(value));
}
inline void atomicAddIf(bool wanted, Address address, int64_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0;"
               " @p red.global.add.u64 [%1], %2; }" ::"r"(uint32_t{wanted}),
               "l"(address), "l"(value));
}
inline void atomicAdd(Address address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value));
}
/// Gives the counter's value, and adds 1 to it.
inline uint32_t drawTicket(Address counter) {
  uint32_t ticket;
  asm volatile("atom.global.add.u32 %0, [%1], 1;"
               : "=r"(ticket)
               : "l"(counter));
  return ticket;
}
inline void atomicMax(Address address, uint32_t value) {
  asm volatile("red.global.max.u32 [%0], %1;" ::"l"(address), "r"(value));
}

inline Shared getSharedMemory() {
  return reinterpret_cast<uint64_t>(attentionTiles);
}
inline uint32_t loadWord(Shared address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}
inline void loadPair(Shared address, uint32_t &first, uint32_t &second) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(first), "=r"(second)
               : "r"(address));
}
inline Words4 loadWords(Shared address) {
  uint32_t a, b, c, d;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
               : "r"(address));
  return {a, b, c, d};
}
inline void storeWord(Shared address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word));
}
inline void storeWords(Shared address, const uint32_t *four) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]));
}
inline void storeHalf(Shared address, uint16_t bits) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(bits));
}

/// Starts to copy `valid` bytes, and to fill the rest of `bytes` with zeros.
inline void copyAsync(Shared to, Address from, int bytes, int valid) {
#define COPY(CACHE, BYTES)                                                     \
  asm volatile("cp.async." CACHE ".shared.global [%0], [%1], " BYTES           \
               ", %2;" ::"r"(to),                                              \
               "l"(from), "r"(valid))
  if (bytes == 16)
    COPY("cg", "16");
  else if (bytes == 8)
    COPY("ca", "8");
  else
    COPY("ca", "4");
#undef COPY
}
inline void waitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

//===----------------------------------------------------------------------===//
// The tensor cores of one warp
//===----------------------------------------------------------------------===//

/// Four matrices of 8 rows of 16 bytes. Lane 8i + j names row j of matrix i.
inline void loadMatrices(uint32_t *words, Shared row, bool transposed = false) {
#define LOAD(TRANSPOSED)                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANSPOSED                      \
               ".shared.b16 {%0, %1, %2, %3}, [%4];"                           \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]),               \
                 "=r"(words[3])                                                \
               : "r"(row))
  if (transposed)
    LOAD(".trans");
  else
    LOAD("");
#undef LOAD
}

/// d += a x b, for 16 rows, 8 columns and a depth of 32 bytes.
inline void multiply(float *d, const uint32_t *a, const uint32_t *b) {
#define MMA(TYPE, DEPTH)                                                       \
  asm("mma.sync.aligned.m16n8k" DEPTH ".row.col.f32." TYPE "." TYPE ".f32 "    \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if (isHalf()) {
    FOR_HALF_TYPE(MMA, "16");
  } else {
    MMA("tf32", "8");
  }
#undef MMA
}

} // namespace shiplap::gpu::ptx

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PTX_H
