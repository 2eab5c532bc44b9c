#include "tools/run/Runner.h"

#include <algorithm>
#include <cstring>
#include <utility>

using namespace shiplap::run;

namespace {
/// What each rank tells the others before a step.
enum Intent : uint8_t { kRuns, kRunsWithNewState, kStops };
} // namespace

/// The finaliser of SplitMix64.
static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

/// Calls `visit` with a reference to each whole 64-bit word.
template <typename Visit>
static void forEachWord(std::string &bytes, Visit visit) {
  uint64_t word;
  for (size_t at = 0; at + sizeof word <= bytes.size(); at += sizeof word) {
    std::memcpy(&word, &bytes[at], sizeof word);
    visit(word);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
}

Runner::Runner(const Program &program)
    : program(program), memory(program.device),
      isCurrent(program.inputs.size()) {
  if (!program.signature->group_count)
    return;
  connection.emplace(program.options, program.device);
  bool trains =
      program.options.steps || program.seeds ||
      std::ranges::any_of(program.inputs, &Program::Input::isReplicated);
  if (trains && program.options.group.world_size > 1)
    peers = &*connection;
}

int64_t Runner::agreeOnSteps(int64_t first) {
  if (!peers)
    return first;
  auto all = peers->gather({first, program.options.steps.value_or(1)});
  for (size_t rank = 0; rank < all.size(); ++rank)
    if (all[rank][1] != all[0][1]) {
      hasStopped = true;
      refuse("rank 0 would run ", all[0][1], " steps, but rank ", rank,
             " would run ", all[rank][1]);
    }
  return all[0][0];
}

void Runner::stop() {
  if (peers && !std::exchange(hasStopped, true))
    peers->gather({kStops});
}

/// Gives whether any rank is about to read state from a file.
bool Runner::agreeToRun(bool hasNewState) {
  auto all = peers->gather({hasNewState ? kRunsWithNewState : kRuns});
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank][0] == kStops)
      refuse("rank ", rank, " has stopped");
    hasNewState |= all[rank][0] == kRunsWithNewState;
  }
  return hasNewState;
}

void Runner::run(Batch &batch) {
  for (TensorFile &file : batch.files)
    file.load();
  std::vector<int64_t> isRead(program.inputs.size());
  bool hasNewState = false;
  for (size_t i = 0; i < isRead.size(); ++i) {
    const Program::Input &input = program.inputs[i];
    isRead[i] = batch.isOwn[i] || !isCurrent[i];
    hasNewState |= isRead[i] && (input.isReplicated || program.seeds == i);
    if (!isRead[i] &&
        !std::ranges::equal(
            batch.inputs[i]->sizes,
            std::span(getLayout().inputs[i].sizes, getLayout().inputs[i].rank)))
      refuse("the last step's '", input.name, "' has another shape");
  }
  // After a failure from here on, the others are not waiting to hear of it.
  hasStopped = true;
  hasNewState = peers && agreeToRun(hasNewState);

  isWhole = false;
  binding = std::move(batch.binding);
  memory.fit(getLayout());
  for (size_t i = 0; i < isRead.size(); ++i) {
    if (isRead[i])
      memory.write(getLayout().inputs[i], batch.inputs[i]->bytes);
    isCurrent[i] = !batch.isOwn[i];
  }
  if (hasNewState)
    replicate(isRead);
  std::vector<shiplap_communicator *> groups(
      program.signature->group_count, connection ? connection->get() : nullptr);
  shiplap_run_state state{.struct_size = sizeof state,
                          .buffers = memory.getAddresses(),
                          .communicators = groups.data(),
                          .flags = SHIPLAP_RUN_SYNCHRONIZE};
  check(shiplap_run(binding.get(), &state));
  if (program.options.steps)
    carryOver();
  isWhole = true;
  hasStopped = false;
}

/// Gives every rank rank 0's value of the state that any has read from a file,
/// and seeds of its own.
void Runner::replicate(const std::vector<int64_t> &isRead) {
  std::optional<size_t> seeds = program.seeds;
  std::string words = seeds ? memory.read(getLayout().inputs[*seeds]) : "";
  uint64_t digest = 0;
  forEachWord(words, [&](uint64_t word) { digest = mix(digest + word); });
  // Only the state is listed: the ranks' other inputs may differ.
  std::vector<size_t> state;
  std::vector<int64_t> own;
  for (size_t i = 0; i < isRead.size(); ++i)
    if (program.inputs[i].isReplicated) {
      state.push_back(i);
      own.push_back(isRead[i]);
    }
  own.push_back(int64_t(digest));
  auto all = peers->gather(own);

  for (size_t at = 0; at < state.size(); ++at) {
    size_t buffer = getLayout().inputs[state[at]].buffer;
    if (std::ranges::any_of(all, [&](auto &list) { return list[at]; }))
      peers->broadcast(memory.getAddresses()[buffer],
                       getLayout().buffer_bytes[buffer],
                       program.signature->input_names[state[at]]);
  }
  // Seeds that differ already stay, so that a resumed run draws the same.
  int32_t rank = program.options.group.rank;
  auto isSame = [&](auto &list) { return list.back() == own.back(); };
  if (seeds && std::any_of(all.begin(), all.begin() + rank, isSame))
    mixIntoSeeds(*seeds, rank);
}

void Runner::mixIntoSeeds(size_t input, uint64_t number) {
  std::string words = memory.read(getLayout().inputs[input]);
  forEachWord(words, [&](uint64_t &word) { word = mix(word + mix(~number)); });
  memory.write(getLayout().inputs[input], words);
}

/// Gives each input the output of its name.
void Runner::carryOver() {
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    const shiplap_view &input = getLayout().inputs[i];
    if (std::optional<size_t> next = program.inputs[i].next) {
      if (getOutput(*next).buffer != input.buffer)
        memory.write(input, memory.read(getOutput(*next)));
      isCurrent[i] = true;
    } else if (program.seeds == i) {
      mixIntoSeeds(i, 0);
    }
  }
}

const shiplap_layout &Runner::getLayout() const {
  return *shiplap_binding_layout(binding.get());
}

const shiplap_view &Runner::getOutput(size_t index) const {
  return getLayout().outputs[index];
}

void Runner::readOutput(size_t index, std::string &elements) {
  memory.read(getOutput(index), elements);
}
