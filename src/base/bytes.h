// Views of raw memory, and scratch space.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>

namespace roundel {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

template <typename T>
ConstBytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <typename T>
Bytes writable_bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

/// memcpy that allows null pointers with no bytes, and copying memory onto itself.
inline void copy_bytes(void* to, const void* from, std::size_t size) {
  if (size != 0 && to != from) std::memcpy(to, from, size);
}

/// Uninitialised memory that is kept between uses. Growing it loses its contents.
class Scratch {
 public:
  std::byte* reserve(std::size_t size) {
    if (size > size_) {
      data_ = std::make_unique_for_overwrite<std::byte[]>(size);
      size_ = size;
    }
    return data_.get();
  }

 private:
  std::unique_ptr<std::byte[]> data_;
  std::size_t size_ = 0;
};

}  // namespace roundel
