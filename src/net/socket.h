// Non-blocking stream sockets.
#pragma once

#include <optional>
#include <utility>

#include "base/bytes.h"
#include "net/endpoint.h"
#include "net/fd.h"

namespace roundel::net {

/// Empty, with errno set, on failure. The IPv6 wildcard address also takes IPv4.
Fd listen_on(const Endpoint& endpoint);
/// Empty if no connection is waiting.
Fd accept_from(const Fd& listener);
/// Begins to connect. Empty, with errno set, if that fails at once; a later failure shows on reading.
Fd connect_to(const Endpoint& endpoint);
std::pair<Fd, Fd> socket_pair();
Endpoint local_endpoint(const Fd& socket);

/// Makes the kernel break the TCP connection if the other host is silent for about `seconds`.
void keep_alive(const Fd& socket, double seconds);
/// Whether the other host has ignored this one for as long as keep_alive() allows. The kernel applies that
/// limit only to an idle connection, and goes on resending data for a quarter of an hour.
bool is_unanswered(const Fd& socket);

/// These return the bytes moved, which is 0 if the call would block, or nothing once the connection is over.
std::optional<std::size_t> send_some(const Fd& socket, ConstBytes head, ConstBytes tail = {});
std::optional<std::size_t> receive_some(const Fd& socket, Bytes into);

/// Passes a descriptor over a Unix socket. Returns false if the connection is over.
bool send_descriptor(const Fd& socket, const Fd& descriptor);
/// Call when the socket is readable. Empty if the connection is over. Throws if there is no room for it.
Fd receive_descriptor(const Fd& socket);

}  // namespace roundel::net
