// Opens links between ranks: shared memory within a host, and TCP between hosts.
#pragma once

#include <memory>

#include "net/rendezvous.h"
#include "net/switchboard.h"
#include "roundel/group.h"
#include "transport/link.h"

namespace roundel::transport {

class Directory {
 public:
  Directory(const Options& options, net::Roster roster, std::shared_ptr<net::Switchboard> switchboard);

  int rank() const { return rank_; }
  const net::Roster& roster() const { return roster_; }
  Transport transport(int peer) const;

  /// Whether both ranks have agreed to a TCP link without encryption.
  bool allows_clear(int peer) const;

  /// One end calls and the other answers. Calling does not wait for the other end's program.
  std::unique_ptr<Link> call(int peer, std::uint64_t channel, bool clear, const net::Check& check) const;
  std::unique_ptr<Link> answer(int peer, std::uint64_t channel, bool clear, const net::Check& check) const;
  /// A connection to the peer's switchboard.
  net::Stream dial(int peer, std::uint64_t channel, const net::Check& check) const;

 private:
  net::Stream watched(net::Stream stream) const;
  std::unique_ptr<Link> tcp_link(net::Stream stream, bool clear) const;

  int rank_;
  std::string secret_;
  Seconds timeout_;
  net::Roster roster_;
  std::shared_ptr<net::Switchboard> switchboard_;
};

/// For a link that closed while it was needed. The hub usually knows the cause, which may be another rank,
/// so this runs `check` for a while before it blames `peer`.
[[noreturn]] void throw_lost(int peer, const net::Check& check);

}  // namespace roundel::transport
