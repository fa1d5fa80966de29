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

/// Of rows numbered from 0 to `total`, chooses exactly `wanted`, and says which of `first` and the following
/// rows are among them. The choice does not depend on how the rows are divided between calls.
void choose_rows(std::uint64_t total, std::uint64_t wanted, std::uint64_t seed, std::uint64_t first,
                 std::span<bool> chosen);

}  // namespace roundel::data
