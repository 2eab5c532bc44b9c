// Tiles in registers, laid out as both mma.sync and wgmma leave them.
//
// Of each 8 x 8 square of a warp's tile, lane 4i + j holds columns 2j and
// 2j + 1 of row i. A thread numbers the rows and columns that it holds from 0.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_TILE_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_TILE_H

#include "lowering/kernels/tiles/skeleton/Ptx.h"

namespace shiplap::gpu {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLog2E = 1.4426950408889634F;
/// Bounds on what a thread holds of one tile.
inline constexpr int kMaxRows = 4, kMaxCells = 128;

inline int min(int a, int b) { return a < b ? a : b; }
inline int ceilDiv(int a, int b) { return uint32_t(a + b - 1) / uint32_t(b); }
inline float asFloat(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t asBits(float x) { return __builtin_bit_cast(uint32_t, x); }

inline int getHeldRows() { return 2 * shiplap_strips; }
/// Where a thread's row or column lies in its warp's tile.
inline int placeRow(int row) { return ptx::getLane() / 4 + 8 * row; }
inline int placeColumn(int column) {
  return ptx::getLane() % 4 * 2 + (column / 2 * 8 + column % 2);
}

/// A thread's row or column of the score matrix: its first one, and the
/// constant from there.
struct Place {
  int first, offset;

  static Place ofRow(int firstRow, int row) {
    return {firstRow + placeRow(0), 8 * row};
  }
  static Place ofColumn(int firstColumn, int column) {
    return {firstColumn + placeColumn(0), column / 2 * 8 + column % 2};
  }
};

// These combine the four lanes that share a row.
inline float sumAlongRow(float x) {
  x += ptx::shuffleXor(x, 1);
  return x + ptx::shuffleXor(x, 2);
}
inline float maxAlongRow(float x) {
  x = __builtin_fmaxf(x, ptx::shuffleXor(x, 1));
  return __builtin_fmaxf(x, ptx::shuffleXor(x, 2));
}

/// One head's rows in global memory.
struct Matrix {
  Address data;
  int64_t stride;
  int rows, width;

  Matrix(const Matrices &all, int batch, int head, int rows, int width)
      : data(all.data + batch * all.batch + head * all.head), stride(all.row),
        rows(rows), width(width) {}
  Address locate(int row, int column) const {
    return data + row * stride + column * getElementBytes();
  }
};

inline void storeElement(Address address, float value) {
  if (isHalf())
    ptx::global<uint16_t>(address) = ptx::pack(value, 0);
  else
    ptx::global<float>(address) = value;
}

/// A warp's strips of `Width` f32 columns.
template <const int &Width>
struct Tile {
  float cells[kMaxCells];

  static int getHeldColumns() { return Width / 4; }
  /// The four cells of 16 rows and 8 columns.
  float *getFragment(int strip, int eighth) {
    return cells + strip * (Width / 2) + 4 * eighth;
  }
  float &at(int row, int column) {
    return getFragment(row / 2, column / 2)[row % 2 * 2 + column % 2];
  }

  /// Calls `visit(cell, row, column)`.
  template <typename Visit>
  void forEach(Visit visit) {
    UNROLLED_FOR (int column = 0; column < getHeldColumns(); ++column)
      UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row)
        visit(at(row, column), row, column);
  }
  void clear() {
    forEach([](float &cell, int, int) { cell = 0; });
  }
  void scale(float factor) {
    forEach([&](float &cell, int, int) { cell *= factor; });
  }
  void scaleRows(const float *factors) {
    forEach([&](float &cell, int row, int) { cell *= factors[row]; });
  }

  /// Rounds 16 rows and columns to the left operand of a 16-bit multiply.
  void pack(uint32_t *words, int strip, int sixteenth) {
    const float *pairs = getFragment(strip, 2 * sixteenth);
    UNROLLED_FOR (int i = 0; i < 4; ++i)
      words[i] = ptx::pack(pairs[2 * i], pairs[2 * i + 1]);
  }

  /// Writes the cells that lie inside `matrix`.
  void store(const Matrix &matrix, int firstRow, int firstColumn) {
    UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row) {
      if (firstRow + placeRow(row) >= matrix.rows)
        continue;
      Address start =
          matrix.locate(firstRow + placeRow(row), firstColumn + placeColumn(0));
      UNROLLED_FOR (int column = 0; column < getHeldColumns(); column += 2) {
        int room = matrix.width - firstColumn - placeColumn(column);
        storePair(start + 4 * column * getElementBytes(), at(row, column),
                  at(row, column + 1),
                  matrix.width == Width * shiplap_slices ? 2 : room,
                  matrix.width % 2 == 0);
      }
    }
  }

private:
  static void storePair(Address address, float first, float second, int room,
                        bool isEven) {
    if (room <= 0)
      return;
    if (isEven && shiplap_result_alignment >= 2 * getElementBytes()) {
      if (isHalf())
        ptx::global<uint32_t>(address) = ptx::pack(first, second);
      else
        ptx::global<ptx::Floats2>(address) = ptx::Floats2{first, second};
      return;
    }
    storeElement(address, first);
    if (room > 1)
      storeElement(address + getElementBytes(), second);
  }
};

using Scores = Tile<shiplap_step>;
/// A warp's slice of a gradient of queries or keys.
using Slice = Tile<shiplap_slice>;
/// A warp's slice of the output, or of the gradient of values.
using ValueSlice = Tile<shiplap_value_slice>;

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_TILE_H
