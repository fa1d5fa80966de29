#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <type_traits>

#include "base/text.h"
#include "roundel/error.h"

namespace roundel::net {
namespace {

constexpr const char* kCipherName = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherId{0x13, 0x01};

void require_openssl(bool succeeded, std::string_view action) {
  if (succeeded) return;
  const char* const reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  throw Error(concat("OpenSSL cannot ", action, ": ", reason != nullptr ? reason : "it gives no reason"));
}

}  // namespace

struct TlsCallbacks {
  // OpenSSL's shared objects are never freed, since background threads may outlive main().
  static SSL_CTX* context() {
    static SSL_CTX* const instance = [] {
      SSL_CTX* const made = SSL_CTX_new(TLS_method());
      require_openssl(made != nullptr && SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) == 1 &&
                          SSL_CTX_set_max_proto_version(made, TLS1_3_VERSION) == 1 &&
                          SSL_CTX_set_ciphersuites(made, kCipherName) == 1,
                      "set up TLS 1.3");
      SSL_CTX_set_num_tickets(made, 0);
      SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
      SSL_CTX_clear_options(made, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
      SSL_CTX_set_psk_use_session_callback(made, offer_key);
      SSL_CTX_set_psk_find_session_callback(made, find_key);
      return made;
    }();
    return instance;
  }

  static const BIO_METHOD* memory() {
    static const BIO_METHOD* const instance = [] {
      BIO_METHOD* const made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "roundel");
      require_openssl(made != nullptr, "make a BIO");
      BIO_meth_set_read_ex(made, read);
      BIO_meth_set_write_ex(made, write);
      BIO_meth_set_ctrl(made, [](BIO*, int order, long, void*) -> long { return order == BIO_CTRL_FLUSH; });
      return made;
    }();
    return instance;
  }

  static int read(BIO* bio, char* into, std::size_t room, std::size_t* size) {
    ConstBytes& input = static_cast<Tls*>(BIO_get_data(bio))->input_;
    *size = std::min(room, input.size());
    copy_bytes(into, input.data(), *size);
    input = input.subspan(*size);
    BIO_clear_retry_flags(bio);
    if (*size == 0) BIO_set_retry_read(bio);
    return *size != 0;
  }

  static int write(BIO* bio, const char* data, std::size_t size, std::size_t* written) noexcept {
    static_cast<Tls*>(BIO_get_data(bio))->output_.append(data, size);
    *written = size;
    return 1;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, std::size_t* size,
                       SSL_SESSION** session) {
    *identity = reinterpret_cast<const unsigned char*>(&owner(ssl).purpose_);
    *size = sizeof(Purpose);
    return make_session(ssl, session);
  }

  static int find_key(SSL* ssl, const unsigned char* identity, std::size_t size, SSL_SESSION** session) {
    if (size != sizeof(Purpose)) return 0;
    copy_bytes(&owner(ssl).purpose_, identity, size);
    return make_session(ssl, session);
  }

  static int make_session(SSL* ssl, SSL_SESSION** session) {
    const auto& key = owner(ssl).key_;
    *session = SSL_SESSION_new();
    return *session != nullptr && SSL_SESSION_set1_master_key(*session, key.data(), key.size()) == 1 &&
           SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, kCipherId.data())) == 1 &&
           SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION) == 1;
  }

  static Tls& owner(SSL* ssl) { return *static_cast<Tls*>(BIO_get_data(SSL_get_rbio(ssl))); }
};

void Tls::Free::operator()(SSL* ssl) const { SSL_free(ssl); }

Tls::Tls(std::string_view secret, const Greeting& greeting, std::optional<Purpose> purpose,
         std::uint64_t records_per_key)
    : purpose_(purpose.value_or(Purpose{})),
      records_per_key_(records_per_key),
      ssl_(SSL_new(TlsCallbacks::context())) {
  static_assert(std::has_unique_object_representations_v<Greeting>, "padding would get into the key");
  require_openssl(HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
                       reinterpret_cast<const unsigned char*>(&greeting), sizeof greeting, key_.data(),
                       nullptr) != nullptr,
                  "derive a key");
  BIO* const bio = ssl_ ? BIO_new(TlsCallbacks::memory()) : nullptr;
  require_openssl(bio != nullptr, "begin a session");
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  if (purpose) {
    SSL_set_connect_state(ssl_.get());
    SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);  // No authority is trusted, so no certificate is.
  } else {
    SSL_set_accept_state(ssl_.get());
  }
}

Tls::~Tls() { OPENSSL_cleanse(key_.data(), key_.size()); }

Tls::Progress Tls::shake(ConstBytes input) {
  input_ = input;
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  const bool waits = result != 1 && SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ;
  const int reason = ERR_GET_REASON(ERR_peek_error());
  ERR_clear_error();
  if (waits) return Progress::kWaiting;
  if (reason == SSL_AD_REASON_OFFSET + SSL_AD_HANDSHAKE_FAILURE) return Progress::kNothingInCommon;
  // Each end waits for the other's answer, so nothing honest follows the handshake's last message.
  const bool used_key = result == 1 && SSL_session_reused(ssl_.get()) == 1;
  return used_key && input_.empty() ? Progress::kDone : Progress::kRefused;
}

void Tls::seal(ConstBytes plain) {
  if (plain.empty()) return;
  records_ += (plain.size() + kRecord - 1) / kRecord;
  if (records_ > records_per_key_) {
    require_openssl(SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1, "change the key");
    records_ = 0;
  }
  std::size_t written = 0;
  require_openssl(SSL_write_ex(ssl_.get(), plain.data(), plain.size(), &written) == 1, "encrypt");
}

std::size_t Tls::open(ConstBytes& input, Bytes into) {
  input_ = input;
  // Another library's leftover would be taken for this session's. Looking costs less than clearing.
  if (ERR_peek_error() != 0) ERR_clear_error();
  std::size_t filled = 0;
  while (filled < into.size() && (!input_.empty() || has_plain())) {
    std::size_t size = 0;
    if (SSL_read_ex(ssl_.get(), into.data() + filled, into.size() - filled, &size) == 1) {
      filled += size;
    } else if (SSL_get_error(ssl_.get(), 0) != SSL_ERROR_WANT_READ) {
      ERR_clear_error();
      failed_ = true;
      throw Error(std::string(kAltered));
    }
  }
  input = input_;
  return filled;
}

bool Tls::has_plain() const { return SSL_pending(ssl_.get()) > 0; }

bool Tls::is_within_record() const { return std::string_view(SSL_rstate_string(ssl_.get())) == "RB"; }

}  // namespace roundel::net
