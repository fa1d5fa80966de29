#include "net/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <type_traits>

#include "roundel/error.h"

namespace roundel::net {
namespace {

enum class Role : std::uint64_t { kCaller = 1, kListener = 2 };

template <typename T>
T random_value() {
  T value{};
  if (RAND_bytes(reinterpret_cast<unsigned char*>(&value), sizeof value) != 1) {
    throw Error("OpenSSL has no random bytes to give");
  }
  return value;
}

Proof sign(std::string_view secret, Role role, const Greeting& greeting, const Answer& answer) {
  const struct Transcript {
    Role role;
    Greeting greeting;
    Purpose purpose;
    Nonce nonce;
  } transcript{role, greeting, answer.purpose, answer.nonce};
  static_assert(std::has_unique_object_representations_v<Transcript>, "padding would be signed");
  Proof proof{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const unsigned char*>(&transcript), sizeof transcript, proof.data(),
           nullptr) == nullptr) {
    throw Error("OpenSSL cannot compute HMAC-SHA256");
  }
  return proof;
}

bool same(const Proof& a, const Proof& b) { return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0; }

}  // namespace

std::uint64_t random_id() { return random_value<std::uint64_t>() | 1; }

Greeting make_greeting(std::uint64_t gate) { return {.gate = gate, .nonce = random_value<Nonce>()}; }

Answer make_answer(std::string_view secret, const Greeting& greeting, Purpose purpose) {
  Answer answer{.purpose = purpose, .nonce = random_value<Nonce>()};
  answer.proof = sign(secret, Role::kCaller, greeting, answer);
  return answer;
}

bool answer_holds(std::string_view secret, const Greeting& greeting, const Answer& answer) {
  return same(answer.proof, sign(secret, Role::kCaller, greeting, answer));
}

Proof make_proof(std::string_view secret, const Greeting& greeting, const Answer& answer) {
  return sign(secret, Role::kListener, greeting, answer);
}

bool proof_holds(std::string_view secret, const Greeting& greeting, const Answer& answer,
                 const Proof& proof) {
  return same(proof, make_proof(secret, greeting, answer));
}

}  // namespace roundel::net
