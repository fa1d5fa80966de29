#include "net/connection.h"

#include <array>
#include <atomic>

#include "base/text.h"
#include "net/message.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

std::atomic<std::uint64_t> sent_count = 0;

}  // namespace

std::uint64_t messages_sent() { return sent_count; }

pollfd Connection::interest() const {
  return {stream_.socket().get(), static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

void Connection::send(std::string_view message) {
  if (!open()) return;
  if (!message.starts_with(static_cast<char>(Topic::kHeartbeat))) ++sent_count;
  const auto size = static_cast<std::uint32_t>(message.size());
  unsent_.append(reinterpret_cast<const char*>(&size), sizeof size).append(message);
  flush();
}

bool Connection::flush() {
  ConstBytes rest = std::as_bytes(std::span(unsent_));
  for (std::size_t sent = 1; sent != 0 && !rest.empty(); rest = rest.subspan(sent)) {
    // A broken connection is left for receive() to notice: the peer's last words may still be unread.
    sent = open() ? stream_.send(rest).value_or(rest.size()) : rest.size();
  }
  unsent_.erase(0, unsent_.size() - rest.size());
  return unsent_.empty();
}

std::optional<std::string> Connection::receive() {
  for (;;) {
    std::uint32_t size = 0;
    if (unread_.size() >= sizeof size) {
      std::memcpy(&size, unread_.data(), sizeof size);
      if (size > kMaxMessageSize) throw Error(concat("a control message claims to have ", size, " bytes"));
      if (unread_.size() >= sizeof size + size) {
        std::string message = unread_.substr(sizeof size, size);
        unread_.erase(0, sizeof size + size);
        return message;
      }
    }
    if (!open()) return std::nullopt;
    std::array<char, 8192> buffer;
    const auto received = stream_.receive(std::as_writable_bytes(std::span(buffer)));
    if (!received) stream_ = {};
    if (received.value_or(0) == 0) return std::nullopt;
    unread_.append(buffer.data(), *received);
  }
}

void Connection::close(Deadline deadline) {
  pollfd entry{stream_.socket().get(), POLLOUT, 0};
  while (open() && !flush() && Clock::now() < deadline) nap({&entry, 1});
  stream_ = {};
}

}  // namespace roundel::net
