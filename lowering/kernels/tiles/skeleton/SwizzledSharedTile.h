// Rows of a matrix as TMA leaves them in shared memory, a warpgroup's products
// with them, and the queues through which they arrive.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SWIZZLEDSHAREDTILE_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SWIZZLEDSHAREDTILE_H

#include "lowering/kernels/tiles/skeleton/Head.h"
#include "lowering/kernels/tiles/skeleton/Hopper.h"

namespace shiplap::gpu {

/// It is cut into blocks of kSheetColumns columns. Within each, piece p of row
/// r lies at piece p ^ (r % 8), so that any eight rows spread over all the
/// banks.
struct SwizzledSharedTile {
  ptx::Shared start;
  int rows, width;

  int getBytes() const { return 2 * rows * width; }
  SwizzledSharedTile from(int row, int block = 0) const {
    return {start + (block * rows + row) * kSheetPitch, rows, width};
  }
  ptx::Shared locate(uint32_t row, int piece) const {
    return start + row * kSheetPitch + 16 * (piece ^ (row % 8));
  }

  /// One thread starts the copy. What the tensor lacks becomes zero.
  void fill(const ptx::TensorMap &map, int batch, int head, int firstRow,
            ptx::Mbarrier done) const {
    UNROLLED_FOR (int block = 0; block < width / kSheetColumns; ++block)
      ptx::copyTile(from(0, block).start, map, batch, head, firstRow,
                    block * kSheetColumns, done);
  }

  // wgmma's descriptors of the operand that is `step` 16s along the depth,
  // where that counts columns, and where it counts rows.
  uint64_t describeColumns(int step) const {
    return describe(step / 4 * rows * kSheetPitch + step % 4 * 32, 16);
  }
  uint64_t describeRows(int step) const {
    return describe(step * 16 * kSheetPitch, rows * kSheetPitch);
  }

private:
  uint64_t describe(uint32_t offset, uint32_t betweenBlocks) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kBetweenEights = 8 * kSheetPitch / 16;
    uint32_t low =
        (start / 16 & 0x3fff) + (offset / 16 + (betweenBlocks << 12));
    return kSwizzle128 | kBetweenEights << 32 | low;
  }
};

template <const int &Width>
void pin(Tile<Width> &tile) {
  tile.forEach([](float &cell, int, int) { ptx::pin(cell); });
}

/// A tile of scores in 16 bits, as the left operand of a product.
struct Weights {
  uint32_t words[kMaxCells / 4];

  static int getSteps() { return shiplap_step / 16; }
  void set(Scores &tile) {
    UNROLLED_FOR (int step = 0; step < getSteps(); ++step)
      tile.pack(words + 4 * step, 0, step);
  }
  friend void pin(Weights &weights) {
    UNROLLED_FOR (int i = 0; i < 4 * getSteps(); ++i)
      ptx::pin(weights.words[i]);
  }
};

// Each of these starts one group of products.

/// product = rows x transposed columns.
inline void startRowProducts(Scores &product, SwizzledSharedTile rows,
                             SwizzledSharedTile columns) {
  product.forEach([](float &cell, int, int) { ptx::forget(cell); });
  ptx::fenceProducts();
  UNROLLED_FOR (int step = 0; step < rows.width / 16; ++step)
    ptx::multiplyShared<false>(product.cells, shiplap_step,
                               rows.describeColumns(step),
                               columns.describeColumns(step), step > 0);
  ptx::commitProducts();
}

/// sums += weights x the shared tile.
template <const int &Width>
void startWeightedSums(Tile<Width> &sums, Weights &weights,
                       SwizzledSharedTile shared) {
  pin(sums);
  pin(weights);
  ptx::fenceProducts();
  constexpr int kWidest = 2 * kSheetColumns;
  UNROLLED_FOR (int step = 0; step < Weights::getSteps(); ++step)
    UNROLLED_FOR (int column = 0; column < Width; column += kWidest)
      ptx::multiplyHeld(
          sums.getFragment(0, column / 8), min(Width - column, kWidest),
          weights.words + 4 * step,
          shared.from(0, column / kSheetColumns).describeRows(step));
  ptx::commitProducts();
}

/// Waits for all groups but the last `Left`, which used these registers.
template <int Left, typename... Registers>
void finishProducts(Registers &...registers) {
  ptx::waitForProducts<Left>();
  (pin(registers), ...);
}

/// Stores a warp's rows of a result in whole 16-byte pieces, by way of
/// kStagingBytes that are its own.
template <const int &Width>
void storeStaged(Tile<Width> &tile, ptx::Shared staging, const Matrix &matrix,
                 int firstRow) {
  if (shiplap_result_alignment < 16 || matrix.width % 8)
    return tile.store(matrix, firstRow, 0);
  SwizzledSharedTile sheet{staging, kStrip, kSheetColumns};
  uint32_t lane = ptx::rereadThread() % kWarp;
  UNROLLED_FOR (int first = 0; first < Width; first += kSheetColumns) {
    UNROLLED_FOR (int step = 0; step < kSheetColumns / 16; ++step) {
      uint32_t words[4];
      tile.pack(words, 0, first / 16 + step);
      ptx::storeMatrices(sheet.locate(lane % 16, 2 * step + lane / 16), words);
    }
    ptx::syncWarp();
    UNROLLED_FOR (int quarter = 0; quarter < 4; ++quarter) {
      int row = 4 * quarter + lane / 8, column = first + lane % 8 * 8;
      ptx::Words4 piece = ptx::loadWords(sheet.locate(row, lane % 8));
      if (firstRow + row < matrix.rows && column < matrix.width)
        ptx::global<ptx::Words4>(matrix.locate(firstRow + row, column)) = piece;
    }
    ptx::syncWarp();
  }
}

/// Hands stages of shared memory from the loading warp to the computing warps
/// and back, each with a note of its tile. Every thread has its own position.
class Queue {
public:
  /// `number` counts the kernel's queues. There are 1, 2 or 4 stages.
  Queue(int number, int stages)
      : start(ptx::getSharedMemory() + number * kQueueBytes), stages(stages) {}

  void initialize() const {
    for (uint32_t stage = 0; stage < stages; ++stage) {
      getFull(stage).initialize(1);
      getEmpty(stage).initialize(kComputingWarps);
    }
  }
  int getStage() const { return position & (stages - 1); }
  /// One of twice as many slots. With two stages or more, the loader may fill
  /// it before `push`, and the others may read it until their next `release`
  /// but one.
  int getLongerSlot() const { return position & (2 * stages - 1); }

  /// For the loading warp. One thread calls `load(barrier)`, which must copy
  /// `bytes`, unless the visit only says that a walk has ended.
  template <typename Load>
  void push(const Visit &visit, int bytes, Load load) {
    getEmpty(getStage()).wait(getParity() ^ 1);
    if (ptx::getLane() == 0) {
      // A tile's first column is a multiple of 8.
      ptx::storeWord(getNote(), !visit
                                    ? ~0U
                                    : visit.firstColumn | visit.padded << 2 |
                                          visit.masked << 1 | visit.irregular);
      getFull(getStage()).arriveExpecting(visit ? bytes : 0);
      if (visit)
        load(getFull(getStage()));
    }
    ptx::syncWarp();
    ++position;
  }

  void await() const { getFull(getStage()).wait(getParity()); }
  Visit awaitVisit() const {
    await();
    int note = ptx::shuffle(ptx::loadWord(getNote()), 0);
    return {note & -8, bool(note & 2), bool(note & 1),
            shiplap_drops_pairs && note & 4};
  }
  void release() {
    ptx::syncWarp();
    getEmpty(getStage()).arriveIf(ptx::getLane() == 0);
    ++position;
  }

private:
  static constexpr int kStageBytes = 32, kQueueBytes = 4 * kStageBytes;
  ptx::Mbarrier getFull(int stage) const {
    return {start + stage * kStageBytes};
  }
  ptx::Mbarrier getEmpty(int stage) const {
    return {getFull(stage).address + 8};
  }
  ptx::Shared getNote() const { return getFull(getStage()).address + 16; }
  uint32_t getParity() const { return position / stages & 1; }

  ptx::Shared start;
  uint32_t stages, position = 0;
};

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_SWIZZLEDSHAREDTILE_H
