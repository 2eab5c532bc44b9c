// Loads, stores, atomics and cp.async.
#include "test/emulator/instructions/Instructions.h"

#include <cstring>

namespace shiplap::emulator {

uint8_t *locateUnshared(Warp &warp, Location location, unsigned lane,
                        uint32_t size, bool isWrite) {
  if (location.space == Space::Global) {
    uint8_t *bytes = warp.grid.global.locate(location.address, size, isWrite);
    requireAligned(location.address, size, "a global-memory access");
    return bytes;
  }
  bool isLocal = location.space == Space::Local;
  size_t limit =
      isLocal ? warp.grid.kernel.localBytes : warp.grid.parameters.size();
  if (location.address + size > limit)
    fail<Fault::OutOfBounds>("out of bounds: ", size, " bytes at offset ",
                             location.address, " of ", limit, " bytes of ",
                             isLocal ? "local memory" : "parameters");
  requireAligned(location.address, size, "a local or parameter access");
  return isLocal ? &warp.local[lane * limit + location.address]
                 : &warp.grid.parameters[location.address];
}

AtomicOp takeAtomicOp(Statement &s) {
  return AtomicOp(s.takeOne(
      {"add", "min", "max", "inc", "dec", "and", "or", "xor", "exch", "cas"}));
}

uint64_t applyAtomic(AtomicOp op, Type type, uint64_t old, uint64_t a,
                     uint64_t b) {
  if (type.count == 2) {
    Type half{type.kind, type.bits};
    return applyAtomic(op, half, old, a) |
           applyAtomic(op, half, old >> 16, a >> 16) << 16;
  }
  if (type.isFloat()) {
    double x = toDouble(old, type), y = toDouble(a, type);
    return fromDouble(op == AtomicOp::Add   ? x + y
                      : op == AtomicOp::Min ? std::fmin(x, y)
                                            : std::fmax(x, y),
                      type);
  }
  old = type.extend(old);
  a = type.extend(a);
  switch (op) {
  case AtomicOp::Add:
    return old + a;
  case AtomicOp::Min:
    return type.less(a, old) ? a : old;
  case AtomicOp::Max:
    return type.less(old, a) ? a : old;
  case AtomicOp::Inc:
    return old >= a ? 0 : old + 1;
  case AtomicOp::Dec:
    return old == 0 || old > a ? a : old - 1;
  case AtomicOp::And:
    return old & a;
  case AtomicOp::Or:
    return old | a;
  case AtomicOp::Xor:
    return old ^ a;
  case AtomicOp::Exch:
    return a;
  case AtomicOp::Cas:
    return old == a ? b : old;
  }
  return old;
}

namespace {

/// Gathers the addresses of one warp's access, for the counters.
class Traffic {
public:
  void add(Location location, unsigned lane) {
    if (location.space == Space::Global) {
      global[globalCount++] = location.address;
    } else if (location.space == Space::Shared) {
      shared[lane] = location.address;
      sharedLanes |= 1u << lane;
    }
  }

  void count(Warp &warp, uint32_t size, bool isWrite) {
    Counters &counters = warp.grid.counters;
    uint32_t line = warp.instruction->line;
    if (globalCount)
      counters.countGlobal({global, globalCount}, size, isWrite, line);
    if (sharedLanes)
      counters.countShared(shared, sharedLanes, size, line);
  }

private:
  uint64_t global[kLanes];
  uint32_t shared[kLanes], sharedLanes = 0, globalCount = 0;
};

uint64_t loadBits(const uint8_t *bytes, unsigned size) {
  auto load = [&](auto value) -> uint64_t {
    std::memcpy(&value, bytes, sizeof value);
    return value;
  };
  return size == 4   ? load(uint32_t())
         : size == 2 ? load(uint16_t())
         : size == 8 ? load(uint64_t())
                     : *bytes;
}

/// The modifiers that loads, stores and atomics have in common.
struct Access {
  explicit Access(Statement &s)
      : strong(s.takeOrdering()), hasPolicy(s.takeCacheHints()),
        space(s.takeSpace()), count(1 << (1 + s.takeAny({"v2", "v4", "v8"}))),
        type(s.takeType()), size(count * type.bytes()) {
    s.require(size >= 1 && size <= 16);
  }

  bool strong, hasPolicy;
  Space space;
  unsigned count;
  Type type;
  unsigned size;
};

uint8_t *locateWritable(Warp &warp, Location location, unsigned lane,
                        uint32_t size) {
  if (location.space == Space::Param)
    fail("a kernel's parameters are read-only");
  return locateUnshared(warp, location, lane, size, /*isWrite=*/true);
}

Action decodeLoad(Statement &s) {
  s.take("nc");
  Access access(s);
  std::vector<Slot> results = s.outList();
  Address address = s.address(access.space);
  if (access.hasPolicy)
    s.in();
  s.require(results.size() == access.count && access.type.count == 1);
  return [=](Warp &warp) {
    Traffic traffic;
    SharedMemory &shared = warp.block.shared;
    unsigned step = access.type.bytes();
    forEachLane(warp.active, [&](unsigned lane) {
      Location at = locate(warp, address, lane);
      traffic.add(at, lane);
      const uint8_t *bytes = at.space != Space::Shared
                                 ? locateUnshared(warp, at, lane, access.size)
                             : access.strong
                                 ? shared.atomic(at.address, access.size,
                                                 warp.stamp(lane), warp.clock)
                                 : shared.read(at.address, access.size,
                                               warp.stamp(lane), warp.clock);
      for (Slot result : results) {
        warp[result][lane] = access.type.extend(loadBits(bytes, step));
        bytes += step;
      }
    });
    traffic.count(warp, access.size, false);
    if (access.strong)
      warp.poll();
  };
}

Action decodeStore(Statement &s) {
  Access access(s);
  Address address = s.address(access.space);
  std::vector<Slot> values = s.inList(access.type);
  if (access.hasPolicy)
    s.in();
  s.require(values.size() == access.count);
  return [=](Warp &warp) {
    Traffic traffic;
    SharedMemory &shared = warp.block.shared;
    forEachLane(warp.active, [&](unsigned lane) {
      // Each value is written whole, and the next one covers its excess.
      uint8_t bytes[16 + 8];
      for (unsigned i = 0; i < access.count; ++i)
        std::memcpy(bytes + i * access.type.bytes(), &warp[values[i]][lane], 8);
      Location at = locate(warp, address, lane);
      traffic.add(at, lane);
      if (at.space != Space::Shared)
        std::memcpy(locateWritable(warp, at, lane, access.size), bytes,
                    access.size);
      else if (access.strong)
        std::memcpy(shared.atomic(at.address, access.size, warp.stamp(lane),
                                  warp.clock),
                    bytes, access.size);
      else
        shared.write(at.address, access.size, bytes, warp.stamp(lane),
                     warp.clock);
    });
    traffic.count(warp, access.size, true);
    warp.grid.idleWork = 0;
  };
}

Action decodeAtomic(Statement &s) {
  AtomicOp op = takeAtomicOp(s);
  s.take("noftz");
  Access access(s);
  Type type = access.type;
  if (access.count > 1 || type.kind == Type::BFloat)
    s.requireSm90();
  std::vector<Slot> results;
  if (s.opcode == "atom")
    results = s.outList();
  Address address = s.address(access.space);
  std::vector<Slot> values = s.inList(type);
  Slot swap = op == AtomicOp::Cas ? s.in() : values[0];
  if (access.hasPolicy)
    s.in();
  s.require(values.size() == access.count &&
            (results.empty() || results.size() == access.count));
  return [=](Warp &warp) {
    Traffic traffic;
    bool changed = false;
    forEachLane(warp.active, [&](unsigned lane) {
      Location at = locate(warp, address, lane);
      traffic.add(at, lane);
      if (at.space == Space::Local)
        fail("an atomic cannot address local memory");
      uint8_t *bytes =
          at.space == Space::Shared
              ? warp.block.shared.atomic(at.address, access.size,
                                         warp.stamp(lane), warp.clock)
              : locateWritable(warp, at, lane, access.size);
      // An f32 atomic on global memory flushes subnormals.
      auto flushed = [&](uint64_t value) {
        return type == kF32 && at.space == Space::Global
                   ? flushSubnormal(value, kF32)
                   : value;
      };
      for (unsigned i = 0; i < access.count; ++i, bytes += type.bytes()) {
        uint64_t old = loadBits(bytes, type.bytes());
        uint64_t updated = flushed(applyAtomic(op, type, flushed(old),
                                               flushed(warp[values[i]][lane]),
                                               warp[swap][lane]));
        std::memcpy(bytes, &updated, type.bytes());
        changed |= loadBits(bytes, type.bytes()) != old;
        if (!results.empty())
          warp[results[i]][lane] = old;
      }
    });
    traffic.count(warp, access.size, true);
    if (changed || results.empty())
      warp.grid.idleWork = 0;
    else
      warp.poll();
  };
}

Action decodeCopyWait(Statement &s, bool all) {
  uint32_t keep = all ? 0 : s.immediate();
  return [=](Warp &warp) {
    if (all)
      warp.copies.commit(warp.active);
    uint32_t &seen = warp.clock.seen[kCopyActor + warp.index];
    seen = std::max(seen, warp.copies.retire(warp.active, keep));
  };
}

/// The mbarrier's phase cannot complete before the lanes' copies have.
Action decodeCopyArrive(Statement &s) {
  bool counted = s.take("noinc");
  s.require(s.take("arrive") && s.take("b64"));
  Address address = s.address(s.takeSpace());
  return [=](Warp &warp) {
    uint32_t time = ++warp.copies.committed;
    forEachLane(warp.active, [&](unsigned lane) {
      Mbarrier &barrier = findMbarrier(warp, address, lane);
      barrier.released.seen[kCopyActor + warp.index] = time;
      if (counted)
        arriveAtMbarrier(warp, barrier, 1);
    });
  };
}

Action decodeCopy(Statement &s) {
  if (s.take("bulk"))
    return decodeBulkCopy(s);
  s.require(s.take("async"));
  if (s.take("commit_group"))
    return [](Warp &warp) { warp.copies.commit(warp.active); };
  if (int wait = s.takeAny({"wait_group", "wait_all"}); wait >= 0)
    return decodeCopyWait(s, wait);
  if (s.take("mbarrier"))
    return decodeCopyArrive(s);

  bool onlyL2 = s.takeOne({"ca", "cg"}), hasPolicy = s.takeCacheHints();
  s.require(s.takeOne({"shared", "shared::cta", "global"}) < 2 &&
            s.take("global"));
  Address to = s.address(Space::Shared), from = s.address(Space::Global);
  uint32_t size = s.immediate();
  s.require(size == 16 || (!onlyL2 && (size == 4 || size == 8)));
  bool hasCount = s.operands.size() > 3u + hasPolicy;
  // In place of the count, a predicate may say that nothing is to be read.
  bool ignores = hasCount && s.peek().isPredicate;
  Slot count = hasCount ? s.in() : s.literal(size);
  if (hasPolicy)
    s.in();
  return [=](Warp &warp) {
    Traffic traffic;
    Stamp stamp = warp.stampAs(kCopyActor + warp.index, warp.copies.dueTime());
    forEachLane(warp.active, [&](unsigned lane) {
      uint32_t given = warp[count][lane];
      if (ignores)
        given = given & 1 ? 0 : size;
      if (given > size)
        fail("cp.async reads ", given, " bytes for a copy of ", size);
      uint8_t bytes[16] = {};
      if (given) {
        Location source = locate(warp, from, lane);
        std::memcpy(
            bytes,
            warp.grid.global.locate(source.address, given, /*isWrite=*/false),
            given);
        requireAligned(source.address, size, "the source of cp.async");
        traffic.add(source, lane);
      }
      Location target = locate(warp, to, lane);
      traffic.add(target, lane);
      warp.block.shared.write(target.address, size, bytes, stamp, warp.clock);
    });
    traffic.count(warp, size, false);
  };
}

/// Hints about caches change no result, and may name any address.
Action decodeHint(Statement &s) {
  s.modifiers.clear();
  s.operandsUsed = s.operands.size();
  return [](Warp &) {};
}

} // namespace

DecoderTable memoryInstructions() {
  return {{"ld", decodeLoad},          {"ldu", decodeLoad},
          {"st", decodeStore},         {"atom", decodeAtomic},
          {"red", decodeAtomic},       {"cp", decodeCopy},
          {"prefetch", decodeHint},    {"prefetchu", decodeHint},
          {"createpolicy", decodeHint}};
}

} // namespace shiplap::emulator
