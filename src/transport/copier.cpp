#include "transport/copier.h"

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "base/bytes.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace roundel::transport {
namespace {

// A smaller copy is bound by latency, which the cache always wins.
constexpr std::size_t kSmallestTimed = 4096;
// One copy in this many tries the other way.
constexpr unsigned kTrialPeriod = 128;
// Bypassing also makes the reader go to memory, which the writer's clock does not see.
constexpr double kBypassHandicap = 3;

}  // namespace

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t size) {
#if defined(__x86_64__)
  constexpr std::size_t kLine = 64;
  std::size_t at = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  copy_bytes(to, from, at);
  for (const std::size_t end = size - (size - at) % kLine; at < end; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
  copy_bytes(to + at, from + at, size - at);
  _mm_sfence();
#else
  copy_bytes(to, from, size);
#endif
}

void Copier::copy(std::byte* to, const std::byte* from, std::size_t size) {
  if (size < kSmallestTimed) return copy_bytes(to, from, size);
  const bool bypass_is_best = kBypassHandicap * seconds_per_byte_[1] < seconds_per_byte_[0];
  const bool bypass = bypass_is_best != (++copies_ % kTrialPeriod == 0);

  const auto start = std::chrono::steady_clock::now();
  bypass ? copy_past_cache(to, from, size) : copy_bytes(to, from, size);
  const double sample = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
                        static_cast<double>(size);

  // Page faults and preemption only ever add time, so a low sample is believed at once and a high one slowly.
  double& cost = seconds_per_byte_[bypass ? 1 : 0];
  cost = cost == 0 ? sample : std::min(sample, 1.25 * cost);
}

}  // namespace roundel::transport
