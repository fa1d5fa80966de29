#include "transport/tcp_link.h"

#include <algorithm>
#include <utility>

#include "net/socket.h"
#include "roundel/error.h"

namespace roundel::transport {
namespace {

constexpr std::size_t kBufferSize = std::size_t{128} << 10;
// Larger reads go straight to their destination.
constexpr std::size_t kSmallRead = 4096;
// One call sends no more than this, so that receiving gets its turn while the data is still in the cache.
constexpr std::size_t kLargestSend = std::size_t{256} << 10;

}  // namespace

TcpLink::TcpLink(net::Stream stream, Seconds patience)
    : stream_(std::move(stream)),
      patience_(patience),
      buffer_(std::make_unique_for_overwrite<std::byte[]>(kBufferSize)) {}

std::size_t TcpLink::send(ConstBytes head, ConstBytes tail) {
  head = head.first(std::min(head.size(), kLargestSend));
  const auto sent = stream_.send(head, tail.first(std::min(tail.size(), kLargestSend - head.size())));
  closed_ |= !sent;
  return sent.value_or(0);
}

std::size_t TcpLink::read_socket(Bytes into) {
  const auto received = stream_.receive(into);
  has_read_ |= received != 0;
  closed_ |= !received;
  return received.value_or(0);
}

ConstBytes TcpLink::peek(std::size_t at_least) {
  if (end_ - begin_ < at_least) {
    end_ -= begin_;
    std::memmove(buffer_.get(), buffer_.get() + begin_, end_);
    begin_ = 0;
    end_ += read_socket({buffer_.get() + end_, kBufferSize - end_});
    if (end_ < at_least) return {};
  }
  return {buffer_.get() + begin_, end_ - begin_};
}

std::size_t TcpLink::receive(Bytes into) {
  return begin_ == end_ && into.size() > kSmallRead ? read_socket(into) : Link::receive(into);
}

std::optional<pollfd> TcpLink::begin_sleep(Need need) {
  awaits_bytes_ = need.bytes != 0;
  if (awaits_bytes_ && (end_ - begin_ >= need.bytes || stream_.has_unread())) return std::nullopt;
  return pollfd{stream_.socket().get(),
                static_cast<short>((awaits_bytes_ ? POLLIN : 0) | (need.room ? POLLOUT : 0)), 0};
}

void TcpLink::end_sleep() {
  if (net::Clock::now() < next_inspection_) return;
  next_inspection_ = net::after(net::kCheckInterval);
  closed_ |= net::is_unanswered(stream_.socket());
  const bool is_stuck = awaits_bytes_ && stream_.tls() && stream_.tls()->is_within_record();
  if (std::exchange(has_read_, false) || !is_stuck) {
    unfinished_.reset();
  } else if (unfinished_.tick(net::kCheckInterval) >= patience_) {
    throw Error(std::string(net::kAltered));
  }
}

}  // namespace roundel::transport
