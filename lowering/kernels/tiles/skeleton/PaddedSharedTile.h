// Rows of a matrix in shared memory, and a warp's products with them.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PADDEDSHAREDTILE_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PADDEDSHAREDTILE_H

#include "lowering/kernels/tiles/skeleton/Tile.h"

namespace shiplap::gpu {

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

struct PaddedSharedTile {
  ptx::Shared start;
  int pitch;
  /// If `round` has split its elements: the bytes from each to its rest.
  int rest = 0;
  int padding = getPitch(0, 0);

  PaddedSharedTile from(int row, int column = 0) const {
    return {locate(row, column * getElementBytes()), pitch, rest, padding};
  }
  ptx::Shared locate(int row, int byte) const {
    return start + row * pitch + byte;
  }

  /// The block starts to copy `rows` rows. What the matrix lacks becomes zero.
  void fill(const Matrix &matrix, int firstRow, int rows) const {
    int piece = shiplap_input_alignment;
    int validBytes = matrix.width * getElementBytes();
    forEachPiece(rows, [&](int row, int byte) {
      int valid =
          validBytes == getRowBytes() ? piece : min(piece, validBytes - byte);
      bool inside = firstRow + row < matrix.rows && valid > 0;
      Address from = matrix.locate(firstRow + row, 0) + byte;
      if (piece == 2)
        ptx::storeHalf(locate(row, byte),
                       inside ? ptx::global<uint16_t>(from) : 0);
      else
        ptx::copyAsync(locate(row, byte), inside ? from : matrix.data, piece,
                       inside ? valid : 0);
    });
  }

  /// Whether its elements are rounded to TF32 here, once for all the warps.
  bool isRounded() const {
    return shiplap_precision == Precision::TF32 || rest;
  }

  /// Each thread rounds what it has copied, so no barrier need come before.
  void round(int rows) const {
    if (!isRounded())
      return;
    forEachPiece(rows, [&](int row, int byte) {
      ptx::Shared at = locate(row, byte);
      if (shiplap_input_alignment == 16) {
        ptx::Words4 words = ptx::loadWords(at);
        Operand<4> piece = {{words[0], words[1], words[2], words[3]}, {}};
        piece.round();
        ptx::storeWords(at, piece.words);
        if (rest)
          ptx::storeWords(at + rest, piece.rest);
        return;
      }
      for (int i = 0; i < shiplap_input_alignment; i += 4) {
        Operand<1> element = {{ptx::loadWord(at + i)}, {}};
        element.round();
        ptx::storeWord(at + i, element.words[0]);
        if (rest)
          ptx::storeWord(at + i + rest, element.rest[0]);
      }
    });
  }

  /// Calls `visit(address)` for the thread's share of the 16-byte pieces.
  template <typename Visit>
  void forEachSixteenBytes(int rows, Visit visit) const {
    uint32_t perRow = getRowBytes() / 16;
#pragma nounroll
    for (uint32_t i = ptx::rereadThread(); i < rows * perRow;
         i += shiplap_threads) {
      ptx::Shared piece = locate(i / perRow, i % perRow * 16);
      visit(piece);
      if (rest)
        visit(piece + rest);
    }
  }

  /// `read(words, bytes)` loads the operand that lies that much further on.
  template <typename Read>
  Operand<4> load(Read read) const {
    Operand<4> operand;
    read(operand.words, 0);
    if (rest)
      read(operand.rest, rest);
    if (!isRounded())
      operand.round();
    return operand;
  }
  Operand<4> loadMatrices(ptx::Shared row) const {
    return load([&](uint32_t *words, int bytes) {
      ptx::loadMatrices(words, row + bytes);
    });
  }

private:
  int getRowBytes() const { return pitch - padding; }

  /// Calls `visit(row, byte)` for the thread's share of the pieces.
  template <typename Visit>
  void forEachPiece(int rows, Visit visit) const {
    int piece = shiplap_input_alignment;
    uint32_t perRow = getRowBytes() / piece, pieces = rows * perRow;
    // Addresses that were computed before the main loop would fill registers.
    uint32_t thread = ptx::rereadThread();
    constexpr int kMostUnrolled = 8;
    if (shiplap_threads % perRow || pieces % shiplap_threads ||
        pieces / shiplap_threads > kMostUnrolled) {
      for (uint32_t i = thread; i < pieces; i += shiplap_threads)
        visit(i / perRow, i % perRow * piece);
      return;
    }
    UNROLLED_FOR (int row = 0; row < rows; row += shiplap_threads / perRow)
      visit(thread / perRow + row, thread % perRow * piece);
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
    UNROLLED_FOR (int strip = 0; strip < shiplap_strips; ++strip)
      strips[strip] =
          rows.loadMatrices(left + strip * kStrip * rows.pitch + byte);
    UNROLLED_FOR (int eighth = 0; eighth < shiplap_step / 8; eighth += 2) {
      Operand<4> pair =
          columns.loadMatrices(right + 8 * eighth * columns.pitch + byte);
      UNROLLED_FOR (int strip = 0; strip < shiplap_strips; ++strip)
        UNROLLED_FOR (int i = 0; i < min(2, shiplap_step / 8); ++i)
          multiplyFragment(product.getFragment(strip, eighth + i),
                           strips[strip], pair, 2 * i);
    }
  };

  product.clear();
  constexpr int kDepthBytes = 32, kMostUnrolledBytes = 256;
  int bytes = roundUp(width * getElementBytes(), kDepthBytes);
  if (bytes <= kMostUnrolledBytes) {
    UNROLLED_FOR (int byte = 0; byte < bytes; byte += kDepthBytes)
      multiplyAt(byte);
  } else {
    for (int byte = 0; byte < bytes; byte += kDepthBytes)
      multiplyAt(byte);
  }
}

/// The rows of the right operand that one multiply takes.
inline int getDepth() { return isHalf() ? 16 : 8; }

/// sums += left x the first `count` rows of the shared tile. `getLeft(words,
/// strip, step)` gives the elements for one multiply.
///
/// A TF32 operand wants columns j and j + 4 where a thread holds 2j and 2j + 1.
/// So both sides take their depth in that order.
template <const int &Width, typename GetLeft>
void addProducts(Tile<Width> &sums, PaddedSharedTile shared, int count,
                 GetLeft getLeft) {
  int lane = ptx::getLane();
  UNROLLED_FOR (int step = 0; step < count / getDepth(); ++step) {
    Operand<4> strips[kMaxRows / 2];
    UNROLLED_FOR (int strip = 0; strip < shiplap_strips; ++strip) {
      getLeft(strips[strip].words, strip, step);
      strips[strip].round();
    }
    UNROLLED_FOR (int eighth = 0; eighth < Width / 8; eighth += 2) {
      PaddedSharedTile square = shared.from(step * getDepth(), 8 * eighth);
      Operand<4> pair = shared.load([&](uint32_t *words, int bytes) {
        if (isHalf())
          ptx::loadMatrices(words, square.locate(lane % 16, lane / 16 * 16),
                            /*transposed=*/true);
        else
          UNROLLED_FOR (int i = 0; i < 4; ++i)
            words[i] = ptx::loadWord(
                square.from(placeColumn(i % 2), placeRow(i / 2)).start + bytes);
      });
      UNROLLED_FOR (int strip = 0; strip < shiplap_strips; ++strip)
        UNROLLED_FOR (int i = 0; i < 2; ++i)
          multiplyFragment(sums.getFragment(strip, eighth + i), strips[strip],
                           pair, 2 * i);
    }
  }
}

/// sums += weights x the shared tile.
template <const int &Width>
void addWeighted(Tile<Width> &sums, Scores &weights, PaddedSharedTile shared) {
  addProducts(
      sums, shared, shiplap_step, [&](uint32_t *words, int strip, int step) {
        if (isHalf())
          return weights.pack(words, strip, step);
        UNROLLED_FOR (int i = 0; i < 4; ++i)
          words[i] = asBits(weights.at(2 * strip + i % 2, 2 * step + i / 2));
      });
}

/// sums += 16 transposed columns of `left` x `right`, over `count` rows.
template <const int &Width>
void addTransposed(Tile<Width> &sums, PaddedSharedTile left,
                   PaddedSharedTile right, int count) {
  int lane = ptx::getLane();
  addProducts(sums, right, count, [&](uint32_t *words, int, int step) {
    PaddedSharedTile square = left.from(step * getDepth());
    if (isHalf())
      return ptx::loadMatrices(
          words, square.locate(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16),
          /*transposed=*/true);
    UNROLLED_FOR (int i = 0; i < 4; ++i)
      words[i] =
          ptx::loadWord(square.from(placeColumn(i / 2), placeRow(i % 2)).start);
  });
}

/// Writes a warp's strip of scores.
inline void storeScores(PaddedSharedTile shared, Scores &tile) {
  UNROLLED_FOR (int even = 0; even < Scores::getHeldColumns(); even += 2)
    UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row) {
      ptx::Shared at = shared.from(placeRow(row), placeColumn(even)).start;
      float first = tile.at(row, even), second = tile.at(row, even + 1);
      if (isHalf()) {
        ptx::storeWord(at, ptx::pack(first, second));
      } else {
        ptx::storeWord(at, asBits(first));
        ptx::storeWord(at + 4, asBits(second));
      }
    }
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_PADDEDSHAREDTILE_H
