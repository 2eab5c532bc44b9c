// Messages between the ranks of one communicator, as files in a folder.
#ifndef SHIPLAP_TEST_EMULATOR_STANDINS_MAILBOX_H
#define SHIPLAP_TEST_EMULATOR_STANDINS_MAILBOX_H

#include "test/emulator/machine/Fault.h"

#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sys/file.h>
#include <unistd.h>
#include <utility>

namespace shiplap::emulator {

class Mailbox {
public:
  /// A rank holds a lock on its own file for as long as it lives. The others
  /// can read its `card` there.
  Mailbox(std::filesystem::path folder, int rank, const std::string &card)
      : folder(std::move(folder)), rank(rank) {
    std::error_code ignored;
    std::filesystem::create_directory(this->folder, ignored);
    auto draft = this->folder / join("joining-", rank);
    std::ofstream(draft) << card;
    lock = open(draft.c_str(), O_RDWR | O_CLOEXEC);
    if (lock < 0 || flock(lock, LOCK_EX | LOCK_NB))
      fail("cannot join as rank ", rank, " in ", this->folder);
    std::filesystem::rename(draft, presence(rank), ignored);
  }
  Mailbox(const Mailbox &) = delete;

  /// The last of `ranks` to leave removes the folder.
  void leave(int ranks) {
    if (lock < 0)
      return;
    close(std::exchange(lock, -1));
    for (int peer = 0; peer < ranks; ++peer)
      if (isAlive(peer))
        return;
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }

  bool hasJoined(int peer) const {
    return access(presence(peer).c_str(), F_OK) == 0;
  }

  std::string cardOf(int peer) const {
    std::string card;
    std::getline(std::ifstream(presence(peer)), card);
    return card;
  }

  bool isAlive(int peer) const {
    int file = open(presence(peer).c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0)
      return false;
    bool locked = flock(file, LOCK_SH | LOCK_NB) != 0;
    close(file);
    return locked;
  }

  void send(int peer, const std::string &tag, std::string_view bytes) const {
    auto draft = folder / join("draft-", rank);
    if (!(std::ofstream(draft, std::ios::binary) << bytes << std::flush))
      fail("cannot write ", draft);
    std::error_code ignored;
    std::filesystem::rename(draft, message(rank, peer, tag), ignored);
  }

  bool holds(int peer, const std::string &tag) const {
    return access(message(peer, rank, tag).c_str(), F_OK) == 0;
  }

  std::optional<std::string> receive(int peer, const std::string &tag) const {
    auto path = message(peer, rank, tag);
    std::ifstream file(path, std::ios::binary);
    if (!file)
      return std::nullopt;
    std::ostringstream bytes;
    bytes << file.rdbuf();
    unlink(path.c_str());
    return bytes.str();
  }

private:
  std::filesystem::path presence(int peer) const {
    return folder / join("rank-", peer);
  }
  std::filesystem::path message(int from, int to,
                                const std::string &tag) const {
    return folder / join(from, "-", to, "-", tag);
  }

  std::filesystem::path folder;
  int rank, lock;
};

} // namespace shiplap::emulator

#endif // SHIPLAP_TEST_EMULATOR_STANDINS_MAILBOX_H
