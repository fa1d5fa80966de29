// All that a stranger can reach: both ends of the handshake, and the text of an address.
#include <sys/socket.h>

#include <thread>

#include "base/text.h"
#include "fuzz/input.h"
#include "net/dial.h"
#include "net/gate.h"
#include "net/socket.h"
#include "roundel/error.h"

namespace roundel::fuzz {
namespace {

using namespace net;

constexpr std::string_view kSecret = "secret";
constexpr Seconds kPatience{60};

std::string own_socket_name() { return concat("@roundel-fuzz-", random_id()); }

/// The input as flipped bits in a good message, which also decides its length.
std::string damaged(ConstBytes good, Input& input) {
  std::string bytes(input.rest());
  for (std::size_t i = 0; i < std::min(bytes.size(), good.size()); ++i) {
    bytes[i] = static_cast<char>(bytes[i] ^ static_cast<char>(good[i]));
  }
  return bytes;
}

struct HungUp : std::exception {};

}  // namespace

void listener(Input& input) {
  static const std::string name = own_socket_name();
  static Gate gate({.secret = std::string(kSecret), .endpoint = name});
  const Fd socket = connect_to(resolve(name).front());
  const std::size_t piece = 1 + input.below(100);

  // A true first message, damaged, and nothing after it.
  std::optional<std::string> unsent;
  const auto speak = [&] {  // The gate calls this between its steps.
    Greeting greeting;
    if (!receive_some(socket, writable_bytes_of(greeting))) throw HungUp();
    if (!unsent) {
      Tls tls(kSecret, greeting, Purpose{1, 2});
      tls.shake({});
      unsent = damaged(std::as_bytes(std::span(tls.output())), input);
    }
    unsent->erase(0,
                  send_some(socket, std::as_bytes(std::span(*unsent).first(std::min(piece, unsent->size()))))
                      .value_or(0));
    if (unsent->empty()) ::shutdown(socket.get(), SHUT_WR);
  };
  try {
    gate.accept(speak);
  } catch (const HungUp&) {
    return;
  }
  require(false, "a caller that does not finish the handshake is refused");
}

void caller(Input& input) {
  const std::string name = own_socket_name();
  const std::string reply = damaged(bytes_of(Greeting{}), input);
  const std::jthread impostor([&reply, listening = listen_on(resolve(name).front())]() mutable {
    wait_readable(listening.get(), after(kPatience), {});
    const Fd socket = accept_from(listening);
    listening.reset();
    send_some(socket, std::as_bytes(std::span(reply)));
    ::shutdown(socket.get(), SHUT_WR);
    wait_readable(socket.get(), after(kPatience), {});
  });
  try {
    dial({name, kSecret, {}, kPatience, /*persist=*/false});
  } catch (const Error&) {
    return;
  }
  require(false, "a listener without the secret is refused");
}

void address(Input& input) {
  std::vector<Endpoint> endpoints;
  try {
    endpoints = resolve(input.rest());
  } catch (const std::invalid_argument&) {
    return;
  } catch (const Error&) {
    return;
  }
  require(!endpoints.empty(), "an address has an endpoint");
  for (const Endpoint& endpoint : endpoints) {
    require(resolve(endpoint.text()).front().text() == endpoint.text(), "an endpoint's text names it");
  }
}

}  // namespace roundel::fuzz
