// Matches the requests of one negotiating process set by name. It runs on rank 0, and only computes orders.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "net/wait.h"
#include "runtime/protocol.h"

namespace roundel::runtime {

/// A request that some members have made and others have not.
struct Stall {
  std::string label;
  std::vector<int> waiting;
  std::vector<int> missing;
  net::Clock::time_point since;
};

class Matchmaker {
 public:
  Matchmaker(std::uint64_t channel, std::vector<int> ranks) : channel_(channel), ranks_(std::move(ranks)) {}

  const std::vector<int>& ranks() const { return ranks_; }

  /// Both return the orders for every member.
  std::vector<Order> hear(int rank, Announcement announcement);
  std::vector<Order> abandon(const std::string& reason);

  std::vector<Stall> stalls() const;

 private:
  struct Entry {
    std::vector<Offer> offers;  // By ascending rank.
    net::Clock::time_point since = net::Clock::now();
  };

  std::vector<int> missing_from(const Entry& entry) const;
  Order order_for(const Entry& entry) const;
  void conclude(std::vector<Order>& orders);

  std::uint64_t channel_;
  std::vector<int> ranks_;
  std::uint64_t epoch_ = 1;
  std::map<Key, Entry> entries_;
  std::map<int, bool> joined_;  // For each rank that has joined, whether it has finished.
  int last_joined_ = -1;
};

}  // namespace roundel::runtime
