// Turns the signals that would end the process into a request to stop.
#ifndef SHIPLAP_TOOLS_RUN_SIGNALS_H
#define SHIPLAP_TOOLS_RUN_SIGNALS_H

#include <functional>
#include <string>

namespace shiplap::run {

/// Call it before any other thread starts. A signal still ends the process at
/// once, until `deferSignals` is called.
void watchSignals();

/// From here on, a signal leaves the process five seconds to stop by itself.
/// After that, another thread calls `lastWords` and ends it.
void deferSignals(std::function<void()> lastWords);

/// Says which signal has come, or gives "".
std::string describeSignal();

/// If a signal has come, ends the process as that signal would have.
void exitIfSignalled();

} // namespace shiplap::run

#endif // SHIPLAP_TOOLS_RUN_SIGNALS_H
