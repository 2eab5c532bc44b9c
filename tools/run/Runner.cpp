#include "tools/run/Runner.h"

#include "runtime/core/Tensor.h"

#include <algorithm>
#include <cstring>
#include <utility>

using namespace shiplap::run;

/// The ranks meet this often, unless a step's file has state. A meeting before
/// every step would double the time of a small model's.
static constexpr std::chrono::milliseconds kTimeBetweenMeetings(200);
static constexpr int64_t kMostStepsBetweenMeetings = 256;
static constexpr size_t kMostBytesAhead = 64 << 20;

namespace {
/// What each rank says at a meeting: how many steps it can run before the next,
/// or 0 if it stops; digests of what it is about to read from files; and
/// whether it wants a copy of the outputs.
enum Field : uint8_t {
  kSteps,
  kStateDigest,
  kSeedsDigest,
  kWantsCopy,
  kFieldCount
};
} // namespace

/// The finaliser of SplitMix64.
static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

Runner::Runner(const Program &program)
    : program(program), memory(program.device),
      isCurrent(program.inputs.size()), wholes(program.shards.outputs.size()),
      hasShares(std::ranges::any_of(program.shards.outputs,
                                    &std::optional<Cut>::has_value)) {
  if (!program.signature->group_count)
    return;
  connection.emplace(program.options, program.device);
  bool trains =
      program.options.steps || program.seeds ||
      std::ranges::any_of(program.inputs, &Program::Input::isReplicated);
  if (trains && program.options.group.world_size > 1)
    peers = &*connection;
  if (int32_t size = program.shards.context; size > 1) {
    Options own = program.options;
    own.rendezvous += concat("/context.", own.group.rank / size);
    own.group.rank %= size;
    own.group.world_size = size;
    context.emplace(own, program.device);
  }
}

int64_t Runner::agreeOnSteps(int64_t first) {
  if (!peers)
    return first;
  const Options &options = program.options;
  auto all = peers->gather(
      {first, options.steps.value_or(1), options.varies(options.output)});
  hasStopped = true;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank][1] != all[0][1])
      refuse("rank 0 would run ", all[0][1], " steps, but rank ", rank,
             " would run ", all[rank][1]);
    if (hasShares && all[rank][2] != all[0][2])
      refuse("sharded ranks save together, but only one of ranks 0 and ", rank,
             " has {step} in its output");
  }
  hasStopped = false;
  lastStep = all[0][0] + (all[0][1] - 1);
  return all[0][0];
}

void Runner::stop() {
  if (!peers || !canStop() || std::exchange(hasStopped, true))
    return;
  peers->gather(std::vector<int64_t>(kFieldCount));
  copyTogether();
}

void Runner::copyTogether() {
  if (isSharded() && isWhole)
    takeCopy();
}

std::unique_ptr<Batch> Runner::takeBatch(int64_t step) {
  if (batches.empty())
    return program.bind(step);
  std::unique_ptr<Batch> batch = std::move(batches.front());
  batches.pop_front();
  return batch;
}

static size_t countOwnBytes(const Batch &batch) {
  size_t bytes = 0;
  for (size_t i = 0; i < batch.inputs.size(); ++i)
    bytes += batch.isOwn[i] ? batch.inputs[i]->bytes.size() : 0;
  return bytes;
}

/// Reads the batches that follow `step`. Gives how many steps, that one
/// included, can run before the next meeting.
int64_t Runner::prepareSteps(int64_t step) {
  Clock::time_point now = Clock::now();
  int64_t most = 1;
  if (stepsSinceMeeting)
    most = std::min(kMostStepsBetweenMeetings,
                    stepsSinceMeeting * kTimeBetweenMeetings /
                        (now - lastMeeting + Clock::duration(1)));
  lastMeeting = now;
  stepsSinceMeeting = 0;
  int64_t steps = 1;
  for (size_t bytes = 0;
       steps < most && steps <= lastStep - step && bytes < kMostBytesAhead;
       ++steps) {
    if (steps > std::ssize(batches)) {
      std::unique_ptr<Batch> next = program.readAhead(step + steps);
      if (!next)
        break;
      batches.push_back(std::move(next));
    }
    bytes += countOwnBytes(*batches[steps - 1]);
  }
  return steps;
}

Runner::Agreement Runner::meet(const Batch &batch,
                               const std::vector<bool> &isRead) {
  uint64_t state = 0, seeds = 0;
  for (size_t i = 0; i < isRead.size(); ++i)
    if (bool isSeeds = program.seeds == i;
        isRead[i] && (isSeeds || program.inputs[i].isReplicated)) {
      uint64_t hash = std::hash<std::string_view>()(batch.inputs[i]->bytes);
      if (isSeeds)
        seeds = hash;
      else
        state = mix(state + hash) +
                std::hash<std::string_view>()(program.inputs[i].name);
    }
  std::vector<int64_t> own = {prepareSteps(batch.step), int64_t(state),
                              int64_t(seeds), wantsCopy()};
  auto all = peers->gather(own);
  auto count = [&](Field field) {
    return std::ranges::count_if(all, [&](auto &said) { return said[field]; });
  };
  if (count(kSteps) < std::ssize(all) || count(kWantsCopy) == std::ssize(all))
    copyTogether();
  Agreement agreement;
  stepsToMeeting = own[kSteps];
  for (int32_t rank = 0; rank < std::ssize(all); ++rank) {
    if (!all[rank][kSteps])
      refuse("rank ", rank, " has stopped");
    stepsToMeeting = std::min(stepsToMeeting, all[rank][kSteps]);
    agreement.statesDiffer |= all[rank][kStateDigest] != own[kStateDigest];
    // Seeds that differ already stay, so that a resumed run draws the same.
    agreement.sharesSeeds |= seeds && rank < program.options.group.rank &&
                             all[rank][kSeedsDigest] == own[kSeedsDigest];
  }
  return agreement;
}

void Runner::checkSameBatch(const Batch &batch) {
  uint64_t digest = 0;
  for (size_t i = 0; i < program.inputs.size(); ++i)
    if (!program.inputs[i].isReplicated && !program.inputs[i].next &&
        program.seeds != i) {
      for (int64_t size : batch.inputs[i]->sizes)
        digest = mix(digest + size);
      digest += std::hash<std::string_view>()(batch.inputs[i]->bytes);
    }
  auto all = context->gather({int64_t(digest)});
  if (std::ranges::count(all, all[0]) < std::ssize(all))
    refuse("the ", all.size(),
           " ranks that share a sequence have different "
           "inputs in step ",
           batch.step);
}

void Runner::run(int64_t step) {
  std::unique_ptr<Batch> taken = takeBatch(step);
  Batch &batch = *taken;
  for (TensorFile &file : batch.files)
    file.load();
  std::vector<bool> isRead(program.inputs.size());
  for (size_t i = 0; i < isRead.size(); ++i) {
    isRead[i] = batch.isOwn[i] || !isCurrent[i];
    if (!isRead[i] && !program.shards.inputs[i] &&
        !std::ranges::equal(
            batch.inputs[i]->sizes,
            std::span(getLayout().inputs[i].sizes, getLayout().inputs[i].rank)))
      refuse("the last step's '", program.inputs[i].name,
             "' has another shape");
  }
  // After a failure from here on, the others are not waiting to hear of it.
  hasStopped = true;
  Agreement agreement;
  if (peers) {
    if (!stepsToMeeting)
      agreement = meet(batch, isRead);
    --stepsToMeeting;
    ++stepsSinceMeeting;
  }

  if (context)
    checkSameBatch(batch);

  isWhole = false;
  binding = std::move(batch.binding);
  memory.fit(getLayout());
  for (size_t i = 0; i < isRead.size(); ++i) {
    if (isRead[i])
      writeInput(i, *batch.inputs[i], batch.inputs[i]->bytes);
    isCurrent[i] = !batch.isOwn[i];
  }
  if (agreement.statesDiffer)
    replicate(batch, isRead);
  if (program.seeds && agreement.sharesSeeds)
    mixIntoSeeds(*program.seeds, program.options.group.rank);
  std::vector<shiplap_communicator *> groups;
  for (const char *name : std::span(program.signature->group_names,
                                    program.signature->group_count))
    groups.push_back(
        (context && name == kContextGroup ? context : connection)->get());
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

void Runner::writeInput(size_t index, const StoredTensor &tensor,
                        std::string_view bytes) {
  const shiplap_view &view = getLayout().inputs[index];
  if (const std::optional<Cut> &cut = program.shards.inputs[index])
    memory.write(view, cut->take(bytes, tensor.sizes,
                                 shiplap::runtime::byteWidth(view.dtype),
                                 program.options.group.rank));
  else
    memory.write(view, bytes);
}

/// Gives every rank rank 0's value of the state that any has read from a file.
void Runner::replicate(const Batch &batch, const std::vector<bool> &isRead) {
  std::vector<size_t> state;
  std::vector<int64_t> own;
  for (size_t i = 0; i < isRead.size(); ++i)
    if (program.inputs[i].isReplicated) {
      state.push_back(i);
      own.push_back(isRead[i]);
    }
  auto all = peers->gather(own);
  for (size_t at = 0; at < state.size(); ++at) {
    size_t buffer = getLayout().inputs[state[at]].buffer;
    const char *name = program.signature->input_names[state[at]];
    const StoredTensor &stored = *batch.inputs[state[at]];
    if (std::ranges::none_of(all, [&](auto &list) { return list[at]; }))
      continue;
    if (!program.shards.inputs[state[at]])
      peers->broadcast(memory.getAddresses()[buffer],
                       getLayout().buffer_bytes[buffer], name);
    else if (all[0][at])
      writeInput(state[at], stored, peers->broadcastBytes(stored.bytes, name));
    else
      refuse("another rank's file replaces the sharded '", name,
             "', but rank 0's does not");
  }
}

void Runner::mixIntoSeeds(size_t input, uint64_t number) {
  std::string bytes = memory.read(getLayout().inputs[input]);
  uint64_t word;
  for (size_t at = 0; at + sizeof word <= bytes.size(); at += sizeof word) {
    std::memcpy(&word, &bytes[at], sizeof word);
    word = mix(word + mix(~number));
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  memory.write(getLayout().inputs[input], bytes);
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

void Runner::gatherShares() {
  for (size_t i = 0; isSharded() && i < wholes.size(); ++i) {
    const std::optional<Cut> &cut = program.shards.outputs[i];
    if (!cut)
      continue;
    const shiplap_view &view = getOutput(i);
    std::vector<int64_t> sizes = cut->getWhole({view.sizes, view.rank});
    size_t width = shiplap::runtime::byteWidth(view.dtype);
    std::string own = memory.read(view);
    own.resize(cut->getMostBytes(sizes, width));
    wholes[i] =
        cut->join(peers->gatherBytes(own, program.signature->output_names[i]),
                  sizes, width);
  }
}

std::vector<int64_t> Runner::readOutput(size_t index, std::string &elements) {
  const shiplap_view &view = getOutput(index);
  if (const std::optional<Cut> &cut = program.shards.outputs[index];
      cut && isSharded()) {
    elements = std::move(wholes[index]);
    return cut->getWhole({view.sizes, view.rank});
  }
  memory.read(view, elements);
  return {view.sizes, view.sizes + view.rank};
}
