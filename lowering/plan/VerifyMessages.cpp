#include "lowering/plan/Passes.h"

namespace shiplap {
#define GEN_PASS_DEF_VERIFYMESSAGES
#include "lowering/plan/Passes.h.inc"
} // namespace shiplap

using namespace mlir;
using namespace shiplap;

static LogicalResult verifyMessages(func::FuncOp function, ArrayAttr listed) {
  size_t position = 0;
  for (plan::StartOp start : function.getOps<plan::StartOp>()) {
    Attribute own = start.getParametersAttr();
    if (!own || start.getKind() != plan::Collective::AllReduce)
      own = start.getGroupAttr();
    if (position == listed.size())
      return start.emitError("lap.messages ends before ") << own;
    if (own != listed[position])
      return start.emitError("collective ")
             << position << " is " << own << ", but lap.messages has "
             << listed[position] << " there, so the ranks could hang";
    ++position;
  }
  if (position < listed.size())
    return emitError(function.getLoc(), "lap.messages has ")
           << listed[position] << ", which never starts";
  return success();
}

namespace {
struct VerifyMessages : shiplap::impl::VerifyMessagesBase<VerifyMessages> {
  void runOnOperation() override {
    markAllAnalysesPreserved();
    auto messages =
        getOperation()->getAttrOfType<lap::MessagesAttr>(lap::kMessagesAttr);
    if (messages && failed(verifyMessages(getOperation(), messages.getList())))
      signalPassFailure();
  }
};
} // namespace
