// A rank's gate, served by a background thread, so that a peer can connect while this rank computes.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "net/gate.h"

namespace roundel::net {

/// Channels with a fixed meaning. A process set's channel has its top bit set.
inline constexpr std::uint64_t kControlChannel = 1;
inline constexpr std::uint64_t kProbeChannel = 2;
inline constexpr std::uint64_t kRosterChannel = 3;
/// Letters to rank r travel on this channel plus r.
inline constexpr std::uint64_t kMailChannel = std::uint64_t{1} << 32;
inline constexpr std::uint64_t kWorldChannel = std::uint64_t{1} << 63;

class Switchboard {
 public:
  /// Offered each arrival on the switchboard's thread. What it does not move away waits for take().
  using Intercept = std::function<void(Arrival&)>;

  Switchboard(const GateOptions& options, Intercept intercept);
  ~Switchboard() { close(); }

  const Gate& gate() const { return gate_; }
  /// Waits for the connection that a peer has made, or will make, for this purpose.
  Stream take(Purpose purpose, const Check& check);
  void close();

 private:
  void serve();

  Gate gate_;
  Intercept intercept_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<Purpose, Stream> waiting_;
  std::thread thread_;
};

/// Whether the rank at `local_address` is in this network namespace, and its memory can be mapped here.
bool shares_host(std::string_view local_address, std::string_view secret, Seconds timeout,
                 const Check& check);

}  // namespace roundel::net
