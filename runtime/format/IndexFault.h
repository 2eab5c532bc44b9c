// What a CPU's kernel adds to Fault::IndexOutOfRange in its fault word.
#ifndef SHIPLAP_RUNTIME_FORMAT_INDEXFAULT_H
#define SHIPLAP_RUNTIME_FORMAT_INDEXFAULT_H

#include <cstdint>

namespace shiplap::abi {

/// From the lowest bit, the word has the Fault, the dimension's size and the
/// signed index. If either does not fit, both are 0.
inline constexpr int kFaultSizeShift = 2, kFaultIndexShift = 16;
inline constexpr int32_t kFaultSizes = 1
                                       << (kFaultIndexShift - kFaultSizeShift);
inline constexpr int32_t kFaultIndices = 1 << (31 - kFaultIndexShift);

} // namespace shiplap::abi

#endif // SHIPLAP_RUNTIME_FORMAT_INDEXFAULT_H
