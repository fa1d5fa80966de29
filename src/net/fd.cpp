#include "net/fd.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "base/text.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

std::atomic<unsigned> forks{0};

struct Registry {
  std::recursive_mutex* mutex = new std::recursive_mutex;
  std::vector<int> open;
};

Registry& registry() {
  // Never destroyed: background threads may close descriptors while the process exits.
  static Registry* const instance = [] {
    pthread_atfork([] { registry().mutex->lock(); }, [] { registry().mutex->unlock(); },
                   [] {
                     for (const int fd : registry().open) ::close(fd);
                     registry().open.clear();
                     registry().mutex = new std::recursive_mutex;  // The old one has the parent's thread id.
                     ++forks;
                   });
    return new Registry;
  }();
  return *instance;
}

}  // namespace

unsigned fork_count() {
  registry();
  return forks.load(std::memory_order_relaxed);
}

void throw_errno(std::string_view action) {
  const int code = errno;
  throw Error(concat("cannot ", action, ": ", std::generic_category().message(code)));
}

Fd::Fd(const std::function<int()>& open) : forks_(fork_count()) {
  const std::lock_guard lock(*registry().mutex);
  fd_ = open();
  if (fd_ >= 0) registry().open.push_back(fd_);
}

Fd::Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), forks_(other.forks_) {}

Fd& Fd::operator=(Fd&& other) noexcept {
  if (this != &other) {
    reset();
    fd_ = std::exchange(other.fd_, -1);
    forks_ = other.forks_;
  }
  return *this;
}

void Fd::reset() noexcept {
  if (fd_ < 0) return;
  const int code = errno;
  const std::lock_guard lock(*registry().mutex);
  if (const int fd = release(); fd >= 0) ::close(fd);
  errno = code;
}

int Fd::release() noexcept {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || forks_ != fork_count()) return -1;
  const std::lock_guard lock(*registry().mutex);
  std::erase(registry().open, fd);
  return fd;
}

Bell::Bell() : fd_([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }) {
  if (!fd_) throw_errno("create an eventfd");
}

void Bell::ring() const { ::eventfd_write(fd(), 1); }

void Bell::clear() const {
  eventfd_t count = 0;
  ::eventfd_read(fd(), &count);
}

}  // namespace roundel::net
