// TMA: bulk copies and reductions, of tensors' tiles or of plain bytes.
#include "test/emulator/instructions/Instructions.h"
#include "test/emulator/machine/TensorMap.h"

#include <cstring>

namespace shiplap::emulator {
namespace {

/// Sixteen bytes of shared memory and their place in global memory. Only the
/// first `valid` bytes lie inside the tensor.
struct Piece {
  uint32_t shared, valid;
  uint8_t *global;
  uint8_t bytes[16];
};

struct Transfer {
  std::vector<Piece> pieces;
  Type element;
  bool fillsWithNan = false;
};

struct BulkCopy {
  Address shared, global, barrier;
  /// Empty for a copy of plain bytes.
  std::vector<Slot> coordinates;
  Slot size = kNoSlot;
  std::optional<AtomicOp> reduction;
  Type element;

  Transfer plan(Warp &warp, unsigned lane, bool isStore) const {
    uint32_t start = locateShared(warp, shared, lane);
    return coordinates.empty() ? planBytes(warp, lane, start, isStore)
                               : planTile(warp, lane, start, isStore);
  }
  Transfer planBytes(Warp &warp, unsigned lane, uint32_t start,
                     bool isStore) const;
  Transfer planTile(Warp &warp, unsigned lane, uint32_t start,
                    bool isStore) const;
  void load(Warp &warp, unsigned lane) const;
  void store(Warp &warp, unsigned lane) const;
};

Transfer BulkCopy::planBytes(Warp &warp, unsigned lane, uint32_t start,
                             bool isStore) const {
  uint32_t bytes = warp[size][lane];
  uint64_t address = locate(warp, global, lane).address;
  if (bytes % 16)
    fail<Fault::Misaligned>("misaligned: a bulk copy of ", bytes, " bytes");
  requireAligned(address, 16, "a bulk copy");
  uint8_t *data = warp.grid.global.locate(address, bytes, isStore);
  Transfer transfer{{}, element};
  for (uint32_t offset = 0; offset < bytes; offset += 16)
    transfer.pieces.push_back({start + offset, 16, data + offset});
  return transfer;
}

TensorMap readTensorMap(Warp &warp, Location location) {
  if (location.space != Space::Global && location.space != Space::Param)
    fail("a tensor map must lie in global memory or in the parameters");
  requireAligned(location.address, 64, "a tensor map");
  uint8_t bytes[128];
  for (unsigned offset = 0; offset < sizeof bytes; offset += 64)
    std::memcpy(bytes + offset,
                locateUnshared(
                    warp, {location.space, location.address + offset}, 0, 64),
                64);
  TensorMap map;
  std::memcpy(&map, bytes, sizeof map);
  if (map.magic != TensorMap::kMagic)
    fail("the address does not hold a tensor map");
  return map;
}

Transfer BulkCopy::planTile(Warp &warp, unsigned lane, uint32_t start,
                            bool isStore) const {
  TensorMap map = readTensorMap(warp, locate(warp, global, lane));
  if (map.rank != coordinates.size())
    fail("a copy of rank ", coordinates.size(), " uses a tensor map of rank ",
         int(map.rank));
  requireAligned(start, 128, "a TMA tile in shared memory");
  int64_t origin[TensorMap::kMaxRank], rows = 1;
  for (unsigned axis = 0; axis < map.rank; ++axis) {
    origin[axis] = int32_t(warp[coordinates[axis]][lane]);
    rows *= axis ? map.box[axis] : 1;
    if (isStore && origin[axis] < 0)
      fail("a TMA store cannot start at a negative coordinate");
  }
  int64_t elementBytes = map.element.bytes();
  int64_t rowBytes = map.box[0] * elementBytes;
  requireAligned(origin[0] * elementBytes, 16, "a TMA tile's first column");
  if (map.swizzleBytes && rowBytes != map.swizzleBytes)
    fail("a tile whose rows are narrower than its swizzle is not supported");

  Transfer transfer{{}, map.element, map.fillsWithNan};
  for (int64_t row = 0; row < rows; ++row) {
    uint64_t address = map.base;
    bool inside = true;
    for (int64_t axis = 1, rest = row; axis < map.rank; ++axis) {
      uint64_t index = origin[axis] + rest % map.box[axis];
      rest /= map.box[axis];
      inside &= index < map.sizes[axis];
      address += index * map.strides[axis];
    }
    for (int64_t offset = 0; offset < rowBytes; offset += 16) {
      int64_t column = origin[0] * elementBytes + offset;
      int64_t left = int64_t(map.sizes[0]) * elementBytes - column;
      uint32_t valid =
          inside && column >= 0 ? std::clamp<int64_t>(left, 0, 16) : 0;
      transfer.pieces.push_back(
          {swizzle(start + row * rowBytes + offset, map.swizzleBytes), valid,
           valid ? warp.grid.global.locate(address + column, valid, isStore)
                 : nullptr});
    }
  }
  return transfer;
}

void count(Counters &counters, const Transfer &transfer, bool isWrite) {
  uint64_t previous = 0;
  for (const Piece &piece : transfer.pieces) {
    if (!piece.valid)
      continue;
    (isWrite ? counters.globalWriteBytes : counters.globalReadBytes) +=
        piece.valid;
    uint64_t sector = reinterpret_cast<uint64_t>(piece.global) / 32;
    counters.globalSectors += std::exchange(previous, sector) != sector;
  }
}

void BulkCopy::load(Warp &warp, unsigned lane) const {
  Transfer transfer = plan(warp, lane, false);
  Mbarrier &completion = findMbarrier(warp, barrier, lane);
  Stamp stamp = warp.stampAs(completion.actor, completion.dueTime());
  for (Piece &piece : transfer.pieces) {
    std::memset(piece.bytes, transfer.fillsWithNan ? kPoisonByte : 0, 16);
    std::copy_n(piece.global, piece.valid, piece.bytes);
    warp.block.shared.write(piece.shared, 16, piece.bytes, stamp, warp.clock);
  }
  completion.bytesInFlight += 16 * transfer.pieces.size();
  count(warp.grid.counters, transfer, false);
}

void finishStore(const Transfer &transfer, std::optional<AtomicOp> reduction) {
  unsigned step = transfer.element.bytes();
  for (const Piece &piece : transfer.pieces) {
    if (!reduction) {
      std::copy_n(piece.bytes, piece.valid, piece.global);
      continue;
    }
    for (unsigned offset = 0; offset < piece.valid; offset += step) {
      uint64_t old = 0, value = 0;
      std::memcpy(&old, piece.global + offset, step);
      std::memcpy(&value, piece.bytes + offset, step);
      value = applyAtomic(*reduction, transfer.element, old, value);
      std::memcpy(piece.global + offset, &value, step);
    }
  }
}

void BulkCopy::store(Warp &warp, unsigned lane) const {
  Transfer transfer = plan(warp, lane, true);
  Stamp stamp =
      warp.stampAs(kBulkActor + warp.index, warp.bulkCopies.dueTime());
  for (Piece &piece : transfer.pieces)
    if (piece.valid)
      std::memcpy(piece.bytes,
                  warp.block.shared.read(piece.shared, 16, stamp, warp.clock),
                  16);
  count(warp.grid.counters, transfer, true);
  warp.bulkStores.push_back(
      {stamp.time, [transfer = std::move(transfer), reduction = reduction] {
         finishStore(transfer, reduction);
       }});
}

Action decodeWait(Statement &s) {
  bool onlyReads = s.take("read");
  return [=, keep = uint32_t(s.immediate())](Warp &warp) {
    // Groups that have only finished reading stay open.
    CommitGroups &groups = onlyReads ? warp.bulkReads : warp.bulkCopies;
    uint32_t last = groups.retire(warp.active, keep);
    uint32_t &seen = warp.clock.seen[kBulkActor + warp.index];
    seen = std::max(seen, last);
    while (!onlyReads && !warp.bulkStores.empty() &&
           warp.bulkStores.front().time <= last) {
      warp.bulkStores.front().finish();
      warp.bulkStores.pop_front();
    }
  };
}

} // namespace

Action decodeBulkCopy(Statement &s) {
  s.requireSm90();
  s.require(s.take("async"));
  if (s.take("commit_group"))
    return [](Warp &warp) {
      warp.bulkCopies.commit(warp.active);
      warp.bulkReads.commit(warp.active);
    };
  if (s.take("wait_group"))
    return decodeWait(s);
  if (s.take("prefetch"))
    return memoryInstructions().at("prefetch")(s);

  BulkCopy copy;
  unsigned rank =
      s.take("tensor") ? 1 + s.takeOne({"1d", "2d", "3d", "4d", "5d"}) : 0;
  s.take("tile");
  bool hasPolicy = s.takeCacheHints();
  bool isStore = s.takeOne({"mbarrier::complete_tx::bytes", "bulk_group"});
  s.require(s.takeOne({"shared::cta", "shared::cluster", "global"}) / 2 ==
            isStore);
  s.require(s.takeSpace() == (isStore ? Space::Shared : Space::Global));
  if (isStore && s.take("reduce")) {
    copy.reduction = takeAtomicOp(s);
    s.take("noftz");
    if (!rank)
      copy.element = s.takeType();
  }

  if (!isStore)
    copy.shared = s.address(Space::Shared);
  for (const Operand &coordinate : s.peek().elements)
    copy.coordinates.push_back(s.read(coordinate));
  s.require(copy.coordinates.size() == rank);
  copy.global = s.address(rank ? Space::Generic : Space::Global);
  if (isStore)
    copy.shared = s.address(Space::Shared);
  if (!rank)
    copy.size = s.in();
  if (!isStore)
    copy.barrier = s.address(Space::Shared);
  if (hasPolicy)
    s.in();
  return [=](Warp &warp) {
    forEachLane(warp.active, [&](unsigned lane) {
      isStore ? copy.store(warp, lane) : copy.load(warp, lane);
    });
    warp.grid.idleWork = 0;
  };
}

} // namespace shiplap::emulator
