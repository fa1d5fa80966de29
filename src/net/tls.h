// One end of a TLS 1.3 session, keyed by the job's secret and with forward secrecy. It only turns bytes into
// bytes: the owner moves them. One thread uses it at a time.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "net/greeting.h"

struct ssl_st;

namespace roundel::net {

/// What a caller calls for. It is the identity of the pre-shared key.
struct Purpose {
  std::uint64_t channel = 0;
  std::int64_t caller = 0;

  auto operator<=>(const Purpose&) const = default;
};

class Tls {
 public:
  /// kNothingInCommon is the refusal of a listener whose OpenSSL allows none of the caller's key exchanges.
  enum class Progress { kWaiting, kDone, kRefused, kNothingInCommon };

  /// The most plain bytes in a record.
  static constexpr std::size_t kRecord = std::size_t{16} << 10;
  /// AES-GCM is safe for 2^24.5 records under one key (RFC 8446, section 5.5).
  static constexpr std::uint64_t kRecordsPerKey = std::uint64_t{1} << 22;

  /// The caller gives a purpose, and the listener none.
  Tls(std::string_view secret, const Greeting& greeting, std::optional<Purpose> purpose,
      std::uint64_t records_per_key = kRecordsPerKey);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;
  ~Tls();

  /// Takes the other end's next bytes, and may add to output().
  Progress shake(ConstBytes input);
  Purpose purpose() const { return purpose_; }

  /// Adds `plain` to output(), encrypted.
  void seal(ConstBytes plain);
  /// What is to be sent. The owner removes what it has sent.
  std::string& output() { return output_; }

  /// Decrypts from the front of `input` until `into` is full or `input` is used up. Returns the bytes
  /// written. Throws roundel::Error if the other end did not write them, or not in this order.
  std::size_t open(ConstBytes& input, Bytes into);
  /// Whether open() has thrown, after which nothing can be sealed.
  bool has_failed() const { return failed_; }
  /// Whether open() has bytes to give without any input.
  bool has_plain() const;
  /// Whether a record has begun and not ended. If that lasts, its length has been altered.
  bool is_within_record() const;

 private:
  friend struct TlsCallbacks;

  struct Free {
    void operator()(ssl_st* ssl) const;
  };

  std::array<unsigned char, 32> key_{};
  Purpose purpose_;
  ConstBytes input_;
  std::string output_;
  std::uint64_t records_per_key_;
  std::uint64_t records_ = 0;
  bool failed_ = false;
  std::unique_ptr<ssl_st, Free> ssl_;
};

inline constexpr std::string_view kAltered = "bytes were altered or replayed on their way between two hosts";

}  // namespace roundel::net
