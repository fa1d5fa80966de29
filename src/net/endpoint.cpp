#include "net/endpoint.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <array>
#include <charconv>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "base/text.h"
#include "net/fd.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

constexpr std::size_t kAbstractPrefix = offsetof(sockaddr_un, sun_path) + 1;
constexpr std::size_t kPortOffset = offsetof(sockaddr_in, sin_port);
static_assert(kPortOffset == offsetof(sockaddr_in6, sin6_port));

Endpoint from_address(const sockaddr* address) {
  Endpoint endpoint;
  endpoint.length = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&endpoint.storage, address, endpoint.length);
  return endpoint;
}

Endpoint abstract_socket(std::string_view name) {
  if (name.empty() || kAbstractPrefix + name.size() > sizeof(sockaddr_un)) {
    throw std::invalid_argument(concat("the socket name '@", name, "' must have 1 to 107 characters"));
  }
  Endpoint endpoint;
  endpoint.storage.ss_family = AF_UNIX;
  name.copy(reinterpret_cast<char*>(&endpoint.storage) + kAbstractPrefix, name.size());
  endpoint.length = static_cast<socklen_t>(kAbstractPrefix + name.size());
  return endpoint;
}

bool is_link_local(const sockaddr* address) {
  return address->sa_family == AF_INET6 &&
         IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
}

}  // namespace

std::uint16_t Endpoint::port() const {
  std::uint16_t port = 0;
  std::memcpy(&port, reinterpret_cast<const char*>(&storage) + kPortOffset, sizeof port);
  return ntohs(port);
}

Endpoint Endpoint::with_port(std::uint16_t port) const {
  Endpoint copy = *this;
  port = htons(port);
  std::memcpy(reinterpret_cast<char*>(&copy.storage) + kPortOffset, &port, sizeof port);
  return copy;
}

std::string Endpoint::host() const {
  std::array<char, NI_MAXHOST> host{};
  ::getnameinfo(address(), length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

std::string Endpoint::text() const {
  if (family() == AF_INET) return concat(host(), ':', port());
  if (family() == AF_INET6) return concat('[', host(), "]:", port());
  const std::string_view whole(reinterpret_cast<const char*>(&storage), length);
  return concat('@', whole.substr(std::min(kAbstractPrefix, whole.size())));
}

std::vector<Endpoint> resolve(std::string_view text) {
  if (text.starts_with('@')) return {abstract_socket(text.substr(1))};
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  std::uint16_t port = 0;
  const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), port);
  if (host.empty() || parsed.ec != std::errc() || parsed.ptr != digits.data() + digits.size()) {
    throw std::invalid_argument(concat("the address '", text, "' is not of the form host:port"));
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = ::getaddrinfo(std::string(host).c_str(), nullptr, &hints, &found); code != 0) {
    throw Error(concat("cannot resolve the host '", host, "': ", ::gai_strerror(code)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    endpoints.push_back(from_address(entry->ai_addr).with_port(port));
  }
  return endpoints;
}

std::vector<InterfaceAddress> interface_addresses() {
  ifaddrs* found = nullptr;
  if (::getifaddrs(&found) != 0) throw_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(found, ::freeifaddrs);
  std::vector<InterfaceAddress> addresses;
  for (const ifaddrs* entry = found; entry != nullptr; entry = entry->ifa_next) {
    const sockaddr* address = entry->ifa_addr;
    if (address == nullptr || (entry->ifa_flags & IFF_UP) == 0 || is_link_local(address)) continue;
    if (address->sa_family != AF_INET && address->sa_family != AF_INET6) continue;
    addresses.push_back({entry->ifa_name, from_address(address), (entry->ifa_flags & IFF_LOOPBACK) != 0});
  }
  return addresses;
}

}  // namespace roundel::net
