#include "transport/shm_link.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>

#include "net/socket.h"
#include "roundel/error.h"

namespace roundel::transport {
namespace {

// Why a side sleeps.
constexpr std::uint64_t kForBytes = 1;
constexpr std::uint64_t kForRoom = 2;

// Bytes move in pieces of this size, so that one side reads while the other still writes.
constexpr std::size_t kPiece = std::size_t{32} << 10;

std::size_t page_size() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

// Counted from 1, so that zero is unknown.
std::uint64_t current_core() { return ::sched_getcpu() + 1; }

std::size_t ring_capacity(const net::Fd& segment) {
  const std::size_t size = net::segment_size(segment);
  const std::size_t capacity = (size - std::min(size, page_size())) / 3;
  if (capacity < page_size() || !std::has_single_bit(capacity) || size != page_size() + 3 * capacity) {
    throw Error("a peer's shared memory has an unexpected size");
  }
  return capacity;
}

}  // namespace

net::Fd ShmLink::create_segment(std::size_t capacity) {
  return net::create_segment(page_size() + 3 * std::bit_ceil(std::max(capacity, page_size())));
}

ShmLink::ShmLink(net::Fd socket, const net::Fd& segment, int side)
    : socket_(std::move(socket)),
      capacity_(ring_capacity(segment)),
      header_(segment, 0, page_size()),
      outgoing_(segment, page_size() + side * capacity_, capacity_, /*twice=*/true),
      incoming_(segment, page_size() + (1 - side) * capacity_, capacity_, /*twice=*/true),
      tray_memory_(segment, page_size() + 2 * capacity_, capacity_),
      trays_{tray_memory_.data() + side * capacity_ / 2, tray_memory_.data() + (1 - side) * capacity_ / 2,
             capacity_ / 2},
      mine_(reinterpret_cast<Side*>(header_.data())[side]),
      peer_(reinterpret_cast<Side*>(header_.data())[1 - side]) {}

// No wake-up can be lost. A sleeper sets `asleep` and then reads the counts; its peer sets a count and then
// reads `asleep`. All four accesses are sequentially consistent, so at least one side sees the other's write.
void ShmLink::wake_peer(std::uint64_t reason) {
  if ((peer_.asleep.load() & reason) != 0 && peer_.asleep.exchange(0) != 0) {
    net::send_some(socket_, bytes_of(std::byte{1}));
  }
}

std::size_t ShmLink::send(ConstBytes head, ConstBytes tail) {
  const std::size_t wanted = std::min(head.size() + tail.size(), kPiece);
  if (room() < wanted) peer_read_ = peer_.read.load(std::memory_order_acquire);
  const std::size_t size = std::min(wanted, room());
  if (size == 0) return 0;
  std::byte* const at = outgoing_.data() + (written_ & (capacity_ - 1));
  const std::size_t from_head = std::min(size, head.size());
  copier_.copy(at, head.data(), from_head);
  copier_.copy(at + from_head, tail.data(), size - from_head);
  if (const std::uint64_t core = current_core(); core != mine_.core.load(std::memory_order_relaxed)) {
    mine_.core.store(core, std::memory_order_relaxed);
  }
  mine_.written.store(written_ += size);
  wake_peer(kForBytes);
  return size;
}

ConstBytes ShmLink::peek(std::size_t at_least) {
  if (peer_written_ - read_ < at_least) {
    peer_written_ = peer_.written.load(std::memory_order_acquire);
    __builtin_prefetch(incoming_.data() + (read_ & (capacity_ - 1)));  // Or its miss would follow that one.
    if (peer_written_ - read_ < at_least) return {};
  }
  const std::size_t size = std::min<std::size_t>({peer_written_ - read_, kPiece, capacity_});
  return {incoming_.data() + (read_ & (capacity_ - 1)), size};
}

void ShmLink::consume(std::size_t size) {
  read_ += size;
  // Freed room is reported late, which saves a shared write on small messages. A writer that finds the ring
  // full then has at least seven eighths of it waiting to be read, so it is never stuck for that reason.
  if (read_ - reported_read_ < capacity_ / 8) return;
  mine_.read.store(reported_read_ = read_);
  wake_peer(kForRoom);
}

bool ShmLink::is_on_my_core() const {
  const std::uint64_t core = peer_.core.load(std::memory_order_relaxed);
  return core != 0 && core == current_core();
}

std::optional<pollfd> ShmLink::begin_sleep(Need need) {
  mine_.asleep.store((need.bytes != 0 ? kForBytes : 0) | (need.room ? kForRoom : 0));
  peer_written_ = peer_.written.load();
  peer_read_ = peer_.read.load();
  if ((need.bytes != 0 && peer_written_ - read_ >= need.bytes) || (need.room && room() != 0))
    return std::nullopt;
  return pollfd{socket_.get(), POLLIN, 0};
}

void ShmLink::end_sleep() {
  mine_.asleep.store(0);
  std::array<std::byte, 64> wake_ups;
  closed_ |= !net::receive_some(socket_, wake_ups).has_value();
}

}  // namespace roundel::transport
