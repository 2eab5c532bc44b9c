// shiplap-compile: turns an IR file into a module file.
#include "dialects/lap/Origin.h"
#include "dialects/lap/Upgrade.h"
#include "lowering/codegen/GenerateCode.h"
#include "lowering/module/ModuleWriter.h"
#include "lowering/pipeline/Passes.h"
#include "lowering/plan/PackedMemory.h"
#include "passes/graph/TrustedInput.h"
#include "passes/schedule/BucketLayout.h"
#include "tools/compiler/Tools.h"
#include "tools/files/Files.h"

#include "mlir/AsmParser/AsmParser.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Support/Timing.h"
#include "mlir/Support/ToolUtilities.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;
using namespace shiplap;
namespace cl = llvm::cl;

namespace {
struct Options {
  cl::OptionCategory category{"Options"};
  std::string targetHelp = listTargets() +
                           ". The default is the IR's lap.target, or else cpu, "
                           "which is this machine's";
  cl::opt<std::string> input{cl::Positional, cl::desc("<IR file>"),
                             cl::init("-"), cl::cat(category)};
  cl::opt<std::string> output{"o", cl::desc("The module file to write"),
                              cl::value_desc("file"), cl::cat(category)};
  cl::opt<std::string> target{"target", cl::desc(targetHelp), cl::init("cpu"),
                              cl::cat(category)};
  cl::opt<std::string> report{
      "report", cl::desc("Also write the schedule and the buckets, as JSON"),
      cl::value_desc("file"), cl::cat(category)};
  cl::opt<std::string> code{"emit-code",
                            cl::desc("Also write the PTX or the shared object"),
                            cl::value_desc("file"), cl::cat(category)};
  cl::opt<std::string> emit{
      "emit",
      cl::desc("Stop there, and write that as text: scheduled, layouts, plan, "
               "kernels or llvm"),
      cl::value_desc("stage"), cl::cat(category)};
  // For the Python package, whose ranks agree on buckets before they compile.
  cl::opt<bool> bucketsOnly{
      "buckets-only", cl::Hidden,
      cl::desc("Lay out the buckets of several graphs, split by '// -----'"),
      cl::cat(category)};
  cl::list<unsigned> replay{
      "replay", cl::Hidden, cl::CommaSeparated,
      cl::desc("Model the time of a step that runs scheduled functions, split "
               "by '// -----', in the order of these numbers"),
      cl::cat(category)};
  cl::opt<double> linkShare{
      "link-cpu-share", cl::Hidden,
      cl::desc("In modelled times, how much longer compute takes while the "
               "link is busy"),
      cl::cat(category)};
  // For the Python package too, whose cache outlives edits of the user's files.
  cl::opt<std::string> moveLines{
      "move-lines", cl::Hidden,
      cl::desc("Rename a module's source lines. This file lists each old name "
               "and its new one, and each name ends in a NUL"),
      cl::cat(category)};
  // For the Python package too, which chooses kernels on the user's card.
  cl::list<std::string> kernels{
      "kernel", cl::Hidden,
      cl::desc("N=#lap.kernel<...> for the report's trial N, or the attribute "
               "alone for each trial that has it as a candidate"),
      cl::cat(category)};
};
} // namespace

static constexpr StringLiteral kLlvmStage = "llvm";
/// Attention's bitcode is far larger, and --emit=llvm shows it.
static constexpr int64_t kMostPrintedElements = 4096;

static std::string print(ModuleOp module) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  module.print(stream,
               OpPrintingFlags().assumeVerified().elideLargeElementsAttrs(
                   kMostPrintedElements));
  return text;
}

static LogicalResult readChoices(MLIRContext *context, const Options &options,
                                 Trials &trials) {
  for (StringRef text : options.kernels) {
    int64_t number;
    bool isForOne = !text.consumeInteger(10, number) && text.consume_front("=");
    auto choice =
        dyn_cast_if_present<lap::KernelAttr>(parseAttribute(text, context));
    if (!choice)
      return failure(reportError("--kernel needs a #lap.kernel<...>"));
    (isForOne ? trials.choices[number] : trials.preferred) = choice;
  }
  return success();
}

/// What the passes have noted in `lap.stage`.
static llvm::json::Object describeStage(func::FuncOp function) {
  llvm::json::Object stage;
  for (NamedAttribute note : NamedAttrList(
           function->getAttrOfType<DictionaryAttr>(lap::kStageAttr))) {
    if (auto number = dyn_cast<IntegerAttr>(note.getValue()))
      stage[note.getName().str()] = number.getInt();
    else if (auto list = dyn_cast<DenseI64ArrayAttr>(note.getValue()))
      stage[note.getName().str()] = llvm::json::Array(list.asArrayRef());
  }
  return stage;
}

static int compile(ModuleOp module, const Options &options) {
  DefaultTimingManager timing;
  applyDefaultTimingManagerCLOptions(timing);
  TimingScope total = timing.getRootScope();
  FailureOr<func::FuncOp> program = findProgram(module);
  if (failed(program))
    return 1;
  if (options.target.getNumOccurrences()) {
    (*program)->setAttr(
        lap::kTargetAttr,
        lap::TargetAttr::get(module.getContext(), options.target));
  }
  FailureOr<Target> target = getTarget(*program);
  Trials trials;
  if (failed(target) ||
      failed(readChoices(module.getContext(), options, trials)))
    return 1;

  llvm::json::Array warnings, wholeLogits;
  ScopedDiagnosticHandler keep(module.getContext(), [&](Diagnostic &said) {
    // Only -lap-split-rows makes remarks.
    bool isRemark = said.getSeverity() == DiagnosticSeverity::Remark;
    if (isRemark || said.getSeverity() == DiagnosticSeverity::Warning)
      (isRemark ? wholeLogits : warnings)
          .push_back(llvm::json::Object{
              {"text", llvm::json::fixUTF8(said.str())},
              {"op", lap::getOriginName(said.getLocation())},
              {"module",
               llvm::json::fixUTF8(lap::getOriginModule(said.getLocation()))},
              {"source",
               llvm::json::fixUTF8(lap::getOriginLine(said.getLocation()))}});
    return success(isRemark); // The others are printed too.
  });
  // -lap-to-plan verifies again what the passes have made of it.
  for (func::FuncOp function : module.getOps<func::FuncOp>())
    if (failed(verifyInput(function)))
      return 1;
  TrustedInput trusted;
  std::string scheduled;
  llvm::json::Object notes;
  for (const Stage &stage : getStages(&trials)) {
    PassManager passes(module.getContext());
    passes.enableTiming(total);
    // Verifying after each pass would take a quarter of the compiler's time.
    passes.enableVerifier(false);
    stage.build(passes);
    if (failed(passes.run(module)) || failed(verify(module)))
      return 1;
    if (stage.name == options.emit)
      return writeFile(options.output, print(module));
    if (stage.name == "scheduled" && !options.report.empty()) {
      scheduled = print(module);
      notes = describeStage(*findProgram(module));
    }
  }

  TimingScope generation = total.nest("Code generation");
  bool stopsAtLlvm = options.emit == kLlvmStage;
  FailureOr<std::string> code = generateCode(
      module, *target, stopsAtLlvm ? CodeForm::Llvm : CodeForm::Native);
  if (failed(code))
    return 1;
  if (stopsAtLlvm)
    return writeFile(options.output, *code);

  func::FuncOp plan = *findProgram(module);
  llvm::json::Object report = describePlan(plan);
  report["target"] = target->getName();
  if (!options.report.empty())
    report["memory"] = PackedMemory(plan).describe();
  report["trials"] = std::move(trials.descriptions);
  report["warnings"] = std::move(warnings);
  report["whole_logits"] = std::move(wholeLogits);
  report["stage"] = std::move(notes);
  report["ir"] = std::move(scheduled);
  std::string json;
  if (!options.report.empty())
    json = llvm::formatv("{0:2}\n", llvm::json::Value(std::move(report)));
  return writeFiles({{options.output, writeModule(plan, *target, *code)},
                     {options.report, json},
                     {options.code, StringRef(*code).drop_back(
                                        target->isGpu() && !code->empty())}});
}

/// Parses the source, and reports errors in it for as long as `use` runs.
static int withModule(std::unique_ptr<llvm::MemoryBuffer> source,
                      MLIRContext &context, function_ref<int(ModuleOp)> use) {
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(source), SMLoc());
  SourceMgrDiagnosticHandler diagnostics(sources, &context);
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(
      sources, ParserConfig(&context, /*verifyAfterParse=*/false));
  return module && succeeded(lap::upgrade(*module)) ? use(*module) : 1;
}

/// As `withModule`, for each part of a source that is split by markers.
static LogicalResult forEachModule(std::unique_ptr<llvm::MemoryBuffer> source,
                                   MLIRContext &context,
                                   function_ref<int(ModuleOp)> use) {
  auto read = [&](std::unique_ptr<llvm::MemoryBuffer> part, raw_ostream &) {
    return failure(withModule(std::move(part), context, use));
  };
  return splitAndProcessBuffer(std::move(source), read, llvm::nulls(),
                               kSplitMarker);
}

static int layOutBuckets(std::unique_ptr<llvm::MemoryBuffer> source,
                         MLIRContext &context, const Options &options) {
  BucketLayout layout(Timeline(0, options.linkShare));
  auto append = [&](ModuleOp module) -> int {
    PassManager passes(&context);
    buildPlanningPipeline(passes);
    FailureOr<func::FuncOp> program = findProgram(module);
    return failed(program) || failed(passes.run(module)) ||
           failed(layout.append(*program));
  };
  return failed(forEachModule(std::move(source), context, append)) ||
         writeFile(
             options.output,
             llvm::formatv("{0}", llvm::json::Value(layout.describe())).str());
}

static int replayStep(std::unique_ptr<llvm::MemoryBuffer> source,
                      MLIRContext &context, const Options &options) {
  std::vector<OwningOpRef<ModuleOp>> modules;
  std::vector<std::pair<func::FuncOp, ScheduleSettings>> functions;
  auto append = [&](ModuleOp module) -> int {
    FailureOr<func::FuncOp> program =
        findProgram(*modules.emplace_back(module.clone()));
    if (failed(program))
      return 1;
    FailureOr<ScheduleSettings> settings = ScheduleSettings::read(*program);
    if (succeeded(settings))
      functions.emplace_back(*program, std::move(*settings));
    return failed(settings);
  };
  if (failed(forEachModule(std::move(source), context, append)))
    return 1;
  if (*llvm::max_element(options.replay) >= functions.size())
    return reportError("--replay names a function that the input lacks");

  Replay replay(Timeline(0, options.linkShare));
  auto playStep = [&] {
    for (unsigned number : options.replay)
      replay.play(functions[number].first, functions[number].second);
    replay.finishStep();
    return replay.getTimeline();
  };
  // The second step counts, since the first may leave it gathers to wait for.
  Timeline first = playStep(), second = playStep();
  llvm::json::Object times{
      {"step", second.getNow() - first.getNow()},
      {"compute", second.getCompute() - first.getCompute()}};
  return writeFile(
      options.output,
      llvm::formatv("{0}", llvm::json::Value(std::move(times))).str());
}

static int moveLines(const Options &options) {
  auto file = llvm::MemoryBuffer::getFile(options.input);
  auto list = llvm::MemoryBuffer::getFile(options.moveLines);
  if (!file || !list)
    return reportError("cannot read the module or its list of lines");
  SmallVector<StringRef> names;
  (*list)->getBuffer().split(names, '\0');
  llvm::StringMap<StringRef> moves;
  for (size_t i = 0; i + 1 < names.size(); i += 2)
    moves[names[i]] = names[i + 1];
  return writeFile(options.output,
                   shiplap::moveLines((*file)->getBuffer(), moves));
}

int shiplap::runCompile(int argc, char **argv) {
  Options options;
  registerDefaultTimingManagerCLOptions();
  cl::HideUnrelatedOptions(options.category);
  cl::ParseCommandLineOptions(argc, argv, "Compiles lap IR to a module file\n");
  llvm::Expected<Target> target = Target::parse(options.target);
  if (!target)
    return reportError(llvm::toString(target.takeError()));
  if (!options.emit.empty()) {
    auto names = llvm::map_to_vector(
        getStages(), [](const Stage &stage) { return stage.name; });
    if (options.emit != kLlvmStage && !llvm::is_contained(names, options.emit))
      return reportError("unknown stage '" + options.emit + "': expected " +
                         llvm::join(names, ", ") + " or " + kLlvmStage);
    if (!options.report.empty() || !options.code.empty())
      return reportError("--emit stops before --report and --emit-code");
    if (options.output.empty())
      options.output = "-";
  }
  if (options.output.empty())
    return reportError("name the module file to write with -o");
  std::string outputs[] = {options.output, options.report, options.code};
  for (const std::string &output : outputs)
    if (options.input != "-" && files::isSameFile(options.input, output))
      return reportError("'" + output + "' is the input, and would be lost");
  if (checkOutputs(outputs))
    return 1;
  if (!options.moveLines.empty())
    return ::moveLines(options);
  std::unique_ptr<llvm::MemoryBuffer> source = readSource(options.input);
  if (!source)
    return 1;

  DialectRegistry registry;
  registerAllDialects(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.loadDialect<lap::LapDialect>();
  context.printOpOnDiagnostic(false);
  if (!options.replay.empty())
    return replayStep(std::move(source), context, options);
  if (options.bucketsOnly)
    return layOutBuckets(std::move(source), context, options);
  return withModule(std::move(source), context,
                    [&](ModuleOp module) { return compile(module, options); });
}
