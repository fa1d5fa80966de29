// Length-prefixed control messages over a stream. No call blocks, and none is thread-safe.
#pragma once

#include <poll.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "net/stream.h"
#include "net/wait.h"

namespace roundel::net {

inline constexpr std::size_t kMaxMessageSize = std::size_t{64} << 20;

/// How many messages this process has sent, but for heartbeats, whose number follows the clock.
std::uint64_t messages_sent();

class Connection {
 public:
  Connection() = default;
  explicit Connection(Stream stream) : stream_(std::move(stream)) {}

  /// False once the other end has closed. Messages that arrived before that can still be read.
  bool open() const { return static_cast<bool>(stream_); }
  pollfd interest() const;

  void send(std::string_view message);
  /// Sends what the socket had no room for. Returns whether all is sent.
  bool flush();
  /// The next whole message, if one has arrived. Throws roundel::Error for an oversized or altered one.
  std::optional<std::string> receive();
  /// Gives unsent messages until the deadline to leave, then closes.
  void close(Deadline deadline);

 private:
  Stream stream_;
  std::string unsent_;
  std::string unread_;
};

/// Measures how long a peer has been silent. Time in which this process did not run is left out, so that a
/// job that was suspended as a whole carries on.
class Silence {
 public:
  /// Call at least once per `interval`.
  Seconds tick(Seconds interval) {
    const Deadline now = Clock::now();
    length_ += std::min<Seconds>(now - last_, 2 * interval);
    last_ = now;
    return length_;
  }
  void reset() { *this = {}; }

 private:
  Deadline last_ = Clock::now();
  Seconds length_{0};
};

inline Seconds heartbeat_interval(Seconds timeout) { return std::min(Seconds{0.5}, timeout / 4); }

}  // namespace roundel::net
