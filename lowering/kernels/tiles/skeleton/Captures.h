// The gradients of learned captures.
#ifndef SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_CAPTURES_H
#define SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_CAPTURES_H

#include "lowering/kernels/tiles/skeleton/Tile.h"

namespace shiplap::gpu {

inline const CaptureGradient &getCapture(const BackwardArguments &op,
                                         int learned) {
  return reinterpret_cast<const CaptureGradient *>(&op + 1)[learned];
}
inline int getFormat(int learned) { return min(learned, kFormats - 1); }

/// The power of two that turns a term into fixed point; NaN if some term is not
/// finite. All the terms' magnitudes together stay under 2^61.
inline float getFixedScale(const BackwardArguments &op, int format) {
  constexpr int kMantissa = 23, kBias = 127, kNotFinite = 255;
  int exponent = ptx::global<uint32_t>(op.magnitudes + 4 * format) >> kMantissa;
  int threadBits = 64 - __builtin_clzll(op.measuringThreads | 1);
  int power = min(60 - threadBits - (exponent - kBias), kBias - 1);
  return exponent >= kNotFinite ? __builtin_nanf("")
                                : asFloat((power + kBias) << kMantissa);
}

/// Takes a thread's terms. Those that a whole row adds to one element are
/// summed in registers first.
class CaptureSums {
public:
  /// Of the warps that share rows, only one `counts`.
  CaptureSums(const BackwardArguments &op, bool counts)
      : op(op), counts(counts) {
    UNROLLED_FOR (int format = 0; format < getFormatCount(); ++format) {
      magnitudes[format] = 0;
      if (shiplap_capture_mode == CaptureMode::AddFixed)
        scales[format] = getFixedScale(op, format);
    }
    forEachRowSum([](RowSum &sum) { sum = {}; });
  }

  /// `element` is negative if it is out of range. `slot` is negative unless the
  /// element is the same all along the row.
  void add(int row, int slot, int learned, int64_t element, float term) {
    if (shiplap_capture_mode == CaptureMode::Ignore)
      return;
    if (shiplap_capture_mode == CaptureMode::Measure) {
      magnitudes[getFormat(learned)] += __builtin_fabsf(term);
    } else if (slot < 0) {
      deposit(locate(learned, element), term * getScale(learned));
    } else {
      RowSum &sum = rowSums[row][slot];
      sum = {sum.total + term, getScale(learned), locate(learned, element)};
    }
  }

  /// To be called when the head changes.
  void finishRows() {
    forEachRowSum([&](RowSum &sum) {
      float total = sumAlongRow(sum.total);
      deposit(ptx::getLane() % 4 ? 0 : sum.address, total * sum.scale);
      sum = {};
    });
  }

  void finish() const {
    if (shiplap_capture_mode != CaptureMode::Measure)
      return;
    // As integers, magnitudes keep their order and NaN is the largest.
    UNROLLED_FOR (int format = 0; format < getFormatCount(); ++format)
      ptx::atomicMax(op.magnitudes + 4 * format,
                     asBits(__builtin_fabsf(magnitudes[format])));
  }

private:
  struct RowSum {
    float total, scale;
    Address address;
  };

  static bool isFixed() {
    return shiplap_capture_mode == CaptureMode::AddFixed;
  }
  static int getFormatCount() { return min(shiplap_learned, kFormats); }
  float getScale(int learned) const {
    return isFixed() ? scales[getFormat(learned)] : 1;
  }

  template <typename Visit>
  void forEachRowSum(Visit visit) {
    UNROLLED_FOR (int row = 0; row < getHeldRows(); ++row)
      UNROLLED_FOR (int slot = 0; slot < shiplap_row_sums; ++slot)
        visit(rowSums[row][slot]);
  }

  Address locate(int learned, int64_t element) const {
    const CaptureGradient &capture = getCapture(op, learned);
    return element < 0 ? 0
           : isFixed() ? capture.fixed + 8 * element
                       : capture.values + 4 * element;
  }

  void deposit(Address address, float term) const {
    bool wanted = counts & (address != 0) & (term != 0);
    if (isFixed())
      ptx::atomicAddIf(wanted, address, ptx::roundToInteger(term));
    else
      ptx::atomicAddIf(wanted, address, term);
  }

  const BackwardArguments &op;
  bool counts;
  float magnitudes[kFormats], scales[kFormats];
  RowSum rowSums[kMaxRows][kRowSums];
};

/// Turns the fixed-point sums into the gradients.
inline void convertCaptures(const BackwardArguments &op) {
  UNROLLED_FOR (int learned = 0; learned < shiplap_learned; ++learned) {
    const CaptureGradient &capture = getCapture(op, learned);
    int64_t i = int64_t{ptx::getBlock()} * kHelperThreads + ptx::getThread();
    if (i < capture.elements)
      ptx::global<float>(capture.values + 4 * i) =
          float(ptx::global<int64_t>(capture.fixed + 8 * i)) /
          getFixedScale(op, getFormat(learned));
  }
}

} // namespace shiplap::gpu

#endif // SHIPLAP_LOWERING_KERNELS_TILES_SKELETON_CAPTURES_H
