// Decides when each request of one process set runs, and on which thread. Thread-safe.
//
// Nearly always, members make the same requests in the same order. So each simply runs its oldest request,
// and the digests in the opening confirm that it was the same one. When they differ, all members learn so in
// the same round and begin to negotiate: they announce their requests to the matchmaker on rank 0 and follow
// its orders, until it has nothing unmatched left. A join starts a negotiation too.
//
// One thread at a time drives the set. A thread that waits for a request drives if it can, so a blocking
// call involves no other thread. A progress thread, started when first needed, drives while nobody waits.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "roundel/group.h"
#include "runtime/context.h"
#include "runtime/executor.h"
#include "runtime/protocol.h"
#include "transport/mesh.h"

namespace roundel::runtime {

struct Operation {
  Request request;
  std::uint64_t number = 0;  // Among the unnamed requests.
  Timeline::Time submitted;
  Result result;
  std::exception_ptr error;
  std::atomic<bool> done = false;
  bool collected = false;
  bool holds_up_program = true;       // False if a background thread waits for it.
  ProcessSet::Completion completion;  // In place of a waiter. The progress thread calls it.
};

class Scheduler {
 public:
  Scheduler(std::shared_ptr<Context> context, std::vector<int> ranks, std::uint64_t channel);
  ~Scheduler() { close(); }

  const std::vector<int>& ranks() const { return ranks_; }
  int index() const { return index_; }
  std::uint64_t channel() const { return channel_; }

  bool broken() const;

  Result run(Request&& request);
  std::shared_ptr<Operation> submit(Request&& request);
  Result wait(Operation& operation);
  void start(Request&& request, ProcessSet::Completion done, bool may_wait);
  void give_up(const std::string& reason);

  /// These three are for the uplink's thread.
  void deliver(Order order);
  void notice_trouble();
  void report(Status& status) const;

  /// Fails what is unfinished, and returns the number of rounds completed. On return no request's memory is
  /// in use, unless this thread is itself inside a round, as a signal handler can be.
  std::uint64_t close();

 private:
  using Lock = std::unique_lock<std::mutex>;
  /// A guest is a framework's thread, which neither heeds interrupts nor takes exceptions.
  enum class Role : std::uint8_t { kCaller, kGuest, kBackground };
  using Queue = std::deque<std::shared_ptr<Operation>>;

  std::shared_ptr<Operation> enqueue(Request&& request);
  void claim_name(const Request& request, const std::shared_ptr<Operation>& operation);
  Result await(Lock& lock, Operation& operation);
  void doze(Lock& lock, const Operation& operation);
  void dispatch();
  void wake_thread();
  void serve();
  void complete(Lock& lock);

  bool can_drive() const;
  void drive(Lock& lock, Role role);
  void run_oldest(Lock& lock);
  void follow(Lock& lock, const Order& order);
  void run_ordered(Lock& lock, const Order& order);
  void abandon(const Order& order);
  Queue::iterator find(const Key& key);
  bool run_round(Lock& lock, Operation& operation, std::uint64_t digest, bool all_present);
  void announce(const Queue::const_iterator& first);
  void finish(const Queue::iterator& position, std::exception_ptr error = nullptr);

  std::optional<Error> obstacle() const;
  void check();
  Error escalate(const std::exception& error);
  void break_down(const Error& error);

  const std::shared_ptr<Context> context_;
  const std::vector<int> ranks_;
  const int index_;
  const std::uint64_t channel_;

  // These belong to the driver.
  std::unique_ptr<transport::Mesh> mesh_;
  std::unique_ptr<Executor> executor_;
  Role role_ = Role::kCaller;
  std::optional<net::Deadline> unwatched_deadline_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;   // For callers.
  std::condition_variable has_work_;  // For the progress thread.
  std::thread thread_;
  std::thread::id driver_;
  const Request* running_ = nullptr;
  Queue queue_;
  Queue completed_;  // Those whose completion is still to be called.
  std::deque<Order> orders_;
  std::vector<const Operation*> awaited_;
  std::map<std::pair<Kind, std::string>, std::weak_ptr<Operation>> names_;
  std::uint64_t unnamed_ = 0;
  std::uint64_t rounds_ = 0;
  std::uint64_t epoch_ = 0;
  bool negotiating_ = false;
  std::optional<Error> broken_;
  std::atomic<bool> closed_ = false;
};

}  // namespace roundel::runtime
