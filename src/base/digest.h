// A quick 64-bit hash, for noticing that ranks disagree. It is no defence against an attacker.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace roundel {

class Digest {
 public:
  void add(std::uint64_t word) {
    state_ = (state_ ^ word) * 0x9e3779b97f4a7c15ULL;
    state_ = (state_ ^ (state_ >> 32)) * 0xd6e8feb86659fd93ULL;
    state_ ^= state_ >> 29;
  }

  void add(std::string_view text) {
    add(text.size());
    for (std::size_t at = 0; at < text.size(); at += 8) {
      const std::string_view part = text.substr(at, 8);
      std::uint64_t word = 0;
      std::memcpy(&word, part.data(), part.size());
      add(word);
    }
  }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0x726f756e64656c21ULL;
};

}  // namespace roundel
