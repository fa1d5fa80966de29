// How ranks learn each other's addresses and hosts.
//
// Each rank says hello to the hub. Ranks with the same kernel and network namespace may share a host, but
// cloned machines look alike too, so each proves it by mapping memory from the lowest of them. Those that
// cannot are sorted again among themselves. Then the roster goes down a tree: the hub sends it to the first
// few ranks, and each rank to a few more, so that no rank's work grows with the square of the ranks.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "net/gate.h"
#include "net/hub.h"
#include "net/uplink.h"

namespace roundel::net {

struct Seat {
  std::string address;
  std::string local_address;
  bool tcp_only = false;
  bool encrypt = true;
  int host = 0;
  /// Whether its host has more ranks than they have cores to run on.
  bool crowded = false;

  void fields(auto& io) { io(address, local_address, tcp_only, encrypt, host, crowded); }
};

using Roster = std::vector<Seat>;

/// How many ranks get the roster from the hub, and from each rank that passes it on.
inline constexpr int kRosterFanOut = 4;

struct Hello {
  int size = 0;
  Seat seat;
  std::string machine;
  std::vector<std::uint16_t> cores;
  std::uint32_t core_quota = 0;

  void fields(auto& io) { io(size, seat, machine, cores, core_quota); }
};

/// The hub's side.
class Registrar {
 public:
  Registrar(Hub& hub, int size)
      : hub_(hub), hellos_(size), leaders_(size, -1), probed_(size, -1), awaited_(size) {}

  void on_hello(int rank, Hello hello);
  void on_probed(int rank, bool shares_host);

 private:
  void advance();
  Roster roster() const;

  Hub& hub_;
  std::vector<Hello> hellos_;
  std::vector<int> leaders_;  // The lowest rank on each rank's host, once known.
  std::vector<int> probed_;   // The rank that each is probing.
  int awaited_;
};

/// A rank's side.
class Applicant {
 public:
  /// Blocks until the roster has come, and has been passed on.
  Roster apply(const Options& options, const Gate& gate, Uplink& uplink, const Check& check);
  /// These run on the uplink's thread.
  void on_probe(std::string local_address);
  void on_roster(Roster roster);
  /// Takes the connection on which another rank will send the roster. From any thread.
  void on_courier(Stream stream);

 private:
  Roster await_roster(const Options& options, Uplink& uplink, const Check& check);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> probe_;
  std::optional<Roster> roster_;
  Stream courier_;
};

}  // namespace roundel::net
