// The CUDA driver's streams and events.
#include "test/emulator/standins/Driver.h"

#include <set>

using namespace shiplap::emulator;

struct CUevent_st {
  using Time = std::chrono::steady_clock::time_point;

  CUcontext context = Device::currentContext();
  bool isTimed;
  Point point;
  /// Those of its stream, when it was recorded.
  uint64_t graphsLaunched = 0;
  /// When its latest record ran.
  std::shared_ptr<Time> time = std::make_shared<Time>();
};

namespace {

std::set<CUevent> &events() {
  static auto &all = *new std::set<CUevent>;
  return all;
}

CUevent_st &findEvent(CUevent event) {
  check(events().contains(event), CUDA_ERROR_INVALID_HANDLE,
        "the handle is not that of an event");
  return *event;
}

Needs needsOf(CUstream stream) {
  return stream && stream != CU_STREAM_LEGACY ? Needs::Init : Needs::Context;
}

CUresult query(Needs needs, const std::function<bool(Device &)> &hasPassed) {
  bool ready = false;
  CUresult result =
      call(needs, [&](Device &device) { ready = hasPassed(device); });
  return result || ready ? result : CUDA_ERROR_NOT_READY;
}

} // namespace

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags,
                                    int priority) {
  return call(Needs::Context, [&](Device &device) {
    *handle = reinterpret_cast<CUstream>(&device.streams.emplace_back(
        Stream{.context = Device::currentContext(),
               .priority = priority,
               .blocking = !(flags & CU_STREAM_NON_BLOCKING)}));
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call(Needs::Init, [&](Device &device) {
    check(stream, CUDA_ERROR_INVALID_HANDLE, "the default stream must stay");
    device.findStream(stream).destroyed = true;
  });
}

CUresult cuStreamGetPriority(CUstream stream, int *priority) {
  return call(needsOf(stream), [&](Device &device) {
    *priority = device.findStream(stream).priority;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return call(needsOf(stream), [&](Device &device) {
    device.enqueue(device.findStream(stream),
                   {.after = {findEvent(event).point}});
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(needsOf(stream), [&](Device &device) {
    device.synchronize(device.findStream(stream).end());
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return query(needsOf(handle), [&](Device &device) {
    Stream &stream = device.findStream(handle);
    return device.poll(stream.end(), stream.lastFinishTime);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
  return call(needsOf(stream), [&](Device &device) {
    device.enqueue(device.findStream(stream), {.run = [=](Footprint &) {
                     function(data);
                     return true;
                   }});
  });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return call(Needs::Context, [&](Device &) {
    *event = new CUevent_st{.isTimed = !(flags & CU_EVENT_DISABLE_TIMING)};
    events().insert(*event);
  });
}

CUresult cuEventDestroy(CUevent event) {
  return call(Needs::Nothing, [&](Device &) {
    findEvent(event);
    events().erase(event);
    delete event;
  });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return call(needsOf(handle), [&](Device &device) {
    Stream &stream = device.findStream(handle);
    check(findEvent(event).context == stream.context, CUDA_ERROR_INVALID_HANDLE,
          "the event and the stream are of different contexts");
    event->time = std::make_shared<CUevent_st::Time>();
    device.enqueue(stream, {.run = [time = event->time](Footprint &) {
                     *time = std::chrono::steady_clock::now();
                     return true;
                   }});
    event->point = stream.end();
    event->graphsLaunched = stream.graphsLaunched;
  });
}

CUresult cuEventQuery(CUevent event) {
  return query(Needs::Init, [&](Device &device) {
    findEvent(event);
    return device.poll(event->point, *event->time);
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(Needs::Init, [&](Device &device) {
    device.synchronize(findEvent(event).point);
  });
}

// The header renames it to a function that drivers before 570 lack.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent start,
                                       CUevent end) {
  return call(Needs::Init, [&](Device &) {
    for (CUevent event : {start, end}) {
      const Point &point = findEvent(event).point;
      check(event->isTimed && point.stream, CUDA_ERROR_INVALID_HANDLE,
            "the event has no time stamp");
      check(point.stream->finished >= point.count, CUDA_ERROR_NOT_READY,
            "the event has not happened yet");
    }
    *milliseconds =
        std::chrono::duration<float, std::milli>(*end->time - *start->time)
            .count();
    // Every graph takes a second. So no kernel is chosen for being easy to
    // emulate.
    if (start->point.stream == end->point.stream &&
        end->graphsLaunched > start->graphsLaunched)
      *milliseconds = 1000 * float(end->graphsLaunched - start->graphsLaunched);
  });
}
