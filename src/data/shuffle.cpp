#include "data/shuffle.h"

#include <algorithm>
#include <array>

namespace roundel::data {
namespace {

/// Number `index` of the SplitMix64 sequence that starts at `seed`.
std::uint64_t random_at(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31);
}

std::uint32_t below(std::uint64_t bits, std::uint64_t bound) {
  return static_cast<std::uint32_t>((static_cast<__uint128_t>(bits) * bound) >> 64);
}

}  // namespace

std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t stream) {
  return random_at(random_at(seed, 0), stream);
}

void permute(std::span<std::uint32_t> order, std::uint64_t seed) {
  // Fisher and Yates's shuffle, inside out. Drawing a group of places first lets their cache misses overlap.
  std::array<std::uint32_t, 64> places{};
  for (std::size_t first = 0; first < order.size(); first += places.size()) {
    const std::size_t count = std::min(places.size(), order.size() - first);
    for (std::size_t i = 0; i < count; ++i) {
      places[i] = below(random_at(seed, first + i), first + i + 1);
      __builtin_prefetch(&order[places[i]], 1);
    }
    for (std::size_t i = 0; i < count; ++i) {
      order[first + i] = order[places[i]];
      order[places[i]] = static_cast<std::uint32_t>(first + i);
    }
  }
}

}  // namespace roundel::data
