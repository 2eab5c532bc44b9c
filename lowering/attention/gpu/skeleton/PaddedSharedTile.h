// Rows of a matrix in shared memory, and a warp's products with them.
#ifndef SHIPLAP_LOWERING_ATTENTION_GPU_SKELETON_PADDEDSHAREDTILE_H
#define SHIPLAP_LOWERING_ATTENTION_GPU_SKELETON_PADDEDSHAREDTILE_H

#include "lowering/attention/gpu/skeleton/Tile.h"

namespace shiplap::gpu {

struct PaddedSharedTile {
  ptx::Shared start;
  int pitch;

  PaddedSharedTile from(int row, int column = 0) const {
    return {locate(row, column * getElementBytes()), pitch};
  }
  ptx::Shared locate(int row, int byte) const {
    return start + row * pitch + byte;
  }

  /// The block starts to copy `rows` rows. What the matrix lacks becomes zero.
  void fill(const Matrix &matrix, int firstRow, int rows) const {
    int piece = shiplap_input_alignment;
    int rowBytes = pitch - getPitch(0, 0);
    int validBytes = matrix.width * getElementBytes();
    uint32_t perRow = rowBytes / piece, pieces = rows * perRow;
    auto copy = [&](int row, int byte) {
      int valid =
          validBytes == rowBytes ? piece : min(piece, validBytes - byte);
      bool inside = firstRow + row < matrix.rows && valid > 0;
      Address from = matrix.locate(firstRow + row, 0) + byte;
      if (piece == 2)
        ptx::storeHalf(locate(row, byte),
                       inside ? ptx::global<uint16_t>(from) : 0);
      else
        ptx::copyAsync(locate(row, byte), inside ? from : matrix.data, piece,
                       inside ? valid : 0);
    };
    uint32_t thread = ptx::getThread();
    constexpr int kMostUnrolled = 8;
    if (shiplap_threads % perRow || pieces % shiplap_threads ||
        pieces / shiplap_threads > kMostUnrolled) {
      for (uint32_t i = thread; i < pieces; i += shiplap_threads)
        copy(i / perRow, i % perRow * piece);
      return;
    }
    UNROLLED_FOR (int row = 0; row < rows; row += shiplap_threads / perRow)
      copy(thread / perRow + row, thread % perRow * piece);
  }
};

/// `Count` registers of an operand, ready for the tensor cores.
template <int Count>
struct Operand {
  uint32_t words[Count];
  /// In full precision, what rounding to TF32 took from `words`.
  uint32_t rest[Count];

  /// To be called once `words` holds elements.
  void round() {
    if (isHalf())
      return;
    UNROLLED_FOR (int i = 0; i < Count; ++i) {
      float exact = asFloat(words[i]);
      words[i] = ptx::roundToTf32(exact);
      rest[i] = asBits(exact - asFloat(words[i]));
    }
  }
};

/// sums += left x the 8 columns that start at register `first` of `right`.
inline void multiplyFragment(float *sums, const Operand<4> &left,
                             const Operand<4> &right, int first) {
  if (shiplap_precision != Precision::F32)
    return ptx::multiply(sums, left.words, right.words + first);
  // Tensor cores truncate their sums, which over a long row would add up to
  // more than f32's rounding does.
  float part[4] = {};
  ptx::multiply(part, left.rest, right.words + first);
  ptx::multiply(part, left.words, right.rest + first);
  ptx::multiply(part, left.words, right.words + first);
  UNROLLED_FOR (int i = 0; i < 4; ++i)
    sums[i] += part[i];
}

/// product = rows x transposed columns, where both have `width` elements.
inline void multiplyRows(Scores &product, PaddedSharedTile rows,
                         PaddedSharedTile columns, int width) {
  int lane = ptx::getLane();
  ptx::Shared left = rows.locate(lane % 16, lane / 16 * 16);
  // With only 8 columns, the last two matrices repeat the first two.
  ptx::Shared right = columns.locate((lane / 16 * 8 + lane % 8) % shiplap_step,
                                     lane / 8 % 2 * 16);
  auto multiplyAt = [&](int byte) {
    Operand<4> strips[kMaxRows / 2];
    UNROLLED_FOR (int strip = 0; strip < shiplap_strips; ++strip) {
      ptx::loadMatrices(strips[strip].words,
                        left + strip * kStrip * rows.pitch + byte);
      strips[strip].round();
    }
    UNROLLED_FOR (int eighth = 0; eighth < shiplap_step / 8; eighth += 2) {
      Operand<4> pair;
      ptx::loadMatrices(pair.words, right + 8 * eighth * columns.pitch + byte);
      pair.round();
      UNROLLED_FOR (int strip = 0; strip < shiplap_strips; ++strip)
        UNROLLED_FOR (int i = 0; i < min(2, shiplap_step / 8); ++i)
          multiplyFragment(product.getFragment(strip, eighth + i),
                           strips[strip], pair, 2 * i);
    }
  };

  product.clear();
  constexpr int kDepthBytes = 32, kMostUnrolledBytes = 256;
  int bytes = roundUp(width * getElementBytes(), kDepthBytes);
  if (isHalf() && bytes <= kMostUnrolledBytes) {
    UNROLLED_FOR (int byte = 0; byte < bytes; byte += kDepthBytes)
      multiplyAt(byte);
  } else {
    for (int byte = 0; byte < bytes; byte += kDepthBytes)
      multiplyAt(byte);
  }
}

/// sums += weights x the shared tile.
template <const int &Width>
void addWeighted(Tile<Width> &sums, Scores &weights, PaddedSharedTile shared) {
  int lane = ptx::getLane();
  int depth = isHalf() ? 16 : 8;
  UNROLLED_FOR (int step = 0; step < shiplap_step / depth; ++step) {
    Operand<4> strips[kMaxRows / 2];
    UNROLLED_FOR (int strip = 0; strip < shiplap_strips; ++strip) {
      // A TF32 operand wants columns j and j + 4 where a thread holds 2j and
      // 2j + 1. The shared rows are read in the same order below.
      if (isHalf())
        weights.pack(strips[strip].words, strip, step);
      else
        UNROLLED_FOR (int i = 0; i < 4; ++i)
          strips[strip].words[i] =
              asBits(weights.at(2 * strip + i % 2, 2 * step + i / 2));
      strips[strip].round();
    }
    UNROLLED_FOR (int eighth = 0; eighth < Width / 8; eighth += 2) {
      PaddedSharedTile square = shared.from(step * depth, 8 * eighth);
      Operand<4> pair;
      if (isHalf())
        ptx::loadMatrices(pair.words, square.locate(lane % 16, lane / 16 * 16),
                          /*transposed=*/true);
      else
        UNROLLED_FOR (int i = 0; i < 4; ++i)
          pair.words[i] = ptx::loadWord(
              square.from(placeColumn(i % 2), placeRow(i / 2)).start);
      pair.round();
      UNROLLED_FOR (int strip = 0; strip < shiplap_strips; ++strip)
        UNROLLED_FOR (int i = 0; i < 2; ++i)
          multiplyFragment(sums.getFragment(strip, eighth + i), strips[strip],
                           pair, 2 * i);
    }
  }
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_ATTENTION_GPU_SKELETON_PADDEDSHAREDTILE_H
