// Finds two operations on different streams that use the same bytes, one of
// them to write, with nothing to order them. That depends on how they were
// queued, and not on the order in which they happen to run.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_RACEDETECTOR_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_RACEDETECTOR_H

#include "test/emulator/machine/GlobalMemory.h"

#include <map>
#include <string>

namespace shiplap::emulator {

/// For each stream, how many of its operations are certain to have ended.
class StreamClock {
public:
  uint64_t operator[](unsigned stream) const {
    return stream < counts.size() ? counts[stream] : 0;
  }
  void advance(unsigned stream, uint64_t count);
  void merge(const StreamClock &other);

private:
  std::vector<uint64_t> counts;
};

/// An operation, as a report names it.
struct Accessor {
  std::string name;
  unsigned stream;
  /// Its place on the stream, from 1.
  uint64_t position;
};

class RaceDetector {
public:
  /// Throws a Fault if there is a race with an operation that ran earlier.
  /// `before` is what is certain to precede this one.
  void check(const std::shared_ptr<const Accessor> &accessor,
             const StreamClock &before, Footprint &footprint);

private:
  /// The last write of some bytes, and each stream's last read since.
  struct History {
    uint64_t end;
    std::shared_ptr<const Accessor> writer;
    std::vector<std::shared_ptr<const Accessor>> readers;
  };
  using Histories = std::map<uint64_t, History>;

  /// Makes a history begin at the address, if one lies across it.
  Histories::iterator splitAt(uint64_t address);

  /// Keyed by their first address. They do not overlap.
  Histories histories;
};

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_RACEDETECTOR_H
