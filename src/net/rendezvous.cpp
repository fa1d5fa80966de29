#include "net/rendezvous.h"

#include <sched.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "net/dial.h"
#include "net/switchboard.h"

namespace roundel::net {
namespace {

// Only a hint, so either part may be missing.
std::string machine_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return boot + std::filesystem::read_symlink("/proc/thread-self/ns/net", ignored).string();
}

std::vector<std::uint16_t> allowed_cores() {
  cpu_set_t allowed;
  std::vector<std::uint16_t> cores;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return cores;
  for (std::uint16_t core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

// If the other rank has died, the hub says so through `check` long before the deadline.
Error cut_off(int peer, const Options& options) {
  return Error(
      concat("rank ", peer, " is out of reach of rank ", options.rank, ": the list of ranks did not pass"),
      peer);
}

Roster receive_roster(Connection courier, const Options& options, const Check& check) {
  for (const Deadline deadline = after(1.5 * options.timeout); Clock::now() < deadline; check()) {
    if (const std::optional<std::string> message = courier.receive()) {
      Reader reader(*message);
      if (reader.read<Topic>() != Topic::kRoster) break;
      return reader.read<Roster>();
    }
    pollfd entry = courier.interest();
    nap({&entry, 1});
  }
  throw cut_off(options.rank / kRosterFanOut, options);
}

void send_roster(const Roster& roster, int peer, const Options& options, const Check& check) {
  const Seat& seat = roster[peer];
  const std::string& address = seat.host == roster[options.rank].host ? seat.local_address : seat.address;
  const Seconds timeout = 1.5 * options.timeout;
  Connection courier;
  try {
    courier = Connection(dial({address, options.secret, {kRosterChannel, options.rank}, timeout}, check));
  } catch (const Error& error) {
    check();
    throw Error(concat("rank ", peer, " is out of reach of rank ", options.rank, ": ", error.what()), peer);
  }
  courier.send(encode(Topic::kRoster, roster));
  for (const Deadline deadline = after(timeout); !courier.flush(); check()) {
    if (Clock::now() >= deadline) throw cut_off(peer, options);
    pollfd entry = courier.interest();
    nap({&entry, 1});
  }
}

}  // namespace

void Registrar::on_hello(int rank, Hello hello) {
  if (std::cmp_not_equal(hello.size, hellos_.size())) {
    return hub_.fail({concat("ranks disagree on the size of the group: rank 0 has ", hellos_.size(),
                             " and rank ", rank, " has ", hello.size)});
  }
  hellos_.at(rank) = std::move(hello);
  advance();
}

void Registrar::on_probed(int rank, bool shares_host) {
  if (shares_host) leaders_.at(rank) = probed_.at(rank);
  advance();
}

void Registrar::advance() {
  if (--awaited_ != 0) return;
  std::map<std::string, int> candidates;
  for (int rank = 0; std::cmp_less(rank, hellos_.size()); ++rank) {
    if (leaders_[rank] >= 0) continue;
    const int candidate = candidates.try_emplace(hellos_[rank].machine, rank).first->second;
    if (candidate == rank) {
      leaders_[rank] = rank;
    } else {
      probed_[rank] = candidate;
      ++awaited_;
      hub_.send(rank, encode(Topic::kProbe, hellos_[candidate].seat.local_address));
    }
  }
  if (awaited_ != 0) return;
  const std::string message = encode(Topic::kRoster, roster());
  for (int rank = 0; rank < kRosterFanOut && std::cmp_less(rank, hellos_.size()); ++rank) {
    hub_.send(rank, message);
  }
}

Roster Registrar::roster() const {
  struct Host {
    int number = 0;
    std::size_t ranks = 0;
    std::set<std::uint16_t> cores;
    std::size_t quota = 0;
  };
  std::map<int, Host> hosts;
  for (std::size_t rank = 0; rank < hellos_.size(); ++rank) {
    Host& host = hosts.try_emplace(leaders_[rank], Host{static_cast<int>(hosts.size())}).first->second;
    ++host.ranks;
    const std::uint32_t quota = hellos_[rank].core_quota;
    host.quota = std::max<std::size_t>(host.quota, quota != 0 ? quota : CPU_SETSIZE);
    host.cores.insert(hellos_[rank].cores.begin(), hellos_[rank].cores.end());
  }
  Roster roster;
  for (std::size_t rank = 0; rank < hellos_.size(); ++rank) {
    const Host& host = hosts.at(leaders_[rank]);
    Seat& seat = roster.emplace_back(hellos_[rank].seat);
    seat.host = host.number;
    seat.crowded = host.ranks > std::min(host.cores.size(), host.quota);
  }
  return roster;
}

Roster Applicant::apply(const Options& options, const Gate& gate, Uplink& uplink, const Check& check) {
  const Seat seat{gate.address(), gate.local_address(), options.tcp_only, options.encrypt};
  uplink.send(
      encode(Topic::kHello, Hello{options.size, seat, machine_id(), allowed_cores(), options.core_quota}));
  Roster roster = await_roster(options, uplink, check);
  if (std::cmp_not_equal(roster.size(), options.size)) throw Error("the roster has the wrong size");
  if (options.rank == 0) return roster;  // Its hub has served its share of the tree.
  const int first = options.rank * kRosterFanOut;
  for (int peer = first; peer < std::min(first + kRosterFanOut, options.size); ++peer) {
    send_roster(roster, peer, options, check);
  }
  return roster;
}

Roster Applicant::await_roster(const Options& options, Uplink& uplink, const Check& check) {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kCheckInterval, [&] { return probe_ || roster_ || courier_; });
    if (roster_) return *std::move(roster_);
    Stream courier = std::move(courier_);
    const std::optional<std::string> probe = std::exchange(probe_, std::nullopt);
    lock.unlock();
    if (courier) return receive_roster(Connection(std::move(courier)), options, check);
    if (probe) {
      uplink.send(encode(Topic::kProbed, shares_host(*probe, options.secret, options.start_timeout, check)));
    } else {
      check();
    }
  }
}

void Applicant::on_probe(std::string local_address) {
  const std::lock_guard lock(mutex_);
  probe_ = std::move(local_address);
  changed_.notify_all();
}

void Applicant::on_courier(Stream stream) {
  const std::lock_guard lock(mutex_);
  courier_ = std::move(stream);
  changed_.notify_all();
}

void Applicant::on_roster(Roster roster) {
  const std::lock_guard lock(mutex_);
  roster_ = std::move(roster);
  changed_.notify_all();
}

}  // namespace roundel::net
