#include "test/emulator/instructions/Instructions.h"
#include "test/emulator/standins/Settings.h"

#include <unistd.h>

namespace shiplap::emulator {

/// Null for an unknown instruction.
static Decoder findDecoder(std::string_view opcode, bool isFloat) {
  static const DecoderTable floats = floatInstructions();
  static const DecoderTable others = [] {
    DecoderTable table = integerInstructions();
    for (auto family :
         {moveInstructions, memoryInstructions, warpInstructions,
          barrierInstructions, mmaInstructions, wgmmaInstructions})
      table.merge(family());
    return table;
  }();
  if (auto found = floats.find(opcode); found != floats.end() && isFloat)
    return found->second;
  auto found = others.find(opcode);
  return found == others.end() ? nullptr : found->second;
}

/// Spoils the instruction if SHIPLAP_EMULATOR_BREAKS lists it.
static void breakIfAsked(Statement &s) {
  std::map<std::string, std::string> listed = settings::breakages();
  for (const auto &[name, how] : listed) {
    if (name != "gelu" && !findDecoder(name, true))
      fail("SHIPLAP_EMULATOR_BREAKS lists '", name,
           "', which is no instruction");
    if (!how.empty() && how != "faults" && how != "hangs")
      fail("SHIPLAP_EMULATOR_BREAKS takes ':faults' or ':hangs', not ':", how,
           "'");
  }
  auto found = listed.find(std::string(s.opcode));
  if (found == listed.end() || s.operands.empty())
    return;
  std::vector<Slot> results;
  const Operand &first = s.operands[0];
  if (first.kind == Operand::Register)
    results.push_back(first.slot);
  for (const Operand &element : first.elements)
    if (first.kind == Operand::List && !element.isPredicate)
      results.push_back(element.slot);
  s.instruction.action = [results, how = found->second,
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
    Decoder decoder = findDecoder(s.opcode, s.isFloat());
    if (!decoder)
      fail("unknown instruction");
    s.instruction.action = decoder(s);
    breakIfAsked(s);
  }
  if (!s.modifiers.empty())
    fail("unknown instruction: .", s.modifiers[0], " is not supported here");
  if (s.hasMore())
    fail("too many operands");
}

} // namespace shiplap::emulator
