// Sleeping on descriptors while staying alert to failures and Ctrl-C.
#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <span>

#include "roundel/options.h"

namespace roundel::net {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

/// Throws if the wait should be given up.
using Check = std::function<void()>;

/// The longest that a waiting thread goes without running its Check. Data wakes it at once.
inline constexpr std::chrono::milliseconds kCheckInterval{100};

inline Deadline after(Seconds delay) {
  constexpr Seconds kForever{1e9};  // Small enough not to overflow the clock.
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::min(delay, kForever));
}

/// Sleeps until a descriptor is ready, a signal arrives or `limit` passes. Returns whether one is ready.
inline bool nap(std::span<pollfd> fds, Seconds limit = kCheckInterval) {
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(
      std::clamp<Seconds>(limit, Seconds::zero(), std::chrono::hours(1)));
  return ::poll(fds.data(), fds.size(), static_cast<int>(milliseconds.count())) > 0;
}

/// Returns false if the deadline passes before `fd` is readable or closed.
inline bool wait_readable(int fd, Deadline deadline, const Check& check) {
  pollfd entry{fd, POLLIN, 0};
  while (!nap({&entry, 1})) {
    if (check) check();
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

}  // namespace roundel::net
