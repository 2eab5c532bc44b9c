#include "dialects/lap/Upgrade.h"

#include "dialects/lap/Lap.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Verifier.h"

using namespace mlir;
using namespace shiplap::lap;

/// Version 1 wrote `lap.link` and `lap.machine` as dictionaries. `build` gets
/// the value of each of `names`, and gives null after an error.
static LogicalResult
upgradeEntries(Operation *function, StringRef owner, ArrayRef<StringRef> names,
               function_ref<Attribute(ArrayRef<FloatAttr>)> build) {
  auto entries = function->getAttrOfType<DictionaryAttr>(owner);
  if (!entries)
    return success();
  SmallVector<FloatAttr> values(names.size());
  for (NamedAttribute entry : entries) {
    StringRef name = entry.getName();
    const auto *found = llvm::find(names, name);
    if (found == names.end())
      return emitError(function->getLoc())
             << owner << " has no entry '" << name << "'";
    if (!isa<FloatAttr>(entry.getValue()))
      return emitError(function->getLoc())
             << "'" << name << "' of " << owner << " must be a positive float";
    values[found - names.begin()] = cast<FloatAttr>(entry.getValue());
  }
  Attribute built = build(values);
  if (built)
    function->setAttr(owner, built);
  return success(built != nullptr);
}

/// Version 1 wrote a gradient's mark as the parameter's name alone.
static void upgradeGradients(func::FuncOp function) {
  if (!function.getResAttrsAttr())
    return;
  SmallVector<Attribute> results(function.getResAttrsAttr().getValue());
  for (Attribute &result : results) {
    auto attributes = dyn_cast<DictionaryAttr>(result);
    auto name =
        attributes ? attributes.getAs<StringAttr>(kGradientAttr) : StringAttr();
    if (!name)
      continue;
    NamedAttrList changed(attributes);
    changed.set(kGradientAttr,
                GradientAttr::get(name.getContext(), name, Reduction::Mean));
    result = changed.getDictionary(name.getContext());
  }
  function.setResAttrsAttr(ArrayAttr::get(function.getContext(), results));
}

/// Versions 1 and 2 listed only the buckets, version 1 as a bare list.
static LogicalResult upgradeBuckets(Operation *function) {
  Attribute buckets = function->removeAttr("lap.buckets");
  if (!buckets)
    return success();
  if (auto wrapped = dyn_cast<BucketsAttr>(buckets))
    buckets = wrapped.getBuckets();
  auto error = [&] { return emitError(function->getLoc()); };
  auto lists = dyn_cast<ArrayAttr>(buckets);
  if (!lists || !llvm::all_of(lists, llvm::IsaPred<ArrayAttr>))
    return error() << "lap.buckets must be a list of lists of names";
  auto messages = MessagesAttr::getChecked(error, lists.getContext(), lists);
  if (messages)
    function->setAttr(kMessagesAttr, messages);
  return success(messages != nullptr);
}

static LogicalResult upgradeFunction(func::FuncOp function) {
  MLIRContext *context = function.getContext();
  auto error = [&] { return emitError(function.getLoc()); };
  auto link = [&](ArrayRef<FloatAttr> v) -> Attribute {
    return LinkAttr::getChecked(error, context, v[0], v[1], FloatAttr());
  };
  auto machine = [&](ArrayRef<FloatAttr> v) -> Attribute {
    return MachineAttr::getChecked(error, context, v[0], v[1], v[2], v[3]);
  };
  upgradeGradients(function);
  // A note of versions 1 and 2 that nothing read.
  for (Operation &op : function.getOps())
    op.removeAttr("lap.ready");
  return failure(
      failed(upgradeEntries(function, kLinkAttr, {"latency", "bandwidth"},
                            link)) ||
      failed(upgradeEntries(function, kMachineAttr,
                            {"flops", "half_flops", "bandwidth", "launch"},
                            machine)) ||
      failed(upgradeBuckets(function)));
}

LogicalResult shiplap::lap::upgrade(Operation *root) {
  WalkResult walk = root->walk<WalkOrder::PreOrder>([](func::FuncOp function) {
    return failed(upgradeFunction(function)) ? WalkResult::interrupt()
                                             : WalkResult::skip();
  });
  return walk.wasInterrupted() ? failure() : verify(root);
}
