#include "passes/schedule/BucketLayout.h"

#include "passes/analysis/GradientSync.h"
#include "passes/analysis/Settings.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace shiplap;
namespace json = llvm::json;

LogicalResult BucketLayout::append(func::FuncOp function) {
  FailureOr<ScheduleSettings> settings = ScheduleSettings::read(function);
  if (failed(settings))
    return failure();
  auto count = [&](Value tensor) {
    return settings->costs.getBytes(tensor) /
           lap::getElementBytes(tensor.getType());
  };
  SmallVector<lap::AllReduceStartOp> starts = getGradientStarts(function);
  DenseMap<StringAttr, int64_t> wholes;
  for (lap::AllReduceStartOp start : starts)
    for (auto [i, gradient] : llvm::enumerate(start.getInputs()))
      wholes[getParameter(start, i)] += count(gradient);

  for (auto collective : function.getOps<lap::StartOpInterface>()) {
    if (!isGradientStart(collective)) {
      ++others;
      continue;
    }
    auto start = cast<lap::AllReduceStartOp>(*collective);
    Bucket bucket{getElementTypeOrSelf(start.getInputs()[0]), others};
    int64_t width = lap::getElementBytes(bucket.element);
    for (auto [i, gradient] : llvm::enumerate(start.getInputs())) {
      StringAttr name = getParameter(start, i);
      if (int64_t &length = lengths[bucket.element]; !offsets.contains(name)) {
        length = llvm::alignTo(length, lap::kBucketAlignment / width);
        offsets[name] = ends[name] = length;
        length += wholes[name];
      }
      if (i == 0)
        bucket.begin = ends[name];
      bucket.end = ends[name] += count(gradient);
      bucket.parameters.push_back(name);
    }
    if (start->hasAttr(lap::kPieceAttr))
      bucket.label = start.getLabelAttr();

    // A graph's plan ends in small buckets, so that little is left to send when
    // its compute ends. If another graph follows, such a bucket can join that
    // graph's first.
    double small = std::min<double>(
        settings->cap, settings->link.latency * settings->link.bandwidth);
    Bucket *last = buckets.empty() ? nullptr : &buckets.back();
    if (start == starts.front() && last && last->element == bucket.element &&
        !last->label && !bucket.label &&
        static_cast<double>((bucket.end - last->begin) * width) <= small) {
      last->parameters.append(bucket.parameters);
      last->end = bucket.end;
      last->othersBefore = others;
    } else {
      buckets.push_back(bucket);
    }
  }

  replay.play(function, *settings);
  return success();
}

json::Object BucketLayout::describe() const {
  json::Array listed;
  for (const Bucket &bucket : buckets) {
    json::Array names;
    for (StringAttr name : bucket.parameters)
      names.push_back(json::fixUTF8(name));
    std::string label =
        bucket.label ? bucket.label.str()
                     : getBucketLabel(bucket.parameters[0], names.size());
    listed.push_back(
        json::Object{{"label", json::fixUTF8(label)},
                     {"parameters", std::move(names)},
                     {"begin", bucket.begin},
                     {"end", bucket.end},
                     {"others_before", bucket.othersBefore},
                     {"others_after", others - bucket.othersBefore}});
  }
  json::Object places;
  for (auto [name, offset] : offsets)
    places[json::fixUTF8(name)] = offset;
  return json::Object{{"buckets", std::move(listed)},
                      {"offsets", std::move(places)},
                      {"compute", replay.getTimeline().getCompute()},
                      {"finish", replay.getTimeline().getFinish()}};
}
