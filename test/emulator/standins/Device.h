// The emulated devices that all the stand-ins share: their streams and memory.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_DEVICE_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_DEVICE_H

#include "test/emulator/machine/Fault.h"
#include "test/emulator/standins/DeviceMemory.h"
#include "test/emulator/standins/RaceDetector.h"
#include "test/emulator/standins/Settings.h"

#include <chrono>
#include <cuda.h>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>

namespace shiplap::emulator {

struct Capture;
struct Stream;

/// The moment at which a stream has finished this many operations.
struct Point {
  Stream *stream = nullptr;
  uint64_t count = 0;
  /// All that is certain to have ended by then.
  StreamClock clock;
  /// If set, the point never comes, and `count` counts this capture's nodes.
  std::shared_ptr<Capture> capture;
};

/// Bytes that an operation uses, if that is known when it is queued.
struct Use {
  ByteRange range;
  bool isWrite;

  static Use read(const void *start, uint64_t bytes) {
    return {ByteRange::of(start, bytes), false};
  }
  static Use write(const void *start, uint64_t bytes) {
    return {ByteRange::of(start, bytes), true};
  }
};

struct Operation {
  /// Such as "a memset".
  std::string name;
  std::vector<Use> uses;
  /// False while it waits for another process; it is then called again. It adds
  /// whatever else it has used to the footprint. It may be empty.
  std::function<bool(Footprint &)> run;
  std::vector<Point> after;
  /// It runs after this too, but a program may not rely on that.
  Point behind;
  /// Whether it may use the memory of any device.
  bool crossesDevices = false;
  /// In a graph: queues it on that stream, in place of all the above.
  std::function<void(Stream &)> replay;

  /// What `uses` lay in when it was first queued or captured.
  std::vector<std::shared_ptr<Region>> regions;
  std::optional<Fault> fault;
  bool isLocated = false;
};

/// Nothing on a stream runs until the host or another rank needs it.
struct Stream {
  struct Entry : Operation {
    std::shared_ptr<const Accessor> accessor;
    StreamClock clock;
    bool hasBegun = false;
  };

  Point end() {
    return capture ? Point{this, captured, {}, capture}
                   : Point{this, finished + queue.size(), clock};
  }

  CUcontext context = nullptr;
  int priority = 0;
  /// Whether it synchronises with its device's default stream.
  bool blocking = false;
  bool destroyed = false;
  /// Given at its first operation, so that clocks stay short.
  std::optional<unsigned> number;
  std::deque<Entry> queue;
  uint64_t finished = 0, graphsLaunched = 0;
  std::chrono::steady_clock::time_point lastFinishTime;
  StreamClock clock;
  /// While it is captured: how many nodes there were after its latest.
  std::shared_ptr<Capture> capture;
  uint64_t captured = 0;
  /// Where a graph runs what was captured on this stream.
  Stream *lane = nullptr;
};

} // namespace shiplap::emulator

/// Each device has one. A handle made in one is refused in another.
struct CUctx_st {
  int ordinal = 0;
  /// The device's number before CUDA_VISIBLE_DEVICES hides any.
  int slot = 0;
  bool isActive = false;
  shiplap::emulator::Stream *defaultStream = nullptr;
};

namespace shiplap::emulator {

/// Hold `mutex` to use anything here that is not static.
class Device {
public:
  static Device &get();
  /// Null if the thread has none.
  static CUcontext currentContext();
  static void pushContext(CUcontext context);
  static void popContext();

  /// Fixes the set of devices, the first time that it is called.
  void initialise();
  /// True in the child of a process that had initialised the driver.
  bool isForked() const;

  /// Throws a Fault if the handle is not that of a live stream.
  Stream &findStream(CUstream handle);
  /// As findStream, but the stream must be of the current context.
  Stream &findOwnStream(CUstream handle);
  void enqueue(Stream &stream, Operation operation);
  /// Finds the memory that it uses, unless that has been done.
  void locate(Operation &operation, int ordinal);

  /// Runs what must come before `point`. False if that has to wait. The program
  /// learns nothing by it, so it orders nothing.
  bool tryToReach(const Point &point);
  /// The same, but it waits, and lets go of the mutex meanwhile.
  void reach(const Point &point);
  /// A wait by the program. What that queues afterwards follows `point`.
  void synchronize(const Point &point);
  void synchronize(CUcontext context);
  /// Answers a program that asks whether `point` has passed, which it did at
  /// `time` if it has.
  bool poll(const Point &point,
            const std::chrono::steady_clock::time_point &time);
  /// The calling thread has done something other than polling.
  static void notePurposefulCall();
  /// Has a background thread run the stream up to `point`, for which another
  /// process may be waiting.
  void keepAdvancing(Point point);

  /// Forgets the queued work and any fault.
  void reset();

  std::mutex mutex;
  /// Empty until the driver is initialised.
  std::deque<CUctx_st> contexts;
  bool initialised = false;
  /// It drops all work, so that only the host's time is left to measure.
  const bool isIdle = settings::number("SHIPLAP_EMULATOR_IDLE", 0);
  std::deque<Stream> streams;
  DeviceMemory memory;
  /// A fault on a device fails every later call, as it does on hardware.
  CUresult failure = CUDA_SUCCESS;
  std::string failureReport;

private:
  /// False if it has to wait.
  bool execute(Stream::Entry &entry);
  void advanceInBackground();

  int process = 0;
  unsigned numberedStreams = 0;
  RaceDetector races;
  /// What the program has waited for. Its threads are taken to tell each other.
  StreamClock known;
  std::deque<Point> needed;
  bool isAdvancing = false, isExiting = false;
};

/// Prints why a call was refused, which a status code cannot say.
void report(const std::string &message);

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_DEVICE_H
