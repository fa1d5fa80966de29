// A connected socket, through TLS or bare. No call blocks, and none is thread-safe.
#pragma once

#include <memory>
#include <optional>

#include "net/fd.h"
#include "net/tls.h"

namespace roundel::net {

class Stream {
 public:
  Stream() = default;
  explicit Stream(Fd socket, std::shared_ptr<Tls> tls = {})
      : socket_(std::move(socket)), tls_(std::move(tls)) {}

  /// For the end of a handshake. A Unix socket does not leave the host, so it goes on bare.
  static Stream secured(Fd socket, std::shared_ptr<Tls> tls);

  explicit operator bool() const { return static_cast<bool>(socket_); }
  const Fd& socket() const { return socket_; }
  const std::shared_ptr<Tls>& tls() const { return tls_; }
  /// Gives up the socket. Before any byte has moved, both ends may do so to go on without TLS.
  Fd release() { return std::move(socket_); }

  /// As send_some(). Bytes count as sent once the kernel has them, so after 0 offer the same ones again.
  std::optional<std::size_t> send(ConstBytes head, ConstBytes tail = {});
  /// As receive_some(). Throws roundel::Error for bytes that were altered.
  std::optional<std::size_t> receive(Bytes into);
  /// Whether receive() may have more to give though the socket is not readable.
  bool has_unread() const { return tls_ && (!unread_.empty() || tls_->has_plain()); }

 private:
  Fd socket_;
  std::shared_ptr<Tls> tls_;
  std::size_t sealed_ = 0;  // The plain bytes that the session's output stands for.
  std::size_t sent_ = 0;    // Of that output.
  std::unique_ptr<std::byte[]> inbox_;
  std::size_t inbox_size_ = 0;
  bool inbox_was_full_ = true;
  ConstBytes unread_;
};

}  // namespace roundel::net
