// Moves rows between the op's tensors and panels in a thread's scratch.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PANELS_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PANELS_H

#include "lowering/kernels/attention/cpu/library/Library.h"

namespace shiplap::cpu {

/// Up to a tile of consecutive rows of one head of a tensor.
struct Rows {
  Rows() = default;
  Rows(const Matrices &tensor, Element element, int64_t width, int64_t b,
       int64_t h, Range rows)
      : element(element), width(width), count(rows.size()),
        pitch(tensor.rowStride * getElementBytes()),
        data(static_cast<char *>(tensor.data) +
             (b * tensor.batchStride + h * tensor.headStride) *
                 getElementBytes() +
             rows.begin * pitch) {}

  int64_t getElementBytes() const { return element == Element::F32 ? 4 : 2; }

  Element element;
  int64_t width, count;
  /// In bytes.
  int64_t pitch;
  char *data;
};

/// Rows of f32, each with zeros up to a whole vector.
struct FloatRows {
  const float *data;
  /// In floats.
  int64_t pitch, count, width;
};

/// The rows of the tile that starts at `first`.
inline Range getTileRows(int64_t first, int64_t length) {
  return {first, min(first + kTile, length)};
}

void clear(float *panel, int64_t rows, int64_t width);
bool isFinite(const float *panel, int64_t rows, int64_t width);
/// Makes zeros of the infinities and NaNs.
void clearNonFinite(float *panel, int64_t rows, int64_t width);
void packRows(float *panel, const Rows &source, float scale = 1);
/// The rows themselves if they will do, and otherwise a copy in the panel.
FloatRows viewAsFloats(const Rows &source, float *panel);
/// Packs the transpose, whose rows lie kPitch apart with no blocks.
void packColumns(float *panel, const Rows &source, float scale = 1);
/// Also finds the dot product of each row, unscaled, with that of `other`.
void packRowsAndDots(float *panel, const Rows &source, float scale,
                     const Rows &other, float *dots);
/// Multiplies row i by `scales[i * scaleStep]`.
void unpackRows(const Rows &target, const float *panel, const float *scales,
                int64_t scaleStep);
/// target = panel + addend. A null one counts as zero. The addend is f32.
void addRows(const Rows &target, const float *panel, const Rows *addend);

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_PANELS_H
