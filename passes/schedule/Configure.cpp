#include "dialects/lap/MemoryLimit.h"
#include "passes/schedule/Passes.h"

namespace shiplap {
#define GEN_PASS_DEF_CONFIGURE
#include "passes/schedule/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;
using namespace shiplap::lap;

namespace {
struct Configure : shiplap::impl::ConfigureBase<Configure> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.isPublic())
      return;
    Builder builder(function);
    auto error = [&] { return emitError(function.getLoc()); };
    auto set = [&](StringRef name, Attribute value) {
      value ? function->setAttr(name, value) : signalPassFailure();
    };
    if (!target.empty())
      set(kTargetAttr,
          TargetAttr::getChecked(error, &getContext(), StringRef(target)));
    if (bucketCap)
      set(kBucketCapAttr, builder.getI64IntegerAttr(bucketCap));
    if (!memoryLimit.empty()) {
      int64_t bytes = 0; // The verifier refuses what is no number.
      (void)StringRef(memoryLimit).getAsInteger(10, bytes);
      set(kMemoryLimitAttr, builder.getI64IntegerAttr(bytes));
    }
    if (latency.empty() && bandwidth.empty())
      return;
    auto link = function->getAttrOfType<LinkAttr>(kLinkAttr);
    if (!link)
      link = LinkAttr::get(&getContext(), {}, {}, {});
    auto choose = [&](StringRef given, FloatAttr otherwise) {
      double value = -1; // The verifier refuses what is no number.
      (void)given.getAsDouble(value);
      return given.empty() ? otherwise : builder.getF64FloatAttr(value);
    };
    set(kLinkAttr, LinkAttr::getChecked(error, &getContext(),
                                        choose(latency, link.getLatency()),
                                        choose(bandwidth, link.getBandwidth()),
                                        link.getBacklog()));
  }
};
} // namespace
