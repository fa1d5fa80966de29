// How a process finds its group, and how long it waits.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace roundel {

using Seconds = std::chrono::duration<double>;

struct Options {
  int rank = 0;
  int size = 1;
  /// Every connection proves that it knows this. Needed when size > 1.
  std::string secret;
  /// Called once. Rank 0 passes its address; the others pass "" and return what rank 0 passed.
  std::function<std::string(const std::string&)> share_address;

  /// Whether all ranks share a host, so that nothing need listen beyond loopback.
  bool one_host = true;
  /// The interfaces to listen on when they do not. Empty means all.
  std::vector<std::string> interfaces;
  /// Use TCP even to ranks on this host.
  bool tcp_only = false;

  /// How long the ranks may take to arrive.
  Seconds start_timeout{600};
  /// How long a rank may be silent before it counts as lost.
  Seconds timeout{60};
  /// How long a request may wait for a slow rank before a warning, and before an error. Zero means never.
  Seconds stall_warning{60};
  Seconds stall_limit{0};

  /// Receives warnings, on a background thread of rank 0. By default they go to standard error.
  std::function<void(const std::string&)> warn;
  /// Called on a waiting caller's thread ten times a second. If it throws in a collective, the group fails.
  std::function<void()> check_interrupt;

  /// The TCP ports that this rank may listen on. It takes the first that is free. Empty means any.
  std::vector<std::uint16_t> ports;
  /// Whether share_address returns only once every rank has called it. From then on a rank that does not
  /// appear is lost after `timeout`, not after `start_timeout`.
  bool share_address_gathers = false;
  /// If two ranks both turn this off, tensors travel between them in the clear. Bytes, which may be pickles,
  /// stay encrypted in an allgather, a broadcast or an alltoall, and so do letters and control messages.
  bool encrypt = true;
  /// The cores that a container's quota pays for, or zero. Ranks that outnumber them do not spin.
  std::uint32_t core_quota = 0;
};

}  // namespace roundel
