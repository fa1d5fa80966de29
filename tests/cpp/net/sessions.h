// Both ends of a TLS session, which have shaken hands in memory.
#pragma once

#include <utility>

#include "net/tls.h"

namespace roundel::net {

struct Sessions {
  std::shared_ptr<Tls> caller;
  std::shared_ptr<Tls> listener;
};

inline Tls::Progress pass(Tls& from, Tls& to) {
  const std::string said = std::exchange(from.output(), {});
  return to.shake(std::as_bytes(std::span(said)));
}

inline Sessions shake_hands(std::uint64_t records_per_key = Tls::kRecordsPerKey) {
  const Greeting greeting = make_greeting(1);
  Sessions ends{std::make_shared<Tls>("secret", greeting, Purpose{}, records_per_key),
                std::make_shared<Tls>("secret", greeting, std::nullopt)};
  ends.caller->shake({});
  pass(*ends.caller, *ends.listener);
  pass(*ends.listener, *ends.caller);
  pass(*ends.caller, *ends.listener);
  return ends;
}

}  // namespace roundel::net
