#include "net/gate.h"

#include <array>
#include <cerrno>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/text.h"
#include "net/socket.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

// Past this many unfinished handshakes the oldest is dropped. A real peer then calls again.
constexpr std::size_t kMaxCallers = 128;
constexpr Seconds kHandshakeTime{30};
// A caller's part of the handshake is under 2 KiB, also with a post-quantum key share.
constexpr std::size_t kHandshakeBytes = 8192;

struct Listening {
  std::span<const std::uint16_t> ports;
  std::vector<Fd> sockets;
  std::vector<std::string> endpoints;

  bool add(const Endpoint& endpoint) {
    Fd socket = ports.empty() ? listen_on(endpoint) : listen_in_range(endpoint);
    if (!socket) return false;
    endpoints.push_back(local_endpoint(socket).text());
    sockets.push_back(std::move(socket));
    return true;
  }

  Fd listen_in_range(const Endpoint& endpoint) const {
    for (const std::uint16_t port : ports) {
      Fd socket = listen_on(endpoint.with_port(port));
      if (socket || (errno != EADDRINUSE && errno != EACCES)) return socket;
    }
    throw Error(
        concat("no port from ", ports.front(), " to ", ports.back(),
               " is free (ROUNDEL_PORT_RANGE): a host needs one for each rank, and one for the driver"));
  }
};

Listening listen_at(const std::string& text, std::span<const std::uint16_t> ports = {}) {
  Listening listening{ports};
  for (const Endpoint& endpoint : resolve(text)) {
    if (listening.add(endpoint)) return listening;
    if (errno == EADDRINUSE) break;
  }
  throw_errno(concat("listen on ", text));
}

Listening listen_on_interfaces(const GateOptions& options) {
  const std::vector<InterfaceAddress> addresses = interface_addresses();
  Listening listening{options.ports};
  for (const std::string& name : options.interfaces) {
    bool listens = false;
    std::set<std::string> known;
    for (const InterfaceAddress& address : addresses) {
      known.insert(address.name);
      if (address.name == name) listens |= listening.add(address.endpoint);
    }
    if (!listens) {
      throw std::invalid_argument(
          concat("the network interface '", name, "' has no usable address; this host has ", join(known)));
    }
  }
  return listening;
}

Listening listen_everywhere(std::span<const std::uint16_t> ports) {
  Listening listening{ports};
  const bool has_ipv6 = listening.add(resolve("[::]:0").front());
  if (!has_ipv6) listening = listen_at("0.0.0.0:0", ports);
  const std::uint16_t port = local_endpoint(listening.sockets.front()).port();
  listening.endpoints.clear();
  for (const InterfaceAddress& address : interface_addresses()) {
    if (address.loopback || (address.endpoint.family() == AF_INET6 && !has_ipv6)) continue;
    listening.endpoints.push_back(address.endpoint.with_port(port).text());
  }
  if (listening.endpoints.empty()) listening.endpoints.push_back(concat("127.0.0.1:", port));
  return listening;
}

Listening listen_as(const GateOptions& options) {
  if (!options.endpoint.empty()) return listen_at(options.endpoint);
  if (options.loopback_only) return listen_at("127.0.0.1:0", options.ports);
  return options.interfaces.empty() ? listen_everywhere(options.ports) : listen_on_interfaces(options);
}

}  // namespace

Gate::Gate(const GateOptions& options) : secret_(options.secret), id_(random_id()) {
  if (secret_.empty()) throw std::invalid_argument("the job's secret is empty");
  Listening listening = listen_as(options);
  listeners_ = std::move(listening.sockets);
  address_ = concat(std::hex, id_, '/', join(listening.endpoints, ","));
  if (options.local_socket) {
    Listening local = listen_at(concat("@roundel-", std::hex, id_));
    listeners_.push_back(std::move(local.sockets.front()));
    local_address_ = concat(std::hex, id_, '/', local.endpoints.front());
  }
}

std::optional<Arrival> Gate::accept(const Check& check) {
  while (!closed_ && forks_ == fork_count()) {
    if (auto arrival = serve(check ? kCheckInterval : kHandshakeTime)) return arrival;
    if (check) check();
  }
  return std::nullopt;
}

void Gate::close() {
  if (forks_ != fork_count()) return;
  closed_ = true;
  bell_.ring();
  const std::lock_guard lock(mutex_);
  listeners_.clear();
  callers_.clear();
}

std::optional<Arrival> Gate::serve(Seconds limit) {
  const std::lock_guard lock(mutex_);
  const Deadline now = Clock::now();
  std::erase_if(callers_, [&](const Caller& caller) { return !caller.socket || caller.deadline < now; });
  std::vector<pollfd> fds;
  fds.reserve(callers_.size() + listeners_.size() + 1);
  for (const Caller& caller : callers_) fds.push_back({caller.socket.get(), POLLIN, 0});
  for (const Fd& listener : listeners_) fds.push_back({listener.get(), POLLIN, 0});
  fds.push_back({bell_.fd(), POLLIN, 0});
  nap(fds, limit);

  const std::size_t callers = callers_.size();
  for (std::size_t i = 0; i < callers; ++i) {
    if (fds[i].revents == 0) continue;
    if (auto arrival = hear(callers_[i])) return arrival;
  }
  for (std::size_t i = 0; i < listeners_.size(); ++i) {
    if (fds[callers + i].revents != 0) greet(listeners_[i]);
  }
  return std::nullopt;
}

void Gate::greet(const Fd& listener) {
  Fd socket = accept_from(listener);
  if (!socket) {
    if (errno == EMFILE || errno == ENFILE) nap({});  // The listener stays readable, so do not spin on it.
    return;
  }
  const Greeting greeting = make_greeting(id_);
  if (send_some(socket, bytes_of(greeting)) != sizeof greeting) return;
  if (callers_.size() >= kMaxCallers) callers_.pop_front();
  callers_.push_back({std::move(socket), greeting, after(kHandshakeTime)});
}

std::optional<Arrival> Gate::hear(Caller& caller) {
  std::array<std::byte, kHandshakeBytes> buffer;
  Fd socket = std::move(caller.socket);
  const auto received = receive_some(socket, buffer);
  caller.received += received.value_or(0);
  if (!received || caller.received > kHandshakeBytes) return std::nullopt;

  if (!caller.tls) caller.tls = std::make_shared<Tls>(secret_, caller.greeting, std::nullopt);
  const Tls::Progress progress = caller.tls->shake(std::span(buffer).first(*received));
  std::string reply = std::exchange(caller.tls->output(), {});
  if (progress == Tls::Progress::kDone) reply += kAdmitted;
  if (send_some(socket, std::as_bytes(std::span(reply))) != reply.size()) return std::nullopt;
  if (progress != Tls::Progress::kDone) {
    if (progress == Tls::Progress::kWaiting) caller.socket = std::move(socket);
    return std::nullopt;
  }
  return Arrival{caller.tls->purpose(), Stream::secured(std::move(socket), std::move(caller.tls))};
}

}  // namespace roundel::net
