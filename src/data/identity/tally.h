// Counting the copies of rows by their hashes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/identity/hash.h"

namespace roundel::data {

/// Which word of a hash chooses its part. Dividing by one leaves the other even, for a second division.
enum class By : std::uint8_t { kHigh, kLow };

/// Merges the `rows` that have equal hashes. Each row's number must say how many copies it stands for, and
/// becomes the count of those that came before it.
///
/// The front of `totals` receives each hash once, with all its copies, in `parts` groups whose sizes are
/// returned. `places` receives each row's index there. Both must be as long as `rows`.
std::vector<std::int64_t> tally(std::span<Copy> rows, std::uint32_t parts, By by, std::span<Copy> totals,
                                std::span<std::uint32_t> places);

}  // namespace roundel::data
