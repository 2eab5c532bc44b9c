#include "test/emulator/standins/RaceDetector.h"
#include "test/emulator/machine/Fault.h"

#include <algorithm>

namespace shiplap::emulator {

void StreamClock::advance(unsigned stream, uint64_t count) {
  if (stream >= counts.size())
    counts.resize(stream + 1);
  counts[stream] = std::max(counts[stream], count);
}

void StreamClock::merge(const StreamClock &other) {
  for (unsigned stream = other.counts.size(); stream--;)
    advance(stream, other.counts[stream]);
}

RaceDetector::Histories::iterator RaceDetector::splitAt(uint64_t address) {
  auto next = histories.lower_bound(address);
  if (next == histories.begin() || std::prev(next)->second.end <= address)
    return next;
  History &across = std::prev(next)->second;
  next = histories.emplace_hint(next, address, across);
  across.end = address;
  return next;
}

void RaceDetector::check(const std::shared_ptr<const Accessor> &accessor,
                         const StreamClock &before, Footprint &footprint) {
  auto requireOrder = [&](const std::shared_ptr<const Accessor> &other,
                          const char *theirVerb, const char *ourVerb,
                          uint64_t address) {
    if (other && other->position > before[other->stream])
      fail("race between streams: ", other->name, " on stream ", other->stream,
           theirVerb, " the memory at ", hex(address), ", ", accessor->name,
           " on stream ", accessor->stream, ourVerb,
           " it, and nothing orders the two");
  };

  for (auto [begin, end] : footprint.writes.merged()) {
    auto first = splitAt(begin), last = splitAt(end);
    for (auto entry = first; entry != last; ++entry) {
      requireOrder(entry->second.writer, " writes", " writes", entry->first);
      for (const auto &reader : entry->second.readers)
        requireOrder(reader, " reads", " writes", entry->first);
    }
    histories.emplace_hint(histories.erase(first, last), begin,
                           History{end, accessor});
  }

  for (auto [begin, end] : footprint.reads.merged()) {
    auto entry = splitAt(begin);
    for (uint64_t address = begin; address < end;
         address = entry++->second.end) {
      if (entry == histories.end() || entry->first > address) {
        uint64_t gapEnd = entry == histories.end() ? end : entry->first;
        entry = histories.emplace_hint(entry, address,
                                       History{std::min(gapEnd, end)});
      }
      History &history = entry->second;
      if (history.end > end)
        splitAt(end);
      requireOrder(history.writer, " writes", " reads", address);
      std::erase_if(history.readers, [&](const auto &reader) {
        return reader->position <= before[reader->stream];
      });
      history.readers.push_back(accessor);
    }
  }
}

} // namespace shiplap::emulator
