#include "runtime/core/Verifier.h"
#include "runtime/core/Error.h"
#include "runtime/core/Tensor.h"
#include "runtime/format/Checksum.h"
#include "runtime/format/Targets.h"

#include <algorithm>
#include <cstring>
#include <string_view>

using namespace shiplap;
using namespace shiplap::format;
using namespace shiplap::runtime;

static_assert(unsigned(DType::MAX) + 1 == kDTypeCount);
static_assert(int(CollectiveKind::MAX) == SHIPLAP_RECV);
static_assert(int(Reduction::MAX) == SHIPLAP_PRODUCT);

namespace {

using Indices = flatbuffers::Vector<uint32_t>;

class Verifier {
public:
  explicit Verifier(const Module &module) : module(module) {}

  void run() {
    std::string_view target = module.target()->string_view();
    if (target != "cpu" && !findGpuTarget(target))
      fail(SHIPLAP_WRONG_TARGET, "the module is for the unknown target '",
           target.substr(0, 32), "'");
    isGpu = target != "cpu";
    checkLimit(module.symbol_count(), kMaxSymbols, "symbols");
    checkLimit(module.expressions()->size(), kMaxExpressions, "expressions");
    checkLimit(module.buffers()->size(), kMaxBuffers, "buffers");
    checkLimit(module.commands()->size(), kMaxCommands, "commands");
    const auto &code = *module.code();
    require(module.entries()->size() == 0 ||
                (code.size() > 0 && (!isGpu || code[code.size() - 1] == 0)),
            "its code is missing or cut short");
    checkExpressions();
    checkBuffersAndPorts();
    checkShards();
    if (module.requirements())
      for (const Requirement *requirement : *module.requirements())
        checkExpression(requirement->value());

    inFlight.resize(module.commands()->size());
    for (const Command *next : *module.commands()) {
      command = next;
      checkCommand();
      ++position;
    }
    for (position = 0; position < inFlight.size(); ++position) {
      command = module.commands()->Get(position);
      require(!inFlight[position], "nothing waits for it");
    }
  }

private:
  template <typename... Parts>
  void require(bool holds, const Parts &...parts) const {
    if (holds)
      return;
    std::string where;
    if (command)
      where =
          concat("command ", position, " '", command->name()->c_str(), "': ");
    fail(SHIPLAP_INVALID_MODULE, "malformed module: ", where, parts...);
  }

  void checkLimit(size_t count, size_t limit, const char *what) const {
    require(count <= limit, count, " ", what, " exceed the limit of ", limit);
  }

  void checkIndex(uint64_t index, size_t count, const char *what) const {
    require(index < count, "there is no ", what, " ", index);
  }

  template <typename Enum>
  void checkEnum(Enum value, const char *what) const {
    require(value <= Enum::MAX, "unknown ", what, " ", int(value));
  }

  void checkExpression(uint32_t index) const {
    checkIndex(index, module.expressions()->size(), "expression");
  }

  void checkEach(const Indices &indices) const {
    for (uint32_t index : indices)
      checkExpression(index);
  }

  void checkExpressions() const {
    const auto &expressions = *module.expressions();
    // FlatBuffers checks the alignment of a vector's length only.
    require(expressions.size() == 0 ||
                reinterpret_cast<uintptr_t>(expressions.Data()) % 8 == 0,
            "its expressions are misaligned");
    for (uint32_t i = 0; i < expressions.size(); ++i) {
      const Expression &expression = *expressions[i];
      checkEnum(expression.op(), "operator");
      if (expression.op() == Operator::Symbol) {
        checkIndex(expression.a(), module.symbol_count(), "symbol");
      } else if (expression.op() != Operator::Constant) {
        checkIndex(expression.a(), i, "earlier expression");
        checkIndex(expression.b(), i, "earlier expression");
      }
    }
  }

  /// In a command, this counts as a use of the buffer.
  const Buffer &checkView(const View *view) const {
    require(view, "a view is missing");
    checkIndex(view->buffer(), module.buffers()->size(), "buffer");
    checkEnum(view->dtype(), "dtype");
    checkLimit(view->sizes()->size(), kMaxRank, "dimensions");
    require(view->sizes()->size() == view->strides()->size(),
            "a view's sizes and strides differ in number");
    checkExpression(view->offset());
    checkEach(*view->sizes());
    checkEach(*view->strides());
    const Buffer &buffer = *module.buffers()->Get(view->buffer());
    bool temporary = buffer.kind() == BufferKind::Temporary;
    if (command && (temporary || buffer.donated()))
      require(position <= buffer.last_command() &&
                  (!temporary || position >= buffer.first_command()),
              "it uses buffer ", view->buffer(), " outside its lifetime");
    return buffer;
  }

  void checkBuffersAndPorts() const {
    size_t inputBuffers = 0;
    for (const Buffer *buffer : *module.buffers()) {
      checkEnum(buffer->kind(), "kind of buffer");
      checkExpression(buffer->bytes());
      inputBuffers += buffer->kind() == BufferKind::Input;
      require(!buffer->donated() || buffer->kind() == BufferKind::Input,
              "only an input can be donated");
      require(!buffer->written() ||
                  (buffer->kind() == BufferKind::Input && !buffer->donated()),
              "only an input that is not donated can be written");
    }
    require(inputBuffers == module.inputs()->size(),
            "its inputs and their buffers differ in number");
    std::vector<bool> taken(module.buffers()->size());
    for (const Port *port : *module.inputs()) {
      require(checkView(port->view()).kind() == BufferKind::Input &&
                  !taken[port->view()->buffer()],
              "input '", port->name()->c_str(), "' has no buffer of its own");
      taken[port->view()->buffer()] = true;
    }
    for (const Port *port : *module.outputs()) {
      const Buffer &buffer = checkView(port->view());
      require(buffer.kind() == BufferKind::Output || buffer.written(),
              "output '", port->name()->c_str(),
              "' is not in an output buffer");
    }
  }

  void checkShards() const {
    if (const Sharding *group = module.sharding()) {
      checkExpression(group->size());
      checkExpression(group->rank());
    }
    for (const auto *ports : {module.inputs(), module.outputs()})
      for (const Port *port : *ports) {
        if (port->shard_dim() < 0)
          continue;
        require(module.sharding() &&
                    uint32_t(port->shard_dim()) < port->view()->sizes()->size(),
                "'", port->name()->c_str(), "' cannot be sharded so");
        checkExpression(port->shard_extent());
      }
  }

  void checkCommand() {
    if (const Launch *launch = command->action_as_Launch())
      return checkLaunch(*launch);
    if (const Matmul *matmul = command->action_as_Matmul())
      return matmul->ends() ? checkGroups(*matmul) : checkMatmul(*matmul);
    if (const Zero *zero = command->action_as_Zero()) {
      checkView(zero->view());
    } else if (const Faulted *faulted = command->action_as_Faulted()) {
      checkView(faulted->flag());
    } else if (const auto *start = command->action_as_CollectiveStart()) {
      checkCollective(*start);
      inFlight[position] = true;
    } else if (const Wait *wait = command->action_as_Wait()) {
      require(wait->start() < position && inFlight[wait->start()],
              "it waits for no collective in flight");
      inFlight[wait->start()] = false;
      // The operands must live until here.
      checkCollective(
          *module.commands()->Get(wait->start())->action_as_CollectiveStart());
    } else {
      const HostCall *call = command->action_as_HostCall();
      require(call, "unknown action ", int(command->action_type()));
      for (const auto *views : {call->inputs(), call->outputs()})
        for (const View *view : *views)
          checkView(view);
    }
  }

  void checkLaunch(const Launch &launch) const {
    checkIndex(launch.entry(), module.entries()->size(), "entry");
    require(launch.grid()->size() == 3, "a grid has three dimensions");
    checkEach(*launch.grid());
    require(!isGpu || (launch.threads() > 0 && launch.threads() <= 1024),
            "a block cannot have ", launch.threads(), " threads");
    size_t bytes = 0;
    for (const Argument *argument : *launch.arguments()) {
      ArgumentKind kind = argument->kind();
      checkEnum(kind, "kind of argument");
      if (kind == ArgumentKind::Pointer)
        checkView(argument->view());
      else if (kind == ArgumentKind::Integer)
        checkExpression(argument->value());
      else if (kind == ArgumentKind::TensorMap)
        checkTensorMap(*argument);
      bytes += kind == ArgumentKind::TensorMap ? kTensorMapBytes : 8;
    }
    checkLimit(bytes, kMaxArgumentBytes, "bytes of arguments");
  }

  void checkTensorMap(const Argument &argument) const {
    require(isGpu && findGpuTarget(module.target()->string_view())->hasWgmma,
            "its target has no tensor maps");
    checkView(argument.view());
    size_t rank = argument.view()->sizes()->size();
    require(rank >= 1 && rank <= 5 && argument.box() &&
                argument.box()->size() == rank,
            "a tensor map and its box have the same 1 to 5 dimensions");
    for (uint32_t extent : *argument.box())
      require(extent >= 1 && extent <= 256, "a box cannot span ", extent);
    uint32_t swizzle = argument.swizzle_bytes();
    require(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128,
            "there is no swizzle of ", swizzle, " bytes");
  }

  void checkMatmul(const Matmul &matmul) const {
    const View &result = *matmul.result();
    size_t rank = result.sizes()->size();
    require(rank == 2 || rank == 3, "a matmul has rank 2 or 3");
    DType factor = matmul.lhs()->dtype();
    bool widens = (factor == DType::F16 || factor == DType::BF16) &&
                  result.dtype() == DType::F32 && !matmul.bias();
    auto checkOperand = [&](const View *view, size_t expectedRank) {
      checkView(view);
      require((view->dtype() == factor || (view == &result && widens)) &&
                  view->sizes()->size() == expectedRank,
              "its operands differ in dtype or rank");
    };
    for (const View *view : {&result, matmul.lhs(), matmul.rhs()})
      checkOperand(view, rank);
    if (matmul.bias())
      checkOperand(matmul.bias(), 1);
    if (flatbuffers::Optional<uint32_t> divisor = matmul.divisor())
      checkExpression(*divisor);
    checkEnum(matmul.epilogue(), "epilogue");
    if (matmul.epilogue() != Epilogue::None) {
      require(matmul.extra() && rank == 2 && !matmul.accumulate() &&
                  !matmul.divisor() &&
                  !(matmul.bias() && matmul.epilogue() >= Epilogue::LhsSums),
              "this matmul cannot have that epilogue");
      checkView(matmul.extra());
      require(matmul.extra()->dtype() == result.dtype(),
              "its operands differ in dtype");
    }
    require(!matmul.bias() || !(matmul.accumulate() || matmul.divisor()),
            "a matmul with a bias neither accumulates nor divides");
    require(isFloat(shiplap_dtype(result.dtype())), "a matmul cannot take ",
            dtypeName(shiplap_dtype(result.dtype())));
  }

  void checkGroups(const Matmul &matmul) const {
    require(!isGpu && !matmul.bias() && !matmul.accumulate() &&
                !matmul.divisor() && matmul.epilogue() == Epilogue::None,
            "this matmul cannot have groups");
    const View *lhs = matmul.lhs(), *rhs = matmul.rhs();
    const View *result = matmul.result(), *ends = matmul.ends();
    for (const View *view : {lhs, rhs, result, ends})
      checkView(view);
    auto [least, most] =
        std::minmax({rhs->sizes()->size(), result->sizes()->size()});
    require(lhs->sizes()->size() == 2 && least == 2 && most == 3 &&
                ends->sizes()->size() == 1,
            "its operands have the wrong ranks for groups");
    require(isFloat(shiplap_dtype(lhs->dtype())) &&
                rhs->dtype() == lhs->dtype() &&
                result->dtype() == lhs->dtype() && ends->dtype() == DType::I32,
            "its operands have the wrong dtypes for groups");
  }

  void checkCollective(const CollectiveStart &start) const {
    CollectiveKind kind = start.kind();
    checkEnum(kind, "collective");
    checkEnum(start.reduction(), "reduction");
    checkIndex(start.group(), module.groups()->size(), "group");
    require((kind == CollectiveKind::Recv) == !start.input() &&
                (kind == CollectiveKind::Send) == !start.output(),
            "it has the wrong operands for its kind");
    for (const View *view : {start.input(), start.output()})
      if (view)
        checkView(view);
    require(!start.input() || !start.output() ||
                start.input()->dtype() == start.output()->dtype(),
            "its operands differ in dtype");
    if (const View *counts = start.counts()) {
      checkView(counts);
      require(kind == CollectiveKind::AllToAll && counts->dtype() == DType::I64,
              "only an all-to-all has counts, which are I64");
    }
    auto count = [](const Indices *splits) {
      return splits ? splits->size() : 0;
    };
    size_t sent = count(start.input_splits());
    size_t received = count(start.output_splits());
    checkLimit(std::max(sent, received), kMaxSplits, "splits");
    require(!sent || !received || sent == received,
            "its splits differ in number");
    for (const Indices *splits : {start.input_splits(), start.output_splits()})
      if (splits)
        checkEach(*splits);
  }

  const Module &module;
  bool isGpu = false;
  const Command *command = nullptr;
  uint32_t position = 0;
  std::vector<bool> inFlight;
};

} // namespace

const Module &runtime::verify(std::span<const uint8_t> bytes) {
  uint64_t stored;
  if (bytes.size() >= 8 && !ModuleBufferHasIdentifier(bytes.data()))
    fail(SHIPLAP_INVALID_MODULE,
         "not a Shiplap module, or a damaged one: it lacks the mark 'SLAP'");
  if (bytes.size() < 16 + sizeof stored)
    fail(SHIPLAP_INVALID_MODULE, "the module is truncated: it has only ",
         bytes.size(), " bytes");
  size_t size = bytes.size() - sizeof stored;
  std::memcpy(&stored, bytes.data() + size, sizeof stored);
  if (stored != checksum(bytes.data(), size))
    fail(SHIPLAP_INVALID_MODULE,
         "the module is truncated or damaged: its checksum does not match");

  // Tables may be shared, so bound the visits by the size of the file.
  flatbuffers::Verifier structure(bytes.data(), size, /*max_depth=*/16,
                                  /*max_tables=*/size);
  if (!VerifyModuleBuffer(structure))
    fail(SHIPLAP_INVALID_MODULE,
         "malformed module: its FlatBuffer does not verify");
  const Module &module = *GetModule(bytes.data());
  if (module.format_version() < 1 || module.format_version() > kFormatVersion)
    fail(SHIPLAP_INVALID_MODULE, "the module has format version ",
         module.format_version(), ", but this runtime reads up to version ",
         kFormatVersion, ": compile it again, or upgrade Shiplap");
  Verifier(module).run();
  return module;
}
