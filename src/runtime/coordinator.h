// Rank 0's services to the group: rendezvous, matching by name, and watching for stalls. All run on the
// hub's thread, and none is on the path of a collective whose members agree.
#pragma once

#include <map>

#include "net/hub.h"
#include "net/rendezvous.h"
#include "runtime/matchmaker.h"
#include "runtime/watchdog.h"

namespace roundel::runtime {

class Coordinator {
 public:
  explicit Coordinator(const Options& options);
  ~Coordinator() { hub_.stop(); }

  net::Hub& hub() { return hub_; }

 private:
  void handle(int rank, net::Topic topic, net::Reader& reader);
  void enrol(const Membership& membership);
  void issue(const Matchmaker& set, const std::vector<Order>& orders);
  void watch_for_deadlock();
  void watch_for_stalls();

  const Options& options_;
  net::Hub hub_;
  net::Registrar registrar_;
  Watchdog watchdog_;
  std::map<std::uint64_t, Matchmaker> sets_;
  std::map<std::uint64_t, int> open_members_;
  net::Deadline next_warning_;
};

}  // namespace roundel::runtime
