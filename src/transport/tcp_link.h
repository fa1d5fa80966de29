// A link over a TCP socket.
#pragma once

#include <memory>

#include "net/connection.h"
#include "transport/link.h"

namespace roundel::transport {

class TcpLink final : public Link {
 public:
  /// A TLS record that stays unfinished for `patience` is an error.
  TcpLink(net::Stream stream, Seconds patience);

  std::size_t send(ConstBytes head, ConstBytes tail) override;
  ConstBytes peek(std::size_t at_least) override;
  void consume(std::size_t size) override { begin_ += size; }
  std::size_t receive(Bytes into) override;
  std::optional<pollfd> begin_sleep(Need need) override;
  void end_sleep() override;
  bool closed() const override { return closed_; }

 private:
  std::size_t read_socket(Bytes into);

  net::Stream stream_;
  Seconds patience_;
  net::Silence unfinished_;
  bool awaits_bytes_ = false;
  bool has_read_ = false;  // Since the last inspection.
  // Holds what has been read ahead, so that a small message and its header cost one system call.
  std::unique_ptr<std::byte[]> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  bool closed_ = false;
  net::Deadline next_inspection_;
};

}  // namespace roundel::transport
