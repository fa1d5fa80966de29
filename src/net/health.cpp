#include "net/health.h"

#include <algorithm>

#include "base/text.h"

namespace roundel::net {

Failure died(int rank) {
  return {concat("rank ", rank, " died: its connection closed before it had shut down"), rank};
}

Failure went_silent(int rank, Seconds timeout) {
  return {concat("rank ", rank, " is frozen or cut off: no heartbeat came from it for ", timeout.count(),
                 " s (ROUNDEL_TIMEOUT)"),
          rank};
}

Failure left(int rank) {
  return {concat("rank ", rank, " has shut down: its program ended, raised an error or called shutdown()"),
          rank};
}

bool Health::fail(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  if (failure_) return false;
  failure_ = failure;
  troubled_ = true;
  return true;
}

void Health::record(const Departure& departure) {
  const std::lock_guard lock(mutex_);
  departures_.push_back(departure);
  troubled_ = true;
}

std::optional<Error> Health::failure() const {
  if (!troubled()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return failure_ ? std::optional(failure_->error()) : std::nullopt;
}

bool Health::has_left(int rank) const {
  if (!troubled()) return false;
  const std::lock_guard lock(mutex_);
  return std::ranges::find(departures_, rank, &Departure::rank) != departures_.end();
}

std::optional<Error> Health::obstacle(std::uint64_t channel, std::uint64_t round,
                                      const std::vector<int>& ranks) const {
  if (!troubled()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (failure_) return failure_->error();
  for (const Departure& departure : departures_) {
    if (!std::ranges::binary_search(ranks, departure.rank)) continue;
    const auto progress = std::ranges::find(departure.completed, channel, &Departure::Progress::channel);
    if (progress == departure.completed.end() || round > progress->rounds)
      return left(departure.rank).error();
  }
  return std::nullopt;
}

}  // namespace roundel::net
