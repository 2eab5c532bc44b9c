#include "test/emulator/ptx/Statement.h"

#include "test/emulator/machine/Fault.h"

#include <cstdio>

namespace shiplap::emulator {

std::optional<Type> parseType(std::string_view name) {
  static const std::unordered_map<std::string_view, Type> types = {
      {"b8", {Type::Bits, 8}},
      {"b16", {Type::Bits, 16}},
      {"b32", {Type::Bits, 32}},
      {"b64", {Type::Bits, 64}},
      {"u8", {Type::Unsigned, 8}},
      {"u16", {Type::Unsigned, 16}},
      {"u32", {Type::Unsigned, 32}},
      {"u64", {Type::Unsigned, 64}},
      {"s8", {Type::Signed, 8}},
      {"s16", {Type::Signed, 16}},
      {"s32", {Type::Signed, 32}},
      {"s64", {Type::Signed, 64}},
      {"u16x2", {Type::Unsigned, 16, 2}},
      {"s16x2", {Type::Signed, 16, 2}},
      {"f16x2", {Type::Float, 16, 2}},
      {"bf16x2", {Type::BFloat, 16, 2}},
      {"f32x2", {Type::Float, 32, 2}},
      {"f16", kF16},
      {"bf16", kBF16},
      {"tf32", kTF32},
      {"f32", kF32},
      {"f64", kF64},
      {"pred", {Type::Pred, 1}}};
  auto found = types.find(name);
  if (found == types.end())
    return std::nullopt;
  return found->second;
}

bool Statement::take(std::string_view modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end())
    return false;
  modifiers.erase(found);
  return true;
}

int Statement::takeAny(std::initializer_list<std::string_view> choices) {
  for (auto at = modifiers.begin(); at != modifiers.end(); ++at) {
    const auto *found = std::find(choices.begin(), choices.end(), *at);
    if (found != choices.end()) {
      modifiers.erase(at);
      return found - choices.begin();
    }
  }
  return -1;
}

int Statement::takeOne(std::initializer_list<std::string_view> choices) {
  int choice = takeAny(choices);
  require(choice >= 0);
  return choice;
}

Type Statement::takeType() {
  for (auto at = modifiers.begin(); at != modifiers.end(); ++at)
    if (auto type = parseType(*at)) {
      modifiers.erase(at);
      return *type;
    }
  fail("unknown instruction: a type is missing or not supported");
}

Space Statement::takeSpace() {
  if (takeAny({"global", "const"}) >= 0)
    return Space::Global;
  if (takeAny({"shared", "shared::cta", "shared::cluster"}) >= 0)
    return Space::Shared;
  if (takeAny({"param", "param::entry", "param::func"}) >= 0)
    return Space::Param;
  return take("local") ? Space::Local : Space::Generic;
}

bool Statement::takeOrdering() {
  takeAny({"cta", "cluster", "gpu", "sys"});
  return takeAny({"weak", "volatile", "relaxed", "acquire", "release",
                  "acq_rel", "sc"}) > 0;
}

bool Statement::takeCacheHints() {
  bool hasPolicy = take("L2::cache_hint");
  takeAny({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  std::erase_if(modifiers, [](std::string_view modifier) {
    return modifier.starts_with("L1::") || modifier.starts_with("L2::");
  });
  return hasPolicy;
}

std::array<unsigned, 3> Statement::takeShape() {
  for (auto at = modifiers.begin(); at != modifiers.end(); ++at) {
    unsigned m, n, k;
    if (std::sscanf(std::string(*at).c_str(), "m%un%uk%u", &m, &n, &k) == 3) {
      modifiers.erase(at);
      return {m, n, k};
    }
  }
  fail("unknown instruction: the shape is missing");
}

bool Statement::isFloat() const {
  auto type = modifiers.empty() ? std::nullopt : parseType(modifiers.back());
  return type && type->isFloat();
}

const Operand &Statement::peek() const {
  if (!hasMore())
    fail("too few operands");
  return operands[operandsUsed];
}

const Operand &Statement::next() {
  const Operand &operand = peek();
  ++operandsUsed;
  return operand;
}

Slot Statement::read(const Operand &operand, Type type) {
  if (operand.kind == Operand::Integer)
    return literal(operand.value);
  if (operand.kind == Operand::Double)
    return literal(fromDouble(toDouble(operand.value, kF64), type));
  if (operand.kind == Operand::List && operand.elements.size() == 1)
    return read(operand.elements[0], type);
  require(operand.kind == Operand::Register && operand.value == 0);
  instruction.reads.push_back(operand.slot);
  return operand.slot;
}

Slot Statement::in(Type type) { return read(next(), type); }

Slot Statement::out() {
  std::vector<Slot> slots = outList();
  require(slots.size() == 1);
  return slots[0];
}

static std::span<const Operand> elementsOf(const Operand &operand) {
  if (operand.kind == Operand::List)
    return operand.elements;
  return {&operand, 1};
}

std::vector<Slot> Statement::inList(Type type) {
  std::vector<Slot> slots;
  for (const Operand &element : elementsOf(next()))
    slots.push_back(read(element, type));
  return slots;
}

std::vector<Slot> Statement::outList() {
  std::vector<Slot> slots;
  for (const Operand &element : elementsOf(next())) {
    require(element.kind == Operand::Register && !element.space);
    slots.push_back(element.slot);
    instruction.writes.push_back(element.slot);
  }
  return slots;
}

Address Statement::address(Space space) {
  const Operand &operand = next();
  require(operand.kind == Operand::Memory);
  instruction.reads.push_back(operand.slot);
  return {operand.space.value_or(space), operand.slot, operand.value};
}

uint64_t Statement::immediate() {
  const Operand &operand = next();
  require(operand.kind == Operand::Integer);
  return operand.value;
}

void Statement::require(bool condition) const {
  if (!condition)
    fail("unknown instruction: this form of '", opcode, "' is not supported");
}

void Statement::requireSm90() const {
  if (program.architecture < 90)
    fail("the instruction needs .target sm_90");
}

void Statement::requireSm90a() const {
  if (program.architecture != 90 || !program.architectureSpecific)
    fail("the instruction needs .target sm_90a");
}

} // namespace shiplap::emulator
