#include "transport/directory.h"

#include "base/text.h"
#include "net/dial.h"
#include "net/socket.h"
#include "transport/shm_link.h"
#include "transport/tcp_link.h"

namespace roundel::transport {
namespace {

// Small enough to stay in a core's cache, and large enough that a late reader seldom stops the writer.
constexpr std::size_t kRingCapacity = std::size_t{256} << 10;

}  // namespace

Directory::Directory(const Options& options, net::Roster roster,
                     std::shared_ptr<net::Switchboard> switchboard)
    : rank_(options.rank),
      secret_(options.secret),
      // Longer than the heartbeats' limit, so that the hub's verdict comes first when there is one.
      timeout_(1.5 * options.timeout),
      roster_(std::move(roster)),
      switchboard_(std::move(switchboard)) {}

Transport Directory::transport(int peer) const {
  if (peer == rank_) return Transport::kSelf;
  const net::Seat& mine = roster_.at(rank_);
  const net::Seat& theirs = roster_.at(peer);
  return mine.host == theirs.host && !mine.tcp_only && !theirs.tcp_only ? Transport::kSharedMemory
                                                                        : Transport::kTcp;
}

bool Directory::allows_clear(int peer) const {
  return transport(peer) == Transport::kTcp && !roster_.at(rank_).encrypt && !roster_.at(peer).encrypt;
}

net::Stream Directory::watched(net::Stream stream) const {
  net::keep_alive(stream.socket(), timeout_.count());  // Heartbeats go through rank 0, and miss other cuts.
  return stream;
}

std::unique_ptr<Link> Directory::tcp_link(net::Stream stream, bool clear) const {
  return std::make_unique<TcpLink>(clear ? net::Stream(stream.release()) : std::move(stream), timeout_);
}

net::Stream Directory::dial(int peer, std::uint64_t channel, const net::Check& check) const {
  const net::Seat& seat = roster_.at(peer);
  const bool local = transport(peer) == Transport::kSharedMemory;
  try {
    return watched(
        net::dial({local ? seat.local_address : seat.address, secret_, {channel, rank_}, timeout_}, check));
  } catch (const Error& error) {
    check();
    throw Error(concat("rank ", peer, " is out of reach of rank ", rank_, ": ", error.what()), peer);
  }
}

std::unique_ptr<Link> Directory::call(int peer, std::uint64_t channel, bool clear,
                                      const net::Check& check) const {
  net::Stream stream = dial(peer, channel, check);
  if (transport(peer) == Transport::kTcp) return tcp_link(std::move(stream), clear);
  net::Fd socket = stream.release();
  const net::Fd segment = ShmLink::create_segment(kRingCapacity);
  if (!net::send_descriptor(socket, segment)) throw_lost(peer, check);
  return std::make_unique<ShmLink>(std::move(socket), segment, 0);
}

std::unique_ptr<Link> Directory::answer(int peer, std::uint64_t channel, bool clear,
                                        const net::Check& check) const {
  net::Stream stream = switchboard_->take({channel, peer}, check);
  if (transport(peer) == Transport::kTcp) return tcp_link(watched(std::move(stream)), clear);
  net::Fd socket = stream.release();
  net::wait_readable(socket.get(), net::Deadline::max(), check);
  const net::Fd segment = net::receive_descriptor(socket);
  if (!segment) throw_lost(peer, check);
  return std::make_unique<ShmLink>(std::move(socket), segment, 1);
}

void throw_lost(int peer, const net::Check& check) {
  for (const net::Deadline deadline = net::after(Seconds{1}); net::Clock::now() < deadline;) {
    check();
    net::nap({}, Seconds{0.005});
  }
  throw Error(concat("rank ", peer, " died or was cut off: the connection to it closed"), peer);
}

}  // namespace roundel::transport
