#include "test/emulator/standins/Device.h"
#include "test/emulator/standins/Graphs.h"

#include <cstdio>
#include <thread>
#include <unistd.h>

using namespace std::chrono_literals;

namespace shiplap::emulator {

namespace {
/// It has no destructor, because PyTorch's static objects call in after `exit`
/// has destroyed the main thread's others.
struct ThreadState {
  CUcontext contexts[32];
  unsigned depth;
  /// False for a watchdog.
  bool queuesWork;
  unsigned pollsInARow;
};
thread_local ThreadState thisThread;
} // namespace

CUcontext Device::currentContext() {
  return thisThread.depth ? thisThread.contexts[thisThread.depth - 1] : nullptr;
}

void Device::pushContext(CUcontext context) {
  if (thisThread.depth == std::size(thisThread.contexts))
    fail("too many contexts are pushed");
  thisThread.contexts[thisThread.depth++] = context;
}

void Device::popContext() { thisThread.depth -= thisThread.depth > 0; }

Device &Device::get() {
  // Never destroyed: other threads may still call in while the process exits.
  static Device *device = new Device;
  return *device;
}

void report(const std::string &message) {
  std::fprintf(stderr, "emulator: %s\n", message.c_str());
}

/// The list in CUDA_VISIBLE_DEVICES counts up to its first invalid entry.
static std::vector<int> visibleSlots() {
  int count = std::min<int>(settings::number("SHIPLAP_EMULATOR_DEVICES", 2),
                            settings::kMaxDevices);
  std::vector<int> slots;
  if (const char *list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream entries(list);
    for (int slot; entries >> slot && slot >= 0 && slot < count;
         entries.ignore())
      slots.push_back(slot);
  } else {
    for (int slot = 0; slot < count; ++slot)
      slots.push_back(slot);
  }
  return slots;
}

void Device::initialise() {
  if (std::exchange(initialised, true))
    return;
  process = getpid();
  for (int slot : visibleSlots()) {
    Stream &stream = streams.emplace_back();
    stream.context = &contexts.emplace_back(
        CUctx_st{int(contexts.size()), slot, false, &stream});
  }
}

bool Device::isForked() const { return process && process != getpid(); }

Stream &Device::findStream(CUstream handle) {
  if (!handle || handle == CU_STREAM_LEGACY) {
    if (!currentContext())
      fail("no context is current to name the default stream");
    return *currentContext()->defaultStream;
  }
  for (Stream &stream : streams)
    if (reinterpret_cast<CUstream>(&stream) == handle && !stream.destroyed)
      return stream;
  fail("the handle is not that of a stream");
}

Stream &Device::findOwnStream(CUstream handle) {
  Stream &stream = findStream(handle);
  if (stream.context != currentContext())
    fail("the stream is not of the current context");
  return stream;
}

void Device::notePurposefulCall() {
  thisThread.queuesWork = true;
  thisThread.pollsInARow = 0;
}

void Device::locate(Operation &operation, int ordinal) {
  if (std::exchange(operation.isLocated, true))
    return;
  std::erase_if(operation.uses,
                [](Use use) { return use.range.begin == use.range.end; });
  for (auto [range, isWrite] : operation.uses) {
    std::shared_ptr<Region> region = memory.find(
        range, operation.crossesDevices
                   ? memory.ownerOf(reinterpret_cast<void *>(range.begin))
                   : ordinal);
    if (!region)
      operation.fault.emplace(Fault::OutOfBounds,
                              join("out of bounds: ", operation.name,
                                   isWrite ? " writes " : " reads ",
                                   range.end - range.begin, " bytes at ",
                                   hex(range.begin),
                                   ", which is not memory of GPU ", ordinal));
    else if (operation.regions.empty() || operation.regions.back() != region)
      operation.regions.push_back(region);
  }
}

void Device::enqueue(Stream &stream, Operation operation) {
  notePurposefulCall();
  locate(operation, stream.context->ordinal);
  if (tryToCapture(stream, operation) || isIdle)
    return;
  Stream::Entry entry{std::move(operation)};
  Stream *byDefault = stream.context->defaultStream;
  if (stream.blocking)
    entry.after.push_back(byDefault->end());
  if (&stream == byDefault)
    for (Stream &other : streams)
      if (other.blocking && other.context == stream.context)
        entry.after.push_back(other.end());

  if (!stream.number)
    stream.number = numberedStreams++;
  uint64_t position = stream.finished + stream.queue.size() + 1;
  stream.clock.advance(*stream.number, position);
  stream.clock.merge(known);
  for (const Point &point : entry.after)
    stream.clock.merge(point.clock);
  entry.clock = stream.clock;
  entry.accessor = std::make_shared<Accessor>(
      Accessor{entry.name, *stream.number, position});

  stream.queue.push_back(std::move(entry));
}

bool Device::execute(Stream::Entry &entry) try {
  if (!std::exchange(entry.hasBegun, true)) {
    if (entry.fault)
      throw *entry.fault;
    for (const auto &region : entry.regions)
      region->prepare();
    Footprint declared;
    for (auto [range, isWrite] : entry.uses)
      (isWrite ? declared.writes : declared.reads).add(range.begin, range.end);
    races.check(entry.accessor, entry.clock, declared);
  }
  Footprint footprint;
  bool hasEnded = !entry.run || entry.run(footprint);
  races.check(entry.accessor, entry.clock, footprint);
  return hasEnded;
} catch (const Fault &fault) {
  failure = fault.kind == Fault::OutOfBounds  ? CUDA_ERROR_ILLEGAL_ADDRESS
            : fault.kind == Fault::Misaligned ? CUDA_ERROR_MISALIGNED_ADDRESS
                                              : CUDA_ERROR_LAUNCH_FAILED;
  failureReport = fault.what();
  report(failureReport);
  return true;
}

bool Device::tryToReach(const Point &point) {
  refuseIfCaptured(point);
  Stream *stream = point.stream;
  // `point` may lie in an entry that ends meanwhile.
  uint64_t count = point.count;
  while (stream && stream->finished < count && !failure) {
    Stream::Entry &entry = stream->queue.front();
    if (!tryToReach(entry.behind))
      return false;
    for (const Point &other : entry.after)
      if (!tryToReach(other))
        return false;
    if (!failure && !execute(entry))
      return false;
    stream->queue.pop_front();
    ++stream->finished;
    stream->lastFinishTime = std::chrono::steady_clock::now();
  }
  return true;
}

void Device::reach(const Point &point) {
  for (auto pause = 50us; !tryToReach(point);
       pause = std::min(2 * pause, 2000us)) {
    mutex.unlock();
    std::this_thread::sleep_for(pause);
    mutex.lock();
  }
}

void Device::synchronize(const Point &point) {
  // Another thread may record over an event's point while this one waits.
  Point kept = point;
  reach(kept);
  known.merge(kept.clock);
}

void Device::synchronize(CUcontext context) {
  std::vector<Point> ends;
  for (Stream &stream : streams)
    if (stream.context == context && (stream.number || stream.capture))
      ends.push_back(stream.end());
  for (const Point &end : ends)
    synchronize(end);
}

// A program that is told "yes" may rely on it, and so a poll that merely comes
// by would hide a missing wait. The answer is therefore put off for as long as
// a program can bear: until it spins, or for seconds.
bool Device::poll(const Point &point,
                  const std::chrono::steady_clock::time_point &time) {
  constexpr unsigned kSpin = 8;
  constexpr auto kPatience = 2s;
  refuseIfCaptured(point);
  refuseDuringCapture("a query");
  if (!point.count || known[*point.stream->number] >= point.count)
    return true;
  if (!tryToReach(point))
    return false;
  bool spins = thisThread.queuesWork && ++thisThread.pollsInARow >= kSpin;
  if (!spins && std::chrono::steady_clock::now() - time < kPatience)
    return false;
  known.merge(point.clock);
  return true;
}

void Device::keepAdvancing(Point point) {
  needed.push_back(std::move(point));
  // Queued work must not run while PyTorch's static objects are destroyed.
  [[maybe_unused]] static int once = std::atexit([] {
    Device &device = get();
    if (device.isForked())
      return;
    std::lock_guard lock(device.mutex);
    device.isExiting = true;
  });
  if (!std::exchange(isAdvancing, true))
    std::thread([this] { advanceInBackground(); }).detach();
}

void Device::advanceInBackground() {
  for (auto pause = 500us;; pause = std::min(2 * pause, 4000us)) {
    std::this_thread::sleep_for(pause);
    std::lock_guard lock(mutex);
    if (isExiting)
      return;
    if (std::erase_if(needed, [&](const Point &p) { return tryToReach(p); }))
      pause = 250us;
    if (needed.empty()) {
      isAdvancing = false;
      return;
    }
  }
}

void Device::reset() {
  for (Stream &stream : streams) {
    stream.finished += stream.queue.size();
    stream.queue.clear();
    known.merge(stream.clock);
  }
  failure = CUDA_SUCCESS;
}

} // namespace shiplap::emulator
