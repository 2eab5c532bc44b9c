// Verifies the lap.* attributes.
#include "dialects/lap/Lap.h"
#include "dialects/lap/MemoryLimit.h"
#include "runtime/format/Targets.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

#include <cmath>

using namespace mlir;
using namespace shiplap::lap;

using ErrorEmitter = function_ref<InFlightDiagnostic()>;

LogicalResult TargetAttr::verify(ErrorEmitter emitError, StringRef name) {
  if (llvm::is_contained(kCpuTargets, name) || findGpuTarget(name))
    return success();
  return emitError() << "unknown target '" << name << "': expected "
                     << listTargets();
}

LogicalResult KernelAttr::verify(ErrorEmitter emitError, StringRef,
                                 DictionaryAttr settings) {
  for (NamedAttribute setting : settings) {
    auto value = dyn_cast<IntegerAttr>(setting.getValue());
    if (!value || !value.getValue().isIntN(31))
      return emitError() << "the setting " << setting.getName()
                         << " must be from 0 to 2147483647";
  }
  return success();
}

Attribute KernelAttr::parse(AsmParser &parser, Type) {
  std::string family;
  NamedAttrList settings;
  if (parser.parseLess() || parser.parseString(&family))
    return {};
  while (succeeded(parser.parseOptionalComma())) {
    StringRef name;
    int64_t value;
    if (parser.parseKeyword(&name) || parser.parseEqual() ||
        parser.parseInteger(value))
      return {};
    settings.set(name, parser.getBuilder().getI64IntegerAttr(value));
  }
  if (parser.parseGreater())
    return {};
  return parser.getChecked<KernelAttr>(
      parser.getContext(), StringRef(family),
      settings.getDictionary(parser.getContext()));
}

void KernelAttr::print(AsmPrinter &printer) const {
  printer << '<';
  printer.printString(getFamily());
  for (NamedAttribute setting : getSettings())
    printer << ", " << setting.getName().getValue() << " = "
            << cast<IntegerAttr>(setting.getValue()).getInt();
  printer << '>';
}

KernelAttr KernelAttr::get(MLIRContext *context, StringRef family) {
  return get(context, family, DictionaryAttr::get(context));
}

KernelAttr KernelAttr::with(StringRef name, int value) const {
  NamedAttrList settings(getSettings());
  settings.set(name, Builder(getContext()).getI64IntegerAttr(value));
  return get(getContext(), getFamily(), settings.getDictionary(getContext()));
}

int KernelAttr::lookup(StringRef name, int otherwise) const {
  auto given = getSettings().getAs<IntegerAttr>(name);
  return given ? static_cast<int>(given.getInt()) : otherwise;
}

namespace {
struct Entry {
  StringRef name;
  FloatAttr value;
  bool mayBeZero = false;
};
} // namespace

static LogicalResult verifyEntries(ErrorEmitter emitError, StringRef owner,
                                   ArrayRef<Entry> entries) {
  for (auto [name, attr, mayBeZero] : entries) {
    double value = attr ? attr.getValueAsDouble() : 1;
    if (!std::isfinite(value) || value < 0 || (value == 0 && !mayBeZero))
      return emitError() << "'" << name << "' of " << owner
                         << " must be a positive float";
  }
  return success();
}

LogicalResult LinkAttr::verify(ErrorEmitter emitError, FloatAttr latency,
                               FloatAttr bandwidth, FloatAttr backlog) {
  return verifyEntries(emitError, kLinkAttr,
                       {{"latency", latency, true},
                        {"bandwidth", bandwidth},
                        {"backlog", backlog, true}});
}

LogicalResult MachineAttr::verify(ErrorEmitter emitError, FloatAttr flops,
                                  FloatAttr halfFlops, FloatAttr bandwidth,
                                  FloatAttr launch) {
  return verifyEntries(emitError, kMachineAttr,
                       {{"flops", flops},
                        {"half_flops", halfFlops},
                        {"bandwidth", bandwidth},
                        {"launch", launch, true}});
}

LogicalResult GradientAttr::verify(ErrorEmitter emitError, StringAttr,
                                   Reduction reduction) {
  if (reduction == Reduction::Mean || reduction == Reduction::Sum)
    return success();
  return emitError() << "a gradient's reduction is a mean or a sum";
}

template <typename Element>
static bool isListOf(Attribute attr) {
  auto list = dyn_cast<ArrayAttr>(attr);
  return list && llvm::all_of(list, llvm::IsaPred<Element>);
}

LogicalResult MessagesAttr::verify(ErrorEmitter emitError, ArrayAttr list) {
  DenseMap<Attribute, size_t> lastCompany;
  for (Attribute message : list) {
    if (isa<StringAttr>(message))
      continue;
    if (!isListOf<StringAttr>(message))
      return emitError() << "each entry of lap.messages must be a group's "
                            "name, or a list of parameters' names";
    auto names = cast<ArrayAttr>(message);
    for (Attribute name : names)
      if (auto [known, isNew] = lastCompany.try_emplace(name, names.size());
          !isNew && std::max(known->second, names.size()) > 1)
        return emitError()
               << "lap.messages repeats " << name
               << ", so each of its pieces needs a bucket of its own";
  }
  return success();
}

LogicalResult GroupAttr::verify(ErrorEmitter emitError, StringAttr name,
                                SizeAttr size, SizeAttr rank, LinkAttr) {
  std::optional<int64_t> ranks = size.getValue().getConstant(),
                         own = rank.getValue().getConstant();
  if (ranks.value_or(1) < 1 || own.value_or(0) < 0 ||
      (ranks && own && *own >= *ranks))
    return emitError() << "the group " << name
                       << " must have a rank from 0 to its size less 1";
  return success();
}

template <typename Attr>
static bool is(Attribute attr) {
  return isa<Attr>(attr);
}

static bool isNaturals(Attribute attr) {
  auto numbers = dyn_cast<DenseI64ArrayAttr>(attr);
  return numbers && llvm::all_of(numbers.asArrayRef(),
                                 [](int64_t number) { return number >= 0; });
}

static bool isStorage(Attribute attr) {
  return isNaturals(attr) && cast<DenseI64ArrayAttr>(attr).size() == 2;
}

static bool isPositive(Attribute attr) {
  auto number = dyn_cast<IntegerAttr>(attr);
  return number && number.getValue().trySExtValue().value_or(0) > 0;
}

static bool isNatural(Attribute attr) {
  auto number = dyn_cast<IntegerAttr>(attr);
  return number && number.getValue().isIntN(31);
}

static bool isGathersStage(Attribute attr) {
  auto name = dyn_cast<StringAttr>(attr);
  return name && (name == "left out" || name == "alone");
}

static bool isAnything(Attribute) { return true; }

namespace {
enum Place : unsigned {
  Module = 1,
  Function = 2,
  Argument = 4,
  Result = 8,
  Inner = 16
};

struct Rule {
  StringRef name;
  unsigned places;
  bool (*accepts)(Attribute);
  StringRef expected;
};
} // namespace

static constexpr Rule kRules[] = {
    {kSymbolsAttr, Module | Function, isNaturals,
     "array<i64: ...>, with no negatives"},
    {kRequiresAttr, Function, isListOf<RequirementAttr>,
     "a list of #lap.requirement<...>"},
    {kTargetAttr, Function, is<TargetAttr>, "#lap.target<...>"},
    {kLinkAttr, Function, is<LinkAttr>, "#lap.link<...>"},
    {kMachineAttr, Function, is<MachineAttr>, "#lap.machine<...>"},
    {kGroupsAttr, Function, isListOf<GroupAttr>, "a list of #lap.group<...>"},
    {kMessagesAttr, Function, is<MessagesAttr>, "#lap.messages<...>"},
    {kBucketCapAttr, Function, isPositive, "a positive integer"},
    {kMemoryLimitAttr, Function, isPositive, "a positive integer"},
    {kMicrobatchesAttr, Function, isPositive, "a positive integer"},
    {kPassAttr, Function, isNatural, "an integer that is not negative"},
    {kGathersAttr, Function, isGathersStage, R"("left out" or "alone")"},
    {kStageAttr, Function, is<DictionaryAttr>, "a dictionary"},
    {kBatchAttr, Argument, is<UnitAttr>, "without a value"},
    {kContextAttr, Function, is<StringAttr>, "the name of a group"},
    {kBalanceAttr, Function, isNatural, "an integer that is not negative"},
    {kDrawnAttr, Argument, is<UnitAttr>, "without a value"},
    {kTermAttr, Argument | Result, is<UnitAttr>, "without a value"},
    {kTokensAttr, Inner, is<TokensAttr>, "#lap.tokens<...>"},
    {kShardedAttr, Argument | Result | Inner, is<ShardedAttr>,
     "#lap.sharded<...>"},
    {kModelledAttr, Function, is<DictionaryAttr>, "a dictionary"},
    {kBuffersAttr, Function, isListOf<BufferAttr>,
     "a list of #lap.buffer<...>"},
    {kNameAttr, Argument | Result, is<StringAttr>, "a string"},
    {kStridesAttr, Argument | Result, is<SizesAttr>, "#lap.sizes<...>"},
    {kUnsignedAttr, Argument | Result, isAnything, ""},
    {kDonatedAttr, Argument, isAnything, ""},
    {kStorageAttr, Argument | Result, isStorage, "array<i64: buffer, offset>"},
    {kGradientAttr, Result, is<GradientAttr>, "#lap.gradient<...>"},
    {kCostAttr, Inner, is<FloatAttr>, "a float"},
    {kKernelAttr, Inner, is<KernelAttr>, "#lap.kernel<...>"},
    {kCallAttr, Inner, isNatural, "an integer that is not negative"},
    {kFindMasksAttr, Inner, isNaturals, "array<i64: ...>, with no negatives"},
    {kSkippedAttr, Inner, is<FloatAttr>, "a float"},
    {kParametersAttr, Inner, isListOf<StringAttr>, "a list of names"},
    {kPieceAttr, Inner, is<IntegerAttr>, "an integer"},
    {kBesideCollectiveAttr, Inner, is<UnitAttr>, "without a value"},
    {kLayoutsAttr, Inner, isListOf<LayoutAttr>, "a list of #lap.layout<...>"}};

static LogicalResult verifyAttribute(ErrorEmitter emitError, Place place,
                                     NamedAttribute attr) {
  StringRef name = attr.getName();
  const Rule *rule =
      llvm::find_if(kRules, [&](const Rule &r) { return r.name == name; });
  auto isNearer = [&](const Rule &a, const Rule &b) {
    return a.name.edit_distance(name) < b.name.edit_distance(name);
  };
  if (rule == std::end(kRules))
    return emitError() << "unknown attribute '" << name << "'; the nearest is '"
                       << llvm::min_element(kRules, isNearer)->name << "'";
  if (!(rule->places & place))
    return emitError() << name << " belongs on "
                       << (rule->places & Function  ? "a function"
                           : rule->places & Inner   ? "an op in a function"
                           : rule->places == Result ? "a result"
                           : rule->places == Argument
                               ? "an argument"
                               : "an argument or a result");
  if (!rule->accepts(attr.getValue()))
    return emitError() << name << " must be " << rule->expected;
  return success();
}

LogicalResult LapDialect::verifyOperationAttribute(Operation *op,
                                                   NamedAttribute attr) {
  Place place = isa<ModuleOp>(op)              ? Module
                : isa<FunctionOpInterface>(op) ? Function
                                               : Inner;
  return verifyAttribute([&] { return emitError(op->getLoc()); }, place, attr);
}

LogicalResult LapDialect::verifyRegionArgAttribute(Operation *op, unsigned,
                                                   unsigned index,
                                                   NamedAttribute attr) {
  // An argument has a line of its own.
  Region &body = op->getRegion(0);
  Location loc = index < body.getNumArguments()
                     ? body.getArgument(index).getLoc()
                     : op->getLoc();
  auto error = [&] { return emitError(loc, "argument ") << index << ": "; };
  return verifyAttribute(error, Argument, attr);
}

LogicalResult LapDialect::verifyRegionResultAttribute(Operation *op, unsigned,
                                                      unsigned index,
                                                      NamedAttribute attr) {
  auto error = [&] {
    return emitError(op->getLoc(), "result ") << index << ": ";
  };
  return verifyAttribute(error, Result, attr);
}

StringRef shiplap::lap::getTargetName(Operation *function) {
  auto given = function->getAttrOfType<TargetAttr>(kTargetAttr);
  return given ? given.getName() : "cpu";
}
