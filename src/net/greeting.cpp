#include "net/greeting.h"

#include <openssl/rand.h>

#include "roundel/error.h"

namespace roundel::net {
namespace {

template <typename T>
T random_value() {
  T value{};
  if (RAND_bytes(reinterpret_cast<unsigned char*>(&value), sizeof value) != 1) {
    throw Error("OpenSSL has no random bytes to give");
  }
  return value;
}

}  // namespace

std::uint64_t random_id() { return random_value<std::uint64_t>() | 1; }

Greeting make_greeting(std::uint64_t gate) {
  return {.gate = gate, .salt = random_value<decltype(Greeting::salt)>()};
}

}  // namespace roundel::net
