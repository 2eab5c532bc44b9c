// The library is all of CPU attention that does not depend on the regions. It
// is built ahead of time, once for each instruction set, so that compiling an
// op takes only the few loops in skeleton/Entries.cpp.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_LIBRARY_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_LIBRARY_H

#include "lowering/kernels/Dropout.h"
#include "lowering/kernels/attention/cpu/Interface.h"
#include "lowering/kernels/attention/cpu/library/Vector.h"

namespace shiplap::cpu {

struct Head;
class Tile;

struct Range {
  int64_t size() const { return end - begin; }
  bool operator==(const Range &) const = default;
  /// A word with these bits set. The range must not be empty.
  uint64_t getBits() const { return ~uint64_t{0} >> (kTile - size()) << begin; }

  int64_t begin, end;
};

/// Which of some pairs are kept. The first three are the marks of a block map.
enum class Verdict { None, Some, All, Mixed };

/// What is fixed for one op. A function is null if it would do nothing.
struct Variant {
  /// Whether a key may be one that no query keeps. Its row, and that of a query
  /// that keeps no key, must then reach no result, even if it is not finite.
  bool dropsPairs() const { return blockQueries || applyMask || applyScore; }

  Element element;
  int64_t width, valueWidth;
  float scale;
  /// The size of the block map's blocks; 0 if there is none.
  uint32_t blockQueries, blockKeys;
  /// 0 and 1 without dropout.
  uint32_t dropoutThreshold;
  float keptScale;
  dropout::Part part;
  bool maskReadsHead, maskReadsQuery, derivativeReadsScore;
  int64_t learned;

  /// What can be told of the mask without looking at each pair.
  Verdict (*judgeMask)(const Head &, Range queries, Range keys);
  /// For each of the tile's first `rows` rows, clears the `bits` of the keys
  /// that the mask drops.
  void (*applyMask)(const Head &, const Tile &, int64_t rows, uint64_t *bits);
  /// What it leaves for a pair that is not kept means nothing.
  void (*applyScore)(const Head &, const Tile &, const float *scores,
                     float *results);
  /// Turns the gradients of the new scores into those of the old, and adds to
  /// those of the learned captures.
  void (*applyDerivative)(const Head &, const Tile &, const float *scores,
                          float *grads, float *const *gradients);
};

/// What the regions need, but for a query and a key.
struct Head {
  const Arguments &arguments;
  const Variant &variant;
  const int64_t *environment;
  int64_t b, h;
};

void runForward(const Arguments &arguments, const Variant &variant, Range tasks,
                float *scratch);
/// Tasks must start in order, so this takes tickets until none is left.
void runBackward(const BackwardArguments &arguments, const Variant &variant,
                 float *scratch);
/// Adds the other copies of a capture's gradient to the first.
void sumCopies(const Learned &learned, Range elements);

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_LIBRARY_H
