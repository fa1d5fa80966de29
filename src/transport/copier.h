// Copies into memory that another core reads next, in whichever of two ways is quicker at the moment.
//
// Between cores that share a cache, ordinary stores are best. Between cores that do not, as on different
// chiplets or sockets, each ordinary store must first fetch its line back from the reader, and stores that
// bypass the cache are several times as fast. A virtual machine hides which is the case, and it changes as
// threads move, so both ways are timed as they are used.
#pragma once

#include <array>
#include <cstddef>

namespace roundel::transport {

/// A memcpy that bypasses the cache where the processor can. Its stores are ordered before later ones.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t size);

class Copier {
 public:
  void copy(std::byte* to, const std::byte* from, std::size_t size);

 private:
  std::array<double, 2> seconds_per_byte_{};  // Through the cache, and past it.
  unsigned copies_ = 0;
};

}  // namespace roundel::transport
