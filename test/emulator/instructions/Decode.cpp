#include "test/emulator/instructions/Instructions.h"
#include "test/emulator/standins/Settings.h"

#include <unistd.h>

namespace shiplap::emulator {

static Decoder findDecoder(const Statement &s) {
  static const DecoderTable floats = floatInstructions();
  static const DecoderTable others = [] {
    DecoderTable table = integerInstructions();
    for (auto family :
         {moveInstructions, memoryInstructions, warpInstructions,
          barrierInstructions, mmaInstructions, wgmmaInstructions})
      table.merge(family());
    return table;
  }();
  if (auto found = floats.find(s.opcode); found != floats.end() && s.isFloat())
    return found->second;
  auto found = others.find(s.opcode);
  if (found == others.end())
    fail("unknown instruction");
  return found->second;
}

/// Spoils the instruction if SHIPLAP_EMULATOR_BREAKS lists it.
static void breakIfAsked(Statement &s) {
  std::optional<std::string_view> how = settings::breakage(s.opcode);
  if (!how || s.operands.empty())
    return;
  std::vector<Slot> results;
  const Operand &first = s.operands[0];
  if (first.kind == Operand::Register)
    results.push_back(first.slot);
  for (const Operand &element : first.elements)
    if (first.kind == Operand::List && !element.isPredicate)
      results.push_back(element.slot);
  s.instruction.action = [results, how = std::string(*how),
                          action = s.instruction.action](Warp &warp) {
    if (how == "faults")
      fail("the instruction is broken");
    while (how == "hangs")
      pause();
    action(warp);
    // The highest bit of an f32's mantissa.
    for (Slot slot : results)
      for (unsigned lane = 0; lane < kLanes; ++lane)
        warp[slot][lane] ^= 1 << 22;
  };
}

void decode(Statement &s) {
  if (s.opcode == "ret" || s.opcode == "exit") {
    s.take("uni");
    s.instruction.flow = Instruction::Exit;
  } else {
    s.instruction.action = findDecoder(s)(s);
    breakIfAsked(s);
  }
  if (!s.modifiers.empty())
    fail("unknown instruction: .", s.modifiers[0], " is not supported here");
  if (s.hasMore())
    fail("too many operands");
}

} // namespace shiplap::emulator
