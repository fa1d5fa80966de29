// What this rank knows about the loss of others. Thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "roundel/error.h"
#include "roundel/options.h"

namespace roundel::net {

/// An Error on the wire.
struct Failure {
  std::string message;
  int rank = -1;

  Error error() const { return Error(message, rank < 0 ? std::nullopt : std::optional(rank)); }
  void fields(auto& io) { io(message, rank); }
};

Failure died(int rank);
Failure went_silent(int rank, Seconds timeout);
Failure left(int rank);

/// A rank's orderly exit. Collectives are counted in rounds, on each process set's channel. The others can
/// still finish the rounds that it completed, since it had sent all of its part.
struct Departure {
  struct Progress {
    std::uint64_t channel = 0;
    std::uint64_t rounds = 0;
    void fields(auto& io) { io(channel, rounds); }
  };

  int rank = 0;
  std::vector<Progress> completed;

  void fields(auto& io) { io(rank, completed); }
};

class Health {
 public:
  /// Ends the group. Only the first failure is kept; returns whether this was it.
  bool fail(const Failure& failure);
  void record(const Departure& departure);

  /// Whether any rank has failed or left.
  bool troubled() const { return troubled_.load(std::memory_order_acquire); }
  std::optional<Error> failure() const;
  bool has_left(int rank) const;
  /// Why round number `round`, counted from 1, can never end among `ranks`, if that is so.
  std::optional<Error> obstacle(std::uint64_t channel, std::uint64_t round,
                                const std::vector<int>& ranks) const;

 private:
  std::atomic<bool> troubled_ = false;
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
  std::vector<Departure> departures_;  // In order of arrival, so that the first to leave is named.
};

}  // namespace roundel::net
