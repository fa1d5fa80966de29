// Shared memory with no name: a memfd, which leaves nothing behind and does not count against /dev/shm.
#pragma once

#include <cstddef>

#include "net/fd.h"

namespace roundel::net {

/// Zero-filled.
Fd create_segment(std::size_t size);
std::size_t segment_size(const Fd& segment);

class Mapping {
 public:
  /// Maps part of a segment. If `twice`, a second view follows the first, so that a ring never wraps.
  Mapping(const Fd& segment, std::size_t offset, std::size_t size, bool twice = false);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }

 private:
  std::size_t length_;
  std::byte* data_;
  unsigned forks_;
};

}  // namespace roundel::net
