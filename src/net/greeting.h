// What a listener says, in the clear, before TLS begins. A caller that tries several addresses at once thus
// speaks only to the one that it means, and can name a difference in version.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace roundel::net {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

/// Raise this with any change to what ranks send each other.
inline constexpr std::uint64_t kProtocolVersion = 4;
inline constexpr std::array<char, 8> kMagic = {'R', 'O', 'U', 'N', 'D', 'E', 'L', '\n'};

/// Its layout is the same in every protocol version. The pre-shared key depends on all of it.
struct Greeting {
  std::array<char, 8> magic = kMagic;
  std::uint64_t version = kProtocolVersion;
  /// Tells listeners apart where several hosts have the same address, as they do on a container bridge.
  std::uint64_t gate = 0;
  std::array<unsigned char, 32> salt{};
};

/// The listener's last word, once TLS is up. Until then it may have dropped the caller to make room.
inline constexpr char kAdmitted = '+';

std::uint64_t random_id();
Greeting make_greeting(std::uint64_t gate);

}  // namespace roundel::net
