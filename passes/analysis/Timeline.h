// The model of when a schedule's ops and collectives run.
#ifndef SHIPLAP_PASSES_ANALYSIS_TIMELINE_H
#define SHIPLAP_PASSES_ANALYSIS_TIMELINE_H

#include <algorithm>

namespace shiplap {

/// A clock for the device and one for the link, in seconds. All groups share
/// the link, which carries one message at a time.
class Timeline {
public:
  /// `backlog`: for how long earlier messages keep the link busy.
  /// `linkShare`: how much longer compute takes while the link is busy, as on a
  /// CPU that also moves the bytes.
  explicit Timeline(double backlog = 0, double linkShare = 0)
      : linkFree(backlog), linkShare(linkShare) {}

  /// The device computes for as long as would take `seconds` on an idle link.
  void run(double seconds) {
    seconds += linkShare * std::min(seconds, getBacklog() / (1 + linkShare));
    now += seconds;
    compute += seconds;
  }
  /// Queues a message, and gives the time at which it arrives.
  double send(double seconds) {
    return linkFree = std::max(linkFree, now) + seconds;
  }
  void waitUntil(double time) { now = std::max(now, time); }

  /// The device's clock.
  double getNow() const { return now; }
  /// For how long the link will still be busy.
  double getBacklog() const { return std::max(0.0, linkFree - now); }
  /// When all that has been run or sent so far ends.
  double getFinish() const { return std::max(now, linkFree); }
  /// How long the device has computed, without its waits.
  double getCompute() const { return compute; }

private:
  double now = 0, compute = 0, linkFree, linkShare;
};

} // namespace shiplap

#endif // SHIPLAP_PASSES_ANALYSIS_TIMELINE_H
