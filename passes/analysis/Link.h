// What it costs to send bytes between ranks.
#ifndef SHIPLAP_PASSES_ANALYSIS_LINK_H
#define SHIPLAP_PASSES_ANALYSIS_LINK_H

#include <cstdint>
#include <limits>

namespace shiplap {

/// Carries one bucket at a time, in order.
struct Link {
  double latency = 1e-4;
  double bandwidth = 1e9;

  double getSeconds(int64_t bytes) const {
    return latency + static_cast<double>(bytes) / bandwidth;
  }
};

/// In the place of a limit on a bucket's bytes.
inline constexpr int64_t kNoCap = std::numeric_limits<int64_t>::max();

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_LINK_H
