// Seeded permutations. Saved loader states rely on them, so they must stay the same on every platform and in
// every release; the standard library's shuffle and distributions promise neither.
#pragma once

#include <cstdint>
#include <span>

namespace roundel::data {

/// A new seed, unrelated to `seed` and to that of any other `stream`.
std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t stream);

/// Fills `order` with a uniformly random permutation of its own indices.
void permute(std::span<std::uint32_t> order, std::uint64_t seed);

}  // namespace roundel::data
