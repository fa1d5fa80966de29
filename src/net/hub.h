// The centre of the control star, a thread on rank 0. Every rank, rank 0 included, keeps one connection to
// it. It decides which rank was lost first and tells all the others, so that they all name the same one.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "net/connection.h"
#include "net/gate.h"
#include "net/health.h"
#include "net/message.h"

namespace roundel::net {

class Hub {
 public:
  /// Gets every message but a failure, on the hub's thread. An exception from it fails the group.
  using Handler = std::function<void(int rank, Topic topic, Reader& reader)>;

  explicit Hub(const Options& options);
  ~Hub() { stop(); }

  void start(Handler handler);
  /// Takes a rank's control connection. Any thread may call it.
  void admit(Arrival arrival);
  /// Says that every rank is on its way, so that one which does not come has been lost. From any thread.
  void expect_everyone() { expected_ = true; }
  /// Passes on the last messages, then closes every connection.
  void stop();

  /// For the handler only.
  void send(int rank, std::string_view message);
  void broadcast(std::string_view message);
  void fail(const Failure& failure);

 private:
  enum class State { kAwaited, kPresent, kGone };
  struct Member {
    State state = State::kAwaited;
    Connection connection;
    Silence silence;
  };

  void serve();
  void seat_arrivals();
  void listen_to(int rank);
  void keep_time();
  void note_departure(Departure departure);
  void tell_departures();

  Seconds timeout_;
  Seconds start_timeout_;
  Deadline start_deadline_;
  Handler handler_;
  std::vector<Member> members_;
  std::string verdict_;  // The encoded failure, once there is one.
  std::vector<Departure> untold_;
  int departures_ = 0;
  Bell bell_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> expected_ = false;
  std::mutex mutex_;
  std::vector<Arrival> arrivals_;
  std::thread thread_;
};

}  // namespace roundel::net
