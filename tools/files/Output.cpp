#include "tools/files/Files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <random>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <utility>

using namespace shiplap::files;
namespace fs = std::filesystem;

/// As in the kernel.
static constexpr int kMaxLinks = 40;

/// A link in /proc, where /dev/stdout leads, stands for a file that some
/// process holds open. It has to be written through that link.
static bool isInProc(const fs::path &link) {
  struct statfs system;
  return statfs(link.parent_path().c_str(), &system) == 0 &&
         system.f_type == PROC_SUPER_MAGIC;
}

/// Unlike `fs::canonical`, it also follows a link to what does not exist yet.
static fs::path followLinks(const std::string &name) {
  std::error_code ignored; // Opening the result reports it.
  fs::path path = fs::absolute(name, ignored);
  for (int links = 0;
       links < kMaxLinks && fs::is_symlink(path, ignored) && !isInProc(path);
       ++links)
    path = path.parent_path() / fs::read_symlink(path, ignored);
  return path;
}

bool shiplap::files::isSameFile(const std::string &first,
                                const std::string &second) {
  std::error_code ignored;
  if (fs::exists(first, ignored))
    return fs::is_regular_file(first, ignored) &&
           fs::equivalent(first, second, ignored);
  fs::path a = followLinks(first), b = followLinks(second);
  return a.filename() == b.filename() &&
         fs::equivalent(a.parent_path(), b.parent_path(), ignored);
}

Output::Output(const std::string &path) : target(followLinks(path)) {
  std::error_code ignored;
  fs::file_status status = fs::symlink_status(target, ignored);
  stream = fs::exists(status) && !fs::is_regular_file(status);
}

Output::~Output() { discard(); }

void Output::discard() {
  if (descriptor >= 0)
    close(std::exchange(descriptor, -1));
  if (!staged.empty())
    unlink(std::exchange(staged, {}).c_str());
}

std::error_code Output::open() {
  if (stream) {
    descriptor = ::open(target.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    return descriptor < 0 ? lastError() : std::error_code();
  }
  struct stat old;
  bool exists = stat(target.c_str(), &old) == 0;
  if (exists ? access(target.c_str(), W_OK) != 0 : errno != ENOENT)
    return lastError();
  std::random_device random;
  fs::path name = target.parent_path() / ".shiplap-";
  name += std::to_string(uint64_t{random()} << 32 | random());
  descriptor =
      ::open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0)
    return lastError();
  staged = name;
  if (exists) { // As far as the file system and our rights allow.
    std::ignore = fchown(descriptor, old.st_uid, old.st_gid);
    fchmod(descriptor, old.st_mode & ACCESSPERMS);
  }
  return {};
}

std::error_code Output::probe(uint64_t bytes) {
  // Opening a pipe would wait for its reader, and closing it end the reading.
  if (std::error_code ignored; fs::is_fifo(target, ignored))
    return access(target.c_str(), W_OK) ? lastError() : std::error_code();
  std::error_code error = open();
  if (!error && stream && write(descriptor, "", 0) < 0)
    error = lastError();
  if (!error && !stream && bytes && fallocate(descriptor, 0, 0, off_t(bytes)) &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG))
    error = lastError();
  discard();
  return error;
}

std::error_code Output::stage(std::span<const std::string_view> parts) {
  if (std::error_code error = open())
    return error;
  for (std::string_view rest : parts)
    while (!rest.empty()) {
      ssize_t written = write(descriptor, rest.data(), rest.size());
      if (written >= 0)
        rest.remove_prefix(written);
      else if (errno != EINTR)
        return lastError();
    }
  // Or a power cut could leave the new name with none of the bytes.
  if (!stream && fsync(descriptor) && errno != EINVAL)
    return lastError();
  return close(std::exchange(descriptor, -1)) ? lastError() : std::error_code();
}

std::error_code Output::commit() {
  if (!stream && rename(staged.c_str(), target.c_str()))
    return lastError();
  staged.clear();
  return {};
}
