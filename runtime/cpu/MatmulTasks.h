// How batches and groups of products are cut into tasks. The runtime does it,
// and not the compiler, since only a run knows the threads and the groups.
#ifndef SHIPLAP_RUNTIME_CPU_MATMULTASKS_H
#define SHIPLAP_RUNTIME_CPU_MATMULTASKS_H

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace shiplap::runtime::cpu {

/// A `Product` has the sizes m, n and k.
template <typename Product>
double getWork(const Product &product) {
  return double(product.m) * double(product.n) * double(product.k + 1);
}

struct BatchTasks {
  /// So many products are a task each.
  int64_t whole;
  /// Each of the others is this many blocks of rows. If it is 0, the library
  /// cuts them.
  int64_t blocks;
};

/// Whole products share nothing between threads. Those that would leave some
/// threads idle are split, if they are large enough for that to pay.
template <typename Product>
BatchTasks cutBatch(const Product &product, int64_t batch, int threads) {
  constexpr double kLargeProduct = 1 << 24;
  constexpr int64_t kLeastRows = 32;
  bool isLarge = getWork(product) >= kLargeProduct;
  int64_t rest = !isLarge && batch >= threads ? 0 : batch % threads;
  int64_t blocks = std::min(product.m / kLeastRows,
                            threads / std::gcd<int64_t>(rest, threads));
  // The library can cut one product, or a flat one, in both directions.
  bool isLibrarys = rest == 1 || (isLarge && rest * blocks < threads);
  return {batch - rest, isLibrarys ? 0 : std::max<int64_t>(blocks, 1)};
}

/// Halves each product that is so large that the others could not keep the rest
/// of the threads busy, along the longer side of its result. `skip(product,
/// rows, columns)` makes a product begin so much further into that result.
template <typename Product, typename Skip>
void cutGroups(std::vector<Product> &parts, int threads, Skip skip) {
  constexpr int64_t kBlockSide = 64;
  double enough = 0;
  for (const Product &part : parts)
    enough += getWork(part) / (2 * threads);
  for (size_t i = 0; threads > 1 && i < parts.size(); ++i)
    while (getWork(parts[i]) > enough &&
           std::max(parts[i].m, parts[i].n) >= 2 * kBlockSide) {
      Product &part = parts[i], rest = part;
      bool cutsRows = part.m >= part.n;
      auto side = cutsRows ? &Product::m : &Product::n;
      part.*side = (part.*side + kBlockSide) / (2 * kBlockSide) * kBlockSide;
      rest.*side -= part.*side;
      skip(rest, cutsRows ? part.m : 0, cutsRows ? 0 : part.n);
      parts.push_back(rest);
    }
}

} // namespace shiplap::runtime::cpu

#endif // SHIPLAP_RUNTIME_CPU_MATMULTASKS_H
