// Reading and writing values at any alignment: neither Arrow's buffers nor packed rows promise one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace roundel::data {

template <typename T>
T load(const void* base, std::int64_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(base) + index * std::int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <typename T>
void store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

inline bool load_bit(const void* bits, std::int64_t index) {
  return ((load<std::uint8_t>(bits, index >> 3) >> (index & 7)) & 1) != 0;
}

}  // namespace roundel::data
