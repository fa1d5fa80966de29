#include "net/socket.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "roundel/error.h"

namespace roundel::net {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kProbes = 3;

// Options are tuning: one that the socket's family lacks is simply not set.
void set_option(const Fd& socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

template <typename T>
bool get_option(const Fd& socket, int name, T& value) {
  socklen_t size = sizeof value;
  return ::getsockopt(socket.get(), IPPROTO_TCP, name, &value, &size) == 0;
}

Fd open_socket(int family) {
  Fd socket([&] { return ::socket(family, SOCK_STREAM | kFlags, 0); });
  if (socket) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);  // Accepted sockets inherit it.
  return socket;
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

// A one-byte message with room for one descriptor beside it.
struct DescriptorMessage {
  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
};

}  // namespace

Fd listen_on(const Endpoint& endpoint) {
  Fd socket = open_socket(endpoint.family());
  if (!socket) return socket;
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(socket.get(), endpoint.address(), endpoint.length) != 0 || ::listen(socket.get(), 4096) != 0) {
    socket.reset();
  }
  return socket;
}

Fd accept_from(const Fd& listener) {
  return Fd([&] { return ::accept4(listener.get(), nullptr, nullptr, kFlags); });
}

Fd connect_to(const Endpoint& endpoint) {
  Fd socket = open_socket(endpoint.family());
  if (!socket) return socket;
  if (::connect(socket.get(), endpoint.address(), endpoint.length) != 0 && errno != EINPROGRESS) return {};
  // With no listener there, the kernel can pick the very port that is being dialled and connect it to itself.
  if (endpoint.family() != AF_UNIX && local_endpoint(socket).text() == endpoint.text()) {
    errno = ECONNREFUSED;
    return {};
  }
  return socket;
}

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> fds{};
  Fd second;
  Fd first([&] {
    if (::socketpair(AF_UNIX, SOCK_STREAM | kFlags, 0, fds.data()) != 0) return -1;
    second = Fd([&] { return fds[1]; });
    return fds[0];
  });
  if (!first) throw_errno("create a socket pair");
  return {std::move(first), std::move(second)};
}

Endpoint local_endpoint(const Fd& socket) {
  Endpoint endpoint;
  if (::getsockname(socket.get(), endpoint.address(), &endpoint.length) != 0) {
    throw_errno("read a socket's address");
  }
  return endpoint;
}

void keep_alive(const Fd& socket, double seconds) {
  // TCP_USER_TIMEOUT is not used: it also fires when a healthy but slow peer leaves its window shut.
  const int interval = static_cast<int>(std::clamp(seconds / (kProbes + 1), 1.0, 3600.0));
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kProbes);
}

bool is_unanswered(const Fd& socket) {
  tcp_info info{};
  // Both counts return to zero at each answer, so a peer that is merely slow to read never gets this far.
  if (!get_option(socket, TCP_INFO, info) || info.tcpi_retransmits + info.tcpi_probes < 2) return false;
  int interval = 0;
  return get_option(socket, TCP_KEEPINTVL, interval) &&
         info.tcpi_last_ack_recv >= std::int64_t{1000} * interval * (kProbes + 1);
}

std::optional<std::size_t> send_some(const Fd& socket, ConstBytes head, ConstBytes tail) {
  std::array<iovec, 2> parts{{{const_cast<std::byte*>(head.data()), head.size()},
                              {const_cast<std::byte*>(tail.data()), tail.size()}}};
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const ssize_t sent = ::sendmsg(socket.get(), &message, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent >= 0) return sent;
  if (would_block()) return 0;
  return std::nullopt;
}

std::optional<std::size_t> receive_some(const Fd& socket, Bytes into) {
  const ssize_t received = ::recv(socket.get(), into.data(), into.size(), MSG_DONTWAIT);
  if (received > 0) return received;
  if (received < 0 && would_block()) return 0;
  if (received == 0) errno = ECONNRESET;
  return std::nullopt;
}

bool send_descriptor(const Fd& socket, const Fd& descriptor) {
  DescriptorMessage message;
  cmsghdr* entry = CMSG_FIRSTHDR(&message.header);
  entry->cmsg_len = CMSG_LEN(sizeof(int));
  entry->cmsg_level = SOL_SOCKET;
  entry->cmsg_type = SCM_RIGHTS;
  const int fd = descriptor.get();
  std::memcpy(CMSG_DATA(entry), &fd, sizeof fd);
  return ::sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) == 1;
}

Fd receive_descriptor(const Fd& socket) {
  return Fd([&] {
    DescriptorMessage message;
    if (::recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) != 1) return -1;
    if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
      throw Error(
          "cannot take another rank's shared memory: this process has too many open files (ulimit -n)");
    }
    const cmsghdr* entry = CMSG_FIRSTHDR(&message.header);
    int fd = -1;
    if (entry != nullptr && entry->cmsg_type == SCM_RIGHTS) std::memcpy(&fd, CMSG_DATA(entry), sizeof fd);
    return fd;
  });
}

}  // namespace roundel::net
