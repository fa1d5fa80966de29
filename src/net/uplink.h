// A rank's connection to the hub, served by a background thread that also sends its heartbeats.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "net/connection.h"
#include "net/health.h"
#include "net/message.h"

namespace roundel::net {

class Uplink {
 public:
  /// All three run on the uplink's thread.
  struct Handlers {
    /// Gets every message that is not about liveness.
    std::function<void(Topic topic, Reader& reader)> message;
    /// Called after `health` has changed.
    std::function<void()> trouble;
    /// Returns the next heartbeat, encoded.
    std::function<std::string()> heartbeat;
  };

  Uplink(Health& health, Seconds timeout) : health_(health), timeout_(timeout) {}
  ~Uplink() { stop(); }

  void start(Stream stream, Handlers handlers);
  /// Thread-safe, and never blocks. Does nothing once stopped.
  void send(std::string_view message);
  /// Ends the group on this rank, and has the hub end it on the others.
  void fail(const Failure& failure);
  void stop();

 private:
  void serve();
  bool read_messages();

  Health& health_;
  Seconds timeout_;
  Handlers handlers_;
  Silence silence_;
  Bell bell_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  Connection connection_;
  std::thread thread_;
};

}  // namespace roundel::net
