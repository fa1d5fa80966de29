// What ranks and the coordinator say about their collectives.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/signature.h"

namespace roundel::runtime {

/// A member opened a process set or, with no ranks, closed it.
struct Membership {
  std::uint64_t channel = 0;
  std::vector<int> ranks;

  void fields(auto& io) { io(channel, ranks); }
};

/// A rank's requests, offered for matching. `epoch` counts the times that its set has begun to negotiate.
struct Announcement {
  std::uint64_t channel = 0;
  std::uint64_t epoch = 0;
  std::vector<Signature> requests;

  void fields(auto& io) { io(channel, epoch, requests); }
};

/// What every member of a set does next.
struct Order {
  enum Type : std::uint8_t {
    kRun,       // Run the request. A member that has joined runs a stand-in.
    kDisagree,  // Fail the request.
    kAbandon,   // Fail the `abandoned` requests, which can never match, and count unnamed ones afresh.
    kRelease,   // Every member has joined.
  };

  std::uint64_t channel = 0;
  Type type = kRun;
  Signature signature;
  std::string error;
  bool all_present = true;
  int last_joined = -1;
  bool all_finished = false;
  /// Whether negotiation ends with this order.
  bool resume = false;
  std::vector<Offer> abandoned;

  void fields(auto& io) {
    io(channel, type, signature, error, all_present, last_joined, all_finished, resume, abandoned);
  }
};

/// What a rank is doing, sent with each heartbeat.
struct Status {
  struct Set {
    std::uint64_t channel = 0;
    std::uint64_t rounds = 0;
    /// The label of the request in its next round, if it has begun one.
    std::string running;

    bool operator==(const Set&) const = default;
    void fields(auto& io) { io(channel, rounds, running); }
  };

  std::vector<Set> sets;
  /// What each of its blocked threads waits for.
  std::vector<std::string> waits;
  /// Whether it has a further thread that has used the group, and so may yet make the missing request.
  bool other_threads = false;
  bool expects_letter = false;
  std::uint64_t letters_sent = 0;
  std::uint64_t letters_received = 0;

  bool operator==(const Status&) const = default;
  void fields(auto& io) { io(sets, waits, other_threads, expects_letter, letters_sent, letters_received); }
};

}  // namespace roundel::runtime
