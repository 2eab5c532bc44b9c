#include "tools/run/Describe.h"

#include "runtime/core/Error.h"
#include "runtime/core/Tensor.h"
#include "runtime/format/module_generated.h"

#include <algorithm>
#include <utility>

using namespace shiplap;
using format::Operator;
using runtime::concat;

/// Expressions share their operands, so their text could grow exponentially.
static constexpr int kMaxDepth = 12;

/// As the IR writes it.
static std::string spellSize(const format::Module &module, uint32_t index,
                             int depth = 0, bool isFactor = false) {
  const format::Expression &expression = *module.expressions()->Get(index);
  Operator op = expression.op();
  if (op == Operator::Constant || op == Operator::Symbol)
    return concat(op == Operator::Symbol ? "s" : "", expression.a());
  if (depth == kMaxDepth)
    return "...";
  std::string a =
      spellSize(module, expression.a(), depth + 1, op == Operator::Mul);
  std::string b =
      spellSize(module, expression.b(), depth + 1, op == Operator::Mul);
  if (op == Operator::Add)
    return isFactor ? concat("(", a, " + ", b, ")") : concat(a, " + ", b);
  if (op == Operator::Mul)
    return concat(a, " * ", b);
  constexpr const char *functions[] = {"floordiv", "mod", "min", "max"};
  return concat(functions[int(op) - int(Operator::FloorDiv)], "(", a, ", ", b,
                ")");
}

void run::describe(const std::string &bytes, std::ostream &out) {
  const format::Module &module = *format::GetModule(bytes.data());
  out << "target " << module.target()->c_str() << "\nsymbols "
      << module.symbol_count() << '\n';
  for (auto [kind, ports] : {std::pair("input", module.inputs()),
                             std::pair("output", module.outputs())})
    for (const format::Port *port : *ports) {
      out << kind << ' ' << port->name()->c_str() << ' '
          << runtime::dtypeName(shiplap_dtype(port->view()->dtype())) << " [";
      const char *separator = "";
      for (uint32_t size : *port->view()->sizes())
        out << std::exchange(separator, ", ") << spellSize(module, size);
      out << ']';
      if (port->shard_dim() >= 0)
        out << ", a share of the " << spellSize(module, port->shard_extent())
            << " along dimension " << port->shard_dim();
      out << '\n';
    }
  if (const format::Sharding *group = module.sharding())
    out << "sharded for rank " << spellSize(module, group->rank()) << " of "
        << spellSize(module, group->size()) << '\n';
  for (const flatbuffers::String *group : *module.groups())
    out << "group " << group->c_str() << '\n';
}

bool run::hasFixedShape(const std::string &bytes, size_t input) {
  const format::Module &module = *format::GetModule(bytes.data());
  const auto &sizes = *module.inputs()->Get(input)->view()->sizes();
  return std::all_of(sizes.begin(), sizes.end(), [&](uint32_t size) {
    return module.expressions()->Get(size)->op() == Operator::Constant;
  });
}
