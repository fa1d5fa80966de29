#include "data/identity/tally.h"

#include <bit>
#include <limits>
#include <numeric>
#include <utility>

#include "base/refuse.h"

namespace roundel::data {
namespace {

constexpr std::uint32_t kFree = std::numeric_limits<std::uint32_t>::max();
constexpr std::size_t kLookAhead = 16;

}  // namespace

std::vector<std::int64_t> tally(std::span<Copy> rows, std::uint32_t parts, By by, std::span<Copy> totals,
                                std::span<std::uint32_t> places) {
  if (parts == 0 || rows.size() >= kFree || totals.size() != rows.size() || places.size() != rows.size()) {
    refuse("cannot tally ", rows.size(), " rows in ", parts, " parts");
  }
  const auto part_of = [&](const Hash& hash) {
    const __uint128_t word = by == By::kHigh ? hash.high : hash.low;
    return static_cast<std::size_t>((word * parts) >> 64);
  };

  // Finds the first row that has each row's hash. Parts follow from the top bits, and slots from the lowest.
  std::vector<std::uint32_t> slots(std::bit_ceil(4 * rows.size()), kFree);
  const std::size_t mask = slots.size() - 1;
  std::vector<std::int64_t> sizes(parts);
  for (std::uint32_t i = 0; i < rows.size(); ++i) {
    if (i + kLookAhead < rows.size()) __builtin_prefetch(&slots[rows[i + kLookAhead].hash.low & mask], 1);
    const Hash hash = rows[i].hash;
    std::size_t slot = hash.low & mask;
    while (slots[slot] != kFree && rows[slots[slot]].hash != hash) slot = (slot + 1) & mask;
    if (slots[slot] == kFree) {
      slots[slot] = i;
      ++sizes[part_of(hash)];
    }
    places[i] = slots[slot];
  }

  std::vector<std::int64_t> next(parts);
  std::exclusive_scan(sizes.begin(), sizes.end(), next.begin(), std::int64_t{0});
  for (std::uint32_t i = 0; i < rows.size(); ++i) {
    if (places[i] == i) {
      places[i] = static_cast<std::uint32_t>(next[part_of(rows[i].hash)]++);
      totals[places[i]] = {rows[i].hash, std::exchange(rows[i].number, 0)};
    } else {
      places[i] = places[places[i]];
      std::uint64_t& total = totals[places[i]].number;
      const std::uint64_t copies = std::exchange(rows[i].number, total);
      total += copies;
    }
  }
  return sizes;
}

}  // namespace roundel::data
