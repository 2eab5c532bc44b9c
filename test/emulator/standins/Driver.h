// How the stand-ins for the driver's functions check a call and refuse it.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_DRIVER_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_DRIVER_H

#include "test/emulator/standins/Device.h"

namespace shiplap::emulator {

struct Refusal {
  CUresult code;
  std::string reason;
};

template <typename... Parts>
void check(bool condition, CUresult code, const Parts &...reason) {
  if (!condition)
    throw Refusal{code, join(reason...)};
}

template <typename... Parts>
void checkValue(bool condition, const Parts &...reason) {
  check(condition, CUDA_ERROR_INVALID_VALUE, reason...);
}

enum class Needs { Nothing, Init, Context };

/// Runs `body` under the device's mutex, and turns what it throws into a code
/// whose reason cuGetErrorString gives.
CUresult call(Needs needs, const std::function<void(Device &)> &body);

/// As the runtime API does: makes device 0's context current if none is.
CUresult ensureContext();

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_DRIVER_H
