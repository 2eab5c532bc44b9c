#include "lowering/kernels/attention/cpu/library/Panels.h"

namespace shiplap::cpu {
namespace {

/// A vector's place in a row. The last of a row may have fewer lanes.
struct Span {
  int64_t column, lanes;
};

template <typename T>
SHIPLAP_INLINE Vector<T, kLanes> readAs(const Rows &rows, int64_t row,
                                        Span span) {
  using V = Vector<T, kLanes>;
  auto *address = reinterpret_cast<T *>(rows.data + row * rows.pitch);
  if (span.lanes == kLanes)
    return load<V>(address + span.column);
  return __builtin_masked_load(toMask((1 << span.lanes) - 1),
                               address + span.column, V(0));
}

template <typename T>
SHIPLAP_INLINE void writeAs(const Rows &rows, int64_t row, Span span,
                            Vector<T, kLanes> value) {
  auto *address = reinterpret_cast<T *>(rows.data + row * rows.pitch);
  if (span.lanes == kLanes)
    return store(address + span.column, value);
  __builtin_masked_store(toMask((1 << span.lanes) - 1), value,
                         address + span.column);
}

using Halves = Vector<uint16_t, kLanes>;

// Each of these reads and writes one element type. Missing lanes read as zero.

struct F32 {
  SHIPLAP_INLINE static Floats read(const Rows &rows, int64_t row, Span span) {
    return readAs<float>(rows, row, span);
  }
  SHIPLAP_INLINE static void write(const Rows &rows, int64_t row, Span span,
                                   Floats value) {
    writeAs<float>(rows, row, span, value);
  }
};

struct F16 {
  using V = Vector<_Float16, kLanes>;
  SHIPLAP_INLINE static Floats read(const Rows &rows, int64_t row, Span span) {
    return __builtin_convertvector(
        __builtin_bit_cast(V, readAs<uint16_t>(rows, row, span)), Floats);
  }
  SHIPLAP_INLINE static void write(const Rows &rows, int64_t row, Span span,
                                   Floats value) {
    writeAs<uint16_t>(
        rows, row, span,
        __builtin_bit_cast(Halves, __builtin_convertvector(value, V)));
  }
};

struct BF16 {
  SHIPLAP_INLINE static Floats read(const Rows &rows, int64_t row, Span span) {
    Words bits =
        __builtin_convertvector(readAs<uint16_t>(rows, row, span), Words);
    return __builtin_bit_cast(Floats, bits << 16);
  }
  SHIPLAP_INLINE static void write(const Rows &rows, int64_t row, Span span,
                                   Floats value) {
    // To nearest, ties to even. A NaN's payload could carry into its sign.
    Words bits = __builtin_bit_cast(Words, value);
    Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    rounded =
        __builtin_elementwise_abs(value) <= kInfinity ? rounded : Words(0x7fc0);
    writeAs<uint16_t>(rows, row, span,
                      __builtin_convertvector(rounded, Halves));
  }
};

} // namespace

/// Calls `run(type, copy)` with one of the three structs above. Stores cannot
/// alias the copy, so its fields stay in registers.
template <typename Run>
SHIPLAP_INLINE static void withElement(Rows rows, Run run) {
  [[clang::always_inline]] rows.element == Element::F32 ? run(F32(), rows)
  : rows.element == Element::F16                        ? run(F16(), rows)
                                                        : run(BF16(), rows);
}

/// Calls `visit(span, offset)` for each vector of a row, with its offset from
/// the row's start in a panel.
template <typename Visit>
SHIPLAP_INLINE static void forEachVector(int64_t width, Visit visit) {
  int64_t column = 0, offset = 0;
  for (; column + kTile <= width; column += kTile, offset += kBlock) {
#pragma unroll
    for (int64_t i = 0; i < kTile; i += kLanes) {
      [[clang::always_inline]] visit(Span{column + i, kLanes}, offset + i);
    }
  }
  for (; column + kLanes <= width; column += kLanes, offset += kLanes) {
    [[clang::always_inline]] visit(Span{column, kLanes}, offset);
  }
  if (column < width) {
    [[clang::always_inline]] visit(Span{column, width % kLanes}, offset);
  }
}

void clear(float *panel, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, panel += kPitch)
    forEachVector(
        width, [&](Span, int64_t offset) { store(panel + offset, Floats(0)); });
}

bool isFinite(const float *panel, int64_t rows, int64_t width) {
  Words largest = 0;
  for (int64_t row = 0; row < rows; ++row, panel += kPitch)
    forEachVector(width, [&](Span, int64_t offset) {
      largest = max(largest, load<Words>(panel + offset) << 1);
    });
  return !any(largest >= 0xff000000);
}

void clearNonFinite(float *panel, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, panel += kPitch)
    forEachVector(width, [&](Span, int64_t offset) {
      Floats value = load(panel + offset);
      store(panel + offset,
            __builtin_elementwise_abs(value) < kInfinity ? value : Floats(0));
    });
}

void packRows(float *panel, const Rows &source, float scale) {
  withElement(source, [&](auto type, Rows rows) {
    for (int64_t row = 0; row < rows.count; ++row, panel += kPitch)
      forEachVector(rows.width, [&](Span span, int64_t offset) {
        store(panel + offset, type.read(rows, row, span) * scale);
      });
  });
}

FloatRows viewAsFloats(const Rows &source, float *panel) {
  if (source.element == Element::F32 && source.width % kLanes == 0)
    return {reinterpret_cast<float *>(source.data),
            source.pitch / source.getElementBytes(), source.count,
            source.width};
  int64_t pitch = roundUp(source.width, kLanes);
  withElement(source, [&, panel](auto type, Rows rows) {
    for (int64_t row = 0; row < rows.count; ++row)
      forEachVector(rows.width, [&](Span span, int64_t) {
        store(panel + row * pitch + span.column, type.read(rows, row, span));
      });
  });
  return {panel, pitch, source.count, source.width};
}

void packColumns(float *panel, const Rows &source, float scale) {
  // Squares are transposed from f32, so that their code exists only once.
  alignas(64) float strip[kLanes * kPitch];
  for (int64_t first = 0; first < source.count; first += kLanes) {
    for (int64_t start = 0; start < source.width; start += kTile) {
      Rows part = source;
      part.data += first * part.pitch + start * part.getElementBytes();
      part.count = min<int64_t>(kLanes, part.count - first);
      part.width = min(kTile, part.width - start);
      packRows(strip, part, scale);
      clear(strip + part.count * kPitch, kLanes - part.count, part.width);
      for (int64_t column = 0; column < part.width; column += kLanes) {
        Floats square[kLanes];
#pragma unroll
        for (int i = 0; i < kLanes; ++i)
          square[i] = load(strip + i * kPitch + column);
        transpose(square);
#pragma unroll
        for (int i = 0; i < kLanes; ++i)
          store(panel + (start + column + i) * kPitch + first, square[i]);
      }
    }
  }
}

void packRowsAndDots(float *panel, const Rows &source, float scale,
                     const Rows &other, float *dots) {
  withElement(source, [&, other](auto type, Rows rows) {
    for (int64_t first = 0; first < rows.count; first += kLanes) {
      Floats sums[kLanes] = {};
      for (int64_t row = first; row < min(first + kLanes, rows.count);
           ++row, panel += kPitch) {
        Floats sum = 0;
        forEachVector(rows.width, [&](Span span, int64_t offset) {
          Floats value = type.read(rows, row, span);
          sum = fma(value, type.read(other, row, span), sum);
          store(panel + offset, value * scale);
        });
        sums[row - first] = sum;
      }
      store(dots + first, sumRows(sums));
    }
  });
}

void unpackRows(const Rows &target, const float *panel, const float *scales,
                int64_t scaleStep) {
  withElement(target, [&](auto type, Rows rows) {
    for (int64_t row = 0; row < rows.count; ++row, panel += kPitch) {
      float scale = scales[row * scaleStep];
      forEachVector(rows.width, [&](Span span, int64_t offset) {
        type.write(rows, row, span, load(panel + offset) * scale);
      });
    }
  });
}

void addRows(const Rows &target, const float *panel, const Rows *addend) {
  Rows sums = addend ? *addend : target;
  withElement(target, [&](auto type, Rows rows) {
    for (int64_t row = 0; row < rows.count; ++row)
      forEachVector(rows.width, [&](Span span, int64_t offset) {
        Floats sum = panel ? load(panel + row * kPitch + offset) : Floats(0);
        if (addend)
          sum += F32::read(sums, row, span);
        type.write(rows, row, span, sum);
      });
  });
}

} // namespace shiplap::cpu
