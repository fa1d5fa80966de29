#include "net/stream.h"

#include <algorithm>
#include <utility>

#include "net/socket.h"

namespace roundel::net {
namespace {

// Several records go in one system call, and are still in the cache when the kernel copies them.
constexpr std::size_t kBatch = 8 * Tls::kRecord;
// Most connections carry only short messages, so the buffer for what arrives starts small.
constexpr std::size_t kFirstInbox = 4096;

}  // namespace

Stream Stream::secured(Fd socket, std::shared_ptr<Tls> tls) {
  if (local_endpoint(socket).family() == AF_UNIX) tls.reset();
  return Stream(std::move(socket), std::move(tls));
}

std::optional<std::size_t> Stream::send(ConstBytes head, ConstBytes tail) {
  if (!tls_) return send_some(socket_, head, tail);
  std::string& output = tls_->output();
  if (tls_->has_failed()) return std::nullopt;
  if (sealed_ == 0) {
    for (const ConstBytes part : {head, tail}) {
      const ConstBytes taken = part.first(std::min(part.size(), kBatch - sealed_));
      tls_->seal(taken);
      sealed_ += taken.size();
    }
  }
  const auto sent = send_some(socket_, std::as_bytes(std::span(output)).subspan(sent_));
  if (!sent) return std::nullopt;
  sent_ += *sent;
  if (sent_ < output.size()) return 0;
  output.clear();
  sent_ = 0;
  return std::exchange(sealed_, 0);
}

std::optional<std::size_t> Stream::receive(Bytes into) {
  if (!tls_) return receive_some(socket_, into);
  for (;;) {
    if (const std::size_t size = has_unread() ? tls_->open(unread_, into) : 0; size != 0) return size;
    if (inbox_was_full_ && inbox_size_ < kBatch) {
      inbox_size_ = std::max(kFirstInbox, 2 * inbox_size_);
      inbox_ = std::make_unique_for_overwrite<std::byte[]>(inbox_size_);
    }
    const auto received = receive_some(socket_, {inbox_.get(), inbox_size_});
    inbox_was_full_ = received == inbox_size_;
    if (received.value_or(0) == 0) return received;
    unread_ = {inbox_.get(), *received};
  }
}

}  // namespace roundel::net
