// Stream capture, with the restrictions that CUDA puts on it. A call that
// breaks one throws a Fault, and spoils the capture.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_GRAPHS_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_GRAPHS_H

#include "test/emulator/standins/Device.h"

namespace shiplap::emulator {

/// Takes the operation if the stream is being captured, or if it joins a
/// capture by waiting for one of its events.
bool tryToCapture(Stream &stream, Operation &operation);

/// The host cannot wait for captured work, nor ask whether it has ended.
void refuseIfCaptured(const Point &point);

/// For a call that only the relaxed mode allows beside a capture.
void refuseDuringCapture(const char *call);

[[noreturn]] void spoil(Capture &capture, const std::string &reason);

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_GRAPHS_H
