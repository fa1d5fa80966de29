// One rank's share of a group: it meets the others, keeps its process sets, and takes its leave.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "runtime/coordinator.h"
#include "runtime/mailbox.h"
#include "runtime/scheduler.h"

namespace roundel::runtime {

class Node {
 public:
  explicit Node(Options options);
  ~Node() { shutdown(); }

  Context& context() const { return *context_; }
  const std::vector<int>& hosts() const { return hosts_; }
  const std::shared_ptr<Scheduler>& world() const { return world_; }
  const std::shared_ptr<Mailbox>& mailbox() const { return mailbox_; }

  std::shared_ptr<Scheduler> open(std::vector<int> ranks);
  void close(Scheduler& set);
  void shutdown();

 private:
  net::Roster meet();
  void route(net::Topic topic, net::Reader& reader);
  std::vector<std::shared_ptr<Scheduler>> sets() const;
  std::string heartbeat() const;
  void disconnect();

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<Mailbox> mailbox_;
  std::unique_ptr<Coordinator> coordinator_;
  std::shared_ptr<net::Switchboard> switchboard_;
  net::Applicant applicant_;
  std::vector<int> hosts_;
  std::shared_ptr<Scheduler> world_;

  mutable std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<Scheduler>> sets_;
  std::map<std::vector<int>, std::uint64_t> times_opened_;
  std::vector<net::Departure::Progress> closed_sets_;
  bool shut_down_ = false;
};

}  // namespace roundel::runtime
