// A listener that hands out only connections that have proved the secret.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "net/stream.h"
#include "net/wait.h"

namespace roundel::net {

struct GateOptions {
  std::string secret;
  bool loopback_only = true;
  /// The interfaces to listen on if not loopback_only. Empty means all.
  std::vector<std::string> interfaces;
  /// If set, listen exactly here instead.
  std::string endpoint;
  /// Also listen on an abstract Unix socket, which only this network namespace can reach.
  bool local_socket = false;
  /// The TCP ports to choose from, unless `endpoint` is set. Empty means any.
  std::vector<std::uint16_t> ports;
};

struct Arrival {
  Purpose purpose;
  Stream stream;
};

class Gate {
 public:
  explicit Gate(const GateOptions& options);

  /// What dial() takes: the gate's id in hexadecimal, a slash, and its endpoints with commas between them.
  const std::string& address() const { return address_; }
  const std::string& local_address() const { return local_address_; }

  /// Runs all handshakes side by side, so that a silent or hostile caller delays nobody. Returns nothing
  /// once the gate is closed.
  std::optional<Arrival> accept(const Check& check = {});
  /// Stops listening. Any thread may call it.
  void close();

 private:
  struct Caller {
    Fd socket;
    Greeting greeting;
    Deadline deadline;
    std::shared_ptr<Tls> tls;  // Made when it first speaks.
    std::size_t received = 0;
  };

  void greet(const Fd& listener);
  std::optional<Arrival> hear(Caller& caller);
  std::optional<Arrival> serve(Seconds limit);

  std::string secret_;
  std::uint64_t id_;
  unsigned forks_ = fork_count();
  std::string address_;
  std::string local_address_;
  Bell bell_;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;
  std::vector<Fd> listeners_;
  std::deque<Caller> callers_;
};

}  // namespace roundel::net
