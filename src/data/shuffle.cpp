#include "data/shuffle.h"

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>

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

/// A permutation of the numbers with 2 * `half` bits that needs no table: a Feistel network.
std::uint64_t scramble(std::uint64_t number, int half, std::span<const std::uint64_t> keys) {
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  for (const std::uint64_t key : keys) {
    const std::uint64_t low = number & mask;
    number = (low << half) | (((number >> half) ^ random_at(key, low)) & mask);
  }
  return number;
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

void choose_rows(std::uint64_t total, std::uint64_t wanted, std::uint64_t seed, std::uint64_t first,
                 std::span<bool> chosen) {
  if (first > total || chosen.size() > total - first) throw std::invalid_argument("no such rows");
  const int half = std::max(3, (static_cast<int>(std::bit_width(total)) + 1) / 2);
  std::array<std::uint64_t, 6> keys{};
  for (std::size_t round = 0; round < keys.size(); ++round) keys[round] = derive_seed(seed, round);
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    std::uint64_t place = scramble(first + i, half, keys);
    while (place >= total) place = scramble(place, half, keys);  // Stays a permutation of the real rows.
    chosen[i] = place < wanted;
  }
}

}  // namespace roundel::data
