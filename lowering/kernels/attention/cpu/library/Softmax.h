// The steps between a tile's products: from scores to weights and back.
#ifndef SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_SOFTMAX_H
#define SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_SOFTMAX_H

#include "lowering/kernels/attention/cpu/library/Tile.h"

namespace shiplap::cpu {

/// Stands in for the maximum of a row that has none, since subtracting -inf
/// from a score of -inf would give NaN.
inline constexpr float kLowest = -__FLT_MAX__;

/// Dropout's hashes of a tile's queries and keys. A threshold of 0 drops none.
/// The weights that are kept get their scale elsewhere, once for each row.
struct Draws {
  const uint32_t *queries, *keys;
  uint32_t threshold;
};

// Without dropout, these do nothing.
void hashQueries(const Head &head, uint32_t *hashes, Range queries);
void hashKeys(const Head &head, uint32_t *hashes, Range keys);

/// The state of the softmax of a tile of queries, over the keys so far.
struct RunningSoftmax {
  void start(int64_t rows) const;
  /// Turns a tile's scores into weights after dropout, and gives each row the
  /// factor that takes its earlier weights to its new maximum. If all weights
  /// are zero nothing has changed, and it gives false.
  bool weigh(const Tile &tile, float *scores, float *factors,
             Draws draws) const;
  /// Gives each row its results, and the reciprocal of its sum times `scale`.
  void finish(int64_t rows, float *rowMax, float *logSum, float *factors,
              float scale) const;

  float *maxima;
  /// A row's sum of weights stays spread over a vector until the end.
  float *sums;
};

/// Turns scores into the weights that the forward pass found, before dropout.
/// Says whether any is not zero.
bool recomputeWeights(const Tile &tile, float *scores, const float *rowMax,
                      const float *logSum);

/// Turns the gradients of the weights into those of the scores, and applies
/// dropout to the weights. A row's delta is what softmax's derivative takes
/// from the gradient of each of its weights.
void differentiateSoftmax(const Tile &tile, float *weights, float *grads,
                          const float *deltas, Draws draws);

} // namespace shiplap::cpu

#endif // SHIPLAP_LOWERING_KERNELS_ATTENTION_CPU_LIBRARY_SOFTMAX_H
