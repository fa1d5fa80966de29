// Socket addresses, written "host:port", "[IPv6]:port" or "@name" for an abstract Unix socket.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::net {

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t length = sizeof(sockaddr_storage);

  int family() const { return storage.ss_family; }
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&storage); }
  std::uint16_t port() const;
  Endpoint with_port(std::uint16_t port) const;
  /// The numeric address, without the port.
  std::string host() const;
  std::string text() const;
};

/// Throws std::invalid_argument for malformed text, and roundel::Error for a host name that is unknown.
std::vector<Endpoint> resolve(std::string_view text);

struct InterfaceAddress {
  std::string name;
  Endpoint endpoint;
  bool loopback = false;
};

/// The routable addresses of the interfaces that are up. It only asks the kernel, and sends nothing.
std::vector<InterfaceAddress> interface_addresses();

}  // namespace roundel::net
