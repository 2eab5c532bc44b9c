#include "runtime/cuda/FaultWords.h"

#include <unordered_set>

using namespace shiplap;
using namespace shiplap::runtime::cuda;
using abi::Fault;

CUdeviceptr FaultWords::getTable() {
  if (table)
    return tableOnDevice;
  void *host;
  check(
      driver().cuMemHostAlloc(&host, sizeof(Table), CU_MEMHOSTALLOC_DEVICEMAP),
      "allocate pinned memory");
  check(driver().cuMemHostGetDevicePointer(&tableOnDevice, host, 0),
        "map pinned memory");
  table = new (host) Table{};
  return tableOnDevice;
}

CUdeviceptr FaultWords::take(const format::Command &command) {
  CUdeviceptr first = getTable() + offsetof(Table, words);
  if (free.empty()) {
    uint32_t next = table->count;
    if (next == std::size(table->words))
      fail(SHIPLAP_OUT_OF_MEMORY, "the modules on one GPU may have at most ",
           next, " commands that can fault");
    free.push_back({&table->words[next], first + sizeof(Fault) * next});
    std::atomic_ref(table->count).store(next + 1);
  }
  taken.push_back(free.back());
  free.pop_back();
  taken.back().command = &command;
  return taken.back().device;
}

void FaultWords::giveBack(std::span<const CUdeviceptr> addresses,
                          std::optional<Error> &error) {
  std::unordered_set<CUdeviceptr> given(addresses.begin(), addresses.end());
  std::erase_if(taken, [&](const Word &word) {
    if (!given.contains(word.device))
      return false;
    report(word, error);
    *word.host = Fault::None;
    free.push_back(word);
    return true;
  });
}

void FaultWords::report(const Word &word, std::optional<Error> &error) {
  std::atomic_ref fault(*word.host);
  if (Fault seen = fault.load(std::memory_order_relaxed);
      seen == Fault::None || seen == Fault::Reported)
    return;
  Fault kind = fault.exchange(Fault::Reported);
  hasReported = true;
  if (!error)
    error = describeFault(kind, *word.command);
}

void FaultWords::findNew(std::optional<Error> &error) {
  for (const Word &word : taken)
    report(word, error);
}

void FaultWords::clearReported() {
  for (const Word &word : taken) {
    Fault expected = Fault::Reported;
    std::atomic_ref(*word.host).compare_exchange_strong(expected, Fault::None);
  }
  hasReported = false;
}
