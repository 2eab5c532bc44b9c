#include "test/emulator/standins/Graphs.h"
#include "test/emulator/standins/Driver.h"

#include <list>
#include <thread>

using namespace shiplap::emulator;

namespace {
struct Node {
  Operation operation;
  Stream *stream;
  /// Each is a count of nodes, as in a Point.
  std::vector<uint64_t> after;
};
} // namespace

struct CUgraph_st {
  Stream *origin;
  std::vector<Node> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct shiplap::emulator::Capture {
  CUgraph graph;
  CUstreamCaptureMode mode;
  uint64_t number;
  std::thread::id thread = std::this_thread::get_id();
  /// Why it can give no graph.
  std::string spoiled;
};

static auto &openCaptures = *new std::list<std::shared_ptr<Capture>>;
static thread_local CUstreamCaptureMode threadMode =
    CU_STREAM_CAPTURE_MODE_GLOBAL;

void shiplap::emulator::spoil(Capture &capture, const std::string &reason) {
  if (capture.spoiled.empty())
    capture.spoiled = reason;
  fail(reason);
}

void shiplap::emulator::refuseIfCaptured(const Point &point) {
  if (point.capture)
    spoil(*point.capture, "the host cannot wait for captured work");
}

void shiplap::emulator::refuseDuringCapture(const char *call) {
  for (const auto &capture : openCaptures) {
    bool isOwn = capture->thread == std::this_thread::get_id();
    if (threadMode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        (isOwn ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
               : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                     threadMode == CU_STREAM_CAPTURE_MODE_GLOBAL))
      spoil(*capture, join(call, " is not permitted during a capture"));
  }
}

bool shiplap::emulator::tryToCapture(Stream &stream, Operation &operation) {
  for (const Point &point : operation.after) {
    if (!point.capture || stream.capture)
      continue;
    if (!point.capture->graph || &stream == stream.context->defaultStream)
      spoil(*point.capture, "a stream that cannot join a capture waits for it");
    stream.capture = point.capture;
    stream.captured = point.count;
  }
  if (!stream.capture)
    return false;
  std::vector<uint64_t> after{stream.captured};
  for (const Point &point : std::exchange(operation.after, {})) {
    if (point.stream && point.capture != stream.capture)
      spoil(*stream.capture, "a captured stream waits for uncaptured work");
    after.push_back(point.count);
  }
  std::vector<Node> &nodes = stream.capture->graph->nodes;
  nodes.push_back({std::move(operation), &stream, std::move(after)});
  stream.captured = nodes.size();
  return true;
}

/// Whether the graph's first stream has waited for all that runs on the others.
static bool isJoined(const CUgraph_st &graph) {
  std::vector<bool> reached(graph.nodes.size() + 1);
  reached[graph.origin->captured] = true;
  for (size_t count = graph.nodes.size(); count > 0; --count) {
    const Node &node = graph.nodes[count - 1];
    if (!reached[count] && !node.operation.name.empty())
      return false;
    for (uint64_t earlier : node.after)
      reached[earlier] = reached[earlier] || reached[count];
  }
  return true;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return call(Needs::Context, [&](Device &device) {
    static uint64_t captures = 0;
    Stream &stream = device.findStream(handle);
    check(
        &stream != stream.context->defaultStream && !stream.capture,
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        "the default stream, or one that is captured, cannot begin a capture");
    stream.capture = openCaptures.emplace_back(std::make_shared<Capture>(
        Capture{new CUgraph_st{&stream}, mode, ++captures}));
    stream.captured = 0;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *result) {
  return call(Needs::Context, [&](Device &device) {
    *result = nullptr;
    Stream &origin = device.findStream(handle);
    std::shared_ptr<Capture> capture = origin.capture;
    check(capture && capture->graph->origin == &origin,
          CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
          "no capture began on the stream");
    std::unique_ptr<CUgraph_st> graph(std::exchange(capture->graph, nullptr));
    openCaptures.remove(capture);
    for (Stream &stream : device.streams)
      if (stream.capture == capture)
        stream.capture = nullptr;
    check(capture->spoiled.empty(), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
          "the capture failed: ", capture->spoiled);
    check(isJoined(*graph), CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
          "the capture ends while work on another stream has not been joined");
    *result = graph.release();
  });
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus *status,
                                cuuint64_t *number, CUgraph *graph,
                                const CUgraphNode **, const CUgraphEdgeData **,
                                size_t *) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (!handle || handle == CU_STREAM_LEGACY)
    return CUDA_SUCCESS;
  return call(Needs::Nothing, [&](Device &device) {
    Capture *capture = device.findStream(handle).capture.get();
    if (!capture)
      return;
    *status = capture->spoiled.empty() ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                       : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    if (number)
      *number = capture->number;
    if (graph)
      *graph = capture->graph;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return cuStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr,
                                nullptr, nullptr);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  std::swap(*mode, threadMode);
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  *count = graph->nodes.size();
  return nodes ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph,
                                     unsigned long long) {
  *instance = new CUgraphExec_st{*graph};
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream handle) {
  return call(Needs::Context, [&](Device &device) {
    Stream &first = device.findOwnStream(handle);
    checkValue(first.context == graph->origin->context,
               "the graph was captured on another device");
    ++first.graphsLaunched;
    if (device.isIdle)
      return;
    std::vector<Point> points{first.end()};
    for (const Node &node : graph->nodes) {
      if (node.stream != graph->origin && !node.stream->lane)
        node.stream->lane =
            &device.streams.emplace_back(Stream{.context = first.context});
      Stream &stream =
          node.stream == graph->origin ? first : *node.stream->lane;
      Operation operation =
          node.operation.replay ? Operation{} : node.operation;
      for (uint64_t count : node.after)
        operation.after.push_back(points[count]);
      device.enqueue(stream, std::move(operation));
      if (node.operation.replay)
        node.operation.replay(stream);
      points.push_back(stream.end());
    }
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  delete instance;
  return CUDA_SUCCESS;
}
