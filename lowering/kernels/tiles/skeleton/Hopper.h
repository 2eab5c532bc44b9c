// Every instruction of sm_90a that the skeleton names: mbarriers, TMA and
// wgmma.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_HOPPER_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_HOPPER_H

#include "lowering/kernels/tiles/skeleton/Ptx.h"

namespace shiplap::gpu::ptx {

//===----------------------------------------------------------------------===//
// Synchronisation
//===----------------------------------------------------------------------===//

template <int Count>
void lowerRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
void raiseRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/// A numbered barrier of some of the block's threads.
inline void syncAt(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
inline void arriveAt(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// Lets TMA and wgmma see this thread's earlier stores to shared memory.
inline void fenceProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Mbarrier {
  Shared address;

  void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address),
                 "r"(arrivals)
                 : "memory");
  }
  void arriveIf(bool wanted) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0;"
        " @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address),
        "r"(uint32_t{wanted})
        : "memory");
  }
  /// The phase then also waits for copies of this many bytes.
  void arriveExpecting(int bytes) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address),
        "r"(bytes)
        : "memory");
  }
  void wait(uint32_t parity) const {
    for (uint32_t done = 0; !done;)
      asm volatile("{ .reg .pred p;"
                   " mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                   " selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(address), "r"(parity)
                   : "memory");
  }
};

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

struct alignas(64) TensorMap {
  char bytes[128];
};

inline void storeFloats(Shared address, const float *four) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
}
/// The reverse of loadMatrices.
inline void storeMatrices(Shared row, const uint32_t *words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
          row),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

inline void copyTile(Shared to, const TensorMap &map, int batch, int head,
                     int row, int column, Mbarrier done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global"
               ".mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
               "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch),
               "r"(done.address)
               : "memory");
}
inline void copyBytes(Shared to, Address from, int bytes, Mbarrier done) {
  asm volatile("cp.async.bulk.shared::cluster.global"
               ".mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(done.address)
               : "memory");
}

/// Starts to add floats to global memory.
inline void addBytes(Address to, Shared from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
               " [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(to),
               "r"(from), "r"(bytes)
               : "memory");
}
/// Until this thread's additions have read their sources, or have ended.
inline void waitForSources() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
inline void waitForAdditions() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

//===----------------------------------------------------------------------===//
// The tensor cores of a warpgroup
//===----------------------------------------------------------------------===//

// LLVM does not know that wgmma is asynchronous. These keep it from moving a
// use of a register across a fence or a wait.
inline void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
inline void pin(uint32_t &word) { asm volatile("" : "+r"(word)::"memory"); }
/// Gives a register a value that nothing will read, at no cost.
inline void forget(float &value) { asm volatile("" : "=f"(value)); }

inline void fenceProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
inline void commitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/// Until at most this many of the latest groups are in flight.
template <int Left>
void waitForProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Left) : "memory");
}

#define NAMES_64                                                               \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "     \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "     \
  "%30, %31"
#define NAMES_128                                                              \
  NAMES_64                                                                     \
  ", "                                                                         \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "     \
  "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, "     \
  "%60, %61, %62, %63"
#define SUMS_8(I)                                                              \
  "+f"(d[I]), "+f"(d[(I) + 1]), "+f"(d[(I) + 2]), "+f"(d[(I) + 3])
#define SUMS_32(I) SUMS_8(I), SUMS_8((I) + 4), SUMS_8((I) + 8), SUMS_8((I) + 12)
#define SUMS_64 SUMS_32(0), SUMS_32(16)
#define SUMS_128 SUMS_64, SUMS_32(32), SUMS_32(48)
#define WGMMA(TYPE, N, ADDS, OPERANDS, ...)                                    \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " ADDS ", 0;"                   \
               " wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE         \
               "." TYPE " {" NAMES_##N "}, " OPERANDS "; }"                    \
               : SUMS_##N                                                      \
               : __VA_ARGS__)

/// d = a x b, plus d if it `adds`, for 64 rows, `columns` columns and a depth
/// of
/// 16. Depth runs along the rows of shared memory unless it is `Transposed`.
template <bool Transposed>
void multiplyShared(float *d, int columns, uint64_t a, uint64_t b, bool adds) {
#define INPUTS "l"(a), "l"(b), "r"(uint32_t{adds}), "n"(int{Transposed})
  if (columns == 64) {
    FOR_HALF_TYPE(WGMMA, 64, "%34", "%32, %33, p, 1, 1, %35, %35", INPUTS);
  } else {
    FOR_HALF_TYPE(WGMMA, 128, "%66", "%64, %65, p, 1, 1, %67, %67", INPUTS);
  }
#undef INPUTS
}

/// d += a x b, with `a` in registers and `b` transposed.
inline void multiplyHeld(float *d, int columns, const uint32_t *a, uint64_t b) {
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(1)
  if (columns == 64) {
    FOR_HALF_TYPE(WGMMA, 64, "%37", "{%32, %33, %34, %35}, %36, p, 1, 1, 1",
                  INPUTS);
  } else {
    FOR_HALF_TYPE(WGMMA, 128, "%69", "{%64, %65, %66, %67}, %68, p, 1, 1, 1",
                  INPUTS);
  }
#undef INPUTS
}

} // namespace shiplap::gpu::ptx

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_HOPPER_H
