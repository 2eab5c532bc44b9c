#include "lowering/module/ModuleWriter.h"

#include "dialects/lap/Origin.h"
#include "dialects/plan/Plan.h"
#include "lowering/module/ExpressionTable.h"
#include "passes/analysis/Groups.h"
#include "runtime/format/Checksum.h"

#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/Endian.h"

using namespace mlir;
using namespace shiplap;

namespace {
using ViewPtr = std::unique_ptr<format::ViewT>;

class ModuleWriter {
public:
  ModuleWriter() : expressions(module.expressions) {}

  std::string run(func::FuncOp plan, const Target &target, StringRef code);

private:
  /// Extends the buffer's life to the command that is being written.
  void touch(uint32_t buffer);
  ViewPtr describeView(Value view);
  ViewPtr useView(Value view);
  template <typename Action>
  void addCommand(Operation *op, Action action);
  template <typename PortOp>
  std::unique_ptr<format::PortT> describePort(PortOp port);

  void write(plan::DispatchOp dispatch);
  void write(plan::ZeroOp zero);
  void write(plan::FaultedOp faulted);
  void write(plan::BufferOp buffer);
  void write(plan::InputOp port) {
    module.inputs.push_back(describePort(port));
  }
  void write(plan::OutputOp port) {
    module.outputs.push_back(describePort(port));
  }
  void write(plan::RequireOp require);
  void write(plan::MatmulOp matmul);
  void write(plan::CallOp call);
  void write(plan::StartOp start);
  void describeSharding(lap::GroupAttr group);
  void write(plan::WaitOp wait);

  format::ModuleT module;
  ExpressionTable expressions;
  DenseMap<Value, uint32_t> buffers;
  DenseSet<uint32_t> touched;
  /// The command that started each collective.
  DenseMap<Value, uint32_t> starts;
};
} // namespace

static format::DType getDType(Type type) {
  using format::DType;
  if (isa<FloatType>(type))
    return type.isF32()    ? DType::F32
           : type.isF16()  ? DType::F16
           : type.isBF16() ? DType::BF16
                           : DType::F64;
  return type.isInteger(1)    ? DType::Bool
         : type.isInteger(8)  ? DType::I8
         : type.isInteger(16) ? DType::I16
         : type.isInteger(32) ? DType::I32
                              : DType::I64;
}

static uint32_t intern(std::vector<std::string> &names, StringRef name) {
  if (!llvm::is_contained(names, name))
    names.push_back(name.str());
  return llvm::find(names, name) - names.begin();
}

void ModuleWriter::touch(uint32_t buffer) {
  if (touched.insert(buffer).second)
    module.buffers[buffer]->first_command = module.commands.size();
  module.buffers[buffer]->last_command = module.commands.size();
}

ViewPtr ModuleWriter::describeView(Value value) {
  auto op = value.getDefiningOp<plan::ViewOp>();
  auto view = std::make_unique<format::ViewT>();
  view->buffer = buffers.at(op.getBuffer());
  view->dtype = getDType(op.getElement());
  view->offset = expressions.add(op.getOffset().getValue());
  view->sizes = expressions.addAll(op.getSizes().getValues());
  view->strides = expressions.addAll(op.getStrides().getValues());
  return view;
}

ViewPtr ModuleWriter::useView(Value value) {
  if (!value)
    return nullptr;
  ViewPtr view = describeView(value);
  touch(view->buffer);
  return view;
}

template <typename Action>
void ModuleWriter::addCommand(Operation *op, Action action) {
  auto &command = module.commands.emplace_back(new format::CommandT);
  command->name = getCommandName(op).str();
  command->source = lap::getOriginLine(op->getLoc());
  command->beside_collective = op->hasAttr(lap::kBesideCollectiveAttr);
  command->action.Set(std::move(action));
}

void ModuleWriter::describeSharding(lap::GroupAttr group) {
  if (!module.sharding)
    module.sharding = std::make_unique<format::ShardingT>();
  module.sharding->size = expressions.add(group.getSize().getValue());
  module.sharding->rank = expressions.add(group.getRank().getValue());
}

template <typename PortOp>
std::unique_ptr<format::PortT> ModuleWriter::describePort(PortOp op) {
  auto port = std::make_unique<format::PortT>();
  port->name = op.getPort().str();
  port->view = describeView(op.getView());
  if (op.getIsUnsigned() && port->view->dtype == format::DType::I8)
    port->view->dtype = format::DType::U8;
  auto share = op->template getAttrOfType<lap::ShardedAttr>(lap::kShardedAttr);
  lap::GroupAttr group = share && share.getOf()
                             ? findGroup(op->getParentOp(), share.getGroup())
                             : nullptr;
  if (group) {
    port->shard_dim = static_cast<int32_t>(share.getDim());
    port->shard_extent = expressions.add(share.getOf().getValue());
    describeSharding(group);
  }
  return port;
}

void ModuleWriter::write(plan::BufferOp op) {
  buffers[op] = module.buffers.size();
  auto &buffer = module.buffers.emplace_back(new format::BufferT);
  buffer->kind = static_cast<format::BufferKind>(op.getKind());
  buffer->bytes =
      expressions.add(op.getCount().getValue() *
                      lap::getElementBytes(op.getType().getElement()));
  buffer->donated = op.getDonated();
  buffer->written = op.getWritten();
}

void ModuleWriter::write(plan::RequireOp op) {
  auto &requirement =
      module.requirements.emplace_back(new format::RequirementT);
  requirement->value = expressions.add(op.getValue().getValue());
  requirement->message = op.getMessage().str();
}

void ModuleWriter::write(plan::DispatchOp op) {
  format::LaunchT launch;
  launch.entry = intern(module.entries, op.getEntry());
  launch.grid = expressions.addAll(op.getGrid().getValues());
  launch.threads = op.getThreads();
  launch.local_bytes = op.getLocalBytes();
  launch.persistent = op.getPersistent();
  launch.spare = op.getSpare();
  for (auto given : op.getArguments().getAsRange<plan::ArgumentAttr>()) {
    auto &argument = launch.arguments.emplace_back(new format::ArgumentT);
    argument->kind = static_cast<format::ArgumentKind>(given.getKind());
    if (std::optional<unsigned> view = given.getView())
      argument->view = useView(op->getOperand(*view));
    if (lap::SizeAttr value = given.getValue())
      argument->value = expressions.add(value.getValue());
    if (DenseI32ArrayAttr box = given.getBox())
      llvm::append_range(argument->box, box.asArrayRef());
    argument->swizzle_bytes = given.getSwizzleBytes();
  }
  addCommand(op, std::move(launch));
}

void ModuleWriter::write(plan::ZeroOp op) {
  format::ZeroT zero;
  zero.view = useView(op.getView());
  addCommand(op, std::move(zero));
}

void ModuleWriter::write(plan::FaultedOp op) {
  format::FaultedT faulted;
  faulted.flag = useView(op.getView());
  addCommand(op, std::move(faulted));
}

void ModuleWriter::write(plan::MatmulOp op) {
  format::MatmulT matmul;
  matmul.lhs = useView(op.getLhs());
  matmul.rhs = useView(op.getRhs());
  matmul.bias = useView(op.getBias());
  matmul.ends = useView(op.getEnds());
  matmul.result = useView(op.getOutput());
  matmul.extra = useView(op.getExtra());
  matmul.epilogue = static_cast<format::Epilogue>(op.getEpilogue());
  matmul.allow_tf32 = op.getAllowTf32();
  matmul.accumulate = op.getAccumulate();
  if (lap::SizeAttr divisor = op.getDivisorAttr())
    matmul.divisor = expressions.add(divisor.getValue());
  addCommand(op, std::move(matmul));
}

void ModuleWriter::write(plan::CallOp op) {
  format::HostCallT call;
  call.id = op.getId();
  for (Value view : op.getInputs())
    call.inputs.push_back(useView(view));
  for (Value view : op.getOutputs())
    call.outputs.push_back(useView(view));
  addCommand(op, std::move(call));
}

void ModuleWriter::write(plan::StartOp op) {
  format::CollectiveStartT start;
  start.kind = static_cast<format::CollectiveKind>(op.getKind());
  start.group = intern(module.groups, op.getGroup());
  start.input = useView(op.getInput());
  start.output = useView(op.getOutput());
  start.counts = useView(op.getCounts());
  start.reduction = static_cast<format::Reduction>(
      op.getReduction().value_or(lap::Reduction::Sum));
  start.peer = static_cast<int32_t>(op.getPeer().value_or(0));
  if (op.getInputSplits()) {
    start.input_splits = expressions.addAll(op.getInputSplits()->getValues());
    start.output_splits = expressions.addAll(op.getOutputSplits()->getValues());
  }
  starts[op] = module.commands.size();
  addCommand(op, std::move(start));
}

void ModuleWriter::write(plan::WaitOp op) {
  auto start = op.getToken().getDefiningOp<plan::StartOp>();
  for (Value view : start->getOperands())
    useView(view);
  format::WaitT wait;
  wait.start = starts.at(start);
  addCommand(op, wait);
}

static std::string serialise(const format::ModuleT &module) {
  flatbuffers::FlatBufferBuilder builder;
  format::FinishModuleBuffer(builder, format::Module::Pack(builder, &module));
  std::string file(reinterpret_cast<const char *>(builder.GetBufferPointer()),
                   builder.GetSize());
  char checksum[8];
  llvm::support::endian::write64le(
      checksum, format::checksum(builder.GetBufferPointer(), file.size()));
  return file.append(checksum, sizeof(checksum));
}

std::string ModuleWriter::run(func::FuncOp plan, const Target &target,
                              StringRef code) {
  module.format_version = format::kFormatVersion;
  module.compiler_version = getCompilerVersion();
  module.target = target.getName();
  module.cpu_features = target.cpuFeatures;
  module.symbol_count = lap::getTypicalSymbols(plan).size();
  module.code.assign(code.begin(), code.end());
  lap::GroupAttr data = findGroup(plan, kGradientGroup),
                 context = findGroup(plan, kContextGroup);
  if (data && context) {
    describeSharding(data);
    module.sharding->context =
        context.getSize().getValue().getConstant().value_or(1);
  }
  for (Operation &op : plan.front())
    TypeSwitch<Operation *>(&op)
        .Case<plan::BufferOp, plan::InputOp, plan::OutputOp, plan::RequireOp,
              plan::DispatchOp, plan::ZeroOp, plan::FaultedOp, plan::MatmulOp,
              plan::CallOp, plan::StartOp, plan::WaitOp>(
            [&](auto known) { write(known); });
  return serialise(module);
}

std::string shiplap::writeModule(func::FuncOp plan, const Target &target,
                                 StringRef code) {
  return ModuleWriter().run(plan, target, code);
}

std::string shiplap::moveLines(StringRef file,
                               const llvm::StringMap<StringRef> &moves) {
  std::unique_ptr<format::ModuleT> module = format::UnPackModule(file.data());
  for (auto &command : module->commands)
    if (moves.contains(command->source))
      command->source = moves.at(command->source).str();
  for (auto &requirement : module->requirements)
    for (const auto &move : moves)
      if (StringRef rest = requirement->message;
          rest.consume_front(move.first()) && rest.starts_with(": ")) {
        requirement->message = (move.second + rest).str();
        break;
      }
  return serialise(*module);
}
