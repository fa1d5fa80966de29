#include "net/pulse.h"

#include <pthread.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include "base/thread.h"
#include "net/wait.h"

namespace roundel::net {
namespace {

// OpenSSL takes itself apart when the process exits. This is locked for good just before that.
std::mutex* openssl_is_there = nullptr;

void guard_exit() {
  static std::once_flag once;
  std::call_once(once, [] {
    const auto renew = [] { openssl_is_there = new std::mutex; };
    renew();
    pthread_atfork(nullptr, nullptr, renew);
    std::atexit([] { openssl_is_there->lock(); });
  });
}

}  // namespace

void start_pulse(Stream stream, Seconds interval) {
  guard_exit();
  // Detached, since nothing else refers to what it uses, and a forked child then has nothing to join.
  start_thread("roundel-pulse", [owned = std::make_shared<Stream>(std::move(stream)), interval] {
    const std::byte beat{};
    pollfd hang_up{owned->socket().get(), POLLIN, 0};  // The other end never speaks.
    std::unique_lock lock(*openssl_is_there);
    for (bool over = false; !over && owned->send(bytes_of(beat)); lock.lock()) {
      lock.unlock();
      over = nap({&hang_up, 1}, interval);
    }
    *owned = {};
  }).detach();
}

}  // namespace roundel::net
