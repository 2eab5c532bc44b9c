#include "runtime/core/Rendezvous.h"
#include "runtime/core/Error.h"

#include <fstream>
#include <optional>
#include <random>
#include <thread>

using namespace shiplap::runtime;
namespace fs = std::filesystem;

/// The folder may hold a user's files too, so these have names that none has.
static constexpr char kHello[] = "shiplap-hello.",
                      kAnswer[] = "shiplap-answer.";

static std::string randomWord() {
  std::random_device random;
  return concat(std::hex, random(), "-", random(), "-", random());
}

static std::optional<std::string> readFile(const fs::path &path) {
  std::ifstream file(path, std::ios::binary);
  if (!file)
    return std::nullopt;
  return std::string(std::istreambuf_iterator<char>(file), {});
}

/// Readers see all of the text or none.
static void writeFile(const fs::path &path, const std::string &text) {
  fs::path partial = path.string() + ".partial";
  std::ofstream file(partial, std::ios::binary);
  file << text;
  file.close();
  std::error_code error;
  fs::rename(partial, path, error);
  if (!file || error)
    fail(SHIPLAP_COMMUNICATION_ERROR, "cannot write the rendezvous file ",
         path);
}

Rendezvous::Rendezvous(const char *path, int rank, int size, double timeout)
    : folder(path), rank(rank), size(size), timeout(timeout),
      begin(std::chrono::steady_clock::now()) {
  std::string word = randomWord();
  std::error_code ignored; // The first write reports it.
  fs::create_directories(rank == 0 ? folder / word : folder, ignored);
  if (rank > 0) {
    writeFile(folder / concat(kHello, rank), word);
    poll("rank 0", [&] {
      std::istringstream answer(
          readFile(folder / concat(kAnswer, rank)).value_or(""));
      std::string echo, name;
      int theirSize;
      if (!(answer >> echo >> name >> theirSize) || echo != word)
        return false;
      if (theirSize != size)
        fail(SHIPLAP_COMMUNICATION_ERROR, "rank ", rank,
             " has a world size of ", size, ", but rank 0 has ", theirSize);
      session = folder / name;
      return true;
    });
    publish(concat("heard.", rank), "");
    return;
  }

  session = folder / word;
  publish("heard.0", "");
  for (int other = 1; other < size; ++other) {
    std::optional<std::string> answered;
    poll(concat("rank ", other), [&] {
      auto hello = readFile(folder / concat(kHello, other));
      if (hello && hello != answered)
        writeFile(folder / concat(kAnswer, other),
                  concat(*hello, " ", word, " ", size));
      answered = hello;
      return readFile(session / concat("heard.", other)).has_value();
    });
  }
}

void Rendezvous::poll(const std::string &forWhat,
                      const std::function<bool()> &done) const {
  using namespace std::chrono;
  while (!done()) {
    if (steady_clock::now() - begin > duration<double>(timeout))
      fail(SHIPLAP_COMMUNICATION_ERROR, "rank ", rank, " of ", size, " waited ",
           timeout, " s in vain for ", forWhat, " in the rendezvous folder ",
           folder);
    std::this_thread::sleep_for(5ms);
  }
}

void Rendezvous::publish(const std::string &key,
                         const std::string &value) const {
  writeFile(session / key, value);
}

std::string Rendezvous::await(const std::string &key) const {
  std::optional<std::string> value;
  poll(concat("'", key, "'"),
       [&] { return (value = readFile(session / key)).has_value(); });
  return *value;
}

void Rendezvous::close() const {
  std::error_code ignored;
  if (rank > 0) {
    // Its own files go first, since it may go on to greet the next group.
    fs::remove(folder / concat(kHello, rank), ignored);
    fs::remove(folder / concat(kAnswer, rank), ignored);
    return publish(concat("connected.", rank), "");
  }
  for (int other = 1; other < size; ++other)
    await(concat("connected.", other));
  fs::remove_all(session, ignored);
}
