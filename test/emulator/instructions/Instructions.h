// What the families of instructions share.
#ifndef SHIPLAP_TEST_EMULATOR_INSTRUCTIONS_INSTRUCTIONS_H
#define SHIPLAP_TEST_EMULATOR_INSTRUCTIONS_INSTRUCTIONS_H

#include "test/emulator/machine/Machine.h"
#include "test/emulator/ptx/Statement.h"

#include <type_traits>

namespace shiplap::emulator {

/// Where both have an opcode, the float table serves the float types.
DecoderTable floatInstructions();
DecoderTable integerInstructions();
DecoderTable moveInstructions();
DecoderTable memoryInstructions();
DecoderTable warpInstructions();
DecoderTable barrierInstructions();
DecoderTable mmaInstructions();
DecoderTable wgmmaInstructions();
Action decodeBulkCopy(Statement &statement);

template <typename Compute, typename... Values>
void computeLanes(uint32_t lanes, Compute compute, uint64_t *result,
                  const Values *...sources) {
  if (lanes != kAllLanes)
    return forEachLane(lanes, [&](unsigned lane) {
      result[lane] = compute(sources[lane]...);
    });
  // A temporary lets the loop be vectorised though a source is the result.
  uint64_t values[kLanes];
  for (unsigned lane = 0; lane < kLanes; ++lane)
    values[lane] = compute(sources[lane]...);
  std::copy_n(values, kLanes, result);
}

template <typename Compute, size_t... I>
Action lanewise(Statement &s, Type type, Compute compute,
                std::index_sequence<I...>) {
  Slot result = s.out();
  std::array<Slot, sizeof...(I)> sources{((void)I, s.in(type))...};
  return [=](Warp &warp) {
    computeLanes(warp.active, compute, warp[result], warp[sources[I]]...);
  };
}

/// An instruction whose first operand is a function of the next N in each lane.
/// `type` is that of its literals.
template <size_t N, typename Compute>
Action lanewise(Statement &s, Type type, Compute compute) {
  return lanewise(s, type, compute, std::make_index_sequence<N>());
}

/// Where one lane's address points, with generic addresses resolved.
struct Location {
  Space space;
  uint64_t address;
};

inline Location locate(Warp &warp, const Address &operand, unsigned lane) {
  uint64_t address = warp[operand.base][lane] + operand.offset;
  if (operand.space == Space::Global)
    return {Space::Global, address};
  if (operand.space != Space::Generic)
    return {operand.space, uint32_t(address)};
  // Anything else is a wild pointer, which is no valid global address either.
  if (address >> kSpaceShift >= uint64_t(Space::Generic) ||
      !(address >> kSpaceShift) || uint32_t(address << 8 >> 40))
    return {Space::Global, address};
  return {Space(address >> kSpaceShift), uint32_t(address)};
}

inline uint32_t locateShared(Warp &warp, const Address &operand,
                             unsigned lane) {
  Location location = locate(warp, operand, lane);
  if (location.space != Space::Shared)
    fail<Fault::OutOfBounds>("out of bounds: ", hex(location.address),
                             " is not in shared memory");
  return location.address;
}

/// The bytes at a location that is not in shared memory.
uint8_t *locateUnshared(Warp &warp, Location location, unsigned lane,
                        uint32_t size, bool isWrite = false);

/// The initialised mbarrier that a lane's address points to.
Mbarrier &findMbarrier(Warp &warp, const Address &operand, unsigned lane);
void arriveAtMbarrier(Warp &warp, Mbarrier &barrier, uint32_t count);

enum class AtomicOp { Add, Min, Max, Inc, Dec, And, Or, Xor, Exch, Cas };
AtomicOp takeAtomicOp(Statement &statement);
/// The new value of memory that held `old`.
uint64_t applyAtomic(AtomicOp op, Type type, uint64_t old, uint64_t a,
                     uint64_t b = 0);

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_INSTRUCTIONS_INSTRUCTIONS_H
